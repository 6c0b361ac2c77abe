//! ResNet (He et al. 2016), with each stride on a 3x3 convolution.

use foveate_engine::{Act, Builder, Conv, Value, Window};

use super::Block;
use crate::nn::layers::named_conv_norm;

pub(super) fn resnet18(b: &mut Builder, x: Value) -> Vec<Block> {
    network(b, x, [2, 2, 2, 2], |width, stride| vec![Conv::new(width, 3).stride(stride), Conv::new(width, 3)])
}

pub(super) fn resnet50(b: &mut Builder, x: Value) -> Vec<Block> {
    network(b, x, [3, 4, 6, 3], |width, stride| {
        vec![Conv::new(width, 1), Conv::new(width, 3).stride(stride), Conv::new(4 * width, 1)]
    })
}

/// `branch` gives a block's convolutions from its width and stride.
fn network(
    b: &mut Builder,
    x: Value,
    counts: [usize; 4],
    branch: fn(usize, usize) -> Vec<Conv>,
) -> Vec<Block> {
    let x = named_conv_norm(b, ["conv1", "bn1"], x, Conv::new(64, 7).stride(2), Act::Relu);
    let mut value = b.max_pool(x, Window::same(3, 2));
    let mut blocks = Vec::new();
    for (stage, count) in counts.into_iter().enumerate() {
        for index in 0..count {
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            let convs = branch(64 << stage, stride);
            value = b.scope(&format!("layer{}.{index}", stage + 1), |b| block(b, value, &convs, stride));
            blocks.push(Block { value, stride: 4 << stage, is_residual: true });
        }
    }
    blocks
}

fn block(b: &mut Builder, input: Value, convs: &[Conv], stride: usize) -> Value {
    let x = (1..).zip(convs).fold(input, |x, (number, &conv)| {
        let act = if number < convs.len() { Act::Relu } else { Act::Identity };
        named_conv_norm(b, [&format!("conv{number}"), &format!("bn{number}")], x, conv, act)
    });
    let skip = if stride == 1 && b.channels(x) == b.channels(input) {
        input
    } else {
        let projection = Conv::new(b.channels(x), 1).stride(stride);
        named_conv_norm(b, ["downsample.0", "downsample.1"], input, projection, Act::Identity)
    };
    let sum = b.add(x, skip);
    b.act(sum, Act::Relu)
}
