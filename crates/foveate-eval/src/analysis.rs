//! Where a detector fails, as plain data for a report.

use std::collections::BTreeMap;

use foveate_data::{BoundingBox, Error, Object, Result, Sample};
use serde::Serialize;

use crate::detection::{Detection, counts_as_object, rank_by_group};
use crate::interval::{Interval, map_interval};
use crate::matching::{AREA_RANGES, IOU_COUNT, match_classes};
use crate::protocol::Protocol;
use crate::scores::mean;
use crate::thresholds::{Threshold, best_thresholds};
use crate::tide::{self, BACKGROUND_IOU, ErrorKind};
use crate::voc::MIN_IOU;

/// The threshold of a class that has none of its own.
const DEFAULT_THRESHOLD: f64 = 0.5;
/// Only a detection with at least this score can flag a label.
const MIN_FLAGGING_SCORE: f64 = 0.5;
/// Only a class with at least this precision can flag a label: below it, the detector is the likelier to be wrong.
const MIN_FLAGGING_PRECISION: f64 = 0.5;
/// How many images and label mistakes are listed.
const MAX_LISTED: usize = 50;

/// What [`analyse`] finds. All but `interval` and `sizes` is at an IoU of 0.5.
#[derive(Clone, Debug, Serialize)]
pub struct Analysis {
    /// The 95% interval of mAP.
    pub interval: Interval,
    /// For each class, as [`best_thresholds`] gives them.
    pub thresholds: Vec<Option<Threshold>>,
    /// For each class, the threshold from which `confusion`, `worst_pictures` and `label_mistakes` count detections.
    pub operating_points: Vec<OperatingPoint>,
    /// The cells of the confusion matrix that are not zero.
    pub confusion: Vec<Confusion>,
    /// The six kinds of error of Bolya et al., "TIDE" (2020).
    pub errors: Vec<ErrorKind>,
    /// Small, medium and large objects, as COCO parts them.
    pub sizes: Vec<SizeScore>,
    /// Up to 50 images with errors, most errors first.
    pub worst_pictures: Vec<ImageErrors>,
    /// Up to 50 confident detections that the labels contradict, by descending confidence.
    pub label_mistakes: Vec<LabelMistake>,
}

/// How often objects of one class were detected as another, or as the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Confusion {
    /// The labelled class; `None` for a detection that matches no object.
    pub labelled: Option<usize>,
    /// The detected class; `None` for an object that was missed.
    pub detected: Option<usize>,
    /// How often.
    pub count: usize,
}

/// The precision and recall of one class at a confidence threshold, counted from the confusion matrix.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OperatingPoint {
    /// Detections that score at least this are counted.
    pub threshold: f64,
    /// `None` if the class has no such detection.
    pub precision: Option<f64>,
    /// `None` if the class has no object.
    pub recall: Option<f64>,
}

/// How well objects of one size are found.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SizeScore {
    /// `small` (to 32² pixels), `medium` (to 96²) or `large`.
    pub name: &'static str,
    /// COCO's AP, over IoUs from 0.5 to 0.95; `None` if no object has the size.
    pub ap: Option<f64>,
    /// The same at an IoU of 0.5.
    pub ap50: Option<f64>,
}

/// What went right and wrong in one image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ImageErrors {
    /// An index into the samples.
    pub sample: usize,
    /// Objects that were found as their own class.
    pub found: usize,
    /// Objects that were not, as indices into the sample's.
    pub missed: Vec<usize>,
    /// Detections that are wrong, as indices into those analysed.
    pub wrong: Vec<usize>,
}

/// A confident detection that the labels contradict.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LabelMistake {
    /// An index into the samples.
    pub sample: usize,
    /// The class that was detected.
    pub class: usize,
    /// The detection's score.
    pub score: f64,
    /// The detection's box.
    pub bounds: BoundingBox<f64>,
    /// The sample's object whose class may be wrong; `None` if a label may be missing here.
    pub object: Option<usize>,
}

/// Analyses the same inputs that [`evaluate`](crate::evaluate) scores, at each class's [best threshold](best_thresholds).
pub fn analyse(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
    protocol: Protocol,
) -> Result<Analysis> {
    let best = best_thresholds(classes, samples, detections)?;
    let thresholds: Vec<_> =
        best.iter().map(|best| best.map_or(DEFAULT_THRESHOLD, |best| best.score)).collect();
    analyse_at_thresholds(classes, samples, detections, protocol, &thresholds)
}

/// Like [`analyse`], at the given confidence threshold of each class.
pub fn analyse_at_thresholds(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
    protocol: Protocol,
    thresholds: &[f64],
) -> Result<Analysis> {
    if thresholds.len() != classes.len() {
        return Err(Error::Invalid(format!("{} thresholds for {} classes", thresholds.len(), classes.len())));
    }
    let best = best_thresholds(classes, samples, detections)?;
    let mut counts = ErrorCounts::default();
    for (index, mut shown) in
        rank_by_group(samples, detections, samples.len(), |found| found.sample).into_iter().enumerate()
    {
        shown.retain(|&found| detections[found].score >= thresholds[detections[found].class]);
        counts.add(index, &samples[index], &shown, detections);
    }
    let operating_points = counts.operating_points(thresholds);
    let ErrorCounts { cells, mut images, mut mistakes, true_positive_scores } = counts;
    images.sort_by_key(|image| (std::cmp::Reverse(image.missed.len() + image.wrong.len()), image.found));
    images.truncate(MAX_LISTED);
    let flagging_scores: BTreeMap<_, _> = true_positive_scores
        .into_iter()
        .filter(|(class, _)| operating_points[*class].precision >= Some(MIN_FLAGGING_PRECISION))
        .filter_map(|(class, scores)| Some((class, mean(scores)?.max(MIN_FLAGGING_SCORE))))
        .collect();
    mistakes.retain(|mistake| flagging_scores.get(&mistake.class).is_some_and(|&min| mistake.score >= min));
    mistakes.sort_by(|a, b| b.score.total_cmp(&a.score));
    mistakes.truncate(MAX_LISTED);
    let matches = match_classes(classes.len(), samples, detections);
    let size_score = |(range, name)| {
        let over =
            |iou_count| mean(matches.iter().filter_map(|own| own.mean_ap(range, 0..iou_count, usize::MAX)));
        SizeScore { name, ap: over(IOU_COUNT), ap50: over(1) }
    };
    Ok(Analysis {
        interval: map_interval(classes, samples, detections, protocol)?,
        confusion: cells
            .into_iter()
            .map(|((labelled, detected), count)| Confusion { labelled, detected, count })
            .collect(),
        thresholds: best,
        operating_points,
        errors: tide::attribute_errors(samples, detections, &matches),
        sizes: (1..AREA_RANGES.len()).zip(["small", "medium", "large"]).map(size_score).collect(),
        worst_pictures: images,
        label_mistakes: mistakes,
    })
}

#[derive(Default)]
struct ErrorCounts {
    cells: BTreeMap<(Option<usize>, Option<usize>), usize>,
    images: Vec<ImageErrors>,
    mistakes: Vec<LabelMistake>,
    true_positive_scores: BTreeMap<usize, Vec<f64>>,
}

impl ErrorCounts {
    fn operating_points(&self, thresholds: &[f64]) -> Vec<OperatingPoint> {
        let (mut object_counts, mut detection_counts) =
            (vec![0; thresholds.len()], vec![0; thresholds.len()]);
        for (&(labelled, detected), count) in &self.cells {
            labelled.into_iter().for_each(|class| object_counts[class] += count);
            detected.into_iter().for_each(|class| detection_counts[class] += count);
        }
        let point = |(class, &threshold): (usize, &f64)| {
            let true_positives = self.cells.get(&(Some(class), Some(class))).copied().unwrap_or(0);
            let ratio = |total: usize| (total > 0).then(|| true_positives as f64 / total as f64);
            OperatingPoint {
                threshold,
                precision: ratio(detection_counts[class]),
                recall: ratio(object_counts[class]),
            }
        };
        thresholds.iter().enumerate().map(point).collect()
    }

    /// `shown` are the image's detections among `all`, best first. They are matched within their class, and
    /// those left over to objects of any class.
    fn add(&mut self, index: usize, sample: &Sample, shown: &[usize], all: &[Detection]) {
        let mut is_free: Vec<_> = sample.objects.iter().map(counts_as_object).collect();
        let mut take = |found: &Detection, any_class: bool| {
            let free = sample.objects.iter().enumerate().filter(|&(object_index, object)| {
                is_free[object_index] && (any_class || object.class == found.class)
            });
            let ious = free.map(|(object_index, object)| (object_index, object.bounds.iou(&found.bounds)));
            let (object_index, _) =
                ious.filter(|&(_, iou)| iou >= MIN_IOU).max_by(|a, b| a.1.total_cmp(&b.1))?;
            is_free[object_index] = false;
            Some(object_index)
        };
        let mut errors = ImageErrors { sample: index, ..ImageErrors::default() };
        let (matched, unmatched): (Vec<usize>, Vec<_>) =
            shown.iter().partition(|&&found| take(&all[found], false).is_some());
        for found in matched.into_iter().map(|found| &all[found]) {
            errors.found += 1;
            *self.cells.entry((Some(found.class), Some(found.class))).or_default() += 1;
            self.true_positive_scores.entry(found.class).or_default().push(found.score);
        }
        for wrong in unmatched.into_iter().filter(|&found| !is_ignored(sample, &all[found])) {
            let found = &all[wrong];
            let object = take(found, true);
            *self
                .cells
                .entry((object.map(|object_index| sample.objects[object_index].class), Some(found.class)))
                .or_default() += 1;
            errors.wrong.push(wrong);
            errors.missed.extend(object);
            let mut labelled = sample
                .objects
                .iter()
                .map(|object| &object.bounds)
                .chain(sample.regions.iter().map(|region| &region.bounds));
            if object.is_some() || labelled.all(|bounds| bounds.iou(&found.bounds) < BACKGROUND_IOU) {
                self.mistakes.push(LabelMistake {
                    sample: index,
                    class: found.class,
                    score: found.score,
                    bounds: found.bounds,
                    object,
                });
            }
        }
        for object_index in (0..is_free.len()).filter(|&object_index| is_free[object_index]) {
            *self.cells.entry((Some(sample.objects[object_index].class), None)).or_default() += 1;
            errors.missed.push(object_index);
        }
        if !errors.missed.is_empty() || !errors.wrong.is_empty() {
            self.images.push(errors);
        }
    }
}

/// Whether the detection is on a difficult object, or in a crowd or a `DontCare` area.
fn is_ignored(sample: &Sample, found: &Detection) -> bool {
    let is_inside = |bounds: &BoundingBox<f64>| found.bounds.fraction_inside(bounds) >= MIN_IOU;
    let ignores = |object: &Object| {
        object.class == found.class
            && (object.crowd && is_inside(&object.bounds)
                || object.difficult && object.bounds.iou(&found.bounds) >= MIN_IOU)
    };
    sample.objects.iter().any(ignores)
        || sample.regions.iter().any(|region| region.is_dont_care() && is_inside(&region.bounds))
}
