//! Dense convolution and its input gradient, as products of patches and packed kernels.

use std::ops::Range;

use foveate_engine::program::Filter;

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::pack::Packs;
use super::panels::Packed;
use super::patch::{Patches, WindowAxis};
use super::tiling::{
    DEPTH, LARGE_KERNEL, PRODUCTS_PER_VALUE, TILE, chunks, depth_chunks, partition, row_step, runs,
};
use crate::kernels::rows::{Block, Tile};
use crate::memory::Buffer;

pub(super) fn forward(cx: &Context, packs: &mut Packs, filter: Filter, x: &Operand, out: &Destination) {
    let patches = Patches::forward(x, filter.window, out.shape);
    // A gate is cheaper to apply to a small kernel than to a large map, which is then read where it lies.
    let ungated = Operand { reader: x.reader.values.into(), is_plain: true, ..*x };
    let plain = Patches { x: &ungated, ..patches };
    if let Some(gate) = x.reader.gate()
        && cx.is_inference()
        && filter.bytes.is_none()
        && plain.in_place(cx.operands()).is_some()
        && patches.rows() > 2 * out.shape.c
    {
        // SAFETY: a prologue has a factor per channel.
        let packed = unsafe { packs.scaled(cx, filter, gate, [x.shape.c, out.shape.c]) };
        return multiply(cx, &plain, &packed, out);
    }
    multiply(cx, &patches, &packs.forward(cx, filter, patches.columns(), out.shape.c), out);
}

pub(super) fn input_gradient(
    cx: &Context,
    packs: &mut Packs,
    filter: Filter,
    dy: &Operand,
    out: &Destination,
) {
    let window = filter.window;
    for phase in 0..window.stride * window.stride {
        let down = WindowAxis::backward(window, out.shape.h, phase / window.stride);
        let patches =
            Patches { x: dy, down, across: WindowAxis::backward(window, out.shape.w, phase % window.stride) };
        if patches.rows() > 0 {
            multiply(cx, &patches, &packs.backward(cx, filter, &patches, out.shape.c), out);
        }
    }
}

fn multiply(cx: &Context, patches: &Patches, packed: &Packed, out: &Destination) {
    let (rows, panels) = (patches.rows(), packed.panels.count);
    let work = rows * (packed.size() / PRODUCTS_PER_VALUE + out.shape.c) + packed.size();
    let tasks = cx.tasks(rows.div_ceil(12).max(panels), work);
    // Threads that split the rows each read the whole kernel, and those that split the columns all the patches.
    let by_columns = packed.size() > LARGE_KERNEL / 4 && rows < out.shape.c;
    let column_parts = if by_columns { tasks.min(panels).min(cx.thread_pool.size()) } else { 1 };
    let min_rows = if packed.size() > LARGE_KERNEL { 96 } else { 24 };
    let row_parts = cx.whole_rounds(
        (rows / min_rows).max(cx.thread_pool.size() / column_parts).clamp(1, tasks / column_parts),
    );
    let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let groups = partition(rows.div_ceil(6), task % row_parts, row_parts);
        let part = Part {
            rows: groups.start * 6..rows.min(groups.end * 6),
            panels: partition(panels, task / row_parts, column_parts),
        };
        // SAFETY: the part is this task's own.
        unsafe { part.compute(cx, patches, packed, out, task_writer, scratch) };
    };
    // SAFETY: each task stores its own rows and columns.
    unsafe { out.run(row_parts * column_parts, job) };
}

/// One task's part of a product.
struct Part {
    rows: Range<usize>,
    panels: Range<usize>,
}

impl Part {
    unsafe fn compute(
        &self,
        cx: &Context,
        patches: &Patches,
        packed: &Packed,
        out: &Destination,
        task_writer: &TaskWriter,
        scratch: &mut Buffer,
    ) {
        let (in_place, columns) =
            (patches.in_place(packed.operands), packed.panels.columns(self.panels.clone()));
        let per_word = 4 / packed.operands.size();
        let (a_step, c_step) = (row_step(packed.depth.min(DEPTH) + 16), row_step(columns.len()));
        let height = match packed.size() {
            size if size > LARGE_KERNEL => self.rows.len().div_ceil(self.rows.len().div_ceil(192).max(1)),
            size if size > TILE => 24,
            _ => TILE / (a_step + c_step),
        };
        let height = height.max(1).next_multiple_of(12);
        let [a, c] = scratch.parts([height * a_step, height * c_step]);
        let (a, c) = (Tile { data: a, step: a_step }, Tile { data: c, step: c_step });

        // SAFETY: the tiles were sized for `height` rows of a piece of the depth, and of the part's columns.
        unsafe {
            for rows in chunks(self.rows.clone(), height) {
                for depth in depth_chunks(packed.depth) {
                    if in_place.is_none() {
                        let values = depth.start * per_word..patches.columns().min(depth.end * per_word);
                        patches.gather(cx, rows.clone(), values, a, packed.left());
                    }
                    let left = in_place.map_or(a, |matrix| matrix.at(rows.start, depth.start));
                    packed.multiply(cx, left, rows.len(), depth, self.panels.clone(), c);
                }
                let (spacing, shape) = (patches.across.spacing, out.shape);
                for run in
                    runs(rows.clone(), if spacing == 1 { patches.rows() } else { patches.across.positions })
                {
                    let (n, y, x) = patches.position(run.start);
                    let (y, x) = (patches.down.first + y * spacing, patches.across.first + x * spacing);
                    let block = Block::rows((n * shape.h + y) * shape.w + x, run.len(), shape.c);
                    let block = Block { step: spacing * shape.c, ..block.columns(columns.clone()) };
                    task_writer.store_block(block, c.at(run.start - rows.start, 0));
                }
            }
        }
    }
}
