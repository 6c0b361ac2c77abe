//! The backbones made of inverted residuals: MobileNetV2 and EfficientNet-B0.

use foveate_engine::{Act, Axes, Builder, Conv, Reduction, Value};

use super::Block;
use crate::nn::layers::named_conv_norm;

/// Widen, filter each channel, and narrow again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct InvertedResidual {
    pub expansion: usize,
    pub channels: usize,
    pub kernel: usize,
    pub stride: usize,
    pub act: Act,
    /// Whether a squeeze-and-excitation gate follows the depth-wise convolution.
    pub excites: bool,
}

impl InvertedResidual {
    /// The block up to its projection, without the skip.
    pub fn branch(&self, b: &mut Builder, input: Value) -> Value {
        let narrow = b.channels(input);
        let (x, filter, projection) = if self.expansion == 1 {
            (input, ["conv_dw", "bn1"], ["conv_pw", "bn2"])
        } else {
            let widen = Conv::new(narrow * self.expansion, 1);
            let x = named_conv_norm(b, ["conv_pw", "bn1"], input, widen, self.act);
            (x, ["conv_dw", "bn2"], ["conv_pwl", "bn3"])
        };
        let mut x = named_conv_norm(b, filter, x, Conv::depthwise(self.kernel).stride(self.stride), self.act);
        if self.excites {
            let gate = b.reduce(x, Reduction::Mean, Axes::Space);
            let gate = b.conv("se.conv_reduce", gate, Conv::new(narrow / 4, 1).bias(0.0));
            let gate = b.act(gate, self.act);
            let gate = b.conv("se.conv_expand", gate, Conv::new(b.channels(x), 1).bias(0.0));
            let gate = b.act(gate, Act::Sigmoid);
            x = b.mul(x, gate);
        }
        named_conv_norm(b, projection, x, Conv::new(self.channels, 1), Act::Identity)
    }
}

/// Expansion, channels, blocks, the first block's stride, and kernel size.
type Stage = [usize; 5];

pub(crate) fn mobilenet_v2(b: &mut Builder, x: Value) -> Vec<Block> {
    const STAGES: [Stage; 7] = [
        [1, 16, 1, 1, 3],
        [6, 24, 2, 2, 3],
        [6, 32, 3, 2, 3],
        [6, 64, 4, 2, 3],
        [6, 96, 3, 1, 3],
        [6, 160, 3, 2, 3],
        [6, 320, 1, 1, 3],
    ];
    network(b, x, &STAGES, Act::Relu6, false)
}

/// The first `stages` of the seven.
pub(crate) fn efficientnet_b0(b: &mut Builder, x: Value, stages: usize) -> Vec<Block> {
    const STAGES: [Stage; 7] = [
        [1, 16, 1, 1, 3],
        [6, 24, 2, 2, 3],
        [6, 40, 2, 2, 5],
        [6, 80, 3, 2, 3],
        [6, 112, 3, 1, 5],
        [6, 192, 4, 2, 5],
        [6, 320, 1, 1, 3],
    ];
    network(b, x, &STAGES[..stages], Act::Silu, true)
}

fn network(b: &mut Builder, x: Value, stages: &[Stage], act: Act, excites: bool) -> Vec<Block> {
    let value = named_conv_norm(b, ["conv_stem", "bn1"], x, Conv::new(32, 3).stride(2), act);
    let mut last = Block { value, stride: 2, is_residual: false };
    let mut blocks = Vec::new();
    for (stage, &[expansion, channels, count, stride, kernel]) in stages.iter().enumerate() {
        for index in 0..count {
            let is_residual = index > 0;
            let stride = if is_residual { 1 } else { stride };
            let block = InvertedResidual { expansion, channels, kernel, stride, act, excites };
            let branch = b.scope(&format!("blocks.{stage}.{index}"), |b| block.branch(b, last.value));
            let value = if is_residual { b.add(branch, last.value) } else { branch };
            last = Block { value, stride: last.stride * stride, is_residual };
            blocks.push(last);
        }
    }
    blocks
}
