//! A Darknet `.weights` file: a header, then each convolution's floats in turn.

use foveate_engine::{Network, Node, Op, Param, ParamId};

use crate::error::{Error, Result};
use crate::model::tensors::{from_planar, little_endian_floats};

/// The floats that are still to be read.
pub(super) struct Weights<'a>(&'a [u8]);

impl<'a> Weights<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let version = bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        let header = match *version.take(2).collect::<Vec<_>>() {
            // The count of images seen became 64 bits wide in version 0.2.
            [major @ 0..1000, minor @ 0..1000] => Some(if major * 10 + minor >= 2 { 20 } else { 16 }),
            _ => None,
        };
        let floats = header.and_then(|header| bytes.get(header..));
        floats.map(Self).ok_or_else(|| Error::invalid("not a Darknet weights file"))
    }

    pub fn bytes_left(&self) -> usize {
        self.0.len()
    }

    /// The next parameter, in the engine's layout, unless the file ends first.
    pub fn read(&mut self, param: &Param) -> Option<Vec<f32>> {
        let bytes = self.0.split_off(..param.count() * size_of::<f32>())?;
        Some(from_planar(param, &little_endian_floats(bytes)))
    }
}

/// A layer's parameters in the order of the file, from its convolutions (one for each group) and batch norm.
pub(super) fn stored_order<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Vec<ParamId> {
    let (mut vectors, mut kernels) = (Vec::new(), Vec::new());
    for node in nodes {
        match node.op {
            Op::Conv { weight, bias, .. } => {
                kernels.push(weight);
                vectors.extend(bias);
            }
            Op::BatchNorm { gamma, beta, mean, variance, .. } => {
                vectors.extend([beta, gamma, mean, variance])
            }
            _ => {}
        }
    }
    [vectors, kernels].concat()
}

/// Fills a Darknet-53 backbone from the start of a file, which may be `darknet53.conv.74` or a whole YOLOv3.
pub(crate) fn fill_backbone(network: &mut Network, bytes: &[u8]) -> Result<()> {
    let (graph, mut weights) = (&network.graph, Weights::new(bytes)?);
    for norm in graph.nodes.iter().filter(|node| matches!(node.op, Op::BatchNorm { .. })) {
        for id in stored_order([&graph.nodes[norm.inputs[0].0], norm]) {
            let param = &graph.params[id.0];
            if param.name.starts_with("backbone.") {
                let values = weights.read(param);
                network.weights[id.0] = values.ok_or_else(|| Error::invalid("too short for Darknet-53"))?;
            }
        }
    }
    Ok(())
}
