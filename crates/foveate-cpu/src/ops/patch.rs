//! The geometry of sliding windows. A convolution's input gradient is a few convolutions too, one for each
//! remainder of the input's coordinates by the stride, so both directions share their code.

use std::ops::Range;

use foveate_engine::program::Filter;
use foveate_engine::{DType, Shape, Window};

use super::context::{Context, Operand};
use super::panels::Left;
use super::tiling::runs;
use crate::kernels::rows::{Block, Raw, Reader, Tile};

/// Whether a filter's input must be gathered into patches.
pub(super) fn gathers(filter: Filter) -> bool {
    !filter.depthwise && !filter.window.is_pointwise()
}

/// A window's geometry along one axis: at position `i`, tap `t` reads cell `i * stride + t - pad`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct WindowAxis {
    pub positions: usize,
    pub taps: usize,
    pub stride: usize,
    pub pad: isize,
    /// Position `i` gives cell `first + i * spacing` of the result.
    pub first: usize,
    pub spacing: usize,
    /// Tap `t` uses the weight at `first_weight + t * weight_step` along this axis.
    pub first_weight: usize,
    pub weight_step: isize,
}

impl WindowAxis {
    /// The convolution itself, which gives `positions` cells.
    pub fn forward(window: Window, positions: usize) -> Self {
        let (taps, stride, pad) = (window.size, window.stride, window.pad[0] as isize);
        Self { positions, taps, stride, pad, first: 0, spacing: 1, first_weight: 0, weight_step: 1 }
    }

    /// The walk over the output's gradient that gives those of the input's `cells` that are `first` past a
    /// multiple of the stride.
    pub fn backward(window: Window, cells: usize, first: usize) -> Self {
        let (spacing, reach) = (window.stride, first + window.pad[0]);
        let taps = window.size.saturating_sub(reach % spacing).div_ceil(spacing);
        let last = taps.saturating_sub(1);
        Self {
            positions: cells.saturating_sub(first).div_ceil(spacing),
            taps,
            stride: 1,
            pad: last as isize - (reach / spacing) as isize,
            first,
            spacing,
            first_weight: reach % spacing + last * spacing,
            weight_step: -(spacing as isize),
        }
    }

    /// The cell under the first tap, which may be padding.
    pub fn origin(&self, position: usize) -> isize {
        (position * self.stride) as isize - self.pad
    }

    /// The taps that are not over padding, on an axis of `cells`.
    pub fn valid_taps(&self, position: usize, cells: usize) -> Range<usize> {
        let clamp = |cell: isize| (cell - self.origin(position)).clamp(0, self.taps as isize) as usize;
        clamp(0)..clamp(cells as isize)
    }

    /// The cell under a valid tap.
    pub fn cell(&self, position: usize, tap: usize) -> usize {
        (self.origin(position) + tap as isize) as usize
    }

    pub fn weight(&self, tap: usize) -> usize {
        (self.first_weight as isize + tap as isize * self.weight_step) as usize
    }

    /// The end of the run of positions from `position` on that have the same valid taps.
    fn find_run_end(&self, position: usize, cells: usize) -> usize {
        if self.valid_taps(position, cells).len() < self.taps {
            return position + 1;
        }
        (cells as isize + self.pad - self.taps as isize) as usize / self.stride + 1
    }
}

/// An operand as a matrix with a row per position of a window, and a column per tap and channel.
#[derive(Clone, Copy)]
pub(super) struct Patches<'a> {
    pub x: &'a Operand,
    pub down: WindowAxis,
    pub across: WindowAxis,
}

impl<'a> Patches<'a> {
    pub fn forward(x: &'a Operand, window: Window, result: Shape) -> Self {
        Self { x, down: WindowAxis::forward(window, result.h), across: WindowAxis::forward(window, result.w) }
    }

    pub fn rows(&self) -> usize {
        self.x.shape.n * self.down.positions * self.across.positions
    }

    pub fn columns(&self) -> usize {
        self.down.taps * self.across.taps * self.x.shape.c
    }

    /// Whether the matrix is the operand as it lies in memory.
    pub fn is_pointwise(&self) -> bool {
        let is_trivial =
            |walk: &WindowAxis, cells| (walk.taps, walk.stride, walk.pad, walk.positions) == (1, 1, 0, cells);
        is_trivial(&self.down, self.x.shape.h) && is_trivial(&self.across, self.x.shape.w)
    }

    /// The matrix where it lies, if a product can read it there.
    pub fn in_place(&self, operands: DType) -> Option<Tile> {
        let (values, channels) = (self.x.reader.values, self.x.shape.c);
        // A tensor of bytes holds pixels, not codes.
        let is_words = values.dtype == operands
            && operands != DType::U8
            && (channels * operands.size()).is_multiple_of(4);
        let tile = Tile { data: values.data.cast(), step: channels * values.dtype.size() / 4 };
        (self.is_pointwise() && self.x.is_plain && is_words).then_some(tile)
    }

    /// The sample, and the positions down and across, of a row.
    pub fn position(&self, row: usize) -> (usize, usize, usize) {
        let line = row / self.across.positions;
        (line / self.down.positions, line % self.down.positions, row % self.across.positions)
    }

    /// Loads part of the matrix.
    ///
    /// # Safety
    /// The tile must have room for the part, and for a register more in each row.
    pub unsafe fn gather(
        &self,
        cx: &Context,
        rows: Range<usize>,
        columns: Range<usize>,
        to: Tile,
        form: Left,
    ) {
        let shape = self.x.shape;
        // Loads write whole registers, so each row is filled from left to right.
        let put = |reader: &Reader, block: Block, row: usize, column: usize| {
            let bytes = (column - columns.start) * form.operands.size();
            let tiles = form
                .tiles(Tile { data: to.at(row - rows.start, 0).data.wrapping_byte_add(bytes), ..to }, column);
            // SAFETY: the block covers live cells only, and the caller vouches for the tile.
            unsafe { (cx.kernels.load)(reader, block, &tiles) }
        };
        if self.is_pointwise() {
            let (gate, pixels) = (self.x.gate, shape.h * shape.w);
            let is_gated = !gate.data.is_null();
            for run in runs(rows.clone(), if is_gated { pixels } else { shape.rows() }) {
                let scale = if is_gated { gate.at(run.start / pixels, 0).data } else { self.x.reader.scale };
                let block = Block::rows(run.start, run.len(), shape.c).columns(columns.clone());
                put(&Reader { scale, ..self.x.reader }, block, run.start, columns.start);
            }
            return;
        }

        // The taps of one row of the window are neighbours in memory.
        let span = self.across.taps * shape.c;
        for line in runs(rows.clone(), self.across.positions) {
            let (n, y, first_x) = self.position(line.start);
            let (live_rows, mut x) = (self.down.valid_taps(y, shape.h), first_x);
            while x < first_x + line.len() {
                let end = self.across.find_run_end(x, shape.w).min(first_x + line.len());
                let (live, row) = (self.across.valid_taps(x, shape.w), line.start + x - first_x);
                let block = |start, width| Block {
                    start,
                    step: self.across.stride * shape.c,
                    rows: end - x,
                    channel: 0,
                    width,
                };
                for part in runs(columns.clone(), span) {
                    let (tap, base) = (part.start / span, part.start / span * span);
                    let [from, until] = match live_rows.contains(&tap) {
                        true => [live.start, live.end]
                            .map(|tap| (base + tap * shape.c).clamp(part.start, part.end)),
                        false => [part.end; 2],
                    };
                    if part.start < from {
                        put(&Raw::NONE.into(), block(0, from - part.start), row, part.start);
                    }
                    if from < until {
                        let line = (n * shape.h + self.down.cell(y, tap)) * shape.w;
                        let start = (line as isize + self.across.origin(x)) * shape.c as isize
                            + (from - base) as isize;
                        put(&self.x.reader, block(start as usize, until - from), row, from);
                    }
                    if until < part.end {
                        put(&Raw::NONE.into(), block(0, part.end - until), row, until);
                    }
                }
                x = end;
            }
        }
    }
}
