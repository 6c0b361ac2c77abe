//! Precision-recall curves from ranked detections, and average precision.

use crate::scores::{CurvePoint, make_monotonic, mean};

/// A detection that is not ignored: a true or a false positive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatchResult {
    pub sample: usize,
    pub score: f64,
    pub is_true_positive: bool,
}

/// Gives mAP when each image is counted as often as its weight says; `None` if no object is left.
pub(crate) type WeightedMap<'a> = Box<dyn Fn(&[usize]) -> Option<f64> + Sync + 'a>;

/// A point for each true positive among `match_results`, which come best first.
pub(crate) fn curve(
    match_results: &[MatchResult],
    objects: usize,
    weight: impl Fn(usize) -> usize,
) -> Vec<CurvePoint> {
    let (mut points, mut true_positives, mut all) = (Vec::new(), 0, 0);
    for match_result in match_results {
        let weight = weight(match_result.sample);
        all += weight;
        if match_result.is_true_positive && weight > 0 {
            true_positives += weight;
            let (recall, precision) =
                (true_positives as f64 / objects as f64, true_positives as f64 / all as f64);
            points.push(CurvePoint { recall, precision, score: match_result.score });
        }
    }
    make_monotonic(&mut points);
    points
}

/// The mean of the best precision at or beyond each of `recalls`.
pub(crate) fn precision_at(curve: &[CurvePoint], recalls: impl Iterator<Item = f64>) -> f64 {
    let best = |recall: f64| curve.get(curve.partition_point(|point| point.recall < recall));
    mean(recalls.map(|recall| best(recall).map_or(0.0, |point| point.precision))).unwrap_or(0.0)
}

pub(crate) fn recall_thresholds() -> impl Iterator<Item = f64> {
    (0..=100).map(|step| f64::from(step) * 0.01)
}

/// The mean precision at COCO's 101 recalls.
pub(crate) fn average_precision(curve: &[CurvePoint]) -> f64 {
    precision_at(curve, recall_thresholds())
}
