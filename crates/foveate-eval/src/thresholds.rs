//! The score from which each class's detections are worth showing.

use foveate_data::{Result, Sample};
use serde::Serialize;

use crate::detection::{Detection, count_objects, validate};
use crate::precision_recall::MatchResult;
use crate::voc;

/// The cut in score that gives a class its best F1 at an IoU of 0.5, and what it gives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Threshold {
    /// Keep detections that score at least this. It lies midway between the last kept and the first dropped,
    /// so that it does not hinge on one image.
    pub score: f64,
    /// The harmonic mean of precision and recall.
    pub f1: f64,
    /// The fraction of kept detections that are right.
    pub precision: f64,
    /// The fraction of objects that are found.
    pub recall: f64,
}

/// The best threshold of each class; `None` for a class that is never found.
pub fn best_thresholds(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
) -> Result<Vec<Option<Threshold>>> {
    validate(classes, samples, detections)?;
    let counts = count_objects(classes.len(), samples);
    let rankings = voc::rankings(classes.len(), samples, detections);
    Ok(rankings.iter().map(|(class, match_results)| best(match_results, counts[*class])).collect())
}

fn best(match_results: &[MatchResult], objects: usize) -> Option<Threshold> {
    let (mut best, mut true_positives) = (None::<Threshold>, 0.0);
    for (index, match_result) in match_results.iter().enumerate() {
        true_positives += f64::from(u8::from(match_result.is_true_positive));
        let (kept, next) = ((index + 1) as f64, match_results.get(index + 1).map(|next| next.score));
        let f1 = 2.0 * true_positives / (kept + objects as f64);
        // No threshold can part equal scores.
        if next != Some(match_result.score) && f1 > best.map_or(0.0, |best| best.f1) {
            let score = match_result.score.midpoint(next.unwrap_or(match_result.score.min(0.0)));
            best = Some(Threshold {
                score,
                f1,
                precision: true_positives / kept,
                recall: true_positives / objects as f64,
            });
        }
    }
    best
}
