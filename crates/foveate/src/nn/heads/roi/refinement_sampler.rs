//! What a refinement head learns from: the detector's uncertain boxes, each judged as scoring would judge it.

use foveate_data::{BoundingBox, TrainingLabels};
use foveate_engine::Region;
use rand::RngExt;
use rand::seq::SliceRandom;

use super::refinement::RefinementHead;
use super::sampler::{FOREGROUND_IOU, ProposalTarget, RoiSample, RoiSamples, RoiTarget};
use crate::detection::Detection;
use crate::nn::heads::loss::find_unlabelled_classes;

/// The truth about each of `found`, which come best first. An object goes to the best box that finds it, so a
/// second box on it is wrong.
fn match_proposals(
    found: &[Detection],
    labels: &TrainingLabels,
    [width, height]: [f32; 2],
) -> Vec<RoiTarget> {
    let mut unfound = labels.objects.clone();
    let ground_truth = |found: &Detection| {
        let bounds = found.bounds.clip(width, height);
        let alike = unfound.iter().enumerate().filter(|(_, object)| object.class == found.class);
        let overlaps = alike.map(|(place, object)| (object.bounds.iou(&bounds), place));
        match overlaps.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((FOREGROUND_IOU.., place)) => RoiTarget::Object(unfound.swap_remove(place)),
            _ if labels.ignored.iter().any(|area| bounds.fraction_inside(area) > 0.5) => RoiTarget::Nothing,
            _ if find_unlabelled_classes(&labels.partial, bounds.centre())
                .is_some_and(|classes| classes.contains(&found.class)) =>
            {
                RoiTarget::Nothing
            }
            _ => RoiTarget::Background,
        }
    };
    found.iter().map(ground_truth).collect()
}

impl RefinementHead {
    /// Draws right and wrong boxes from a batch's detections, in inputs of `size`. Their number depends only on
    /// that of the images, so some come twice where there are too few.
    pub(crate) fn sample(
        &self,
        found: &[Vec<Detection>],
        labels: &[TrainingLabels],
        size: [f32; 2],
        random: &mut impl RngExt,
    ) -> RoiSamples {
        let (mut right, mut wrong) = (Vec::new(), Vec::new());
        for (sample, (found, labels)) in found.iter().zip(labels).enumerate() {
            let chosen = self.select_uncertain(found);
            let truths = match_proposals(&found[..chosen.end], labels, size);
            for (&found, truth) in found.iter().zip(truths).skip(chosen.start) {
                match truth {
                    RoiTarget::Object(_) => right.push((sample, found, truth)),
                    RoiTarget::Background => wrong.push((sample, found, truth)),
                    RoiTarget::Nothing => {}
                }
            }
        }

        let counts =
            [self.head.regions.foreground, self.head.regions.background].map(|own| own * found.len());
        let all_per_drawn = (right.len() + wrong.len()).max(1) as f32 / (counts[0] + counts[1]) as f32;
        let mut examples = Vec::new();
        for ((mut kind, count), episodes) in [right, wrong].into_iter().zip(counts).zip(self.head.episodes())
        {
            let weight = kind.len() as f32 / count as f32 / all_per_drawn;
            if kind.is_empty() {
                let bounds = BoundingBox::new(0.0, 0.0, 1.0, 1.0);
                kind.push((0, Detection { class: 0, score: 0.5, bounds }, RoiTarget::Nothing));
            }
            let chosen = kind.partial_shuffle(random, count).0.iter().cycle().take(count);
            examples.extend(chosen.map(|&(sample, Detection { class, score, bounds }, truth)| RoiSample {
                region: Region { sample, edges: bounds.to_array(), limits: size },
                truth,
                episodes,
                proposal: Some(ProposalTarget { class, logit: (score / (1.0 - score)).ln(), weight }),
                unlabelled_classes: None,
            }));
        }
        self.head.sample_image(examples, random)
    }
}

#[cfg(test)]
mod tests {
    use foveate_data::TrainingObject;
    use foveate_engine::{Output, Shape};
    use rand::SeedableRng;
    use rand_chacha::ChaCha8Rng;

    use super::super::class_box;
    use super::*;

    const SIZE: [f32; 2] = [400.0, 100.0];

    fn at(x: f32, class: usize, score: f32) -> Detection {
        Detection { class, score, bounds: BoundingBox::from_corner(x, 20.0, 40.0, 30.0) }
    }

    /// Objects of class 0 at 0 and 100, and an ignored area from 300 on.
    fn labels() -> TrainingLabels {
        let object = |x| TrainingObject { class: 0, bounds: at(x, 0, 1.0).bounds, difficult: false };
        TrainingLabels {
            objects: vec![object(0.0), object(100.0)],
            ignored: vec![BoundingBox::new(300.0, 0.0, 400.0, 100.0)],
            partial: Vec::new(),
        }
    }

    #[test]
    fn the_loss_is_the_mean_cross_entropy_of_all_uncertain_boxes() {
        let head = RefinementHead::default_head();
        let refinement = RefinementHead {
            network: Default::default(),
            head,
            uncertain: [0.1, 0.8],
            first_thresholds: None,
        };
        // Confident; a repeat of it; the wrong class; right, with an IoU of 0.6; ignored; below the threshold.
        let found = [
            (0.0, 0, 0.9),
            (8.0, 0, 0.7),
            (100.0, 1, 0.6),
            (110.0, 0, 0.4),
            (320.0, 0, 0.3),
            (200.0, 0, 0.05),
        ];
        let found = found.map(|(x, class, score)| at(x, class, score)).to_vec();
        let draw = refinement.sample(&[found], &[labels()], SIZE, &mut ChaCha8Rng::seed_from_u64(0));

        let rows: usize = draw.examples.iter().map(|example| example.episodes).sum();
        let values = [3, 8, 4, 4].map(|width| vec![0.0; rows * width]);
        let mut gradients = values.clone();
        let mut outputs: Vec<_> = (values.iter().zip(&mut gradients))
            .map(|(values, gradient)| Output {
                shape: Shape::new(rows, 1, 1, values.len() / rows),
                values,
                gradient,
            })
            .collect();
        let loss = head.loss(&mut outputs, &draw, &mut 0.0).parts[1].1;
        let expected = -(0.3f32.ln() + 0.4f32.ln() + 0.6 * 0.4f32.ln() + 0.4 * 0.6f32.ln()) / 3.0;
        assert!((loss - expected).abs() < 1e-4, "{loss} {expected}");
        let grads = [0, 1, 2].map(|column| 3.0 * gradients[0].iter().skip(column).step_by(3).sum::<f32>());
        let expected = [-1.1, 0.7 + (0.4 - 0.6), 0.6];
        assert!(
            grads.iter().zip(expected).all(|(grad, expected)| (grad - expected).abs() < 1e-4),
            "{grads:?}"
        );
    }

    #[test]
    fn detection_moves_and_scores_a_box_as_the_loss_does() {
        let found = at(100.0, 1, 0.2);
        assert_eq!(RefinementHead::refine(&found, [&[0.0; 3], &[0.0; 8]]), found);

        let (scores, boxes) = ([-1.0, 9.0, 4f32.ln() - 1.0], [9.0, 1.0, 9.0, -2.0, 9.0, 0.5, 9.0, -1.5]);
        let revised = RefinementHead::refine(&found, [&scores, &boxes]);
        let region = Region { sample: 0, edges: found.bounds.to_array(), limits: SIZE };
        assert!((revised.score - 0.5).abs() < 1e-6);
        assert!(revised.bounds.iou(&class_box(&region, &boxes, 1)) > 0.9999);
    }
}
