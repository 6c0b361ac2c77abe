//! The two-stage detectors as ONNX nodes. A file takes one image with its proposals, since no runtime has
//! selective search. Values for each region are `[regions, channels, 1, 1]`.

use foveate_engine::{MAX_LOG_GROWTH, Pooling, RegionGrid};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::INPUT;
use super::decoder::write_detections;
use super::proto::{Attribute, FLOAT, INT64, ValueInfo};
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::nn::heads::roi::{RegionHead, TARGET_SCALES};
use crate::nn::roi_settings::Policy;

/// The first operator set whose `RoiAlign` has half-pixel centres.
pub(super) const OPSET: i64 = 16;

const PROPOSALS: &str = "proposals";
/// The width and height of the image within the input.
const SIZE: &str = "size";

/// Declares the file's inputs, and returns the values that stand for the network's.
pub(super) fn write_inputs(w: &mut Writer, head: &RegionHead) -> Result<Vec<String>> {
    w.graph.input = vec![
        ValueInfo::ending_free(INPUT, FLOAT, &[1, 3], &["height", "width"]),
        ValueInfo::new(PROPOSALS, FLOAT, "regions", &[4]),
        ValueInfo::ending_free(SIZE, FLOAT, &[2], &[]),
    ];
    let mut inputs = vec![INPUT.into(), w.reshape(PROPOSALS, &[-1, 4, 1, 1])];
    if let Some(glimpses) = head.glimpses {
        if glimpses.policy == Policy::Random {
            return Err(Error::invalid("random glimpses are a control, which is not exported"));
        }
        let offsets = glimpses.offsets(1, false, &mut ChaCha8Rng::seed_from_u64(0));
        inputs.push(w.floats(&[1, offsets.len(), 1, 1], &offsets));
    }
    Ok(inputs)
}

/// The engine's `Region::window`, for moves of `size` channels.
fn window(w: &mut Writer, regions: &str, moves: Option<(&str, usize)>) -> String {
    let [mut start, mut end] = [0..2, 2..4].map(|part| w.slice(regions, 1, part));
    if let Some((moves, size)) = moves {
        let (sides, shifts) = (w.op("Sub", &[&end, &start]), w.slice(moves, 1, 0..2));
        let fractions = w.with_floats("Add", &shifts, &[], &[0.5]);
        let (reach, mut halves) =
            (w.op("Mul", &[&fractions, &sides]), w.with_floats("Mul", &sides, &[], &[0.5]));
        if size == 4 {
            let logarithms = w.slice(moves, 1, 2..4);
            let logarithms = w.clip(&logarithms, -MAX_LOG_GROWTH, MAX_LOG_GROWTH);
            let growths = w.op("Exp", &[&logarithms]);
            halves = w.op("Mul", &[&halves, &growths]);
        }
        let centres = w.op("Add", &[&start, &reach]);
        [start, end] = ["Sub", "Add"].map(|op_type| w.op(op_type, &[&centres, &halves]));
    }
    let limits = w.reshape(SIZE, &[1, 2, 1, 1]);
    let last = w.with_floats("Sub", &limits, &[], &[1.0]);
    let (start, end) = (w.op("Min", &[&start, &last]), w.op("Min", &[&end, &limits]));
    let start = w.op("Relu", &[&start]);
    let min = w.with_floats("Add", &start, &[], &[1.0]);
    let end = w.op("Max", &[&end, &min]);
    w.concat(&[start, end], 1)
}

pub(super) fn pool(
    w: &mut Writer,
    grid: RegionGrid,
    [map, regions]: [&str; 2],
    moves: Option<(&str, usize)>,
) -> String {
    let windows = window(w, regions, moves);
    let (windows, scale) =
        (w.reshape(&windows, &[-1, 4]), Attribute::float("spatial_scale", (grid.stride as f32).recip()));
    let column = w.slice(&windows, 1, 0..1);
    let images = w.with_floats("Mul", &column, &[], &[0.0]);
    let bins = match grid.pooling {
        Pooling::Max => {
            let rows = w.concat(&[images, windows], 1);
            w.op_with("MaxRoiPool", &[map, &rows], [scale, Attribute::ints("pooled_shape", &[grid.side; 2])])
        }
        Pooling::Align => {
            let images = w.reshape(&images, &[-1]);
            let images = w.cast(&images, INT64);
            let [height, width] =
                ["output_height", "output_width"].map(|name| Attribute::int(name, grid.side));
            w.op_with("RoiAlign", &[map, &windows, &images], [scale, height, width])
        }
    };
    let channels_last = w.transpose(&bins, &[0, 2, 3, 1]);
    w.reshape(&channels_last, &[0, -1, 1, 1])
}

/// Writes the graph's outputs, from the network's two.
pub(super) fn write_selection(
    w: &mut Writer,
    regions: &str,
    outputs: &[String],
    thresholds: &[f32],
    overlap: f32,
) {
    let classes = thresholds.len();
    let moves = w.reshape(&outputs[1], &[0, 4, -1, 1]);
    let moves = w.with_floats("Mul", &moves, &[4, 1, 1], &TARGET_SCALES);
    let boxes = window(w, regions, Some((&moves, 4)));
    let odds = w.op_with("Softmax", &[&outputs[0]], [Attribute::int("axis", 1)]);
    let scores = w.slice(&odds, 1, 1..1 + classes);

    // Each class has its own boxes, so it stands where an image of a batch would.
    let (boxes, scores) = (w.transpose(&boxes, &[2, 0, 1, 3]), w.transpose(&scores, &[1, 2, 0, 3]));
    let [boxes, scores] = [boxes, scores].map(|values| w.reshape(&values, &[0, 0, 0]));
    let margins = w.with_floats("Sub", &scores, &[classes, 1, 1], thresholds);
    let kept = w.suppress(&boxes, &margins, overlap);
    let places = w.gather(&kept, 1, &[2], &[0, 2]);
    let (boxes, scores) = (w.op("GatherND", &[&boxes, &places]), w.op("GatherND", &[&scores, &kept]));
    let [classes, images] = [0, 1].map(|column| w.gather(&kept, 1, &[], &[column]));
    write_detections(w, [boxes, scores, classes, images]);
}
