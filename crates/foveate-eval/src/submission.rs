//! Writing the files that each benchmark's server and devkit take.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use foveate_data::files::{safe_name, write_directory, write_within};
use foveate_data::text::quoted;
use foveate_data::{BoundingBox, Error, KittiLine, Object, Result, Split};
use serde_json::json;

use crate::detection::{Detection, validate};
use crate::protocol::Protocol;

/// Detections on one split, to be written in a benchmark's form.
#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    /// The benchmark.
    pub protocol: Protocol,
    /// What the detections' classes index.
    pub classes: &'a [String],
    /// What the detections' samples index.
    pub split: &'a Split,
    /// The detections.
    pub detections: &'a [Detection],
    /// Whether training used data from outside the benchmark, which VOC ranks apart as `comp4`.
    pub outside_data: bool,
}

impl Submission<'_> {
    /// Writes the files into a directory that is new or empty: `detections.json` for COCO, a file per class under
    /// `results/` for VOC, and a file per frame for KITTI.
    pub fn write(&self, directory: impl AsRef<Path>) -> Result<()> {
        validate(self.classes, &self.split.samples, self.detections)?;
        let files = match self.protocol {
            Protocol::Coco => vec![("detections.json".into(), self.coco())],
            Protocol::Voc07 => self.voc("VOC2007")?,
            Protocol::Voc12 => self.voc("VOC2012")?,
            Protocol::Kitti => self.kitti()?,
        };
        write_directory(directory.as_ref(), |directory| {
            files.iter().try_for_each(|(name, contents)| write_within(directory, name, contents.as_bytes()))
        })
    }

    fn coco(&self) -> String {
        let (image_ids, category_ids) =
            (self.split.coco_image_ids(), self.split.category_id_of_each(self.classes));
        let record = |found: &Detection| {
            let (image_id, category_id) = (&image_ids[found.sample], category_ids[found.class]);
            let bbox = found.bounds.to_corner_and_size();
            let mut record =
                json!({"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": found.score});
            // Ids that the set does not have itself mean nothing without names.
            if self.split.category_ids.is_empty() {
                let image = self.split.samples[found.sample].picture.path();
                record["file_name"] = image.file_name().unwrap_or_default().to_string_lossy().into();
                record["category_name"] = self.classes[found.class].as_str().into();
            }
            record.to_string()
        };
        format!("[{}]\n", self.detections.iter().map(record).collect::<Vec<_>>().join(",\n"))
    }

    fn voc(&self, year: &str) -> Result<Vec<(PathBuf, String)>> {
        let ids = distinct_names(self.split.samples.iter().map(|sample| &sample.id), "images")?;
        let prefix = format!(
            "results/{year}/Main/comp{}_det_{}",
            if self.outside_data { 4 } else { 3 },
            safe_name(&self.split.name)
        );
        let names = distinct_names(self.classes.iter(), "classes")?;
        let mut files: Vec<_> =
            names.iter().map(|name| (format!("{prefix}_{name}.txt").into(), String::new())).collect();
        for &Detection { sample, class, score, bounds: BoundingBox { x1, y1, x2, y2 } } in self.detections {
            files[class].1 +=
                &format!("{} {score} {:.6} {:.6} {x2:.6} {y2:.6}\n", ids[sample], x1 + 1.0, y1 + 1.0);
        }
        Ok(files)
    }

    fn kitti(&self) -> Result<Vec<(PathBuf, String)>> {
        let ids = distinct_names(self.split.samples.iter().map(|sample| &sample.id), "images")?;
        let mut files: Vec<_> = ids.iter().map(|id| (format!("{id}.txt").into(), String::new())).collect();
        for found in self.detections {
            let object = Object { truncated: -1.0, occluded: -1, ..Object::new(found.class, found.bounds) };
            let line = KittiLine { name: &self.classes[found.class], object, score: Some(found.score) };
            files[found.sample].1 += &format!("{line}\n");
        }
        Ok(files)
    }
}

/// The names made safe for paths and lines. These forms cannot tell two of one name apart.
fn distinct_names<'a>(names: impl Iterator<Item = &'a String>, what: &str) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let check = |name: String| match seen.insert(name.clone()) {
        true => Ok(name),
        false => {
            Err(Error::Invalid(format!("two {what} are called {}; COCO's form can hold both", quoted(&name))))
        }
    };
    names.map(|name| safe_name(name)).map(check).collect()
}
