//! Proposals that another command or tool wrote.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use foveate_data::{BoundingBox, text};
use serde::Deserialize;

use crate::error::{Error, Result};

const MAX_BYTES: u64 = 16 << 30;

/// The lines of `propose --json` or of `detect --json`, best box first.
#[derive(Debug, Clone, PartialEq)]
pub struct ProposalFile {
    path: PathBuf,
    /// By file name, each image of that name with its boxes.
    by_file_name: HashMap<OsString, Vec<(PathBuf, Vec<BoundingBox>)>>,
}

#[derive(Deserialize)]
struct Line {
    image: PathBuf,
    boxes: Option<Vec<BoundingBox>>,
    detections: Option<Vec<Detected>>,
}

#[derive(Deserialize)]
struct Detected {
    r#box: BoundingBox,
}

impl ProposalFile {
    /// Reads the file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut by_file_name = HashMap::<_, Vec<_>>::new();
        let text = text::read(path, MAX_BYTES)?;
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let fault = |cause: &dyn std::fmt::Display| foveate_data::Error::at(path, number, cause);
            let Line { image, boxes, detections } =
                serde_json::from_str(line).map_err(|cause| fault(&cause))?;
            let detected = detections.map(|all| all.into_iter().map(|found| found.r#box).collect());
            let boxes = boxes.or(detected).ok_or_else(|| fault(&"neither \"boxes\" nor \"detections\""))?;
            if !boxes.iter().all(|bounds| bounds.is_finite() && bounds.ordered() == *bounds) {
                return Err(fault(&"a box is not [x1, y1, x2, y2] with x1 <= x2 and y1 <= y2").into());
            }
            by_file_name
                .entry(image.file_name().unwrap_or_default().into())
                .or_default()
                .push((image, boxes));
        }
        Ok(Self { path: path.into(), by_file_name })
    }

    /// The boxes of the line whose path ends most like the image's, so that both may have moved.
    pub fn boxes(&self, image: &Path) -> Result<&[BoundingBox]> {
        let whole = std::path::absolute(image).unwrap_or_else(|_| image.into());
        let likeness =
            |path: &Path| path.iter().rev().zip(whole.iter().rev()).take_while(|(a, b)| a == b).count();
        let named =
            self.by_file_name.get(image.file_name().unwrap_or_default()).map_or(&[][..], Vec::as_slice);
        let best = named.iter().map(|(path, _)| likeness(path)).max();
        let mut matches =
            named.iter().filter(|(path, _)| Some(likeness(path)) == best).map(|(_, boxes)| boxes);
        let fault = |what| Error::file(image, format!("{} has {what} for this image", self.path.display()));
        let boxes = matches.next().ok_or_else(|| fault("no line"))?;
        if matches.all(|other| other == boxes) { Ok(boxes) } else { Err(fault("several lines")) }
    }
}
