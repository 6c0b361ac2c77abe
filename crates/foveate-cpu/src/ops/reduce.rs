//! Global pooling, over space or over channels, and the reverse.

use std::ops::Range;

use foveate_engine::Axes;
use foveate_engine::program::TensorId;

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::tiling::{TILE, chunks, partition, row_of, runs};
use crate::kernels::rows::{Block, Raw, Tile, Writer};
use crate::memory::Buffer;

/// The pixels that are summed before their total is set aside. Without that second level, the rounding error of
/// an `f32` sum grows with the area of the feature map.
const PARTIAL_SUM_PIXELS: usize = 4096;

/// Some channels of one sample, as they are reduced over space.
struct Strip {
    /// Its first element of the result.
    start: usize,
    channels: usize,
    /// Three rows for the reduction's own use, which start as given. The first is the result.
    totals: Tile,
    /// The pixels in the tiles.
    pixels: Range<usize>,
    tiles: [Tile; 2],
}

/// Calls `fold` with the pixels of each strip of the operands, in order.
unsafe fn over_space(
    cx: &Context,
    operands: &[Option<Operand>; 2],
    out: &Destination,
    start: f32,
    fold: impl Fn(&Strip),
) {
    let Some(shape) = operands[0].map(|x| x.shape) else { return };
    let (pixels, lanes) = (shape.h * shape.w, cx.kernels.lanes);
    let cuts = cx.thread_pool.size().div_ceil(shape.n).min(shape.c.div_ceil(lanes));
    let tasks = cx.tasks(shape.n * cuts, shape.count());
    let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let step = cx.padded(shape.c);
        let height = (TILE / step).max(1).next_multiple_of(6);
        let [totals, tiles @ ..] =
            scratch.parts([3 * step, height * step, height * step]).map(|data| Tile { data, step });
        for item in partition(shape.n * cuts, task, tasks) {
            let (sample, registers) = (item / cuts, partition(shape.c.div_ceil(lanes), item % cuts, cuts));
            let columns = registers.start * lanes..shape.c.min(registers.end * lanes);
            let result = Block::rows(sample, 1, shape.c).columns(columns.clone());
            // SAFETY: the tiles were sized for this, and the strip is the task's own.
            unsafe {
                row_of(totals, 0, step).fill(start);
                row_of(totals, 1, 2 * step).fill(0.0);
                for chunk in chunks(0..pixels, height) {
                    let block = Block::rows(sample * pixels + chunk.start, chunk.len(), shape.c);
                    for (x, tile) in operands.iter().flatten().zip(tiles) {
                        (cx.kernels.load)(&x.reader, block.columns(columns.clone()), &tile.into());
                    }
                    fold(&Strip {
                        start: result.start,
                        channels: columns.len(),
                        totals,
                        pixels: chunk,
                        tiles,
                    });
                }
                task_writer.store_block(result, totals);
            }
        }
    };
    // SAFETY: each task stores its own strips.
    unsafe { out.run(tasks, job) }
}

pub(super) fn sum(cx: &Context, axes: Axes, x: &Operand, y: Option<Operand>, out: &Destination) {
    let channels = x.shape.c;
    // SAFETY: both operands have one shape, which collapses to the result's, and the tiles fit them.
    unsafe {
        match axes {
            Axes::Space => over_space(cx, &[Some(*x), y], out, 0.0, |strip| {
                // An epilogue that stores nothing gives the sums and the sums of products.
                let sums = if y.is_some() { [1, 0] } else { [0, 1] }.map(|row| strip.totals.at(row, 0).data);
                let with = y.map_or(Raw::NONE, |_| Raw::f32(strip.tiles[1].data));
                let block =
                    Block { step: strip.totals.step, ..Block::rows(0, strip.pixels.len(), strip.channels) };
                (cx.kernels.store)(&Writer { sums, with, ..Raw::NONE.into() }, block, strip.tiles[0]);
                let [running, carried] = [0, 2].map(|row| row_of(strip.totals, row, strip.channels));
                if strip.pixels.end == x.shape.h * x.shape.w {
                    running.iter_mut().zip(carried).for_each(|(total, carried)| *total += *carried);
                } else if strip.pixels.end % PARTIAL_SUM_PIXELS < strip.pixels.len() {
                    carried.iter_mut().zip(running).for_each(|(total, part)| *total += std::mem::take(part));
                }
            }),
            Axes::Channels => out.fill([channels; 2], |rows, tile, [left, right]| {
                cx.load(x, rows.clone(), left);
                y.iter().for_each(|y| cx.load(y, rows.clone(), right));
                for row in 0..rows.len() {
                    let values = row_of(left, row, channels);
                    if y.is_some() {
                        values.iter_mut().zip(row_of(right, row, channels)).for_each(|(a, b)| *a *= *b);
                    }
                    row_of(tile, row, 1)[0] = total(values);
                }
            }),
        }
    }
}

/// A sum in eight parts, which the compiler can keep in a register.
fn total(values: &[f32]) -> f32 {
    let (groups, rest) = values.as_chunks::<8>();
    let parts = groups.iter().fold([0.0; 8], |parts, group| std::array::from_fn(|i| parts[i] + group[i]));
    parts.iter().chain(rest).sum()
}

pub(super) fn max(cx: &Context, axes: Axes, x: &Operand, index: Option<TensorId>, out: &Destination) {
    let index = index.map(|index| cx.floats(index));
    // SAFETY: `x` collapses to the shape of the result and of the index, and the tiles fit it.
    unsafe {
        match axes {
            Axes::Space => over_space(cx, &[Some(*x), None], out, f32::NEG_INFINITY, |strip| {
                let [best, positions] = [0, 1].map(|row| row_of(strip.totals, row, strip.channels));
                for (row, pixel) in strip.pixels.clone().enumerate() {
                    update_argmax(best, positions, row_of(strip.tiles[0], row, strip.channels), pixel as f32);
                }
                index
                    .into_iter()
                    .for_each(|index| index.add(strip.start).copy_from(positions.as_ptr(), positions.len()));
            }),
            Axes::Channels => out.fill([x.shape.c], |rows, tile, [values]| {
                cx.load(x, rows.clone(), values);
                for (row, pixel) in rows.enumerate() {
                    let values = row_of(values, row, x.shape.c);
                    let best = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                    row_of(tile, row, 1)[0] = best;
                    if let Some(index) = index {
                        index
                            .add(pixel)
                            .write(values.iter().position(|&value| value == best).unwrap_or(0) as f32);
                    }
                }
            }),
        }
    }
}

/// Where a value beats the best so far, takes it and notes its position.
pub(super) fn update_argmax(best: &mut [f32], positions: &mut [f32], values: &[f32], position: f32) {
    for ((best, at), &value) in best.iter_mut().zip(positions).zip(values) {
        let wins = value > *best;
        // Arithmetic in place of a branch, so that this compiles to vector code.
        *at += (position - *at) * f32::from(u8::from(wins));
        *best = best.max(value);
    }
}

pub(super) fn broadcast(cx: &Context, axes: Axes, x: &Operand, index: Option<TensorId>, out: &Destination) {
    let (channels, pixels) = (out.shape.c, out.shape.h * out.shape.w);
    let argmax = index.map(|index| Tile { data: cx.floats(index), step: x.shape.c });
    // SAFETY: the result collapses to the shape of `x` and of the index, and the tiles fit both.
    unsafe {
        out.fill([x.shape.c], |rows, tile, [given]| match axes {
            Axes::Space => {
                for run in runs(rows.clone(), pixels) {
                    let sample = run.start / pixels;
                    cx.load(x, sample..sample + 1, given);
                    let given = &*row_of(given, 0, channels);
                    for row in run {
                        let values = row_of(tile, row - rows.start, channels);
                        let Some(argmax) = argmax else {
                            values.copy_from_slice(given);
                            continue;
                        };
                        let argmax = std::slice::from_raw_parts(argmax.at(sample, 0).data, channels);
                        for ((value, &given), &max_index) in values.iter_mut().zip(given).zip(argmax) {
                            *value = if max_index == (row % pixels) as f32 { given } else { 0.0 };
                        }
                    }
                }
            }
            Axes::Channels => {
                cx.load(x, rows.clone(), given);
                for (row, pixel) in rows.enumerate() {
                    let (values, given) = (row_of(tile, row, channels), row_of(given, row, 1)[0]);
                    values.fill(if argmax.is_some() { 0.0 } else { given });
                    argmax.into_iter().for_each(|argmax| values[*argmax.at(pixel, 0).data as usize] = given);
                }
            }
        });
    }
}
