//! Keeping, merging and renaming classes, and unifying those of several datasets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::class_names::match_names;
use crate::dataset::{Dataset, Split};
use crate::error::{Error, Result};
use crate::problem::{Problem, ProblemKind};
use crate::sample::{Region, Sample};
use crate::text::quoted;

/// Changes to a set's classes, the same for every format. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClassRules {
    /// The new name of each class. Classes that end with the same name are merged.
    pub rename: BTreeMap<String, String>,
    /// The classes to keep, by their new names and in this order; all of them if it is empty.
    pub keep: Vec<String>,
}

impl ClassRules {
    /// The new name of each of `classes`.
    pub fn rename_classes(&self, classes: &[String]) -> Vec<String> {
        classes.iter().map(|name| self.rename.get(name).unwrap_or(name).clone()).collect()
    }
}

impl Dataset {
    /// `rules`, with each class that they name [spelled](match_names) as this dataset spells it.
    ///
    /// Fails if a rule names a class that the dataset lacks.
    pub fn resolve_class_rules(&self, rules: &ClassRules) -> Result<ClassRules> {
        let resolve = |name: &String, classes: &[String]| {
            let index = match_names(std::slice::from_ref(name), classes)[0].ok_or_else(|| {
                Error::file(
                    &self.root,
                    format!("no class {}; the set has {}", quoted(name), classes.join(", ")),
                )
            })?;
            Ok::<_, Error>(classes[index].clone())
        };
        let mut resolved = ClassRules::default();
        for (old, new) in &rules.rename {
            let class = resolve(old, &self.classes)?;
            // A rule in the dataset's own spelling takes precedence.
            let new = rules.rename.get(&class).unwrap_or(new);
            resolved.rename.insert(class, new.clone());
        }
        let renamed = resolved.rename_classes(&self.classes);
        resolved.keep = rules.keep.iter().map(|name| resolve(name, &renamed)).collect::<Result<_>>()?;
        Ok(resolved)
    }

    /// Renames, merges and drops classes. Objects of a dropped class become [`Region`]s: background for
    /// training, but still known to KITTI's protocol, which pardons a `Car` found on a `Van`.
    ///
    /// Fails if a rule names a class that the set lacks.
    pub fn apply_class_rules(&mut self, rules: &ClassRules) -> Result<()> {
        let rules = &self.resolve_class_rules(rules)?;
        let renamed = rules.rename_classes(&self.classes);
        let classes = distinct(if rules.keep.is_empty() { &renamed } else { &rules.keep });
        for name in self.splits.iter_mut().flat_map(|split| split.category_ids.values_mut()) {
            *name = rules.rename.get(name).unwrap_or(name).clone();
        }
        self.renumber(&renamed, classes);
        self.report_untrained_classes();
        self.report_similar_classes();
        Ok(())
    }

    /// Makes `classes` the set's classes, where `names` are what its present ones are to be called.
    pub(crate) fn renumber(&mut self, names: &[String], classes: Vec<String>) {
        let index: HashMap<_, _> = classes.iter().zip(0..).collect();
        let new_index: Vec<_> = names.iter().map(|name| index.get(name).copied()).collect();
        let mut renumbered = HashMap::<Arc<[usize]>, Arc<[usize]>>::new();
        for Sample { objects, regions, unlabelled_classes, .. } in
            self.splits.iter_mut().flat_map(|split| &mut split.samples)
        {
            // A class is labelled if any class that was merged into it is.
            let find_unlabelled = |old: &Arc<[usize]>| {
                let labelled = (0..names.len()).filter(|class| old.binary_search(class).is_err());
                let labelled: HashSet<_> = labelled.filter_map(|class| new_index[class]).collect();
                (0..classes.len()).filter(|class| !labelled.contains(class)).collect()
            };
            *unlabelled_classes =
                renumbered.entry(unlabelled_classes.clone()).or_insert_with_key(find_unlabelled).clone();
            objects.retain_mut(|object| {
                match new_index[object.class] {
                    Some(class) => object.class = class,
                    None => {
                        regions.push(Region { name: names[object.class].clone(), bounds: object.bounds });
                        return false;
                    }
                }
                true
            });
        }
        self.classes = classes;
    }

    /// Brings the problems up to date on the classes that have nothing to learn from.
    pub(crate) fn report_untrained_classes(&mut self) {
        self.problems.retain(|problem| problem.kind != ProblemKind::UntrainedClass);
        if let Some(split) = ["train", "trainval", "all"].iter().find_map(|name| self.split(name).ok()) {
            self.problems.extend(self.untrained_classes(split));
        }
    }

    pub(crate) fn untrained_classes(&self, split: &Split) -> Vec<Problem> {
        let objects = split.samples.iter().flat_map(|sample| sample.training_labels().objects);
        let trained: HashSet<_> = objects.map(|object| object.class).collect();
        let untrained = self.classes.iter().enumerate().filter(|(class, _)| !trained.contains(class));
        let message = |name| format!("the class {} has no box to train on", quoted(name));
        untrained
            .map(|(_, name)| Problem::new(ProblemKind::UntrainedClass, &self.root, None, message(name)))
            .collect()
    }
}

/// Gives every set the union of their classes. The first set that has a class decides its spelling.
pub(crate) fn unify_classes(sets: &mut [Dataset]) {
    let mut classes: Vec<String> = Vec::new();
    let add_classes = |set: &Dataset| -> Vec<String> {
        let matched = match_names(&set.classes, &classes).into_iter().zip(&set.classes);
        let names: Vec<_> =
            matched.map(|(index, name)| index.map_or(name, |index| &classes[index]).clone()).collect();
        classes = distinct(classes.iter().chain(&names));
        names
    };
    let names: Vec<_> = sets.iter().map(add_classes).collect();
    sets.iter_mut().zip(&names).for_each(|(set, names)| set.renumber(names, classes.clone()));
}

/// The names, without duplicates, in order of first occurrence.
pub(crate) fn distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    names.into_iter().filter(|name| seen.insert(*name)).cloned().collect()
}
