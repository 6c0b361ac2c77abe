//! The gradient of a dense kernel: the output's gradient, transposed, times the patches.

use std::ops::Range;

use foveate_engine::program::Filter;

use super::context::{Context, Operand};
use super::dense;
use super::epilogue::{Destination, TaskWriter};
use super::pack::Packs;
use super::panels::{Left, Packed, Panels, words};
use super::patch::{Patches, WindowAxis};
use super::tiling::{
    LARGE_KERNEL, PRODUCTS_PER_VALUE, TILE, chunks, depth_chunks, partition, row_of, row_step,
};
use crate::kernels::product::Product;
use crate::kernels::rows::{Block, Raw, Tile, Tiles};
use crate::memory::Buffer;

/// The maximum number of columns of patches that are loaded at once.
const COLUMNS: usize = 1024;

/// Both gradients of a dense convolution. `weights` is its input, and where the kernel's gradient goes.
pub(super) fn backward(
    cx: &Context,
    packs: &mut Packs,
    memory: &mut Buffer,
    filter: Filter,
    dy: &Operand,
    dx: Option<&Destination>,
    weights: Option<(Operand, *mut f32)>,
) {
    let Some((x, gradient)) = weights else {
        return dx.into_iter().for_each(|dx| dense::input_gradient(cx, packs, filter, dy, dx));
    };
    let patches = Patches::forward(&x, filter.window, dy.shape);
    let (rows, panels) = (patches.rows(), Panels::new(cx, patches.columns()));
    let (filters, size) = (dy.shape.c, dy.shape.c * patches.columns());

    // Tasks that split the rows each need a gradient of their own, which pays only if they have many rows.
    let tasks = cx.tasks(rows.max(panels.count), rows * (size / PRODUCTS_PER_VALUE + filters) + size);
    let by_columns = size > LARGE_KERNEL / 4 && rows < 256 * cx.thread_pool.size() || size > 4 * LARGE_KERNEL;
    let column_parts = if by_columns { tasks.min(panels.count).min(cx.thread_pool.size()) } else { 1 };
    let max_row_parts = if size > rows { tasks.min(cx.thread_pool.size()) } else { tasks };
    let row_parts = (max_row_parts / column_parts).clamp(1, rows);
    let step = cx.padded(patches.columns());
    let is_in_place = row_parts == 1 && step == patches.columns();
    let sums = Tile {
        data: if is_in_place { gradient } else { memory.parts([row_parts * filters * step])[0] },
        step,
    };

    let job = Job { cx, dy, patches, panels };
    let part = |task: usize| Part {
        rows: partition(rows, task % row_parts, row_parts),
        panels: partition(panels.count, task / row_parts, column_parts),
        sums: sums.at(task % row_parts * filters, 0),
    };
    // SAFETY: each task has its own rows or columns of the sums, and its own rows of the input's gradient.
    unsafe {
        match dx {
            // One pass then serves both gradients.
            Some(dx) if filter.window.is_pointwise() && column_parts == 1 && panels.columns <= COLUMNS => {
                let [down, across] =
                    [dy.shape.h, dy.shape.w].map(|cells| WindowAxis::backward(filter.window, cells, 0));
                let packed = packs.backward(cx, filter, &Patches { x: dy, down, across }, x.shape.c);
                dx.run(row_parts, |task, task_writer, scratch| {
                    job.run(&part(task), Some((&packed, task_writer)), scratch)
                });
            }
            _ => {
                dx.into_iter().for_each(|dx| dense::input_gradient(cx, packs, filter, dy, dx));
                cx.thread_pool
                    .run(row_parts * column_parts, &|task, scratch| job.run(&part(task), None, scratch));
            }
        }
        if !is_in_place {
            sum_partials(cx, sums, row_parts, filters, Tile { data: gradient, step: patches.columns() });
        }
    }
}

/// Adds `count` matrices of `rows` rows, which follow each other in `parts`, into the unpadded `total`.
///
/// # Safety
/// All those rows must exist.
pub(super) unsafe fn sum_partials(cx: &Context, parts: Tile, count: usize, rows: usize, total: Tile) {
    // SAFETY: each task writes its own rows.
    unsafe {
        cx.split(cx.tasks(rows, count * rows * total.step / 4), rows, |_, range, _| {
            for row in range {
                let sum = row_of(total, row, total.step);
                sum.copy_from_slice(row_of(parts, row, total.step));
                for part in 1..count {
                    let part = row_of(parts, part * rows + row, total.step);
                    sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += *part);
                }
            }
        });
    }
}

struct Job<'a> {
    cx: &'a Context<'a>,
    dy: &'a Operand,
    patches: Patches<'a>,
    panels: Panels,
}

/// One task's rows of the patches and panels of their columns, and the gradient that it adds them to.
struct Part {
    rows: Range<usize>,
    panels: Range<usize>,
    sums: Tile,
}

impl Job<'_> {
    /// With `dx`, the kernel is point-wise and the part has all panels.
    unsafe fn run(&self, part: &Part, dx: Option<(&Packed, &TaskWriter)>, scratch: &mut Buffer) {
        let (cx, filters) = (self.cx, self.dy.shape.c);
        let group = if dx.is_some() { self.panels.count } else { COLUMNS / 2 / self.panels.width };
        let width = self.panels.columns.min(group * self.panels.width);
        let (dy_step, x_step) = (row_step(filters), row_step(width + 16));
        // More rows spread the cost of loading and storing the sums; fewer keep the tiles in the cache.
        let height = match filters * width {
            size if size > LARGE_KERNEL / 2 => 192,
            size if size > TILE => 96,
            _ => 48,
        };
        let height = part.rows.len().div_ceil(part.rows.len().div_ceil(height)).next_multiple_of(12);
        let deep = words(cx.operands(), height);
        let [dy, dy_halves, x, spare] = scratch.parts([
            deep * dy_step,
            height * row_step(cx.padded(filters) / 2),
            deep * x_step,
            height * x_step,
        ]);
        let (dy, x, spare) = (
            Tile { data: dy, step: dy_step },
            Tile { data: x, step: x_step },
            Tile { data: spare, step: x_step },
        );
        // The input's gradient sums over filters, not over rows, so in `bf16` it needs other pairs.
        let dy_rows =
            if cx.is_bf16() { Tile { data: dy_halves, step: row_step(cx.padded(filters) / 2) } } else { dy };
        let dy_tiles = match cx.is_bf16() {
            true => Tiles { pairs: dy, halves: dx.map_or(Tile::NONE, |_| dy_rows), ..Tiles::NONE },
            false => dy.into(),
        };

        // SAFETY: the tiles were sized for `height` rows of the filters, and of a group of panels.
        unsafe {
            for panels in chunks(part.panels.clone(), group) {
                let columns = self.panels.columns(panels.clone());
                for rows in chunks(part.rows.clone(), height) {
                    cx.load(self.dy, rows.clone(), dy_tiles);
                    self.load_patches(rows.clone(), columns.clone(), x, spare);
                    for panel in panels.clone().map(|index| self.panels.columns(index..index + 1)) {
                        cx.kernels.product(&Product {
                            a: dy.data,
                            a_steps: [1, dy.step],
                            b: x.at(0, panel.start - columns.start),
                            c: part.sums.at(0, panel.start),
                            rows: filters,
                            registers: panel.len().div_ceil(cx.kernels.lanes),
                            depth: words(cx.operands(), rows.len()),
                            accumulate: rows.start > part.rows.start,
                            operands: cx.operands(),
                            rescale: [std::ptr::null(); 2],
                            finish: None,
                            ahead: (x.data.cast(), 0),
                        });
                    }
                    let Some((packed, task_writer)) = dx else { continue };
                    for row_chunk in chunks(0..rows.len(), 24) {
                        for depth in depth_chunks(packed.depth) {
                            let left = dy_rows.at(row_chunk.start, depth.start);
                            packed.multiply(cx, left, row_chunk.len(), depth, panels.clone(), spare);
                        }
                        task_writer.store(rows.start + row_chunk.start..rows.start + row_chunk.end, spare);
                    }
                }
            }
        }
    }

    /// Loads patches so that the depth of a product runs down their rows.
    unsafe fn load_patches(&self, rows: Range<usize>, columns: Range<usize>, to: Tile, spare: Tile) {
        let (cx, x) = (self.cx, self.patches.x);
        let pairs = Tiles { pairs: to, ..Tiles::NONE };
        // SAFETY: the caller sized both tiles.
        unsafe {
            if !cx.is_bf16() {
                self.patches.gather(cx, rows, columns, to, Left::floats(cx));
            } else if self.patches.is_pointwise() {
                let block = Block::rows(rows.start, rows.len(), x.shape.c).columns(columns);
                (cx.kernels.load)(&x.reader, block, &pairs);
            } else {
                let block = Block {
                    start: 0,
                    step: 2 * spare.step,
                    rows: rows.len(),
                    channel: 0,
                    width: columns.len(),
                };
                self.patches.gather(cx, rows, columns, spare, Left::floats(cx));
                let halves = Raw { data: spare.data.cast(), dtype: cx.program.precision.dtype() };
                (cx.kernels.load)(&halves.into(), block, &pairs);
            }
        }
    }
}
