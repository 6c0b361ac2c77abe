//! Saving a model's detections as pseudo-labels.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use foveate_data::{Dataset, Format, ImageSource, Object, Sample, Split, files, limits, write_atomic};
use rayon::prelude::*;

use crate::detection::{Detection, Found};
use crate::error::Result;

const NOTICE_FILE: &str = "README.md";
const NOTICE: &str = "# Model-labelled drafts\n\n\
    A Foveate model drew these boxes. Correct them before you train or score on them: a missed object \
    counts as background, and a picture in which the model found nothing has no boxes.\n";

/// A model's detections as a dataset, for a person to correct in a labelling tool.
#[derive(Debug, Clone)]
pub struct Drafts {
    directory: PathBuf,
    format: Format,
    classes: Vec<String>,
    samples: Vec<Sample>,
    seen: HashSet<PathBuf>,
}

impl Drafts {
    /// Drafts of a model with these classes. Fails at once unless `directory` is new or empty.
    pub fn new(directory: impl Into<PathBuf>, format: Format, classes: &[String]) -> Result<Self> {
        let directory = directory.into();
        files::require_unused(&directory)?;
        Ok(Self { directory, format, classes: classes.to_vec(), samples: Vec::new(), seen: HashSet::new() })
    }

    /// Adds an image file with what was found in it, which may be nothing. A file is taken once.
    pub fn add(&mut self, image: &Path, found: &Found) {
        if !self.seen.insert(image.canonicalize().unwrap_or_else(|_| image.to_owned())) {
            return;
        }
        let object = |found: &Detection| {
            let hundredths = found.bounds.to_f64().to_array().map(|edge| (edge * 100.0).round() / 100.0);
            Object::new(found.class, hundredths.into())
        };
        self.samples.push(Sample {
            id: files::stem(image),
            picture: ImageSource::File(image.to_owned()),
            width: found.size[0],
            height: found.size[1],
            objects: found.detections.iter().map(object).collect(),
            is_draft: true,
            ..Sample::default()
        });
    }

    /// The numbers of images and of boxes so far.
    pub fn counts(&self) -> (usize, usize) {
        (self.samples.len(), self.samples.iter().map(|sample| sample.objects.len()).sum())
    }

    /// Writes the labels and copies of the images, as [`Dataset::write`] does, and a `README.md` which says
    /// that they are model-labelled. They read back with [`Sample::is_draft`] set, until they are edited.
    ///
    /// Returns a line for each thing that the format cannot hold.
    pub fn write(self) -> Result<Vec<String>> {
        let Self { directory, format, classes, samples, .. } = self;
        let splits = vec![Split::new("all", samples)];
        let data =
            Dataset { root: directory, format, classes, splits, problems: Vec::new(), is_voc2007: false };
        let losses = data.write(&data.root, format)?;
        write_atomic(data.root.join(NOTICE_FILE), NOTICE)?;
        Ok(losses)
    }

    /// Removes from `images` the copies that [`Drafts::write`] made of others among them.
    pub fn remove_copies(images: &mut Vec<PathBuf>) {
        let mut has_notice = HashMap::new();
        let read_notice = |directory: &&Path| {
            files::read(&directory.join(NOTICE_FILE), limits::LABEL_BYTES)
                .is_ok_and(|text| text == NOTICE.as_bytes())
        };
        // The deepest layout is YOLO's `images/all/a.jpg`.
        let (in_drafts, originals): (Vec<_>, Vec<_>) = images.iter().partition(|image| {
            image
                .ancestors()
                .skip(1)
                .take(3)
                .any(|directory| *has_notice.entry(directory).or_insert_with_key(read_notice))
        });
        if in_drafts.is_empty() {
            return;
        }
        let hasher = RandomState::new();
        let compute_digest =
            |image: &Path| Some(hasher.hash_one(files::read(image, limits::IMAGE_BYTES).ok()?));
        let digests: HashSet<_> = originals.par_iter().filter_map(|image| compute_digest(image)).collect();
        let is_copy =
            |image: &&PathBuf| compute_digest(image).is_some_and(|digest| digests.contains(&digest));
        let copies: HashSet<_> = in_drafts.into_par_iter().filter(is_copy).cloned().collect();
        images.retain(|image| !copies.contains(image));
    }
}
