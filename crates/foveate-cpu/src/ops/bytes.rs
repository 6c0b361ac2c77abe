//! Dense kernels as signed bytes, with what turns their inputs into codes and their sums back into floats.

use std::ops::Range;

use foveate_engine::program::QuantizationParams;

use super::context::Context;
use super::panels::Packed;
use crate::kernels::rows::Tile;
use crate::memory::Buffer;

/// Adding this to a small float leaves it, rounded, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Fills `packed` from a kernel with `depth` weights to a filter.
///
/// # Safety
/// `packed` must be in int8, and sized for that kernel.
pub(super) unsafe fn pack(
    cx: &Context,
    packed: &Packed,
    weights: *const f32,
    depth: usize,
    params: QuantizationParams,
) {
    // Each of these runs along the depth: tap by tap, and channel by channel.
    let [scales, zero_points, means] = [params.scale, params.zero_point, params.mean].map(|tensor| {
        // SAFETY: the tensor lies in the weights, which nothing writes in inference.
        let values = unsafe { std::slice::from_raw_parts(cx.floats(tensor), cx.program[tensor].shape.c) };
        values.repeat(depth / values.len())
    });
    let mean_code = |k: usize| means[k] / scales[k] + zero_points[k] - cx.kernels.code_offset;
    let mean_codes: Vec<f32> = (0..depth).map(mean_code).collect();
    let filters = |filters: Range<usize>, panel: Tile, _: &mut Buffer| {
        let (mut scaled, mut bytes) = (vec![0.0; depth], vec![0; 4 * packed.depth]);
        for (column, filter) in filters.enumerate() {
            // SAFETY: the filter exists.
            let weights = unsafe { std::slice::from_raw_parts(weights.add(filter * depth), depth) };
            scaled
                .iter_mut()
                .zip(weights)
                .zip(&scales)
                .for_each(|((to, weight), scale)| *to = weight * scale);
            // The bits of floats without a sign are in their order, and compare as vector code.
            let largest = scaled.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
            let unit = f32::from_bits(largest).max(1e-30) / 127.0;
            for (value, byte) in scaled.iter_mut().zip(&mut bytes) {
                let rounded = *value / unit + ROUNDER;
                (*value, *byte) = (rounded - ROUNDER, rounded.to_bits() as u8);
            }
            // Inputs at their means then give what the exact weights would.
            let offset = dot(weights, &means) - unit * dot(&scaled, &mean_codes);
            // SAFETY: the panel and the two vectors have this column.
            unsafe {
                for (word, four) in bytes.as_chunks::<4>().0.iter().enumerate() {
                    panel.at(word, column).data.cast::<[u8; 4]>().write(*four);
                }
                packed.rescale[0].add(filter).write(unit);
                packed.rescale[1].add(filter).write(offset);
            }
        }
    };
    // SAFETY: the coding has room for the depth, and each task writes only its panel's columns.
    unsafe {
        for k in 0..depth {
            packed.coding[0].add(k).write(scales[k].recip());
            packed.coding[1].add(k).write(zero_points[k]);
        }
        packed.fill(cx, filters);
    }
}

/// In eight parts, which the compiler can keep in registers.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let parts =
        a.iter().zip(b).fold([0.0; 8], |parts, (a, b)| std::array::from_fn(|i| parts[i] + a[i] * b[i]));
    parts.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
