//! SSD (Liu et al. 2016) in the light form of Li et al. 2020: four extra blocks of two inverted residuals,
//! and depth-wise separable heads.

pub(crate) mod loss;

use foveate_data::BoundingBox;
use foveate_engine::{Act, Builder, Conv, Value};
use serde::{Deserialize, Serialize};

use super::{FeatureMap, Head, OutputLayout, are_valid_anchor_sizes};
use crate::detection::Detection;
use crate::nn::attention::{Site, mark_stages};
use crate::nn::backbones::mobile::InvertedResidual;
use crate::nn::backbones::{Backbone, Features};
use crate::nn::layers::{conv_norm, output, set_biases};
use crate::nn::spec::ModelSpec;
use crate::ops::math::{exp, logit_floor, softmax};

const EXTRA_WIDTHS: [usize; 4] = [256, 256, 128, 128];
/// The fraction of a prior's side that an output of one moves its centre by, and the same for the logarithm of
/// its size.
pub(crate) const VARIANCES: [f32; 2] = [0.1, 0.2];
/// Nearly every prior is background, so a fresh head says so.
const BACKGROUND_BIAS: f32 = 4.0;

/// The decoder of SSD. Each level has two outputs, both prior by prior: the logits of the background and each
/// class, then the offsets of the centre and size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SsdHead {
    /// For each level, the width and height of each of a cell's priors, in pixels of the input.
    pub priors: Vec<Vec<[f32; 2]>>,
}

pub(crate) fn build(
    b: &mut Builder,
    features: &Features,
    spec: &ModelSpec,
    classes: usize,
) -> (Head, Vec<Value>) {
    let [_, middle, mut x] = features.levels();
    if spec.backbone() == Backbone::MobileNetV2 {
        // The last block has no skip, so its result is its projection's.

        Site::Spatial.mark(b, x);
    } else {
        mark_stages(b, &features.blocks);
    }
    let mut levels = vec![middle, x];
    for (index, channels) in EXTRA_WIDTHS.into_iter().enumerate() {
        x = b.scope(&format!("extra.{index}"), |b| extra_block(b, x, channels));
        levels.push(x);
    }

    let head = SsdHead::for_size(spec.size());
    let mut outputs = Vec::new();
    for (index, layout) in head.layouts().iter().enumerate() {
        let name = format!("head.{}.{}", index / 2, ["class", "box"][index % 2]);
        let x = conv_norm(b, &format!("{name}.dw"), levels[index / 2], Conv::depthwise(3), Act::Relu6);
        let y = output(b, &format!("{name}.out"), x, layout.channels(classes), layout.class_bias);
        if layout.class_bias.is_some() {
            set_biases(b, y, 0, classes + 1, BACKGROUND_BIAS);
        }
        outputs.push(y);
    }
    (Head::Ssd(head), outputs)
}

fn extra_block(b: &mut Builder, x: Value, channels: usize) -> Value {
    let half =
        InvertedResidual { expansion: 2, channels, kernel: 3, stride: 1, act: Act::Relu6, excites: false };
    let x = b.scope("0", |b| InvertedResidual { stride: 2, ..half }.branch(b, x));
    let branch = b.scope("1", |b| half.branch(b, x));
    Site::Channel.mark(b, branch);
    b.add(branch, x)
}

/// Five shapes at the level's scale of the input's shorter side, and a square between it and the next scale.
fn priors(level: usize, side: u32) -> Vec<[f32; 2]> {
    let [scale, next] = [1, 2].map(|step| 0.15 * (level + step) as f32 * side as f32);
    let shapes = [1.0, 2.0, 0.5, 3.0, 1.0 / 3.0].map(f32::sqrt).map(|root| [scale * root, scale / root]);
    shapes.into_iter().chain([[(scale * next).sqrt(); 2]]).collect()
}

/// The prior of this width and height at a cell of a map that covers an input of `size`.
fn prior_at(
    map: &FeatureMap,
    [column, row]: [f32; 2],
    [width, height]: [f32; 2],
    size: [f32; 2],
) -> BoundingBox {
    let [across, down] = map.strides(size);
    BoundingBox::from_centre((column + 0.5) * across, (row + 0.5) * down, width, height)
}

/// The outputs that stand for `bounds`; [`decode_box`] undoes it.
fn encode_box(prior: &BoundingBox, bounds: &BoundingBox) -> [f32; 4] {
    let ((x, y), (prior_x, prior_y)) = (bounds.centre(), prior.centre());
    [
        (x - prior_x) / (prior.width() * VARIANCES[0]),
        (y - prior_y) / (prior.height() * VARIANCES[0]),
        (bounds.width() / prior.width()).ln() / VARIANCES[1],
        (bounds.height() / prior.height()).ln() / VARIANCES[1],
    ]
}

fn decode_box(prior: &BoundingBox, [x, y, width, height]: [f32; 4]) -> BoundingBox {
    BoundingBox::from_centre(
        prior.centre().0 + x * VARIANCES[0] * prior.width(),
        prior.centre().1 + y * VARIANCES[0] * prior.height(),
        exp(width * VARIANCES[1]) * prior.width(),
        exp(height * VARIANCES[1]) * prior.height(),
    )
}

impl SsdHead {
    /// The priors of a new model.
    pub(crate) fn for_size([width, height]: [u32; 2]) -> Self {
        Self { priors: (0..2 + EXTRA_WIDTHS.len()).map(|level| priors(level, width.min(height))).collect() }
    }

    pub(crate) fn is_valid(&self) -> bool {
        !self.priors.is_empty() && self.priors.iter().all(|priors| are_valid_anchor_sizes(priors))
    }

    pub(crate) fn layouts(&self) -> Vec<OutputLayout> {
        let level = |priors: &Vec<_>| {
            let scores = OutputLayout { anchors: priors.len(), leading: 1, class_bias: Some(0.0) };
            [scores, OutputLayout { leading: 4, class_bias: None, ..scores }]
        };
        self.priors.iter().flat_map(level).collect()
    }

    pub(crate) fn decode(&self, maps: &[FeatureMap], size: [f32; 2], threshold: f32) -> Vec<Detection> {
        let floor = logit_floor(threshold);
        let mut found = Vec::new();
        for ([scores, offsets], priors) in maps.as_chunks().0.iter().zip(&self.priors) {
            let mut probabilities = vec![0.0; scores.channels / priors.len()];
            for (slot, logits) in scores.values.chunks(probabilities.len()).enumerate() {
                // A class scores at most what it would against the background alone.
                let min_alignment = logits[0] + floor;
                if !logits[1..].iter().fold(false, |any, &logit| any | (logit >= min_alignment)) {
                    continue;
                }
                softmax(logits, &mut probabilities);
                let prior = prior_at(
                    scores,
                    scores.coordinates(slot / priors.len()),
                    priors[slot % priors.len()],
                    size,
                );
                let bounds = decode_box(&prior, offsets.array(slot * 4));
                let classes = probabilities[1..].iter().enumerate().filter(|(_, score)| **score >= threshold);
                found.extend(classes.map(|(class, &score)| Detection { class, score, bounds }));
            }
        }
        found
    }
}
