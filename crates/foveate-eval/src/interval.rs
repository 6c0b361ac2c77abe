//! How far mAP could move on another draw of images like these.

use foveate_data::{Result, Sample};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use crate::detection::{Detection, counts_as_object, validate};
use crate::precision_recall::{WeightedMap, average_precision, curve};
use crate::protocol::Protocol;
use crate::scores::{CurvePoint, mean};
use crate::{coco, kitti, voc};

const RESAMPLES: u64 = 200;

/// A 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    /// The 2.5th percentile.
    pub low: f64,
    /// The 97.5th percentile.
    pub high: f64,
}

/// The 95% interval of mAP under `protocol`, by a seeded bootstrap over the images.
///
/// It reflects the choice of images only, and not the luck of a training run.
pub fn map_interval(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
    protocol: Protocol,
) -> Result<Interval> {
    validate(classes, samples, detections)?;
    let weighted_map = weighted_map(classes, samples, detections, protocol);
    let resample = |seed: u64| {
        let (mut random, mut weights) = (ChaCha8Rng::seed_from_u64(seed), vec![0; samples.len()]);
        (0..samples.len()).for_each(|_| weights[random.random_range(0..samples.len())] += 1);
        weighted_map(&weights)
    };
    let mut maps: Vec<_> = (0..RESAMPLES).into_par_iter().filter_map(resample).collect();
    maps.sort_by(f64::total_cmp);
    let percentile = |fraction: f64| {
        maps.get(((maps.len() as f64 - 1.0) * fraction).round() as usize).copied().unwrap_or(0.0)
    };
    Ok(Interval { low: percentile(0.025), high: percentile(0.975) })
}

/// Matching is done once, as an image's match results do not depend on the other images.
fn weighted_map<'a>(
    classes: &[String],
    samples: &'a [Sample],
    detections: &[Detection],
    protocol: Protocol,
) -> WeightedMap<'a> {
    let (rankings, average): (_, fn(&[CurvePoint]) -> f64) = match protocol {
        Protocol::Kitti => return kitti::weighted_map(classes, samples, detections),
        Protocol::Coco => (coco::rankings(classes.len(), samples, detections), average_precision),
        Protocol::Voc07 => (voc::rankings(classes.len(), samples, detections), voc::eleven_point),
        Protocol::Voc12 => (voc::rankings(classes.len(), samples, detections), voc::area_under),
    };
    let class_count = classes.len();
    Box::new(move |weights| {
        let mut counts = vec![0; class_count];
        for (sample, weight) in samples.iter().zip(weights) {
            sample
                .objects
                .iter()
                .filter(|object| counts_as_object(object))
                .for_each(|object| counts[object.class] += weight);
        }
        let scored = rankings.iter().filter(|(class, _)| counts[*class] > 0);
        mean(scored.map(|(class, match_results)| {
            average(&curve(match_results, counts[*class], |sample| weights[sample]))
        }))
    })
}

#[cfg(test)]
mod tests {
    use foveate_data::{BoundingBox, Object};

    use super::*;

    #[test]
    fn weights_equal_repeated_images() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let classes = ["Car".to_owned(), "Cyclist".to_owned()];
        let (mut samples, mut detections) = (Vec::new(), Vec::new());
        for sample in 0..60 {
            let bounds_at = |index: usize| BoundingBox::from_corner(index as f64 * 100.0, 0.0, 60.0, 60.0);
            let objects: Vec<_> =
                (0..4).map(|index| Object::new(random.random_range(0..2), bounds_at(index))).collect();
            for object in objects.iter().chain(&objects[..1]) {
                let bounds = object.bounds.translate(random.random_range(0.0..25.0), 0.0);
                detections.push(Detection { sample, class: object.class, score: random.random(), bounds });
            }
            samples.push(Sample { objects, ..Sample::default() });
        }
        let weights: Vec<_> = (0..samples.len()).map(|index| index % 3).collect();
        let drawn: Vec<_> =
            (0..samples.len()).flat_map(|index| std::iter::repeat_n(index, weights[index])).collect();
        let repeated: Vec<_> = drawn.iter().map(|&index| samples[index].clone()).collect();
        let of = |(sample, &index): (usize, &usize)| {
            detections
                .iter()
                .filter(move |found| found.sample == index)
                .map(move |found| Detection { sample, ..*found })
        };
        let repeated_detections: Vec<_> = drawn.iter().enumerate().flat_map(of).collect();
        for protocol in Protocol::ALL {
            let expected = crate::evaluate(&classes, &repeated, &repeated_detections, protocol).unwrap().map;
            let weighted = weighted_map(&classes, &samples, &detections, protocol)(&weights).unwrap();
            assert!(
                (weighted - expected).abs() < 1e-9 && expected > 0.1,
                "{protocol}: {weighted} against {expected}"
            );
        }
    }
}
