//! Folding batch norms into the convolutions before them, for inference.

use super::network::{Network, Role};
use super::op::Op;
use crate::error::Result;

impl Network {
    /// An equal network for inference, in which each batch norm that alone reads a convolution is part of it.
    pub fn fold_batch_norms(&self) -> Result<Self> {
        let uses = self.graph.use_counts();
        let mut readers = vec![0; self.weights.len()];
        self.graph.nodes.iter().flat_map(|node| node.op.params()).for_each(|id| readers[id.0] += 1);
        let mut originals = self.graph.nodes.iter().enumerate();
        self.rewrite(0, |builder, value| {
            let Some((index, original)) = originals.next() else { return value };
            let Op::BatchNorm { gamma, beta, mean, variance, epsilon } = original.op else { return value };
            let mut conv = builder.node(builder.node(value).inputs[0]).clone();
            let Op::Conv { window, depthwise, weight, bias } = conv.op else { return value };
            if uses[original.inputs[0].0] != 1 {
                return value;
            }

            let [gamma, beta, mean, variance] = [gamma, beta, mean, variance].map(|id| &self.weights[id.0]);
            let scale: Vec<f32> = gamma.iter().zip(variance).map(|(g, v)| g / (v + epsilon).sqrt()).collect();
            let old_bias = bias.map(|id| builder.weights(id));
            let shift = |c: usize| beta[c] + (old_bias.map_or(0.0, |bias| bias[c]) - mean[c]) * scale[c];
            let shift = (0..conv.channels).map(shift).collect();
            // Fresh memory is most of the time that a model takes to load, so only a shared kernel is copied.
            let weight = if readers[weight.0] == 1 {
                weight
            } else {
                let (dims, copy) = (builder.param(weight).dims.clone(), builder.weights(weight).to_vec());
                builder.add_param(&format!("folded.{index}.weight"), dims, Role::Kernel, copy)
            };
            let kernel = builder.weights_mut(weight);
            if depthwise {
                for tap in kernel.chunks_mut(conv.channels) {
                    tap.iter_mut().zip(&scale).for_each(|(w, scale)| *w *= scale);
                }
            } else {
                let filter = kernel.len() / conv.channels;
                for (filter, scale) in kernel.chunks_mut(filter).zip(&scale) {
                    filter.iter_mut().for_each(|w| *w *= scale);
                }
            }

            let bias =
                builder.add_param(&format!("folded.{index}.bias"), vec![conv.channels], Role::Offset, shift);
            conv.op = Op::Conv { window, depthwise, weight, bias: Some(bias) };
            conv.tags.extend_from_slice(&original.tags);
            builder.push(conv)
        })
    }
}
