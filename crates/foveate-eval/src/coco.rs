//! The COCO protocol for boxes.

use foveate_data::Sample;
use rayon::prelude::*;

use crate::detection::Detection;
use crate::matching::{ClassMatches, IOU_COUNT, match_classes};
use crate::precision_recall::{MatchResult, recall_thresholds};
use crate::protocol::Protocol;
use crate::scores::{ClassScore, CurvePoint, Scores, UNCAPPED_METRIC, mean};

/// How many detections of a class count in each image.
const MAX_DETECTIONS: usize = 100;

type Metric = fn(&ClassMatches) -> Option<f64>;

const METRICS: [(&str, Metric); 12] = [
    ("AP", |class| class.mean_ap(0, 0..IOU_COUNT, MAX_DETECTIONS)),
    ("AP50", |class| class.mean_ap(0, 0..1, MAX_DETECTIONS)),
    ("AP75", |class| class.mean_ap(0, 5..6, MAX_DETECTIONS)),
    ("APs", |class| class.mean_ap(1, 0..IOU_COUNT, MAX_DETECTIONS)),
    ("APm", |class| class.mean_ap(2, 0..IOU_COUNT, MAX_DETECTIONS)),
    ("APl", |class| class.mean_ap(3, 0..IOU_COUNT, MAX_DETECTIONS)),
    ("AR1", |class| class.mean_recall(0, 1)),
    ("AR10", |class| class.mean_recall(0, 10)),
    ("AR100", |class| class.mean_recall(0, MAX_DETECTIONS)),
    ("ARs", |class| class.mean_recall(1, MAX_DETECTIONS)),
    ("ARm", |class| class.mean_recall(2, MAX_DETECTIONS)),
    ("ARl", |class| class.mean_recall(3, MAX_DETECTIONS)),
];

pub(crate) fn evaluate(classes: &[String], samples: &[Sample], detections: &[Detection]) -> Scores {
    let matches = match_classes(classes.len(), samples, detections);
    let class_score = |(name, class): (&String, &ClassMatches)| ClassScore {
        name: name.clone(),
        ap: class.mean_ap(0, 0..IOU_COUNT, MAX_DETECTIONS),
        objects: class.object_counts[0],
        curve: resample(&class.curve(0, 0, MAX_DETECTIONS)),
    };
    let mut scores = Scores::new(Protocol::Coco, classes.par_iter().zip(&matches).map(class_score).collect());
    let class_mean = |metric: Metric| mean(matches.par_iter().filter_map(metric).collect::<Vec<_>>());
    scores.metrics = METRICS.map(|(name, metric)| (name.into(), class_mean(metric).unwrap_or(-1.0))).into();

    let uncapped = class_mean(|class| class.mean_ap(0, 0..IOU_COUNT, usize::MAX)).unwrap_or(0.0);
    // Any detector has faint extra boxes in some image; only a cap that moves the figure is news.
    if uncapped - scores.map >= 0.0005 {
        scores.metrics.push((UNCAPPED_METRIC.into(), uncapped));
        scores.notes.push(format!(
            "COCO counts only the best {MAX_DETECTIONS} detections of a class in an image; with all of them AP is {uncapped:.3}"
        ));
    }
    scores
}

/// For each class and IoU threshold, the class and its detections that count, best first.
pub(crate) fn rankings(
    class_count: usize,
    samples: &[Sample],
    detections: &[Detection],
) -> Vec<(usize, Vec<MatchResult>)> {
    let mut rankings = Vec::new();
    for (class, matches) in match_classes(class_count, samples, detections).iter().enumerate() {
        for iou_index in 0..IOU_COUNT {
            let mut match_results = matches.match_results(0, iou_index, MAX_DETECTIONS);
            // What follows the last true positive changes no AP.
            match_results.truncate(
                match_results
                    .iter()
                    .rposition(|match_result| match_result.is_true_positive)
                    .map_or(0, |last| last + 1),
            );
            match_results.shrink_to_fit();
            rankings.push((class, match_results));
        }
    }
    rankings
}

/// The curve at those of COCO's 101 recalls that it reaches.
fn resample(curve: &[CurvePoint]) -> Vec<CurvePoint> {
    let point_at = |recall: f64| {
        Some(CurvePoint { recall, ..*curve.get(curve.partition_point(|point| point.recall < recall))? })
    };
    recall_thresholds().filter_map(point_at).collect()
}
