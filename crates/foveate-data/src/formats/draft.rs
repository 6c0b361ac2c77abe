//! What a reader found, and the steps from there to a dataset: sizes, rotation, classes and box checks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;

use super::entry::Entry;
use super::{coordinates, pseudo_labels};
use crate::dataset::{Dataset, Split};
use crate::error::{Error, Result};
use crate::files::parent_directory;
use crate::format::Format;
use crate::limits;
use crate::problem::{Problem, ProblemKind, Severity};

/// The splits in the order that they are shown.
const SPLITS: [&str; 5] = ["train", "val", "trainval", "test", "all"];

#[derive(Default)]
pub(super) struct Draft {
    /// The classes that the set declares, in its order.
    pub classes: Vec<String>,
    pub entries: Vec<Entry>,
    /// Indices into `entries`. An entry in no split is left out.
    pub splits: HashMap<&'static str, Vec<usize>>,
    pub category_ids: HashMap<&'static str, BTreeMap<i64, String>>,
    pub problems: Vec<Problem>,
    pub is_voc2007: bool,
}

impl Draft {
    /// The value, or else `None` with its error recorded against the label file at `path`.
    pub fn or_report<T>(&mut self, path: &Path, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.problems.push(error.into_problem(ProblemKind::BadLabel, path))).ok()
    }

    /// Adds an entry to a split, or to `all`.
    pub fn add(&mut self, split: Option<&'static str>, entry: Entry) {
        self.splits.entry(split.unwrap_or("all")).or_default().push(self.entries.len());
        self.entries.push(entry);
    }

    pub fn finish(mut self, root: &Path, format: Format) -> Result<Dataset> {
        // Images outside every split's directory are what is left to train on.
        if self.splits.len() > 1
            && let Some(rest) = self.splits.remove("all")
        {
            self.splits.entry("train").or_default().extend(rest);
        }
        let mut uses = vec![0_usize; self.entries.len()];
        self.splits.values().flatten().for_each(|&index| uses[index] += 1);
        for (entry, _) in self.entries.iter_mut().zip(&uses).filter(|(_, uses)| **uses == 0) {
            *entry = Entry::default();
        }
        let classes = self.all_classes(root)?;
        let index: HashMap<_, _> = classes.iter().zip(0..).collect();
        coordinates::report_fractions(&mut self.entries);
        self.entries
            .par_iter_mut()
            .zip(&uses)
            .filter(|(_, uses)| **uses > 0)
            .for_each(|(entry, _)| entry.resolve_size());
        coordinates::orient_boxes(&mut self.entries);
        self.entries.par_iter_mut().for_each(|entry| {
            for (object, name) in entry.sample.objects.iter_mut().zip(&entry.names) {
                object.class = index[name];
            }
            entry.sample.is_draft = pseudo_labels::is_unedited(&entry.sample, &classes);
            if entry.has_pixel_boxes() {
                entry.check_boxes();
            }
            entry.names = Vec::new();
        });

        let mut problems = self.problems;
        for entry in &mut self.entries {
            let image = entry.sample.picture.path();
            problems.extend(
                entry
                    .problems
                    .drain(..)
                    .map(|problem| Problem { picture: Some(image.to_owned()), ..problem }),
            );
        }
        let mut splits = Vec::new();
        for name in SPLITS {
            let Some(mut members) = self.splits.remove(name) else { continue };
            members.retain(|&index| self.entries[index].has_pixel_boxes());
            let samples = members.into_iter().map(|index| {
                uses[index] -= 1;
                let sample = &mut self.entries[index].sample;
                if uses[index] == 0 { std::mem::take(sample) } else { sample.clone() }
            });
            let category_ids = self.category_ids.remove(name).unwrap_or_default();
            splits.push(Split { name: name.into(), samples: samples.collect(), category_ids });
        }
        let mut data =
            Dataset { root: root.to_owned(), format, classes, splits, problems, is_voc2007: self.is_voc2007 };
        report_unlabelled_training(&mut data);
        report_unpaired_labels(&mut data);
        data.report_similar_classes();
        data.report_untrained_classes();
        Ok(data)
    }

    /// The declared classes, then any others that boxes name, sorted.
    fn all_classes(&self, root: &Path) -> Result<Vec<String>> {
        let named: BTreeSet<_> = self.entries.iter().flat_map(|entry| &entry.names).collect();
        let mut seen = HashSet::new();
        let classes: Vec<_> =
            self.classes.iter().chain(named).filter(|name| seen.insert(*name)).cloned().collect();
        if classes.len() > limits::CLASSES {
            return Err(Error::file(
                root,
                format!("{} classes, over the limit of {}", classes.len(), limits::CLASSES),
            ));
        }
        Ok(classes)
    }
}

/// YOLO labels are dropped without their images, which may leave nothing.
fn report_unpaired_labels(data: &mut Dataset) {
    let has_labels =
        data.splits.iter().flat_map(|split| &split.samples).any(|sample| sample.label_file.is_some());
    if !has_labels
        && !data.problems.iter().any(|problem| problem.kind.stops_work())
        && let Some(problem) = data.describe_unpaired_labels(ProblemKind::BadLabel)
    {
        data.problems.push(problem);
    }
}

impl Dataset {
    /// An error of `kind` which says that no label has an image, if there is a missing image to cite.
    pub(crate) fn describe_unpaired_labels(&self, kind: ProblemKind) -> Option<Problem> {
        let example = self.problems.iter().find(|problem| problem.kind == ProblemKind::MissingPicture)?;
        let message = format!("no label matches any image ({example})");
        Some(Problem { severity: Severity::Error, ..Problem::new(kind, &self.root, None, message) })
    }
}

fn report_unlabelled_training(data: &mut Dataset) {
    let first = data.split("train").ok().and_then(|split| {
        split.samples.first().filter(|_| split.samples.iter().all(|sample| sample.label_file.is_none()))
    });
    if let Some(sample) = first {
        let directory = parent_directory(sample.picture.path());
        let message = "no training image has a label file, beside it or in a directory of labels";
        data.problems.push(Problem::new(ProblemKind::BadLabel, directory, None, message));
    }
}

/// One problem for all the `files` that are left out for the same reason.
pub(super) fn report_unlisted(files: &[&Path], reason: &str) -> Option<Problem> {
    let message = format!("{reason}, and left out ({} such in all)", files.len());
    files.first().map(|first| Problem::new(ProblemKind::Unlisted, first, None, message))
}
