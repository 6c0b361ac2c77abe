//! Kernels in which each pixel of the result comes from the same pixel of the inputs.

use foveate_engine::Axes;
use foveate_engine::program::Prologue;

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::tiling::{chunks, partition, row_of, runs};
use crate::kernels::rows::{Block, Raw, Reader, Tile};
use crate::memory::Buffer;

/// The maximum number of channels that count as few.
const NARROW: usize = 4;

pub(super) fn map(cx: &Context, x: &Operand, out: &Destination) {
    let (shape, reader) = (x.shape, x.reader);
    if shape.c > NARROW || !reader.blend.data.is_null() || !out.is_plain() {
        // SAFETY: the input has the result's shape.
        return unsafe { out.fill([], |rows, tile, []| cx.load(x, rows, tile)) };
    }

    // An image's few channels would leave most of each register empty, so many pixels are taken as one row.
    const PIXELS: usize = 64;
    // SAFETY: a prologue's vectors have a value per channel.
    let repeat = |vector: *const f32| -> Option<[f32; NARROW * PIXELS]> {
        (!vector.is_null()).then(|| std::array::from_fn(|i| unsafe { vector.add(i % shape.c).read() }))
    };
    let repeated = [reader.scale, reader.shift].map(repeat);
    let [scale, shift] =
        repeated.each_ref().map(|vector| vector.as_ref().map_or(std::ptr::null(), |v| v.as_ptr()));
    let (reader, width) = (Reader { scale, shift, ..reader }, PIXELS * shape.c);
    let (rows, rest) = (shape.rows() / PIXELS, shape.rows() % PIXELS * shape.c);
    let tasks = cx.tasks(rows, shape.count());
    let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let tile = Tile { data: scratch.parts([12 * width])[0], step: width };
        let whole =
            chunks(partition(rows, task, tasks), 12).map(|rows| Block::rows(rows.start, rows.len(), width));
        for block in whole.chain((task + 1 == tasks).then(|| Block::rows(rows, 1, width).columns(0..rest))) {
            // SAFETY: the block is the task's own, and the tile has room for it.
            unsafe {
                (cx.kernels.load)(&reader, block, &tile.into());
                task_writer.store_block(block, tile);
            }
        }
    };
    // SAFETY: each task stores its own rows.
    unsafe { out.run(tasks, job) }
}

pub(super) fn mul(cx: &Context, axes: Option<Axes>, x: &Operand, gate: &Operand, out: &Destination) {
    let (channels, pixels) = (out.shape.c, out.shape.h * out.shape.w);
    // SAFETY: `x` has the result's shape, the gate is that collapsed over the axes, and the tiles fit both.
    unsafe {
        out.fill([gate.shape.c], |rows, tile, [gates]| {
            cx.load(x, rows.clone(), tile);
            if axes == Some(Axes::Space) {
                for run in runs(rows.clone(), pixels) {
                    let (sample, part) = (run.start / pixels, tile.at(run.start - rows.start, 0));
                    cx.load(gate, sample..sample + 1, gates);
                    let block = Block { step: tile.step, ..Block::rows(0, run.len(), channels) };
                    (cx.kernels.load)(
                        &Reader { scale: gates.data, ..Raw::f32(part.data).into() },
                        block,
                        &part.into(),
                    );
                }
                return;
            }
            cx.load(gate, rows.clone(), gates);
            for row in 0..rows.len() {
                let values = row_of(tile, row, channels).iter_mut();
                match &*row_of(gates, row, gate.shape.c) {
                    [gate] => values.for_each(|value| *value *= gate),
                    gates => values.zip(gates).for_each(|(value, gate)| *value *= gate),
                }
            }
        });
    }
}

pub(super) fn concat(cx: &Context, parts: &[Prologue], out: &Destination) {
    // SAFETY: the parts' channels add up to the result's, and a tile's rows have a register to spare.
    unsafe {
        out.fill([], |rows, tile, []| {
            let mut column = 0;
            for part in parts.iter().map(|prologue| cx.operand(prologue)) {
                cx.load(&part, rows.clone(), tile.at(0, column));
                column += part.shape.c;
            }
        });
    }
}

pub(super) fn channels(cx: &Context, offset: isize, x: &Operand, out: &Destination) {
    let (from, to) = (offset.max(0) as usize, (-offset).max(0) as usize);
    let count = (x.shape.c - from).min(out.shape.c - to);
    // SAFETY: those columns exist on both sides, and a tile's rows have a register to spare.
    unsafe {
        out.fill([], |rows, tile, []| {
            let block = Block::rows(rows.start, rows.len(), x.shape.c).columns(from..from + count);
            (cx.kernels.load)(&x.reader, block, &tile.at(0, to).into());
            for row in (0..rows.len()).take_while(|_| count < out.shape.c) {
                let values = row_of(tile, row, out.shape.c);
                values[..to].fill(0.0);
                values[to + count..].fill(0.0);
            }
        });
    }
}
