//! Choosing what to train on and what to validate on.

mod join;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::dataset::{Dataset, Split};
use crate::error::{Error, Result};
use crate::image_scan::ImageScan;
use crate::picture::Band;
use crate::problem::{Problem, ProblemKind};
use crate::sample::Sample;

/// Which images training learns from, and which it is validated on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SplitSettings {
    /// The split to train on; by default `train`, else `trainval`, else `all`.
    pub train: Option<String>,
    /// The split to validate on; by default `val`, and else a fraction that is held out of training.
    pub val: Option<String>,
    /// The fraction of images to hold out.
    pub val_share: f64,
    /// Pools the training and validation splits, and holds out a fraction anew.
    pub resplit: bool,
    /// Decides which images are held out.
    pub seed: u64,
}

impl Default for SplitSettings {
    fn default() -> Self {
        Self { train: None, val: None, val_share: 0.15, resplit: false, seed: 0 }
    }
}

impl SplitSettings {
    /// Li et al.'s split of KITTI: all labelled frames, in two random halves.
    pub fn halves(seed: u64) -> Self {
        Self { val_share: 0.5, resplit: true, seed, ..Self::default() }
    }
}

/// Images that are known to decode, in two parts.
#[derive(Clone, Debug)]
pub struct TrainingSplits {
    /// What to learn from.
    pub train: Split,
    /// What to validate on. It is empty only if every label is a [draft](Sample::is_draft).
    pub val: Split,
    /// Whether any of `val` was held out here, and is not from a split of the set's own.
    pub is_held_out: bool,
    /// The levels that the 16-bit images use, if those are a narrow band; else [`Band::FULL`].
    pub band: Band,
    /// The set's problems, with the images that do not decode and the leaks between the two parts.
    pub problems: Vec<Problem>,
}

impl Dataset {
    /// The images to train and validate on. Each is decoded once, and left out if that fails.
    ///
    /// A held-out part keeps copies, near-copies and neighbouring frames on one side, and takes no class's
    /// last image. `test` is never used unless it is named, or is all there is. Images with
    /// [draft labels](Sample::is_draft) are never validated on.
    pub fn training_splits(&self, settings: &SplitSettings) -> Result<TrainingSplits> {
        self.split_for_training(settings, |samples, scan, is_candidate| {
            choose_held_out(samples, scan, is_candidate, settings)
        })
    }

    /// Like [`training_splits`](Self::training_splits), but repeats an earlier choice: if images are to be held
    /// out, they are those for which `was_held_out` is true.
    pub fn restore_training_splits(
        &self,
        settings: &SplitSettings,
        was_held_out: impl Fn(&Sample) -> bool + Sync,
    ) -> Result<TrainingSplits> {
        self.split_for_training(settings, |samples, _, _| {
            (0..samples.len()).into_par_iter().filter(|&index| was_held_out(&samples[index])).collect()
        })
    }

    /// `select` gives the indices of the training samples to hold out, given a test for those that need validation.
    fn split_for_training(
        &self,
        settings: &SplitSettings,
        select: impl FnOnce(&[Sample], &ImageScan, &dyn Fn(&Sample) -> bool) -> HashSet<usize>,
    ) -> Result<TrainingSplits> {
        if !(settings.val_share > 0.0 && settings.val_share < 1.0) {
            return Err(Error::Invalid(format!(
                "val_share is {}; it must lie between 0 and 1",
                settings.val_share
            )));
        }
        let (mut train, mut val) = self.chosen_splits(settings)?;
        let everything = self.splits.iter().filter(|split| {
            split.name == train.name || val.as_ref().is_some_and(|val| val.name == split.name)
        });
        let scan = ImageScan::of(everything.flat_map(|split| &split.samples));
        for split in [&mut train].into_iter().chain(&mut val) {
            split.samples.retain(|sample| scan.decodes(sample));
        }
        if settings.resplit
            && let Some(val) = val.take()
        {
            let trained: HashSet<_> = train.samples.iter().map(|sample| sample.picture.clone()).collect();
            train.samples.extend(val.samples.into_iter().filter(|sample| !trained.contains(&sample.picture)));
        }
        val.iter_mut().for_each(|val| val.samples.retain(|sample| !sample.is_draft));
        let val = val.filter(|val| !val.samples.is_empty());
        let has_own_val = val.is_some();
        let mut val = val.unwrap_or_else(|| Split {
            category_ids: train.category_ids.clone(),
            ..Split::new("val", Vec::new())
        });
        let unvalidated = self.split(UNVALIDATED_SPLIT).ok().filter(|_| settings.val.is_none());
        let unvalidated: HashSet<_> =
            unvalidated.iter().flat_map(|split| &split.samples).map(|sample| &sample.picture).collect();
        let mut is_held_out = !has_own_val;
        if !has_own_val || !unvalidated.is_empty() {
            let chosen = select(&train.samples, &scan, &|sample| {
                !has_own_val || unvalidated.contains(&sample.picture)
            });
            is_held_out |= !chosen.is_empty();
            for (index, sample) in std::mem::take(&mut train.samples).into_iter().enumerate() {
                if chosen.contains(&index) { &mut val.samples } else { &mut train.samples }.push(sample);
            }
        }
        if val.samples.is_empty() {
            // Too few images to spare one.
            val.samples.extend(train.samples.iter().filter(|sample| !sample.is_draft).cloned());
        } else if !has_own_val || val.name != train.name {
            // Pseudo-labels of a validation image would leak it into training.
            let validated: HashSet<_> = val.samples.iter().map(|sample| scan.exact_group(sample)).collect();
            train.samples.retain(|sample| !sample.is_draft || !validated.contains(&scan.exact_group(sample)));
        }
        let untrained = self.untrained_classes(&train);
        if untrained.len() == self.classes.len() {
            return Err(Error::file(&self.root, format!("the split {} has no box to train on", train.name)));
        }
        let is_current =
            |problem: &&Problem| !matches!(problem.kind, ProblemKind::UntrainedClass | ProblemKind::Leak);
        let mut problems: Vec<_> =
            self.problems.iter().filter(is_current).chain(&scan.problems).cloned().collect();
        problems.extend(untrained.into_iter().chain(scan.leaks(&train, &val)));
        Ok(TrainingSplits { train, val, is_held_out, band: scan.band(), problems })
    }

    fn chosen_splits(&self, settings: &SplitSettings) -> Result<(Split, Option<Split>)> {
        let default_train =
            || ["train", "trainval", "all", "val"].iter().find_map(|name| self.split(name).ok());
        let mut train = match &settings.train {
            Some(name) => self.split(name)?,
            None => default_train().map_or_else(|| self.default_split(), Ok)?,
        }
        .clone();
        let val = match &settings.val {
            Some(name) => Some(self.split(name)?),
            // Someone who asks for `trainval` means to learn from `val` too.
            None if train.name == "val" || train.name == "trainval" && settings.train.is_some() => None,
            None => self.split("val").ok().filter(|val| val.has_ground_truth()),
        };
        let Some(val) = val else { return Ok((train, None)) };
        let held_out: HashSet<_> = val.samples.iter().map(|sample| &sample.picture).collect();
        let is_held_out = |sample: &Sample| held_out.contains(&sample.picture);
        if settings.val.is_none() && train.samples.iter().all(is_held_out) {
            // `val: images` beside `train: images` is how a data.yaml says that there is no split.
            return Ok((train, None));
        }
        if train.name == "trainval" && settings.train.is_none() {
            train.samples.retain(|sample| !is_held_out(sample));
        }
        Ok((train, Some(val.clone())))
    }
}

/// The indices of a fraction of the candidates among `samples`, with their copies. None has draft labels.
fn choose_held_out(
    samples: &[Sample],
    scan: &ImageScan,
    is_candidate: &dyn Fn(&Sample) -> bool,
    settings: &SplitSettings,
) -> HashSet<usize> {
    let grouped = |group: &dyn Fn(&Sample) -> Option<usize>| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, sample) in samples.iter().enumerate().filter(|(_, sample)| !sample.is_draft) {
            groups.entry(group(sample)).or_default().push(index);
        }
        let has_candidate = |group: &Vec<usize>| group.iter().any(|&index| is_candidate(&samples[index]));
        groups.into_values().filter(has_candidate).collect::<Vec<_>>()
    };
    let mut groups = grouped(&|sample| scan.group(sample));
    // Runs of release 0.1.0 store no split, and are resumed by repeating this shuffle. A golden test pins it.
    groups.shuffle(&mut ChaCha8Rng::seed_from_u64(settings.seed));
    let chosen = choose(samples, &groups, settings.val_share);
    if !chosen.is_empty() {
        return chosen;
    }
    // One unbroken video, say. Its end leaks least, and what does leak is reported.
    let mut groups = grouped(&|sample| scan.exact_group(sample));
    groups.reverse();
    choose(samples, &groups, settings.val_share)
}

/// About `fraction` of the grouped samples in whole groups, taken in order; none if no group with a box can be spared.
fn choose(samples: &[Sample], groups: &[Vec<usize>], fraction: f64) -> HashSet<usize> {
    let sample_count: usize = groups.iter().map(Vec::len).sum();
    let target_count = ((sample_count as f64 * fraction).round() as usize).max(1);
    let classes_in = |group: &Vec<usize>| -> BTreeSet<_> {
        group
            .iter()
            .flat_map(|&index| samples[index].training_labels().objects)
            .map(|object| object.class)
            .collect()
    };
    let classes: Vec<_> = groups.iter().map(classes_in).collect();
    let mut groups_left = BTreeMap::<_, usize>::new();
    classes.iter().flatten().for_each(|&class| *groups_left.entry(class).or_default() += 1);
    let (mut chosen, mut covered) = (HashSet::new(), BTreeSet::new());
    // First a group for each class, so that validation sees them all; then any that fit. If none does, the
    // limit rises to half the images.
    for (limit, new_classes_only) in [(target_count, true), (target_count, false), (sample_count / 2, true)] {
        let is_last_resort = limit > target_count;
        for (group, classes) in groups.iter().zip(&classes) {
            let fits = chosen.len() + group.len() <= limit && !chosen.contains(&group[0]);
            let is_needed =
                if is_last_resort { covered.is_empty() || chosen.len() * 2 < target_count } else { true };
            let is_useful =
                !new_classes_only || !classes.is_subset(&covered) || is_last_resort && !classes.is_empty();
            if fits && is_needed && is_useful && classes.iter().all(|class| groups_left[class] > 1) {
                classes.iter().for_each(|&class| *groups_left.entry(class).or_default() -= 1);
                chosen.extend(group);
                covered.extend(classes);
            }
        }
    }
    if covered.is_empty() { HashSet::new() } else { chosen }
}

/// The split of a joined dataset that repeats those training images whose own datasets need validation.
const UNVALIDATED_SPLIT: &str = "unvalidated";
