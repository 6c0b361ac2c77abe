//! One pass over every image: whether it decodes, what it resembles, and which levels it uses.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use crate::copies::{Groups, PerceptualHash};
use crate::dataset::{Dataset, Split};
use crate::error::{Error, Result};
use crate::picture::{self, Band};
use crate::problem::{Problem, ProblemKind, Severity};
use crate::sample::{ImageSource, Sample};

/// Images are decoded side by side only while they have fewer pixels than this, to bound memory.
const LARGE_IMAGE: u64 = 50_000_000;

struct ScannedImage {
    digest: blake3::Hash,
    perceptual_hash: PerceptualHash,
    band: Option<Band>,
}

/// What decoding some samples' images showed.
pub(crate) struct ImageScan<'a> {
    /// For each image that decodes, an index into the other fields.
    index: HashMap<&'a ImageSource, usize>,
    scanned_images: Vec<ScannedImage>,
    /// The group of each image, with its near-copies.
    groups: Vec<usize>,
    /// The group of each image, with its exact copies only.
    exact_groups: Vec<usize>,
    /// The images that do not decode.
    pub problems: Vec<Problem>,
}

impl<'a> ImageScan<'a> {
    pub fn of(samples: impl Iterator<Item = &'a Sample>) -> Self {
        let mut seen = HashSet::new();
        let distinct = samples.filter(|sample| sample.has_image() && seen.insert(&sample.picture));
        let outcomes = map_samples(distinct, |sample| (&sample.picture, ScannedImage::at(&sample.picture)));

        let (mut sources, mut scanned_images, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for (source, outcome) in outcomes {
            match outcome {
                Ok(scanned) => {
                    sources.push(source);
                    scanned_images.push(scanned);
                }
                Err(error) => problems.push(error.into_problem(ProblemKind::BadPicture, source.path())),
            }
        }
        let mut joined = Groups::of_copies(scanned_images.iter().map(|scanned| scanned.digest));
        let exact_groups = (0..scanned_images.len()).map(|index| joined.find(index)).collect();
        let images: Vec<_> = sources
            .iter()
            .zip(&scanned_images)
            .map(|(source, scanned)| (source.path(), &scanned.perceptual_hash))
            .collect();
        joined.join_near_copies(&images);
        let groups = (0..scanned_images.len()).map(|index| joined.find(index)).collect();
        Self { index: sources.into_iter().zip(0..).collect(), scanned_images, groups, exact_groups, problems }
    }

    pub fn decodes(&self, sample: &Sample) -> bool {
        self.index.contains_key(&sample.picture)
    }

    /// A number that a sample shares with its copies and near-copies.
    pub fn group(&self, sample: &Sample) -> Option<usize> {
        self.index.get(&sample.picture).map(|&index| self.groups[index])
    }

    /// A number that a sample shares with its exact copies.
    pub fn exact_group(&self, sample: &Sample) -> Option<usize> {
        self.index.get(&sample.picture).map(|&index| self.exact_groups[index])
    }

    pub fn band(&self) -> Band {
        Band::for_set(self.scanned_images.iter().filter_map(|scanned| scanned.band))
    }

    pub fn get_perceptual_hash(&self, sample: &Sample) -> Option<&PerceptualHash> {
        self.index.get(&sample.picture).map(|&index| &self.scanned_images[index].perceptual_hash)
    }
}

/// Applies `decode` to the small images in parallel, then to the large ones in turn, and returns the results in
/// that order.
pub(crate) fn map_samples<'a, T: Send>(
    samples: impl Iterator<Item = &'a Sample>,
    decode: impl Fn(&'a Sample) -> T + Sync,
) -> Vec<T> {
    let (large, small): (Vec<_>, Vec<_>) =
        samples.partition(|sample| u64::from(sample.width) * u64::from(sample.height) > LARGE_IMAGE);
    let mut results: Vec<_> = small.into_par_iter().map(&decode).collect();
    results.extend(large.into_iter().map(decode));
    results
}

impl ScannedImage {
    fn at(source: &ImageSource) -> Result<Self> {
        let bytes = source.read()?;
        let image = picture::decode(&bytes).map_err(|cause| Error::file(source.path(), cause))?;
        Ok(Self {
            digest: blake3::hash(&bytes),
            perceptual_hash: PerceptualHash::of(&image),
            band: Band::used_by(&image),
        })
    }
}

impl Dataset {
    /// Decodes every image, and adds to the problems those that fail and the leaks from training into
    /// `val` and `test`. Opening a set reads only the images' headers.
    ///
    /// Returns the band of levels that training would stretch.
    pub fn check_images(&mut self) -> Band {
        let scan = ImageScan::of(self.splits.iter().flat_map(|split| &split.samples));
        let mut found = scan.problems.clone();
        for (held_out, trained) in [("val", &["train"][..]), ("test", &["trainval", "train"])] {
            let training = trained.iter().find_map(|name| self.split(name).ok());
            if let Some((training, held_out)) = training.zip(self.split(held_out).ok()) {
                found.extend(scan.leaks(training, held_out));
            }
        }
        let band = scan.band();
        // Result files can be scored without images, so only this check makes their absence an error.
        let has_images = self.splits.iter().flat_map(|split| &split.samples).any(Sample::has_image);
        if !has_images && self.problems.iter().all(|problem| problem.severity != Severity::Error) {
            found.extend(self.describe_unpaired_labels(ProblemKind::MissingPicture));
        }
        self.problems.extend(found);
        self.report_similar_classes();
        band
    }
}

impl Split {
    /// A digest of all that training sees of the split: each image's bytes and its labels, in order.
    /// Moving or renaming the set's directory leaves it as it is.
    pub fn fingerprint(&self, classes: &[String]) -> Result<String> {
        let digest_of = |sample: &Sample| {
            let mut hasher = blake3::Hasher::new();
            hasher.update(blake3::hash(&sample.picture.read()?).as_bytes());
            let labels = sample.training_labels();
            let objects = labels
                .objects
                .iter()
                .map(|object| (object.class as u64 * 2 + u64::from(object.difficult), object.bounds));
            for (tag, bounds) in objects.chain(labels.ignored.iter().map(|&bounds| (u64::MAX, bounds))) {
                hasher
                    .update(&tag.to_le_bytes())
                    .update(bounds.to_array().map(f32::to_le_bytes).as_flattened());
            }
            Ok(hasher.finalize())
        };
        let digests = self.samples.par_iter().map(digest_of).collect::<Result<Vec<_>>>()?;
        let mut hasher = blake3::Hasher::new();
        for digest in classes.iter().map(|name| blake3::hash(name.as_bytes())).chain(digests) {
            hasher.update(digest.as_bytes());
        }
        Ok(hasher.finalize().to_string())
    }
}
