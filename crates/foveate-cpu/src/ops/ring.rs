//! The last few lines of a map, loaded once and padded with zeros, for windows to slide over.

use foveate_engine::Shape;

use super::context::{Context, Operand};
use crate::kernels::rows::Tile;

/// No window is larger.
pub(super) const MAX_WINDOW: usize = 15;

/// Holds any `slots` neighbouring lines at once.
pub(super) struct Ring {
    /// A row per pixel.
    pixels: Tile,
    shape: Shape,
    slots: usize,
    /// The line in each slot, counted over all samples.
    held: [usize; MAX_WINDOW],
}

impl Ring {
    /// The `f32`s that a ring needs.
    pub fn size(cx: &Context, shape: Shape, slots: usize) -> usize {
        (slots * (shape.w + slots) + slots) * cx.padded(shape.c)
    }

    /// A ring whose lines have `slots` pixels of zeros on either side.
    ///
    /// # Safety
    /// `memory` must have [`Self::size`] values, for the ring alone.
    pub unsafe fn new(cx: &Context, shape: Shape, slots: usize, memory: *mut f32) -> Self {
        let pixels = Tile { data: memory, step: cx.padded(shape.c) };
        for gap in 0..=slots {
            // SAFETY: the gaps are within the size.
            unsafe { pixels.at(gap * (shape.w + slots), 0).data.write_bytes(0, slots * pixels.step) };
        }
        Self { pixels, shape, slots, held: [usize::MAX; MAX_WINDOW] }
    }

    /// Line `y` of sample `n`. If the ring lacks it, `fill` gets the rows of its pixels and their tile.
    pub fn line_from(&mut self, n: usize, y: usize, fill: impl FnOnce(std::ops::Range<usize>, Tile)) -> Tile {
        let (line, width) = (n * self.shape.h + y, self.shape.w);
        let slot = y % self.slots;
        let tile = self.pixels.at(slot * (width + self.slots) + self.slots, 0);
        if std::mem::replace(&mut self.held[slot], line) != line {
            fill(line * width..(line + 1) * width, tile);
        }
        tile
    }

    /// Line `y` of sample `n` of `x`, which has the ring's shape.
    pub fn line(&mut self, cx: &Context, x: &Operand, n: usize, y: usize) -> Tile {
        assert!(x.shape == self.shape && n < x.shape.n && y < x.shape.h);
        // SAFETY: the line exists, and a slot has room for it.
        self.line_from(n, y, |rows, tile| unsafe { cx.load(x, rows, tile) })
    }
}
