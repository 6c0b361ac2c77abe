//! The anchor-free detector: a light path-aggregation neck (Liu et al. 2018), and a head in which each cell
//! scores the classes and gives its distance to the four sides of a box (Tian et al. 2019).

pub(crate) mod loss;

use foveate_data::BoundingBox;
use foveate_engine::{Act, Builder, Conv, Value};
use serde::{Deserialize, Serialize};

use super::{FeatureMap, Head, OutputLayout};
use crate::detection::Detection;
use crate::nn::attention::Site;
use crate::nn::backbones::Features;
use crate::nn::layers::{conv_norm, output, set_biases};
use crate::nn::spec::ModelSpec;
use crate::ops::math::{exp, logit_floor, sigmoid};

const ACT: Act = Act::Relu6;
/// A side is at most `e` to this power strides from its cell.
pub(crate) const MAX_LOG_DISTANCE: f32 = 4.0;

/// The decoder of the anchor-free detector. Each level has two outputs: class logits, then the logarithms of
/// the distances, in strides, to the left, top, right and bottom.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnchorFreeHead {
    /// For each level, finest first, the input pixels to a cell's side.
    pub strides: Vec<f32>,
}

pub(crate) fn build(
    b: &mut Builder,
    features: &Features,
    spec: &ModelSpec,
    classes: usize,
) -> (Head, Vec<Value>) {
    let head = AnchorFreeHead { strides: features.strides.map(|stride| stride as f32).into() };
    let levels = b.scope("neck", |b| neck(b, features, spec));
    let mut outputs = Vec::new();
    for (x, &stride) in levels.into_iter().zip(&head.strides) {
        b.scope(&format!("head.{stride}"), |b| {
            let scores = units(b, "class", x, spec.filter(3), 2);
            outputs.push(output(b, "class.out", scores, classes, Some(class_bias(stride))));
            let sides = units(b, "box", x, spec.filter(3), 2);
            let sides = output(b, "box.out", sides, 4, None);
            set_biases(b, sides, 0, 1, 2.5f32.ln());
            outputs.push(sides);
        });
    }
    (Head::AnchorFree(head), outputs)
}

/// A level with more cells has fewer objects to a cell.
fn class_bias(stride: f32) -> f32 {
    1.5 * stride.log2() - 13.0
}

fn neck(b: &mut Builder, features: &Features, spec: &ModelSpec) -> [Value; 3] {
    let (levels, name) =
        (features.levels(), |path: &str, level: usize| format!("{path}.{}", features.strides[level]));
    let [fine, middle, coarse] = [0, 1, 2].map(|level| {
        conv_norm(b, &name("lateral", level), levels[level], Conv::new(spec.neck_width(), 1), ACT)
    });
    Site::Spatial.mark(b, fine);
    let fuse = |b: &mut Builder, name: &str, x: Value, other: Value| {
        let sum = b.add(x, other);
        let fused = units(b, name, sum, spec.filter(5), spec.neck_depth);
        Site::Channel.mark(b, fused)
    };
    let top_down = |b: &mut Builder, name: &str, x: Value, coarser: Value| {
        let enlarged = b.resize_like(coarser, x);
        fuse(b, name, x, enlarged)
    };
    let bottom_up = |b: &mut Builder, name: &str, x: Value, finer: Value| {
        let reduced = unit(b, &format!("{name}.reduce"), finer, spec.filter(5).stride(2));
        fuse(b, name, x, reduced)
    };
    let middle = top_down(b, &name("top_down", 1), middle, coarse);
    let fine = top_down(b, &name("top_down", 0), fine, middle);
    let middle = bottom_up(b, &name("bottom_up", 1), middle, fine);
    [fine, middle, bottom_up(b, &name("bottom_up", 2), coarse, middle)]
}

impl ModelSpec {
    /// A unit's convolution: depth-wise with this kernel size, or else dense.
    fn filter(&self, kernel: usize) -> Conv {
        if self.neck_dense { Conv::new(self.neck_width(), 3) } else { Conv::depthwise(kernel) }
    }
}

/// A dense convolution, or a depth-wise one and then a point-wise one.
fn unit(b: &mut Builder, name: &str, x: Value, filter: Conv) -> Value {
    if filter.channels.is_some() {
        return conv_norm(b, name, x, filter, ACT);
    }
    b.scope(name, |b| {
        let x = conv_norm(b, "dw", x, filter, ACT);
        conv_norm(b, "pw", x, Conv::new(b.channels(x), 1), ACT)
    })
}

fn units(b: &mut Builder, name: &str, x: Value, filter: Conv, count: usize) -> Value {
    (0..count).fold(x, |x, index| unit(b, &format!("{name}.{index}"), x, filter))
}

/// The distance, in strides, that an output stands for.
#[inline(always)]
fn distance(output: f32) -> f32 {
    exp(output.clamp(-20.0, MAX_LOG_DISTANCE))
}

/// The box, in cells, at these distances from the centre of the cell at this column and row.
#[inline(always)]
fn box_around([column, row]: [f32; 2], [left, top, right, bottom]: [f32; 4]) -> BoundingBox {
    let (x, y) = (column + 0.5, row + 0.5);
    BoundingBox::new(x - left, y - top, x + right, y + bottom)
}

impl AnchorFreeHead {
    pub(crate) fn is_valid(&self) -> bool {
        !self.strides.is_empty() && self.strides.iter().all(|stride| (1.0..=1024.0).contains(stride))
    }

    pub(crate) fn layouts(&self) -> Vec<OutputLayout> {
        let level = |&stride: &f32| {
            let scores = OutputLayout { anchors: 1, leading: 0, class_bias: Some(class_bias(stride)) };
            [scores, OutputLayout { anchors: 1, leading: 4, class_bias: None }]
        };
        self.strides.iter().flat_map(level).collect()
    }

    pub(crate) fn decode(&self, maps: &[FeatureMap], threshold: f32) -> Vec<Detection> {
        let floor = logit_floor(threshold);
        let mut found = Vec::new();
        for ([scores, sides], &stride) in maps.as_chunks().0.iter().zip(&self.strides) {
            for (index, &logit) in scores.values.iter().enumerate().filter(|(_, logit)| **logit >= floor) {
                let (cell, class, score) = (index / scores.channels, index % scores.channels, sigmoid(logit));
                if score >= threshold {
                    let bounds = box_around(sides.coordinates(cell), sides.array(cell * 4).map(distance));
                    found.push(Detection { class, score, bounds: bounds.scale(stride, stride) });
                }
            }
        }
        found
    }
}
