//! Measuring what a network's dense layers are given, so that they can take it as bytes.

use std::collections::BTreeMap;

use crate::device::{Device, Input};
use crate::error::{Error, Result};
use crate::graph::{Axes, Network, Node, Op, Reduction, Role, Value};
use crate::session::Inference;
use crate::shape::{Precision, Shape};

/// With fewer products to a result, or fewer results to an input, making bytes costs what their products save.
const MIN_DEPTH: usize = 64;
const MIN_FILTERS: usize = 40;

/// The minimum, maximum and mean of each channel of a layer's input.
pub type ChannelStatistics = [Vec<f32>; 3];

/// The layers that compute in [`Precision::Int8`], by the names of their kernels.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Calibration(pub BTreeMap<String, ChannelStatistics>);

/// Makes a [`Calibration`] from sample inputs.
pub struct Calibrator {
    /// Three outputs for each of `layers`.
    probe: Inference,
    layers: Vec<String>,
    found: Calibration,
    samples: usize,
}

impl Calibrator {
    /// Picks the layers that gain from it, on inputs of about these shapes. Those that give the network's
    /// outputs are left out, since no later layer averages their errors.
    pub fn new(network: &Network, inputs: &[Shape], device: Box<dyn Device>) -> Result<Self> {
        let (graph, shapes) = (&network.graph, network.graph.shapes(inputs)?);
        let (mut probe, mut layers) = (network.clone(), Vec::new());
        let mut push = |op, input, channels| {
            probe.graph.nodes.push(Node { op, inputs: vec![input], channels, tags: Vec::new() });
            Value(probe.graph.nodes.len() - 1)
        };
        let mut outputs = Vec::new();
        for (index, (node, shape)) in graph.nodes.iter().zip(shapes).enumerate() {
            let Op::Conv { depthwise: false, weight, .. } = node.op else { continue };
            let kernel = &graph.params[weight.0];
            if shape.h * shape.w > 1
                && shape.c >= MIN_FILTERS
                && kernel.count() / shape.c >= MIN_DEPTH
                && !graph.outputs.contains(&Value(index))
                && !layers.contains(&kernel.name)
            {
                let (x, channels) = (node.inputs[0], graph.nodes[node.inputs[0].0].channels);
                let negated = push(Op::Scale(-1.0), x, channels);
                for (x, reduction) in [(negated, Reduction::Max), (x, Reduction::Max), (x, Reduction::Mean)] {
                    outputs.push(push(Op::Reduce { reduction, axes: Axes::Space }, x, channels));
                }
                layers.push(kernel.name.clone());
            }
        }
        if !outputs.is_empty() {
            probe.graph.outputs = outputs;
        }
        let probe = Inference::new(&probe, device, Precision::F32)?;
        Ok(Self { probe, layers, found: Calibration::default(), samples: 0 })
    }

    /// Takes in a batch.
    pub fn observe(&mut self, inputs: &[Input]) -> Result<()> {
        let outputs = self.probe.run(inputs)?;
        for (layer, [negated, greatest, mean]) in self.layers.iter().zip(outputs.as_chunks().0) {
            let channels = mean.shape.c;
            let zeros = || [(); 3].map(|()| vec![0.0; channels]);
            let [minima, maxima, means] = self.found.0.entry(layer.clone()).or_insert_with(zeros);
            for index in 0..mean.values.len() {
                let (channel, seen) = (index % channels, self.samples + index / channels + 1);
                minima[channel] = minima[channel].min(-negated.values[index]);
                maxima[channel] = maxima[channel].max(greatest.values[index]);
                means[channel] += (mean.values[index] - means[channel]) / seen as f32;
            }
        }
        self.samples += outputs[0].shape.n;
        Ok(())
    }

    /// What it has seen.
    pub fn finish(self) -> Calibration {
        self.found
    }
}

impl Calibration {
    /// The network with an [`Op::Quantise`] before each calibrated layer that it has.
    pub fn apply(&self, network: &Network) -> Result<Network> {
        let mut mismatched = None;
        let marked = network.rewrite(0, |b, value| {
            let mut conv = b.node(value).clone();
            let Op::Conv { depthwise: false, weight, .. } = conv.op else { return value };
            let Some((layer, statistics)) = self.0.get_key_value(&b.param(weight).name) else { return value };
            let (x, channels) = (conv.inputs[0], b.channels(conv.inputs[0]));
            if statistics.iter().any(|part| part.len() != channels || !part.iter().all(|v| v.is_finite())) {
                mismatched = Some(layer);
                return value;
            }
            let [minima, maxima, means] = statistics;
            let (scales, zeros) = compute_quantization(minima, maxima);
            let [scale, zero_point, mean] =
                [("step", scales), ("zero", zeros), ("mean", means.clone())].map(|(name, values)| {
                    b.add_param(
                        &format!("quantise.{}.{name}", value.0),
                        vec![channels],
                        Role::Constant,
                        values,
                    )
                });
            let op = Op::Quantise { scale, zero_point, mean };
            conv.inputs[0] = b.push(Node { op, inputs: vec![x], channels, tags: Vec::new() });
            b.push(conv)
        })?;
        mismatched
            .map_or(Ok(marked), |layer| Err(Error::Graph(format!("the calibration of {layer:?} is damaged"))))
    }
}

/// For each channel, the scale of its 256 codes, and the zero point, which padding needs exactly.
fn compute_quantization(minima: &[f32], maxima: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let ranges: Vec<_> =
        minima.iter().zip(maxima).map(|(low, high)| (high.max(0.0) - low.min(0.0)).max(1e-9)).collect();
    let median = *ranges.clone().select_nth_unstable_by(ranges.len() / 2, f32::total_cmp).1;
    // The calibration images may not activate a channel, and its weights would round to zero, so a small range
    // is widened to its geometric mean with the median range.
    let grid = |(&range, low): (&f32, &f32)| {
        (range.max((range * median).sqrt()) / 255.0, (-255.0 * low.min(0.0) / range).round())
    };
    ranges.iter().zip(minima).map(grid).unzip()
}
