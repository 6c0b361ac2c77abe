//! Fast R-CNN's two losses, and AOD's policy gradient (REINFORCE, Williams 1992).

use std::ops::Range;

use foveate_engine::Output;

use super::refinement::logit_change;
use super::sampler::{FOREGROUND_IOU, RoiSample, RoiSamples, RoiTarget};
use super::{RegionHead, box_targets, class_box};
use crate::nn::heads::loss::Loss;
use crate::nn::roi_settings::{Baseline, Glimpses, Reward};
use crate::ops::math::{cross_entropy, sigmoid, softmax_cross_entropy};

/// How much of itself the moving baseline keeps in a step.
const BASELINE_KEEP: f32 = 0.9;
/// Returns that deviate by less than this differ only by rounding, and count as equal.
const MIN_DEVIATION: f32 = 1e-6;

impl RegionHead {
    /// The loss of a step, as a mean over each region's episodes and then over the regions. It writes the
    /// gradient of that into the two outputs, and the policy's into its means.
    ///
    /// `average` is the moving average of returns, which it moves on.
    pub(crate) fn loss(&self, outputs: &mut [Output], draw: &RoiSamples, average: &mut f32) -> Loss {
        outputs.iter_mut().for_each(|output| output.gradient.fill(0.0));
        let spans = draw.examples.iter().scan(0, |end, example| {
            *end += example.episodes;
            Some(*end - example.episodes..*end)
        });
        let examples: Vec<_> = draw
            .examples
            .iter()
            .zip(spans)
            .filter(|(own, _)| !matches!(own.truth, RoiTarget::Nothing))
            .collect();
        let (heads, means) = outputs.split_at_mut(2);
        let (mut sums, mut watch) = ([0.0; 2], PolicyMetrics::new(self));
        for (example, rows) in &examples {
            let weight = example.proposal.map_or(1.0, |prediction| prediction.weight)
                / (examples.len() * rows.len()) as f32;
            let outcomes: Vec<_> =
                rows.clone().map(|row| supervise(heads, row, example, weight, &mut sums)).collect();
            let is_object = matches!(example.truth, RoiTarget::Object(_));
            let Some(glimpses) = self.glimpses.filter(|own| is_object || own.background) else { continue };
            let mut returns: Vec<_> = outcomes.iter().map(|outcome| outcome.earns(glimpses.reward)).collect();
            watch.add(&glimpses, &returns, means, &draw.offsets, rows.clone());
            glimpses.baseline.subtract(&mut returns, *average);
            for (row, advantage) in rows.clone().zip(returns) {
                glimpses.reinforce(means, row, &draw.offsets, advantage * weight);
            }
        }
        let metrics = watch.means();
        if let Some(mean) = metrics.first().filter(|_| watch.count > 0) {
            *average += (1.0 - BASELINE_KEEP) * (mean - *average);
        }
        Loss { parts: vec![("box", sums[0]), ("class", sums[1])], metrics, divisor: examples.len() as f32 }
    }
}

/// How an episode ended.
struct Outcome {
    /// Of the true class.
    probability: f32,
    is_most_likely: bool,
    /// Of that class's box with the truth; 1 for the background.
    overlap: f32,
}

impl Outcome {
    fn earns(&self, reward: Reward) -> f32 {
        match reward {
            Reward::Continuous => self.probability * self.overlap,
            Reward::Discrete => f32::from(self.is_most_likely && self.overlap >= FOREGROUND_IOU),
        }
    }
}

/// Adds one row's smooth L1 and cross-entropy to `sums`, and writes their gradients.
fn supervise(
    heads: &mut [Output],
    row: usize,
    example: &RoiSample,
    weight: f32,
    sums: &mut [f32; 2],
) -> Outcome {
    let [scores, boxes] = [0, 1].map(|output| row * heads[output].shape.c..(row + 1) * heads[output].shape.c);
    let (mut label, mut overlap) = (0, 1.0);
    if let RoiTarget::Object(object) = example.truth {
        let (values, gradient) = (&heads[1].values[boxes.clone()], &mut heads[1].gradient[boxes]);
        for (part, target) in box_targets(&example.region, &object.bounds).into_iter().enumerate() {
            let at = part * values.len() / 4 + object.class;
            let (error, grad) = (values[at] - target, (values[at] - target).clamp(-1.0, 1.0));
            sums[0] += weight * grad * (error - 0.5 * grad);
            gradient[at] = weight * grad;
        }
        (label, overlap) =
            (object.class + 1, class_box(&example.region, values, object.class).iou(&object.bounds));
    }
    let (logits, odds) = (&heads[0].values[scores.clone()], &mut heads[0].gradient[scores]);
    if let Some(prediction) = example.proposal {
        // A refinement head changes one class's score, which as in its detector stands for the box's IoU.
        let logit = prediction.logit + logit_change(logits, prediction.class);
        let (target, probability) =
            if label == 0 { (0.0, sigmoid(-logit)) } else { (overlap, sigmoid(logit)) };
        let (loss, grad) = cross_entropy(logit, target);
        sums[1] += weight * loss;
        (odds[0], odds[prediction.class + 1]) = (-weight * grad, weight * grad);
        return Outcome { probability, is_most_likely: probability >= 0.5, overlap };
    }
    let unlabelled = example.unlabelled_classes.as_deref().unwrap_or_default();
    let (loss, probability) = softmax_cross_entropy(logits, label, unlabelled, odds);
    sums[1] += weight * loss;
    // The gradient of every other class is its probability.
    let is_most_likely = odds.iter().all(|&other| other <= probability);
    odds.iter_mut().for_each(|grad| *grad *= weight);
    Outcome { probability, is_most_likely, overlap }
}

impl Baseline {
    /// Turns the returns of one region's episodes into how much better each was than expected.
    pub(super) fn subtract(self, returns: &mut [f32], average: f32) {
        let count = returns.len() as f32;
        let mean = returns.iter().sum::<f32>() / count;
        let deviation = (returns.iter().map(|own| (own - mean).powi(2)).sum::<f32>() / count).sqrt();
        for own in returns {
            *own = match self {
                Self::MovingAverage => *own - average,
                Self::Normalised if deviation < MIN_DEVIATION => 0.0,
                Self::Normalised => (*own - mean) / deviation,
            };
        }
    }
}

impl Glimpses {
    /// Equation 1 for one episode, with the sign that descends: each mean moves towards the glimpse that was
    /// tried, if that did better than expected.
    fn reinforce(&self, means: &mut [Output], row: usize, offsets: &[f32], advantage: f32) {
        let factor = -advantage * (self.weight / (self.noise * self.noise)) as f32;
        for (mean, noise) in means.iter_mut().zip(offsets[row * self.values()..].chunks(self.size())) {
            let gradient = mean.gradient[row * self.size()..].iter_mut();
            gradient.zip(noise).for_each(|(gradient, noise)| *gradient = factor * noise);
        }
    }
}

/// Sums over the episodes that count: of the return, and of the logarithm of each glimpse's size.
struct PolicyMetrics {
    sums: Vec<f32>,
    count: usize,
}

impl PolicyMetrics {
    fn new(head: &RegionHead) -> Self {
        Self { sums: vec![0.0; head.glimpses.map_or(0, |glimpses| glimpses.steps)], count: 0 }
    }

    fn add(
        &mut self,
        glimpses: &Glimpses,
        returns: &[f32],
        means: &[Output],
        offsets: &[f32],
        rows: Range<usize>,
    ) {
        self.count += rows.len();
        self.sums[0] += returns.iter().sum::<f32>();
        for (step, sum) in self.sums[1..].iter_mut().enumerate().filter(|_| glimpses.scales) {
            for row in rows.clone() {
                let given = &offsets[row * glimpses.values() + 4 * step..];
                let glimpse = means.get(step).map_or(given, |mean| &mean.values[4 * row..]);
                *sum += 0.5 * (glimpse[2] + glimpse[3]);
            }
        }
    }

    /// The mean return, and each glimpse's typical side over its proposal's.
    fn means(&self) -> Vec<f32> {
        let means = self.sums.iter().map(|sum| sum / self.count.max(1) as f32);
        means.enumerate().map(|(index, mean)| if index == 0 { mean } else { mean.exp() }).collect()
    }
}
