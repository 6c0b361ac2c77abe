//! Decoding and NMS as ONNX nodes.

use std::ops::Range;

use foveate_engine::Shape;

use super::INPUT;
use super::proto::{Attribute, FLOAT, INT64, ValueInfo};
use super::writer::Writer;
use crate::nn::heads::Head;
use crate::nn::heads::anchor_free::MAX_LOG_DISTANCE;
use crate::nn::heads::ssd::VARIANCES;

/// Every box, as `[batch, boxes, 4]`, before NMS.
pub(super) const CANDIDATE_BOXES: &str = "candidate_boxes";
/// Their scores, as `[batch, boxes, classes]`.
pub(super) const CANDIDATE_SCORES: &str = "candidate_scores";

/// The width and height of the input that the outputs' shapes are for.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub size: [u32; 2],
    /// Whether the file also takes other multiples of 32, and so has to measure its tensors.
    pub is_free: bool,
}

/// Writes the candidates, from the network's outputs of these names and shapes.
pub(super) fn write_candidates(
    w: &mut Writer,
    head: &Head,
    outputs: &[String],
    shapes: &[Shape],
    frame: Frame,
) {
    let layouts = head.layouts();
    let (mut all_scores, mut all_boxes) = (Vec::new(), Vec::new());
    for (level, first) in (0..outputs.len()).filter(|&at| layouts[at].class_bias.is_some()).enumerate() {
        let (shape, anchors) = (shapes[first], layouts[first].anchors);
        let (values, classes) = (shape.c / anchors, shape.c / anchors - layouts[first].leading);
        let strides = match head {
            Head::AnchorFree(head) => [head.strides[level]; 2],
            _ => [frame.size[0] as f32 / shape.w as f32, frame.size[1] as f32 / shape.h as f32],
        };
        let centres = centres(w, &outputs[first], shape, strides, frame);
        let scoring = by_cell(w, &outputs[first], anchors, values);
        let (scores, boxes) = match head {
            Head::AnchorFree(_) => {
                let placing = by_cell(w, &outputs[first + 1], anchors, 4);
                let logarithms = w.clip(&placing, f32::MIN, MAX_LOG_DISTANCE);
                let [before, after] = [0..2, 2..4]
                    .map(|sides| scaled_part(w, &logarithms, sides, Some("Exp"), &[strides], 1.0));
                (w.op("Sigmoid", &[&scoring]), corners(w, &centres, &before, &after))
            }
            Head::Ssd(head) => {
                let (placing, priors) = (by_cell(w, &outputs[first + 1], anchors, 4), &head.priors[level]);
                let moved = scaled_part(w, &placing, 0..2, None, priors, VARIANCES[0]);
                let logarithms = w.with_floats("Mul", &placing, &[], &[VARIANCES[1]]);
                let probabilities = w.op_with("Softmax", &[&scoring], [Attribute::int("axis", 3)]);
                (w.slice(&probabilities, 3, 1..values), centred(w, &centres, &moved, &logarithms, priors))
            }
            Head::Yolo(head) => {
                let (level, probabilities) = (&head.levels[level], w.op("Sigmoid", &[&scoring]));
                let fractions = w.with_floats("Sub", &probabilities, &[], &[0.5]);
                let moved = scaled_part(w, &fractions, 0..2, None, &[strides], level.reach);
                let [objectness, of_class] = [4..5, 5..values].map(|part| w.slice(&probabilities, 3, part));
                (
                    w.op("Mul", &[&of_class, &objectness]),
                    centred(w, &centres, &moved, &scoring, &level.anchors),
                )
            }
            Head::Region(_) => unreachable!("a region detector has no cells to decode"),
        };
        all_scores.push(w.reshape(&scores, &[0, -1, classes as i64]));
        all_boxes.push(w.reshape(&boxes, &[0, -1, 4]));
    }
    for (levels, name) in [(all_scores, CANDIDATE_SCORES), (all_boxes, CANDIDATE_BOXES)] {
        let joined = w.concat(&levels, 1);
        w.rename(&joined, name);
    }
}

/// A planar output as `[batch, cells, anchors, values]`.
fn by_cell(w: &mut Writer, output: &str, anchors: usize, values: usize) -> String {
    let channels_last = w.transpose(output, &[0, 2, 3, 1]);
    w.reshape(&channels_last, &[0, -1, anchors as i64, values as i64])
}

/// The centres of a planar output's cells in pixels, as `[cells, 1, 2]`.
fn centres(w: &mut Writer, output: &str, shape: Shape, [across, down]: [f32; 2], frame: Frame) -> String {
    if !frame.is_free {
        let centre =
            |cell| [((cell % shape.w) as f32 + 0.5) * across, ((cell / shape.w) as f32 + 0.5) * down];
        let centres: Vec<_> = (0..shape.h * shape.w).flat_map(centre).collect();
        return w.floats(&[shape.h * shape.w, 1, 2], &centres);
    }
    let (dims, [zero, one]) = (w.op("Shape", &[output]), [0, 1].map(|value| w.ints(&[], &[value])));
    // A row of points along x and a column of points along y add up to the grid.
    let [row, column] =
        [(3, [1, -1, 1], [across, 0.0]), (2, [-1, 1, 1], [0.0, down])].map(|(axis, line, step)| {
            let count = w.gather(&dims, 0, &[], &[axis]);
            let cells = w.op("Range", &[&zero, &count, &one]);
            let cells = w.cast(&cells, FLOAT);
            let middles = w.with_floats("Add", &cells, &[], &[0.5]);
            let middles = w.reshape(&middles, &line);
            w.with_floats("Mul", &middles, &[2], &step)
        });
    let grid = w.op("Add", &[&row, &column]);
    w.reshape(&grid, &[-1, 1, 2])
}

/// Two of each box's values, through a function if one is named, times `fraction` of its anchor's two sides.
fn scaled_part(
    w: &mut Writer,
    x: &str,
    part: Range<usize>,
    function: Option<&str>,
    sides: &[[f32; 2]],
    fraction: f32,
) -> String {
    let part = w.slice(x, 3, part);
    let part = function.map_or(part.clone(), |function| w.op(function, &[&part]));
    let factors: Vec<_> = sides.as_flattened().iter().map(|side| side * fraction).collect();
    w.with_floats("Mul", &part, &[sides.len(), 2], &factors)
}

/// Boxes around `centres + moved`, whose third and fourth `values` scale the anchors' `sides` exponentially.
fn centred(w: &mut Writer, centres: &str, moved: &str, values: &str, sides: &[[f32; 2]]) -> String {
    let centres = w.op("Add", &[moved, centres]);
    let halves = scaled_part(w, values, 2..4, Some("Exp"), sides, 0.5);
    corners(w, &centres, &halves, &halves)
}

fn corners(w: &mut Writer, centres: &str, before: &str, after: &str) -> String {
    let corners = [w.op("Sub", &[centres, before]), w.op("Add", &[centres, after])];
    w.concat(&corners, 3)
}

/// The input's width, height, width and height.
fn limits(w: &mut Writer, frame: Frame) -> String {
    if !frame.is_free {
        return w.floats(&[4], &[0, 1, 0, 1].map(|axis| frame.size[axis] as f32));
    }
    let dims = w.op("Shape", &[INPUT]);
    let sides = w.gather(&dims, 0, &[4], &[3, 2, 3, 2]);
    w.cast(&sides, FLOAT)
}

/// Writes the graph's outputs: the candidates that reach their class's threshold and survive NMS.
pub(super) fn write_selection(w: &mut Writer, thresholds: &[f32], overlap: f32, frame: Frame) {
    // ONNX has one threshold for all classes, which a score must exceed.
    let margins = w.with_floats("Sub", CANDIDATE_SCORES, &[thresholds.len()], thresholds);
    let margins = w.transpose(&margins, &[0, 2, 1]);
    let kept = w.suppress(CANDIDATE_BOXES, &margins, overlap);

    let [box_indices, score_indices] =
        [&[0, 2][..], &[0, 2, 1]].map(|order| w.gather(&kept, 1, &[order.len()], order));
    let boxes = w.op("GatherND", &[CANDIDATE_BOXES, &box_indices]);
    let (boxes, limits) = (w.op("Relu", &[&boxes]), limits(w, frame));
    let boxes = w.op("Min", &[&boxes, &limits]);
    let scores = w.op("GatherND", &[CANDIDATE_SCORES, &score_indices]);
    let [images, classes] = [0, 1].map(|column| w.gather(&kept, 1, &[], &[column]));
    write_detections(w, [boxes, scores, classes, images]);
}

/// Makes these values the graph's outputs.
pub(super) fn write_detections(w: &mut Writer, [boxes, scores, classes, images]: [String; 4]) {
    for (value, name, kind, dims) in [
        (boxes, "boxes", FLOAT, &[4][..]),
        (scores, "scores", FLOAT, &[]),
        (classes, "classes", INT64, &[]),
        (images, "pictures", INT64, &[]),
    ] {
        w.rename(&value, name);
        w.graph.output.push(ValueInfo::new(name, kind, "detections", dims));
    }
}
