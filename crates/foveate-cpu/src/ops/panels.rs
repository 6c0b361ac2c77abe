//! The panel layout of a matrix product's operands.

use std::ops::Range;
use std::ptr::null;

use foveate_engine::DType;

use super::context::Context;
use super::tiling::LARGE_KERNEL;
use crate::kernels::product::Product;
use crate::kernels::rows::{Tile, Tiles};
use crate::memory::Buffer;

/// How a matrix's columns are cut into panels of even width.
#[derive(Debug, Clone, Copy)]
pub(super) struct Panels {
    pub count: usize,
    /// The columns in each but the last.
    pub width: usize,
    pub columns: usize,
}

impl Panels {
    pub fn new(cx: &Context, columns: usize) -> Self {
        let registers = columns.div_ceil(cx.kernels.lanes);
        let (mut count, narrower) = (registers.div_ceil(cx.kernels.panel), cx.kernels.panel - 1);
        // An even number of equal panels is shared evenly between threads.
        if count % 2 == 1 && count > 4 && narrower > 2 && registers.is_multiple_of(2 * narrower) {
            count = registers / narrower;
        }
        Self { count, width: registers.div_ceil(count) * cx.kernels.lanes, columns }
    }

    /// The columns of some panels.
    pub fn columns(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.columns.min(panels.end * self.width)
    }
}

/// The right-hand matrix of a product, panel by panel.
#[derive(Debug, Clone, Copy)]
pub(super) struct Packed {
    data: *mut f32,
    /// Its rows, in words.
    pub depth: usize,
    pub panels: Panels,
    pub operands: DType,
    /// For bytes, two vectors along the columns: see [`Product::rescale`].
    pub rescale: [*mut f32; 2],
    /// For bytes, two vectors along the depth: see [`Tiles::coding`].
    pub coding: [*mut f32; 2],
}

impl Packed {
    pub fn new(cx: &Context, memory: &mut Buffer, operands: DType, rows: usize, columns: usize) -> Self {
        let (depth, panels) = (words(operands, rows), Panels::new(cx, columns));
        let width = panels.count * panels.width;
        let [across, down] = if operands == DType::U8 { [width, rows] } else { [0; 2] };
        let [data, factors, terms, coding @ ..] = memory.parts([depth * width, across, across, down, down]);
        Self { data, depth, panels, operands, rescale: [factors, terms], coding }
    }

    /// The form of the operands that it multiplies.
    pub fn left(&self) -> Left {
        Left { operands: self.operands, coding: self.coding.map(<*mut f32>::cast_const) }
    }

    /// Its size in words.
    pub fn size(&self) -> usize {
        self.depth * self.panels.columns
    }

    pub fn panel(&self, index: usize) -> Tile {
        Tile { data: self.data.wrapping_add(index * self.depth * self.panels.width), step: self.panels.width }
    }

    /// Fills each panel, given its columns.
    ///
    /// # Safety
    /// `fill` must write only what belongs to those columns.
    pub unsafe fn fill(&self, cx: &Context, fill: impl Fn(Range<usize>, Tile, &mut Buffer)) {
        let count = self.panels.count;
        // SAFETY: each panel is filled by one task.
        unsafe {
            cx.split(cx.tasks(count, self.size()), count, |_, panels, scratch| {
                panels.for_each(|index| {
                    fill(self.panels.columns(index..index + 1), self.panel(index), scratch)
                });
            });
        }
    }

    /// The product of `rows` rows of `a` and the words `depth` of a panel. All but the first words add to `c`.
    pub fn product(
        &self,
        cx: &Context,
        a: Tile,
        rows: usize,
        depth: Range<usize>,
        panel: usize,
        c: Tile,
    ) -> Product {
        let [factors, terms] =
            self.rescale.map(|vector| vector.wrapping_add(panel * self.panels.width).cast_const());
        Product {
            a: a.data,
            a_steps: [a.step, 1],
            b: self.panel(panel).at(depth.start, 0),
            c,
            rows,
            registers: self.panels.columns(panel..panel + 1).len().div_ceil(cx.kernels.lanes),
            depth: depth.len(),
            accumulate: depth.start > 0,
            operands: self.operands,
            rescale: [factors, if depth.start == 0 { terms } else { null() }],
            finish: None,
            ahead: (a.data.cast(), 0),
        }
    }

    /// Computes that for several panels, side by side in `c`.
    ///
    /// # Safety
    /// `a` must hold those words, and `c` have room for the panels' columns.
    pub unsafe fn multiply(
        &self,
        cx: &Context,
        a: Tile,
        rows: usize,
        depth: Range<usize>,
        panels: Range<usize>,
        c: Tile,
    ) {
        let is_cold = cx.is_inference() || self.size() > LARGE_KERNEL;
        for index in panels.clone() {
            let c = c.at(0, (index - panels.start) * self.panels.width);
            let mut job = self.product(cx, a, rows, depth.clone(), index, c);
            if is_cold {
                let next = match index + 1 < panels.end {
                    true => self.panel(index + 1).at(depth.start, 0),
                    false => self.panel(panels.start).at(depth.end % self.depth.max(1), 0),
                };
                job = job.prefetching(next.data, depth.len() * self.panels.width);
            }
            // SAFETY: passed on to the caller.
            unsafe { cx.kernels.product(&job) };
        }
    }
}

/// The form of a product's left-hand operands.
#[derive(Debug, Clone, Copy)]
pub(super) struct Left {
    pub operands: DType,
    coding: [*const f32; 2],
}

impl Left {
    /// The program's floats.
    pub fn floats(cx: &Context) -> Self {
        Self { operands: cx.operands(), coding: [null(); 2] }
    }

    /// What has a load put them in `to`, from `first` along the depth on.
    pub fn tiles(self, to: Tile, first: usize) -> Tiles {
        match self.operands {
            DType::U8 => {
                Tiles { codes: to, coding: self.coding.map(|all| all.wrapping_add(first)), ..Tiles::NONE }
            }
            DType::Bf16 => Tiles { halves: to, ..Tiles::NONE },
            _ => to.into(),
        }
    }
}

/// The words that `values` operands take.
pub(super) fn words(operands: DType, values: usize) -> usize {
    (values * operands.size()).div_ceil(4)
}
