//! Pooling from regions, sample by sample.

use crate::regions::{Pooling, Region, RegionGrid};
use crate::shape::Shape;

/// Calls `visit` with the map's pixel, its weight and the bin's number, for everything that each bin reads.
/// `inputs` are the regions and perhaps their moves.
fn for_each_read(
    grid: RegionGrid,
    map: Shape,
    inputs: &[Vec<f64>],
    mut visit: impl FnMut(usize, f64, usize),
) {
    let count = inputs[0].len() / Region::CHANNELS;
    let row = |input: &Vec<f64>, number: usize| -> Vec<f32> {
        input[number * input.len() / count..][..input.len() / count]
            .iter()
            .map(|&value| value as f32)
            .collect()
    };
    let reads = |edges: [f32; 2], bin: usize, cells: usize| -> Vec<(usize, f64)> {
        if grid.pooling == Pooling::Max {
            return grid.cells(edges, bin, cells).map(|cell| (cell, 1.0)).collect();
        }
        let samples = grid.samples(edges, bin, cells).map(f64::from);
        let weight_per_sample = (samples.len() as f64).recip();
        let pair = |at: f64| {
            [
                (at as usize, (1.0 - at.fract()) * weight_per_sample),
                (at.ceil() as usize, at.fract() * weight_per_sample),
            ]
        };
        samples.flat_map(pair).collect()
    };
    for number in 0..count {
        let region = Region::from_row(&row(&inputs[0], number), map, grid.stride);
        let [x1, y1, x2, y2] = region.window(&inputs.get(1).map_or(Vec::new(), |moves| row(moves, number)));
        for bin in 0..grid.side * grid.side {
            for (y, down) in reads([y1, y2], bin / grid.side, map.h) {
                for (x, across) in reads([x1, x2], bin % grid.side, map.w) {
                    visit(
                        (region.sample * map.h + y) * map.w + x,
                        down * across,
                        number * grid.side * grid.side + bin,
                    );
                }
            }
        }
    }
}

/// The pooled values, and for each maximum its pixel in its sample, or -1.
pub(super) fn pool(grid: RegionGrid, map: Shape, inputs: &[Vec<f64>], count: usize) -> [Vec<f64>; 2] {
    let (mut out, mut argmax) = (vec![0.0; count], vec![-1.0; count]);
    for_each_read(grid, map, &inputs[1..], |pixel, weight, bin| {
        for (c, to) in (bin * map.c..(bin + 1) * map.c).enumerate() {
            let value = inputs[0][pixel * map.c + c];
            if grid.pooling == Pooling::Align {
                out[to] += weight * value;
            } else if argmax[to] < 0.0 || value > out[to] {
                (out[to], argmax[to]) = (value, (pixel % (map.h * map.w)) as f64);
            }
        }
    });
    [out, argmax]
}

pub(super) fn gradient(
    grid: RegionGrid,
    map: Shape,
    inputs: &[Vec<f64>],
    argmax: Option<Vec<f64>>,
) -> Vec<f64> {
    let mut out = vec![0.0; map.count()];
    for_each_read(grid, map, &inputs[1..], |pixel, weight, bin| {
        for (c, from) in (bin * map.c..(bin + 1) * map.c).enumerate() {
            if argmax.as_ref().is_none_or(|argmax| argmax[from] == (pixel % (map.h * map.w)) as f64) {
                out[pixel * map.c + c] += weight * inputs[0][from];
            }
        }
    });
    out
}
