//! The PASCAL VOC protocols.

use std::collections::HashSet;

use foveate_data::Sample;
use rayon::prelude::*;

use crate::detection::{Detection, count_objects, counts_as_object, rank_by_group};
use crate::precision_recall::{MatchResult, curve, precision_at};
use crate::protocol::Protocol;
use crate::scores::{ClassScore, CurvePoint, Scores};

/// An IoU of exactly this matches.
pub(crate) const MIN_IOU: f64 = 0.5;

pub(crate) fn evaluate(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
    protocol: Protocol,
) -> Scores {
    let counts = count_objects(classes.len(), samples);
    let score_class = |(class, match_results): (usize, Vec<MatchResult>)| {
        let objects = counts[class];
        let curve = curve(&match_results, objects, |_| 1);
        let ap = if protocol == Protocol::Voc07 { eleven_point(&curve) } else { area_under(&curve) };
        ClassScore { name: classes[class].clone(), ap: (objects > 0).then_some(ap), objects, curve }
    };
    let class_scores = rankings(classes.len(), samples, detections).into_iter().map(score_class);
    let mut scores = Scores::new(protocol, class_scores.collect());
    scores.metrics.push(("AP50".into(), scores.map));
    scores
}

/// Each class, with its detections that count, best first.
pub(crate) fn rankings(
    class_count: usize,
    samples: &[Sample],
    detections: &[Detection],
) -> Vec<(usize, Vec<MatchResult>)> {
    let ranked = rank_by_group(samples, detections, class_count, |detection| detection.class);
    ranked
        .par_iter()
        .map(|ranked| match_detections(samples, ranked.iter().map(|&index| &detections[index])))
        .enumerate()
        .collect()
}

fn match_detections<'a>(samples: &[Sample], ranked: impl Iterator<Item = &'a Detection>) -> Vec<MatchResult> {
    let mut taken = HashSet::new();
    let match_result = |&Detection { sample, class, score, bounds }: &Detection| {
        let objects = &samples[sample].objects;
        let of_class = || objects.iter().enumerate().filter(|(_, object)| object.class == class);
        let ious = of_class().map(|(index, object)| (index, object.bounds.iou(&bounds)));
        // There is no second choice, even if the best is taken.
        let best = ious.reduce(|best, next| if next.1 > best.1 { next } else { best });
        let is_true_positive = match best.filter(|&(_, iou)| iou >= MIN_IOU) {
            Some((index, _)) if !counts_as_object(&objects[index]) => return None,
            Some((index, _)) => taken.insert((sample, index)),
            None if of_class()
                .any(|(_, object)| object.crowd && bounds.fraction_inside(&object.bounds) >= MIN_IOU) =>
            {
                return None;
            }
            None => false,
        };
        Some(MatchResult { sample, score, is_true_positive })
    };
    ranked.filter_map(match_result).collect()
}

pub(crate) fn eleven_point(curve: &[CurvePoint]) -> f64 {
    // MATLAB's 0:0.1:1, whose first half counts up from 0 and whose second counts down from 1.
    let recall = |step: u8| if step <= 5 { f64::from(step) * 0.1 } else { 1.0 - f64::from(10 - step) * 0.1 };
    precision_at(curve, (0..=10).map(recall))
}

pub(crate) fn area_under(curve: &[CurvePoint]) -> f64 {
    let earlier = std::iter::once(0.0).chain(curve.iter().map(|point| point.recall));
    curve
        .iter()
        .zip(earlier)
        .fold(0.0, |area, (point, before)| area + point.precision * (point.recall - before))
}
