//! Joining datasets split by split.

use std::collections::HashSet;

use super::{SplitSettings, UNVALIDATED_SPLIT};
use crate::classes::{distinct, unify_classes};
use crate::dataset::{Dataset, Split};
use crate::error::{Error, Result};

/// What one dataset adds to the joined `train` and `val`.
struct Contribution {
    train: Option<Split>,
    val: Option<Split>,
    /// Whether the dataset declares a training split and no other, and so is meant to be trained on whole.
    is_train_only: bool,
}

impl Dataset {
    /// Joins datasets, such as VOC07 and VOC12: classes by name, and splits of the same name end to end.
    /// Each image records the [classes that its own dataset lacks](crate::Sample::unlabelled_classes).
    ///
    /// Each dataset adds to `train` and `val` what it would be trained and validated on alone. Where only some have
    /// a validation split, [`training_splits`](Self::training_splits) holds out a fraction of the others. It leaves
    /// whole a dataset that has only `train`, unless that has a class which no validated dataset labels.
    pub fn join(sets: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut sets: Vec<_> = sets.into_iter().collect();
        unify_classes(&mut sets);
        if sets.iter().flat_map(|set| &set.splits).all(|split| split.name == "all") {
            let all = concatenate("all", sets.iter().flat_map(|set| &set.splits));
            return Self::assemble(sets, Vec::from_iter(all));
        }
        let parts = sets.iter().map(Self::to_contribution).collect::<Result<Vec<_>>>()?;
        let val = concatenate("val", parts.iter().flat_map(|part| &part.val));
        let unvalidated = val.as_ref().and_then(|_| concatenate(UNVALIDATED_SPLIT, find_unvalidated(&parts)));
        let has_trainval = sets.iter().any(|set| set.split("trainval").is_ok());
        let trainval = sets.iter().zip(&parts).flat_map(|(set, part)| match set.split("trainval") {
            Ok(own) => vec![own],
            Err(_) => part.train.iter().chain(&part.val).collect(),
        });
        let splits = [
            concatenate("train", parts.iter().flat_map(|part| &part.train)),
            val,
            concatenate("trainval", trainval.filter(|_| has_trainval)),
            concatenate("test", sets.iter().filter_map(|set| set.split("test").ok())),
            unvalidated,
        ];
        Self::assemble(sets, splits.into_iter().flatten().collect())
    }

    /// Joins datasets as release 0.1.0 did, for the runs that it stored: classes by their exact names, and splits
    /// only by name.
    pub fn join_legacy(sets: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut sets: Vec<_> = sets.into_iter().collect();
        let classes = distinct(sets.iter().flat_map(|set| &set.classes));
        for set in &mut sets {
            set.renumber(&set.classes.clone(), classes.clone());
            let samples = set.splits.iter_mut().flat_map(|split| &mut split.samples);
            samples.for_each(|sample| sample.unlabelled_classes = [].into());
        }
        let has = |name: &&str| sets.iter().any(|set| set.split(name).is_ok());
        let mut names: Vec<_> = ["train", "val", "trainval", "test"].into_iter().filter(has).collect();
        match names[..] {
            [] => names.push("all"),
            [first, ..] if first != "train" && has(&"all") => names.insert(0, "train"),
            _ => {}
        }
        let join_split = |name| concatenate(name, sets.iter().flat_map(|set| set.find_legacy_parts(name)));
        let splits = names.into_iter().filter_map(join_split).collect();
        Self::assemble(sets, splits)
    }

    fn find_legacy_parts(&self, name: &str) -> Vec<&Split> {
        let choices: &[&[&str]] = match name {
            "train" if self.split("val").is_err() => &[&["train"], &["trainval"], &["all"]],
            "trainval" => &[&["trainval"], &["train", "val"], &["all"]],
            _ => &[&[name]],
        };
        let found = choices
            .iter()
            .map(|names| names.iter().filter_map(|name| self.split(name).ok()).collect::<Vec<_>>());
        found.into_iter().find(|parts| !parts.is_empty()).unwrap_or_default()
    }

    fn to_contribution(&self) -> Result<Contribution> {
        let (train, val) = self.chosen_splits(&SplitSettings::default())?;
        let is_train_only = self.splits.len() == 1 && train.name == "train";
        // Alone, a dataset with only `val` or `test` is trained on that. Beside others, those keep their roles.
        let (train, val) = match train.name.as_str() {
            "val" => (None, Some(train)),
            "test" => (None, None),
            _ => (Some(train), val),
        };
        Ok(Contribution { train, val, is_train_only })
    }

    fn assemble(mut sets: Vec<Self>, splits: Vec<Split>) -> Result<Self> {
        let problems = sets.iter_mut().flat_map(|set| std::mem::take(&mut set.problems)).collect();
        let first = sets.into_iter().next().ok_or_else(|| Error::Invalid("no dataset was given".into()))?;
        let mut joined = Self { splits, problems, ..first };
        joined.report_untrained_classes();
        Ok(joined)
    }
}

/// The training splits from which images are to be held out, because their datasets have no validation split.
fn find_unvalidated(parts: &[Contribution]) -> impl Iterator<Item = &Split> {
    let validated = parts
        .iter()
        .filter(|part| !part.is_train_only)
        .filter_map(|part| part.val.as_ref().or(part.train.as_ref()));
    let unlabelled: HashSet<_> =
        validated.flat_map(|split| &split.samples).map(|sample| &sample.unlabelled_classes).collect();
    let needs_validation = move |part: &&Contribution| {
        let mut objects =
            part.train.iter().flat_map(|split| &split.samples).flat_map(|sample| &sample.objects);
        let is_never_validated =
            |class: usize| unlabelled.iter().all(|own| own.binary_search(&class).is_ok());
        part.val.is_none() && (!part.is_train_only || objects.any(|object| is_never_validated(object.class)))
    };
    parts.iter().filter(needs_validation).flat_map(|part| &part.train)
}

/// The parts end to end, unless there are none. Only a single part keeps its category ids.
fn concatenate<'a>(name: &str, parts: impl Iterator<Item = &'a Split>) -> Option<Split> {
    match parts.collect::<Vec<_>>()[..] {
        [] => None,
        [only] => Some(Split { name: name.into(), ..only.clone() }),
        ref parts => {
            Some(Split::new(name, parts.iter().flat_map(|part| part.samples.iter().cloned()).collect()))
        }
    }
}
