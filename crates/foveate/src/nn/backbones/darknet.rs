//! Darknet-53 (Redmon and Farhadi 2018), with its layers in the order of Darknet's files.

use foveate_engine::{Builder, Conv, Value};

use super::Block;
use crate::nn::layers::{LEAKY, conv_norm};

pub(super) fn darknet53(b: &mut Builder, x: Value) -> Vec<Block> {
    let mut value = conv_norm(b, "stem", x, Conv::new(32, 3), LEAKY);
    let mut blocks = Vec::new();
    for (stage, count) in [1, 2, 8, 8, 4].into_iter().enumerate() {
        let width = 64 << stage;
        value = conv_norm(b, &format!("{stage}.down"), value, Conv::new(width, 3).stride(2), LEAKY);
        for index in 0..count {
            let x = conv_norm(b, &format!("{stage}.{index}.narrow"), value, Conv::new(width / 2, 1), LEAKY);
            let x = conv_norm(b, &format!("{stage}.{index}.widen"), x, Conv::new(width, 3), LEAKY);
            value = b.add(x, value);
            blocks.push(Block { value, stride: 2 << stage, is_residual: true });
        }
    }
    blocks
}
