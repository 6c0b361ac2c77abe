//! The images of a run.

use std::collections::{BTreeMap, HashSet};

use foveate_data::{Band, Dataset, Problem, ProblemKind, Sample, SplitSettings, TrainingSplits};
use foveate_eval::Protocol;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::model::data_record::{DataRecord, Digests};

/// Images that are known to decode, with their classes.
pub(super) struct TrainingData {
    pub classes: Vec<String>,
    pub train: Vec<Sample>,
    /// Empty if validation is off, or if every label is a draft.
    pub val: Vec<Sample>,
    pub is_held_out: bool,
    pub band: Band,
    pub problems: Vec<Problem>,
    /// What to validate by, unless the settings say.
    pub protocol: Protocol,
    pub hashes: SampleHashes,
    record: DataRecord,
}

/// How datasets are joined and split. A run keeps the rules that it began with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SplitRules {
    /// Those of release 0.1.0: see [`Dataset::join_legacy`]. Drafts and repeated images are validated on.
    Legacy,
    Current,
}

/// A hash of each sample's image and labels, in order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SampleHashes {
    train: Digests,
    val: Digests,
}

impl SampleHashes {
    /// How many of `original` these lack. `None` if they differ in another way, or if over half of a split is gone.
    pub fn count_deleted_from(&self, original: &Self) -> Option<usize> {
        let count = |Digests(present): &Digests, Digests(original): &Digests| {
            let mut remaining = original.iter();
            let is_subsequence = present.iter().all(|hash| remaining.any(|other| other == hash));
            (is_subsequence && 2 * present.len() >= original.len()).then(|| original.len() - present.len())
        };
        Some(count(&self.train, &original.train)? + count(&self.val, &original.val)?)
    }
}

impl Settings {
    /// The datasets, joined, and with the class rules applied.
    pub fn open_data(&self) -> Result<Dataset> {
        let mut data = self.join_data(SplitRules::Current)?;
        data.apply_class_rules(&self.classes)?;
        Ok(data)
    }

    fn join_data(&self, rules: SplitRules) -> Result<Dataset> {
        let mut sets = self.data.iter().map(Dataset::open).collect::<Result<Vec<_>, _>>()?;
        if rules == SplitRules::Legacy {
            let samples =
                sets.iter_mut().flat_map(|set| &mut set.splits).flat_map(|split| &mut split.samples);
            samples.for_each(|sample| sample.is_draft = false);
        }
        Ok(match rules {
            _ if sets.len() == 1 => sets.remove(0),
            SplitRules::Legacy => Dataset::join_legacy(sets)?,
            SplitRules::Current => Dataset::join(sets)?,
        })
    }
}

impl TrainingData {
    /// Reads the data, and chooses any images to hold out.
    pub fn open(settings: &Settings, rules: SplitRules) -> Result<Self> {
        Self::open_with(settings, rules, Dataset::training_splits)
    }

    /// Reads the data, and holds out the samples that `recorded` did. No random number is drawn.
    pub fn restore(settings: &Settings, rules: SplitRules, recorded: &SampleHashes) -> Result<Self> {
        let trained: HashSet<_> = recorded.train.0.iter().collect();
        let held_out: HashSet<_> = recorded.val.0.iter().filter(|hash| !trained.contains(hash)).collect();
        let was_held_out =
            |sample: &Sample| hash_sample(sample).is_ok_and(|(_, hash)| held_out.contains(&hash));
        Self::open_with(settings, rules, |data, split| data.restore_training_splits(split, was_held_out))
    }

    fn open_with(
        settings: &Settings,
        rules: SplitRules,
        split_data: impl FnOnce(&Dataset, &SplitSettings) -> foveate_data::Result<TrainingSplits>,
    ) -> Result<Self> {
        let mut data = settings.join_data(rules)?;
        let renamed: BTreeMap<_, _> = data.resolve_class_rules(&settings.classes)?.rename;
        data.apply_class_rules(&settings.classes)?;
        let (is_validated, mut split) = (settings.validation.enabled, settings.split.clone());
        if !is_validated {
            // Naming the training split twice holds nothing out.
            let default = ["train", "trainval", "all"].into_iter().find(|name| data.split(name).is_ok());
            let name =
                split.train.or(default.map(String::from)).unwrap_or(data.default_split()?.name.clone());
            split = SplitSettings { train: Some(name.clone()), val: Some(name), ..SplitSettings::default() };
        }
        let TrainingSplits { train, mut val, is_held_out, band, mut problems } = split_data(&data, &split)?;
        if !is_validated {
            val.samples.clear();
            problems.retain(|problem| problem.kind != ProblemKind::Leak);
        } else if val.name == "test" {
            return Err(Error::invalid("the test split cannot pick the best epoch; validate on another"));
        }
        if rules == SplitRules::Current {
            // Passing a dataset several times weights it in training only.
            let mut seen = HashSet::new();
            val.samples.retain(|sample| {
                seen.insert((sample.picture.clone(), sample.label_file.clone(), sample.id.clone()))
            });
        }
        let protocol = match Protocol::for_dataset(&data) {
            // KITTI's own protocol knows only three classes.
            Protocol::Kitti => Protocol::Voc12,
            protocol => protocol,
        };
        let hash_all =
            |samples: &[Sample]| samples.par_iter().map(hash_sample).collect::<Result<(Vec<_>, Vec<_>)>>();
        let ((trained, train_hashes), (held_out, val_hashes)) =
            (hash_all(&train.samples)?, hash_all(&val.samples)?);
        Ok(Self {
            classes: data.classes,
            train: train.samples,
            val: val.samples,
            is_held_out,
            band,
            problems,
            protocol,
            hashes: SampleHashes { train: Digests(train_hashes), val: Digests(val_hashes) },
            record: DataRecord {
                trained: trained.into_iter().collect(),
                held_out: held_out.into_iter().collect(),
                renamed,
            },
        })
    }

    /// A hash of the classes, and of every image's bytes and labels, in order. Paths are no part of it.
    pub fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        self.classes.iter().for_each(|name| hash.update(&xxh3_64(name.as_bytes()).to_le_bytes()));
        for Digests(hashes) in [&self.hashes.train, &self.hashes.val] {
            hash.update(&(hashes.len() as u64).to_le_bytes());
            hashes.iter().for_each(|own| hash.update(&own.to_le_bytes()));
        }
        format!("{:032x}", hash.digest128())
    }

    pub fn to_record(&self) -> DataRecord {
        self.record.clone()
    }
}

/// The [hash of the image](crate::model::data_record::hash_image), and that of the image and its labels.
fn hash_sample(sample: &Sample) -> Result<(u64, u64)> {
    let mut hash = Xxh3::new();
    hash.update(&sample.picture.read()?);
    let image_hash = hash.digest();
    let objects = sample
        .objects
        .iter()
        .map(|object| ([object.class as u64, object.difficult.into(), object.crowd.into()], object.bounds));
    let regions =
        sample.regions.iter().map(|region| ([u64::MAX, region.is_dont_care().into(), 0], region.bounds));
    for (facts, bounds) in objects.chain(regions) {
        let words = facts.into_iter().chain(bounds.to_array().map(f64::to_bits));
        words.for_each(|word| hash.update(&word.to_le_bytes()));
    }
    Ok((image_hash, hash.digest()))
}
