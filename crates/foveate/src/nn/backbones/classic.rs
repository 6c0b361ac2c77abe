//! The plain networks that Fast R-CNN was published on. Their parameters are named as in torchvision.

use foveate_engine::{Act, Builder, Conv, Init, Value, Window};

use super::Block;

/// Without batch norm, a signal keeps its size through a ReLU only with this start (He et al. 2015).
fn conv_relu(b: &mut Builder, layer: usize, x: Value, conv: Conv) -> Value {
    let fan_in = b.channels(x) * conv.window.size * conv.window.size;
    let x = b.conv(
        &format!("features.{layer}"),
        x,
        conv.bias(0.0).init(Init::Normal((2.0 / fan_in as f32).sqrt())),
    );
    b.act(x, Act::Relu)
}

fn block(value: Value, stride: usize) -> Block {
    Block { value, stride, is_residual: false }
}

pub(super) fn vgg16(b: &mut Builder, mut x: Value) -> Vec<Block> {
    let (mut blocks, mut layer) = (Vec::new(), 0);
    for (stage, (channels, count)) in
        [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)].into_iter().enumerate()
    {
        for _ in 0..count {
            x = conv_relu(b, layer, x, Conv::new(channels, 3));
            layer += 2;
        }
        blocks.push(block(x, 1 << stage));
        x = b.max_pool(x, Window { size: 2, stride: 2, pad: [0, 1] });
        layer += 1;
    }
    blocks.push(block(x, 32));
    blocks
}

/// With the padding that Fast R-CNN gives it, which centres each cell on its pixels.
pub(super) fn caffenet(b: &mut Builder, x: Value) -> Vec<Block> {
    let pool = Window::same(3, 2);
    let x = conv_relu(b, 0, x, Conv::new(64, 11).stride(4));
    let x = b.max_pool(x, pool);
    let second = conv_relu(b, 3, x, Conv::new(192, 5));
    let x = b.max_pool(second, pool);
    let layers = [(6, 384), (8, 256), (10, 256)].into_iter();
    let fifth = layers.fold(x, |x, (layer, channels)| conv_relu(b, layer, x, Conv::new(channels, 3)));
    vec![block(second, 8), block(fifth, 16), block(b.max_pool(fifth, pool), 32)]
}
