//! The engine's operations as ONNX's, on planar tensors.

use foveate_engine::{Act, Axes, Network, Node, Op, ParamId, Reduction, Shape, Window};

use super::proto::Attribute;
use super::regions;
use super::writer::Writer;
use crate::model::tensors::{planar_dims, to_planar};

/// Runtimes add up a global average pool in `f32`, one pixel after another. Beyond this many pixels that rounding
/// error changes detections, so the mean is taken by rows first.
const MAX_POOLED_PIXELS: usize = 1 << 17;

/// Writes a network whose nodes have these shapes and whose inputs these names, and returns the names of its outputs.
pub(super) fn write(w: &mut Writer, network: &Network, shapes: &[Shape], given: &[String]) -> Vec<String> {
    let mut given = given.iter().cloned();
    let mut names: Vec<String> = Vec::new();
    for (node, &shape) in network.graph.nodes.iter().zip(shapes) {
        if node.op == Op::Input {
            names.push(given.next().unwrap_or_default());
            continue;
        }
        let inputs: Vec<_> = node.inputs.iter().map(|input| names[input.0].as_str()).collect();
        let given = node.inputs.first().map_or(shape, |input| shapes[input.0]);
        names.push(operation(w, network, node, &inputs, [given, shape]));
    }
    network.graph.outputs.iter().map(|output| names[output.0].clone()).collect()
}

fn operation(
    w: &mut Writer,
    network: &Network,
    node: &Node,
    inputs: &[&str],
    [given, shape]: [Shape; 2],
) -> String {
    let x = inputs[0];
    let with_params = |w: &mut Writer, op_type, attributes: Vec<Attribute>| {
        let constant = |id: ParamId| {
            let param = &network.graph.params[id.0];
            w.floats(&planar_dims(param), &to_planar(param, &network.weights[id.0]))
        };
        let params: Vec<_> = node.op.params().into_iter().map(constant).collect();
        let inputs: Vec<_> = [x].into_iter().chain(params.iter().map(String::as_str)).collect();
        w.op_with(op_type, &inputs, attributes)
    };
    match node.op {
        Op::Normalise { scale, shift } => {
            let scaled = w.with_floats("Mul", x, &[1, shape.c, 1, 1], &network.weights[scale.0]);
            w.with_floats("Add", &scaled, &[1, shape.c, 1, 1], &network.weights[shift.0])
        }
        Op::Conv { window, depthwise, .. } => {
            let group = Attribute::int("group", if depthwise { shape.c } else { 1 });
            with_params(w, "Conv", window_attributes(window).into_iter().chain([group]).collect())
        }
        Op::BatchNorm { epsilon, .. } => {
            with_params(w, "BatchNormalization", vec![Attribute::float("epsilon", epsilon)])
        }
        Op::Act(act) => activation(w, x, act),
        Op::Scale(factor) => w.with_floats("Mul", x, &[], &[factor]),
        Op::Add => w.op("Add", inputs),
        Op::Mul => w.op("Mul", inputs),
        Op::MaxPool(window) => w.op_with("MaxPool", inputs, window_attributes(window)),
        Op::Reduce { reduction: Reduction::Mean, axes: Axes::Space }
            if given.h * given.w > MAX_POOLED_PIXELS =>
        {
            let row_means = w.op_with("ReduceMean", inputs, [Attribute::ints("axes", &[3])]);
            w.op("GlobalAveragePool", &[&row_means])
        }
        Op::Reduce { reduction: Reduction::Mean, axes: Axes::Space } => w.op("GlobalAveragePool", inputs),
        Op::Reduce { reduction, axes } => {
            let op_type = if reduction == Reduction::Max { "ReduceMax" } else { "ReduceMean" };
            w.op_with(
                op_type,
                inputs,
                [Attribute::ints("axes", if axes == Axes::Space { &[2, 3] } else { &[1] })],
            )
        }
        Op::ResizeLike | Op::Upsample(_) => resize(w, x, [given.h, given.w], [shape.h, shape.w]),
        Op::Input | Op::Detach | Op::Quantise { .. } => x.into(),
        Op::PoolRegions(grid) => {
            let moves = node.inputs.get(2).map(|moves| (inputs[2], network.graph.nodes[moves.0].channels));
            regions::pool(w, grid, [x, inputs[1]], moves)
        }
        Op::Concat => w.concat(inputs, 1),
        Op::Slice { start } => w.slice(x, 1, start..start + shape.c),
    }
}

fn window_attributes(Window { size, stride, pad: [before, after] }: Window) -> [Attribute; 3] {
    [
        Attribute::ints("kernel_shape", &[size; 2]),
        Attribute::ints("strides", &[stride; 2]),
        Attribute::ints("pads", &[before, before, after, after]),
    ]
}

fn activation(w: &mut Writer, x: &str, act: Act) -> String {
    match act {
        Act::Identity => w.op("Identity", &[x]),
        Act::Relu => w.op("Relu", &[x]),
        Act::Relu6 => w.clip(x, 0.0, 6.0),
        Act::Leaky(slope) => w.op_with("LeakyRelu", &[x], [Attribute::float("alpha", slope)]),
        Act::Sigmoid => w.op("Sigmoid", &[x]),
        Act::Silu => {
            let gate = w.op("Sigmoid", &[x]);
            w.op("Mul", &[x, &gate])
        }
    }
}

fn resize(w: &mut Writer, x: &str, old: [usize; 2], new: [usize; 2]) -> String {
    if (0..2).all(|axis| new[axis].is_multiple_of(old[axis])) {
        let scales = w.floats(&[4], &[1, 1, new[0] / old[0], new[1] / old[1]].map(|scale| scale as f32));
        let nearest = [
            ("mode", "nearest"),
            ("coordinate_transformation_mode", "asymmetric"),
            ("nearest_mode", "floor"),
        ];
        return w.op_with(
            "Resize",
            &[x, "", &scales],
            nearest.map(|(name, value)| Attribute::text(name, value)),
        );
    }
    // Runtimes round a fractional scale differently, so the cells are listed.
    (0..2).fold(x.into(), |x, axis| {
        let cells: Vec<_> = (0..new[axis]).map(|cell| (cell * old[axis] / new[axis]) as i64).collect();
        w.gather(&x, 2 + axis, &[cells.len()], &cells)
    })
}
