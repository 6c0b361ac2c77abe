//! What the formats with a label file per image share: pairing, and splits from lists or directories.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;

use super::draft::{Draft, report_unlisted};
use super::entry::Entry;
use super::flag_lists::read_flag_lists;
use super::split_lists::{SplitList, split_by_lists, split_lists};
use super::tree::{Tree, holds_masks};
use crate::drawing_tag::is_drawing;
use crate::error::Result;
use crate::files::{parent_directory, stem};
use crate::problem::ProblemKind;
use crate::sample::ImageSource;

/// Reads each of `labels` with `parse`, which finds the image with the file's stem already paired.
pub(super) fn read(
    tree: &Tree,
    labels: &[&Path],
    parse: impl Fn(&Path, &mut Entry) -> Result<()> + Sync,
) -> Draft {
    let read_one = |&label: &&Path| {
        let mut entry = Entry::new(stem(label), Some(label));
        entry.set_image(tree.image_for(label, &stem(label)));
        if let Err(error) = parse(label, &mut entry) {
            entry.problems.push(error.into_problem(ProblemKind::BadLabel, label));
        }
        entry
    };
    let mut entries: Vec<_> = labels.par_iter().map(read_one).collect();
    unpair_claimed_images(&mut entries);
    merge_repeats(&mut entries);
    read_flag_lists(&mut entries);
    let mut lists = split_lists(tree);
    // Scripts that convert a set leave lists of their own beside `ImageSets`.
    if lists.iter().any(SplitList::is_in_image_sets) {
        lists.retain(SplitList::is_in_image_sets);
    }
    let mut draft = Draft::default();
    let (unlabelled, separate) = unlabelled_images(tree, &entries);
    entries.extend(unlabelled.into_iter().map(background));
    draft.problems.extend(report_unlisted(&separate, "in a directory with no labelled image"));
    if lists.is_empty() {
        for entry in entries {
            let in_directory = |path: &Path| tree.split_of(path);
            let by_label = entry.sample.label_file.as_deref().and_then(in_directory);
            draft.add(by_label.or_else(|| in_directory(entry.sample.picture.path())), entry);
        }
    } else {
        draft.entries = entries;
        split_by_lists(&mut draft, tree, &lists);
    }
    draft
}

/// A label whose image is gone may, by a stale name inside it, point to one that has a label of its own.
fn unpair_claimed_images(entries: &mut [Entry]) {
    let has_same_stem = |entry: &Entry| stem(entry.sample.picture.path()) == entry.sample.id;
    let owned: HashSet<_> = entries
        .iter()
        .filter(|entry| has_same_stem(entry))
        .map(|entry| entry.sample.picture.clone())
        .collect();
    for entry in
        entries.iter_mut().filter(|entry| !has_same_stem(entry) && owned.contains(&entry.sample.picture))
    {
        entry.sample.picture = ImageSource::Missing(entry.sample.id.clone().into());
    }
}

/// Keeps one entry for each image. Two that differ are an error.
pub(super) fn merge_repeats(entries: &mut Vec<Entry>) {
    let mut first_with = HashMap::new();
    let mut kept: Vec<Entry> = Vec::with_capacity(entries.len());
    for mut entry in entries.drain(..) {
        let index = *first_with.entry(entry.sample.picture.clone()).or_insert(kept.len());
        if index == kept.len() || !entry.sample.has_image() {
            kept.push(entry);
            continue;
        }
        let boxes =
            |entry: &Entry| entry.sample.objects.iter().map(|object| object.bounds).collect::<Vec<_>>();
        let first = &mut kept[index];
        if first.names != entry.names || boxes(first) != boxes(&entry) {
            let (other, image) = (entry.sample.label_file.unwrap_or_default(), entry.sample.picture.path());
            let message =
                format!("{} gives {} other labels; remove one of the two", other.display(), image.display());
            first.report(ProblemKind::Ambiguous, first.line, message);
        }
        first.problems.append(&mut entry.problems);
    }
    *entries = kept;
}

/// The images with no label: those that belong to the set, and those in directories apart from it.
fn unlabelled_images<'a>(tree: &'a Tree, entries: &[Entry]) -> (Vec<&'a Path>, Vec<&'a Path>) {
    let paired = entries.iter().filter(|entry| entry.sample.has_image());
    let labelled: HashSet<_> = paired.map(|entry| entry.sample.picture.path()).collect();
    let directories: HashSet<_> = labelled.iter().map(|image| parent_directory(image)).collect();
    let splits: HashSet<_> =
        directories.iter().map(|directory| tree.split_of(&directory.join("_"))).collect();
    // A training directory that has lost all its labels is taken in, to be reported as that.
    let has_only_held_out =
        !splits.is_empty() && splits.iter().all(|split| matches!(split, Some("val" | "test")));
    let is_lost = |image: &Path| has_only_held_out && tree.split_of(image) == Some("train");
    let images = tree.images.iter().map(AsRef::<Path>::as_ref);
    images
        .filter(|image| !labelled.contains(image) && !tree.directories(image).into_iter().any(holds_masks))
        .filter(|image| !is_drawing(image))
        .partition(|image| directories.contains(parent_directory(image)) || is_lost(image))
}

/// The entry for an image with no label file.
pub(super) fn background(image: &Path) -> Entry {
    let mut entry = Entry::new(stem(image), None);
    entry.sample.picture = ImageSource::File(image.to_owned());
    entry.report(ProblemKind::MissingLabel, None, "no label file; the image is taken as background");
    entry
}
