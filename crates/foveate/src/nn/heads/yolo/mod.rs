//! YOLOv3 (Redmon and Farhadi 2018): three branches from coarse to fine, each with three anchors a cell.

pub(crate) mod anchors;
pub(crate) mod loss;

use foveate_data::BoundingBox;
use foveate_engine::{Builder, Conv, Value};
use serde::{Deserialize, Serialize};

use super::{FeatureMap, Head, OutputLayout, are_valid_anchor_sizes};
use crate::detection::Detection;
use crate::nn::attention::{Site, mark_stages};
use crate::nn::backbones::Features;
use crate::nn::layers::{LEAKY, conv_norm, output, set_biases};
use crate::nn::spec::ModelSpec;
use crate::ops::math::{exp, logit_floor, sigmoid};

/// The paper's clusters of COCO's boxes, coarsest level first.
const COCO_ANCHORS: [[[f32; 2]; 3]; 3] = [
    [[116.0, 90.0], [156.0, 198.0], [373.0, 326.0]],
    [[30.0, 61.0], [62.0, 45.0], [59.0, 119.0]],
    [[10.0, 13.0], [16.0, 30.0], [33.0, 23.0]],
];

/// Where objectness lies among an anchor's values: after the box, and before the classes.
const OBJECTNESS: usize = 4;
const CLASS_BIAS: f32 = -2.0;

/// The decoder of YOLOv3. Each level has one output, anchor by anchor: x, y, width, height, objectness and
/// the classes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct YoloHead {
    /// One for each output.
    pub levels: Vec<YoloLevel>,
}

/// One scale of YOLOv3.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct YoloLevel {
    /// The width and height of each anchor, in pixels of the input.
    pub anchors: Vec<[f32; 2]>,
    /// The side, in cells, of the square in which a box's centre lies: Darknet's `scale_x_y`.
    pub reach: f32,
}

pub(crate) fn build(
    b: &mut Builder,
    features: &Features,
    spec: &ModelSpec,
    classes: usize,
) -> (Head, Vec<Value>) {
    mark_stages(b, &features.blocks);
    let levels = COCO_ANCHORS.map(|anchors| YoloLevel { anchors: anchors.into(), reach: 1.0 });
    let mut outputs = Vec::new();
    let mut coarser = None;
    for (feature, (level, stride)) in
        features.levels().into_iter().rev().zip(levels.iter().zip(features.strides.into_iter().rev()))
    {
        let width = spec.neck_width() * stride / 8;
        b.scope(&format!("head.{stride}"), |b| {
            let mut x = coarser.map_or(feature, |coarser| {
                let lateral = conv_norm(b, "lateral", coarser, Conv::new(width, 1), LEAKY);
                let enlarged = b.resize_like(lateral, feature);
                b.concat(&[enlarged, feature])
            });
            for index in 0..6 {
                coarser = Some(x);
                let conv = if index % 2 == 0 { Conv::new(width, 1) } else { Conv::new(2 * width, 3) };
                x = conv_norm(b, &index.to_string(), x, conv, LEAKY);
                Site::Channel.mark(b, x);
            }
            let y = output(b, "out", x, level.layout().channels(classes), Some(CLASS_BIAS));
            start_biases(b, y, classes, stride);
            outputs.push(y);
        });
    }
    (Head::Yolo(YoloHead { levels: levels.into() }), outputs)
}

/// Makes a fresh output say that its boxes are its anchors, and that nearly all of them are empty.
pub(crate) fn start_biases(b: &mut Builder, output: Value, classes: usize, stride: usize) {
    let period = OBJECTNESS + 1 + classes;
    set_biases(b, output, 0, 1, CLASS_BIAS);
    (0..OBJECTNESS).for_each(|first| set_biases(b, output, first, period, 0.0));
    set_biases(b, output, OBJECTNESS, period, 1.5 * (stride as f32).log2() - 12.0);
}

impl YoloLevel {
    pub(crate) fn layout(&self) -> OutputLayout {
        OutputLayout { anchors: self.anchors.len(), leading: OBJECTNESS + 1, class_bias: Some(CLASS_BIAS) }
    }

    /// The box of the anchor numbered `slot`, counted cell by cell, from its first four values.
    fn decode_box(
        &self,
        map: &FeatureMap,
        slot: usize,
        [x, y, width, height]: [f32; 4],
        size: [f32; 2],
    ) -> BoundingBox {
        let ([column, row], anchor) =
            (map.coordinates(slot / self.anchors.len()), self.anchors[slot % self.anchors.len()]);
        let [across, down] = map.strides(size);
        let within = |logit| 0.5 + self.reach * (sigmoid(logit) - 0.5);
        let (x, y) = ((column + within(x)) * across, (row + within(y)) * down);
        BoundingBox::from_centre(x, y, anchor[0] * exp(width), anchor[1] * exp(height))
    }
}

impl YoloHead {
    pub(crate) fn is_valid(&self) -> bool {
        let is_valid =
            |level: &YoloLevel| are_valid_anchor_sizes(&level.anchors) && (0.5..=4.0).contains(&level.reach);
        !self.levels.is_empty() && self.levels.iter().all(is_valid)
    }

    pub(crate) fn decode(&self, maps: &[FeatureMap], size: [f32; 2], threshold: f32) -> Vec<Detection> {
        let floor = logit_floor(threshold);
        let mut found = Vec::new();
        for (map, level) in maps.iter().zip(&self.levels) {
            let slots = map.values.chunks(map.channels / level.anchors.len()).enumerate();
            for (slot, values) in slots.filter(|(_, values)| values[OBJECTNESS] >= floor) {
                let bounds = level.decode_box(map, slot, map.array(slot * values.len()), size);
                let objectness = sigmoid(values[OBJECTNESS]);
                let scores = values[OBJECTNESS + 1..].iter().map(|&logit| objectness * sigmoid(logit));
                let classes = scores.enumerate().filter(|(_, score)| *score >= threshold);
                found.extend(classes.map(|(class, score)| Detection { class, score, bounds }));
            }
        }
        found
    }
}
