//! Dense 3x3 convolution with a quarter to a half of the multiplications, for inference in `f32`.
//!
//! Tiles of the input and the kernel are transformed so that their convolution is one product per cell.

use std::ops::Range;

use foveate_engine::program::Filter;
use foveate_engine::{DType, Precision, Shape};

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::pack::Packs;
use super::panels::Packed;
use super::tiling::{LARGE_KERNEL, PRODUCTS_PER_VALUE, chunks, partition, row_step, runs};
use crate::kernels::product::Product;
use crate::kernels::rows::{Block, Tile};
use crate::kernels::transform::{Stage, Transform};
use crate::memory::Buffer;

/// With fewer channels on either side, the transforms cost more than they save.
const MIN_CHANNELS: usize = 32;

/// Tiles of 4 make a kernel four times as large. Above this many pairs of channels, reading it takes longer
/// than the products of tiles of 2 do on the small maps that such layers have.
const MAX_PAIRS_FOR_FOUR: usize = 256 * 1024;

/// The side of the tiles, if this way is the faster. It does not depend on the map's size, so an image gives
/// the same result in any batch.
pub(super) fn tile_side(cx: &Context, filter: Filter, x: &Operand, filters: usize) -> Option<usize> {
    let is_supported = (filter.window.size, filter.window.stride) == (3, 1)
        && cx.is_inference()
        && filter.bytes.is_none()
        && cx.program.precision == Precision::F32
        && x.is_plain
        && x.reader.values.dtype == DType::F32
        && x.shape.c.is_multiple_of(cx.kernels.lanes)
        && x.shape.c.min(filters) >= MIN_CHANNELS;
    is_supported.then_some(if x.shape.c * filters > MAX_PAIRS_FOR_FOUR { 2 } else { 4 })
}

struct Job<'a> {
    cx: &'a Context<'a>,
    x: &'a Operand,
    pad: usize,
    shape: Shape,
    side: usize,
    /// The cells of a transformed tile.
    cells: usize,
    /// Tiles down and across a sample.
    grid: [usize; 2],
    /// A row per cell and input channel.
    kernel: Packed,
}

pub(super) fn forward(
    cx: &Context,
    packs: &mut Packs,
    filter: Filter,
    side: usize,
    x: &Operand,
    out: &Destination,
) {
    let (shape, cells) = (out.shape, (side + 2) * (side + 2));
    let kernel = packs.transformed(cx, filter, side, x.shape.c, shape.c);
    let grid = [shape.h, shape.w].map(|cells| cells.div_ceil(side));
    let job = Job { cx, x, pad: filter.window.pad[0], shape, side, cells, grid, kernel };

    let (tiles, panels) = (shape.n * grid[0] * grid[1], kernel.panels.count);
    let height = if kernel.size() > 4 * LARGE_KERNEL { 60 } else { 24 };
    let tasks = cx.tasks(tiles * panels, tiles * kernel.size() / PRODUCTS_PER_VALUE);
    let column_parts = (cx.thread_pool.size() / tiles.div_ceil(height)).clamp(1, panels.min(tasks));
    let tile_parts = cx.whole_rounds(tiles.div_ceil(height).min(tasks / column_parts));
    let task = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let own = partition(tiles, task % tile_parts, tile_parts);
        for tiles in chunks(own.clone(), own.len().div_ceil(own.len().div_ceil(height)).next_multiple_of(6)) {
            // SAFETY: these tiles and panels are the task's own.
            unsafe {
                job.compute(tiles, partition(panels, task / tile_parts, column_parts), task_writer, scratch)
            };
        }
    };
    // SAFETY: each task stores its own tiles and columns.
    unsafe { out.run(tile_parts * column_parts, task) };
}

impl Job<'_> {
    /// A tile's sample, and its first line and column of the result.
    fn position(&self, tile: usize) -> (usize, usize, usize) {
        let line = tile / self.grid[1];
        (line / self.grid[0], line % self.grid[0] * self.side, tile % self.grid[1] * self.side)
    }

    unsafe fn compute(
        &self,
        tiles: Range<usize>,
        panels: Range<usize>,
        task_writer: &TaskWriter,
        scratch: &mut Buffer,
    ) {
        let Self { cx, side, cells, kernel, shape, .. } = *self;
        let (channels, width, count) = (self.x.shape.c, kernel.panels.width, tiles.len());
        // A matrix per cell, with a row per tile.
        let (input_size, product_size) = (row_step(count * row_step(channels)), row_step(count * width));
        let [zeros, inputs, products, lines] =
            scratch.parts([channels, cells * input_size, cells * product_size, side * side * count * width]);
        let input =
            |cell: usize| Tile { data: inputs.wrapping_add(cell * input_size), step: row_step(channels) };
        let product = |cell: usize| Tile { data: products.wrapping_add(cell * product_size), step: width };
        let lines = Tile { data: lines, step: width };
        let mut sources = [zeros.cast_const(); 36];
        let sources = &mut sources[..cells];

        // SAFETY: the scratch memory was sized for these tiles, and only pixels within the input are read.
        unsafe {
            zeros.write_bytes(0, channels);
            for (row, tile) in tiles.clone().enumerate() {
                self.find_pixels(tile, zeros, sources);
                let (out, out_steps) = (input(0).at(row, 0).data, [(side + 2) * input_size, input_size]);
                let stage = Stage::Input;
                (cx.kernels.transform)(&Transform {
                    stage,
                    tile: side,
                    cells: sources,
                    channels,
                    out,
                    out_steps,
                });
            }
            for panel in panels {
                for cell in 0..cells {
                    let depth = cell * channels..(cell + 1) * channels;
                    let job = kernel.product(cx, input(cell), count, depth, panel, product(cell));
                    let next = job.b.at(channels, 0).data;
                    cx.kernels
                        .product(&Product { accumulate: false, ..job }.prefetching(next, channels * width));
                }
                let columns = kernel.panels.columns(panel..panel + 1);
                for run in runs(tiles.clone(), self.grid[1]) {
                    for (number, tile) in run.clone().enumerate() {
                        let row = tile - tiles.start;
                        sources
                            .iter_mut()
                            .enumerate()
                            .for_each(|(cell, at)| *at = product(cell).at(row, 0).data);
                        (cx.kernels.transform)(&Transform {
                            stage: Stage::Output,
                            tile: side,
                            cells: sources,
                            channels: cx.padded(columns.len()),
                            out: lines.at(number * side, 0).data,
                            out_steps: [run.len() * side * width, width],
                        });
                    }
                    let (n, y, x) = self.position(run.start);
                    for line in 0..side.min(shape.h - y) {
                        let pixels = (run.len() * side).min(shape.w - x);
                        let block = Block::rows((n * shape.h + y + line) * shape.w + x, pixels, shape.c);
                        task_writer.store_block(
                            block.columns(columns.clone()),
                            lines.at(line * run.len() * side, 0),
                        );
                    }
                }
            }
        }
    }

    /// The pixels that a tile reads, with `zeros` for those outside the input.
    fn find_pixels(&self, tile: usize, zeros: *const f32, pixels: &mut [*const f32]) {
        let ((n, top, left), shape) = (self.position(tile), self.x.shape);
        let input = Tile { data: self.x.reader.values.data.cast(), step: shape.c };
        for (i, row) in pixels.chunks_mut(self.side + 2).enumerate() {
            for (j, pixel) in row.iter_mut().enumerate() {
                let (y, x) = ((top + i).wrapping_sub(self.pad), (left + j).wrapping_sub(self.pad));
                let is_inside = y < shape.h && x < shape.w;
                *pixel = if is_inside { input.at((n * shape.h + y) * shape.w + x, 0).data } else { zeros };
            }
        }
    }
}
