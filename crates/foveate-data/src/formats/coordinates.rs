//! Deciding which coordinate system a label file uses: the stored or the upright image, pixels or fractions.

use std::collections::{HashMap, HashSet};

use super::entry::Entry;
use crate::boxes::BoundingBox;
use crate::problem::ProblemKind;

/// Rounding makes a box exceed its image by up to this many pixels.
const OVERSHOOT_TOLERANCE: f64 = 1.0;

/// Applies the EXIF orientation to the boxes of label files that describe the images as stored.
///
/// Tools that show an image upright may still state its stored size, so the boxes decide, once for each file.
pub(super) fn orient_boxes(entries: &mut [Entry]) {
    // For each label file, how many images' boxes fit only the stored size, and how many only the upright one.
    let mut votes = HashMap::<_, (usize, usize)>::new();
    for entry in entries.iter() {
        let Some(header) = entry.stored_header else { continue };
        let [stored, upright] =
            [header.stored_size, header.upright_size()].map(|size| measure_overshoot(entry, size));
        let (stored_votes, upright_votes) = votes.entry(entry.sample.label_file.clone()).or_default();
        *stored_votes += usize::from(upright > stored);
        *upright_votes += usize::from(stored > upright);
    }
    for entry in entries {
        let Some(header) = entry.stored_header else { continue };
        let (stored_votes, upright_votes) = votes[&entry.sample.label_file];
        if upright_votes == 0 || stored_votes > upright_votes {
            entry.move_boxes(|bounds| header.turn_upright(bounds));
            if !entry.sample.objects.is_empty() {
                let message = "the labels are for the image as stored; they are turned upright with it";
                entry.report(ProblemKind::TurnedLabels, entry.line, message);
            }
        }
    }
}

fn measure_overshoot(entry: &Entry, (width, height): (u32, u32)) -> f64 {
    let overshoot =
        |bounds: BoundingBox<f64>| (bounds.x2 - f64::from(width)).max(bounds.y2 - f64::from(height));
    entry.sample.objects.iter().map(|object| overshoot(object.bounds)).fold(OVERSHOOT_TOLERANCE, f64::max)
}

/// Reports an error for each label file of a pixel format whose coordinates are fractions of the image size.
pub(super) fn report_fractions(entries: &mut [Entry]) {
    let box_count = |entry: &Entry| entry.sample.objects.len();
    let fraction_count: usize = entries.iter().filter(|entry| has_fractions(entry)).map(box_count).sum();
    // One such box among others is a stray click.
    if fraction_count == 1 && entries.iter().map(box_count).sum::<usize>() > 1 {
        return;
    }
    let mut reported = HashSet::new();
    for entry in entries.iter_mut().filter(|entry| has_fractions(entry)) {
        if reported.insert(entry.sample.label_file.clone()) {
            let message = "the box coordinates are fractions from 0 to 1, but this format takes pixels; \
                           multiply them by the image's width and height";
            entry.report(ProblemKind::BadLabel, entry.sample.objects[0].line, message);
        }
    }
}

fn has_fractions(entry: &Entry) -> bool {
    // A centre plus a size, written where COCO expects a corner and a size, reaches 1.5.
    const MAX_EDGE: f64 = 1.5;
    let edges = || entry.sample.objects.iter().flat_map(|object| object.bounds.to_array());
    !entry.is_relative
        && edges().all(|edge| edge.abs() <= MAX_EDGE)
        && edges().any(|edge| edge.fract() != 0.0)
}
