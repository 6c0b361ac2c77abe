//! The error decomposition of Bolya et al., "TIDE" (2020), at an IoU of 0.5.

use std::collections::{HashMap, HashSet};

use foveate_data::Sample;
use serde::Serialize;

use crate::detection::{Detection, counts_as_object};
use crate::matching::{ClassMatches, Match, ObjectIndex};
use crate::precision_recall::{MatchResult, average_precision, curve};
use crate::scores::mean;
use crate::voc::MIN_IOU;

/// A detection that overlaps no object by this much is on background.
pub(crate) const BACKGROUND_IOU: f64 = 0.1;

/// One kind of error, and what it costs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ErrorKind {
    /// `class`, `location`, `both`, `duplicate`, `background` or `missed`.
    pub name: &'static str,
    /// The kind in a phrase.
    pub meaning: &'static str,
    /// How many there are, among detections of any score.
    pub count: u64,
    /// How much AP50 would rise if they were all put right.
    pub cost: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Class,
    Location,
    Both,
    Duplicate,
    Background,
    Missed,
}

const KINDS: [(Kind, &str, &str); 6] = [
    (Kind::Class, "class", "the right place, but the wrong class"),
    (Kind::Location, "location", "the right class, but a loose box"),
    (Kind::Both, "both", "the wrong class and a loose box"),
    (Kind::Duplicate, "duplicate", "a second box on an object that was found"),
    (Kind::Background, "background", "a box where nothing is labelled"),
    (Kind::Missed, "missed", "an object with no box near it"),
];

/// The index of a sample, and of one of its objects.
type ObjectId = (usize, usize);

/// The kind of a false positive, and the object that it would match if its class or its location were corrected.
fn classify(detection: &Detection, objects: &ObjectIndex) -> (Kind, Option<usize>) {
    let best_match = |is_same_class: bool| {
        let near = objects.find_intersecting(detection.bounds);
        near.filter(|(.., object)| (object.class == detection.class) == is_same_class)
            .map(|(_, index, object)| (object.bounds.iou(&detection.bounds), Some(index)))
            .max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)))
            .unwrap_or_default()
    };
    let ((same_iou, same_object), (other_iou, other_object)) = (best_match(true), best_match(false));
    if (BACKGROUND_IOU..=MIN_IOU).contains(&same_iou) {
        (Kind::Location, same_object)
    } else if other_iou >= MIN_IOU {
        (Kind::Class, other_object)
    } else if same_iou > MIN_IOU {
        (Kind::Duplicate, None)
    } else if other_iou <= BACKGROUND_IOU {
        (Kind::Background, None)
    } else {
        (Kind::Both, None)
    }
}

/// Counts each kind of error, and measures the AP50 that correcting it alone would gain.
pub(crate) fn attribute_errors(
    samples: &[Sample],
    detections: &[Detection],
    classes: &[ClassMatches],
) -> Vec<ErrorKind> {
    let all_matches = || classes.iter().flat_map(|class| &class.matches);
    let found: HashSet<ObjectId> = all_matches().filter_map(|own| Some((own.sample, own.object?))).collect();
    let indices: Vec<_> = samples.iter().map(|sample| ObjectIndex::new(sample, counts_as_object)).collect();
    let mut kinds = vec![None; detections.len()];
    // For each object that was not found, the best false positive that a correction would match to it.
    let mut corrections = HashMap::<ObjectId, &Match>::new();
    for own in all_matches().filter(|own| own.is_true_positive(0, 0) == Some(false)) {
        let (kind, object) = classify(&detections[own.detection], &indices[own.sample]);
        kinds[own.detection] = Some(kind);
        if let Some(id) = object.map(|index| (own.sample, index)).filter(|id| !found.contains(id)) {
            let best = corrections.entry(id).or_insert(own);
            *best = if own.score > best.score { own } else { *best };
        }
    }
    let mut corrections_by_class = vec![Vec::new(); classes.len()];
    for ((sample, index), own) in corrections {
        corrections_by_class[samples[sample].objects[index].class].push(own);
    }

    let missed_count = |class: usize| {
        let hits =
            classes[class].matches.iter().filter(|own| own.is_true_positive(0, 0) == Some(true)).count();
        classes[class].object_counts[0].saturating_sub(hits + corrections_by_class[class].len())
    };
    let corrected_ap = |class: usize, kind: Kind| {
        let is_corrected = |own: &Match| kinds[own.detection] == Some(kind);
        let match_result = |own: &Match, is_true_positive| MatchResult {
            sample: own.sample,
            score: own.score,
            is_true_positive,
        };
        let others = classes[class].matches.iter().filter(|own| !is_corrected(own));
        let corrected = corrections_by_class[class].iter().filter(|own| is_corrected(own));
        let mut match_results: Vec<_> = others
            .filter_map(|own| Some(match_result(own, own.is_true_positive(0, 0)?)))
            .chain(corrected.map(|own| match_result(own, true)))
            .collect();
        match_results.sort_by(|a, b| b.score.total_cmp(&a.score));
        let removed = if kind == Kind::Missed { missed_count(class) } else { 0 };
        average_precision(&curve(&match_results, classes[class].object_counts[0] - removed, |_| 1))
    };
    let baselines: Vec<_> = classes.iter().map(|class| class.mean_ap(0, 0..1, usize::MAX)).collect();
    let summarise = |(kind, name, meaning)| {
        let count: usize = match kind {
            Kind::Missed => (0..classes.len()).map(missed_count).sum(),
            _ => kinds.iter().filter(|own| **own == Some(kind)).count(),
        };
        let gain =
            |(class, baseline): (usize, &Option<f64>)| baseline.map(|ap| corrected_ap(class, kind) - ap);
        let cost = mean(baselines.iter().enumerate().filter_map(gain)).unwrap_or(0.0).max(0.0);
        ErrorKind { name, meaning, count: count as u64, cost }
    };
    KINDS.map(summarise).into()
}
