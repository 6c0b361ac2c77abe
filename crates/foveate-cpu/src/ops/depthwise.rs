//! Depth-wise convolution and its gradients, line by line.

use std::ops::Range;

use foveate_engine::program::Filter;

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::patch::WindowAxis;
use super::ring::{MAX_WINDOW, Ring};
use super::tiling::{TILE, chunks, partition};
use super::weight_gradient::sum_partials;
use crate::kernels::Finish;
use crate::kernels::rows::Tile;
use crate::kernels::stencil::{Correlation, SHAPES, Stencil, Tap};
use crate::memory::Buffer;

/// The lines under a window, each with the number of its row in the kernel.
pub(super) struct Lines {
    lines: [(Tile, usize); MAX_WINDOW],
    count: usize,
}

impl Lines {
    /// Those at a position of a walk down a map of `height`.
    pub fn under(
        down: &WindowAxis,
        position: usize,
        height: usize,
        mut line: impl FnMut(usize) -> Tile,
    ) -> Self {
        let live = down.valid_taps(position, height);
        let mut lines = Self { lines: [(Tile::NONE, 0); MAX_WINDOW], count: live.len() };
        for (slot, tap) in lines.lines.iter_mut().zip(live) {
            *slot = (line(down.cell(position, tap)), down.weight(tap));
        }
        lines
    }
}

/// Weights with a row of channels per cell of the window, and room to list the taps that use them.
pub(super) struct Weights {
    cells: Tile,
    size: usize,
    channels: usize,
    /// Applied to what [`Self::convolve`] gives.
    pub finish: Option<Finish>,
    taps: [Tap; MAX_WINDOW * MAX_WINDOW],
}

impl Weights {
    pub fn new(cells: Tile, filter: Filter, channels: usize) -> Self {
        let taps = [Tap { input: cells.data, weights: cells.data }; MAX_WINDOW * MAX_WINDOW];
        Self { cells, size: filter.window.size, channels, finish: None, taps }
    }

    pub fn of(cx: &Context, filter: Filter, channels: usize) -> Self {
        Self::new(Tile { data: cx.floats(filter.weight), step: channels }, filter, channels)
    }

    /// The first `width` taps of each line, at a position of the walk across.
    fn taps(&mut self, lines: &Lines, across: &WindowAxis, position: usize, width: usize) -> &[Tap] {
        let mut count = 0;
        for &(line, row) in &lines.lines[..lines.count] {
            for tap in 0..width {
                let input =
                    line.data.wrapping_offset((across.origin(position) + tap as isize) * line.step as isize);
                let weights = self.cells.at(row * self.size + across.weight(tap), 0).data;
                self.taps[count] = Tap { input, weights };
                count += 1;
            }
        }
        &self.taps[..count]
    }

    /// Narrows them to some channels of a filter's.
    pub fn select(&mut self, cx: &Context, filter: Filter, channels: Range<usize>) {
        (self.cells.data, self.channels) =
            (cx.floats(filter.weight).wrapping_add(channels.start), channels.len());
    }

    /// Convolves some positions of the walk across the lines.
    ///
    /// # Safety
    /// The lines must be from a ring with the window's size, and `out` must have room.
    pub unsafe fn convolve(
        &mut self,
        cx: &Context,
        lines: &Lines,
        across: &WindowAxis,
        positions: Range<usize>,
        out: Tile,
    ) {
        let (step, channels, finish) = (lines.lines[0].0.step, self.channels, self.finish);
        let weight_step = across.weight_step * self.cells.step as isize;
        // Any other window is a list of single taps.
        let (width, stride, listed) = match SHAPES.contains(&(across.taps, across.stride)) {
            true => (across.taps, across.stride, 1),
            false => (1, 1, across.taps),
        };
        let (rows, pixels) = (self.taps(lines, across, positions.start, listed), positions.len());
        let input_step = step * across.stride / stride;
        // SAFETY: the ring's padding covers the window's reach past either end.
        unsafe {
            (cx.kernels.stencil)(&Stencil {
                rows,
                width,
                stride,
                input_step,
                weight_step,
                channels,
                pixels,
                out,
                finish,
            })
        }
    }
}

/// How many pixels of a line to compute before storing them.
pub(super) fn chunk_width(cx: &Context, channels: usize) -> usize {
    (TILE / cx.padded(channels)).max(1).next_multiple_of(24)
}

pub(super) fn forward(cx: &Context, filter: Filter, x: &Operand, out: &Destination) {
    let (window, shape) = (filter.window, out.shape);
    let (down, across) = (WindowAxis::forward(window, shape.h), WindowAxis::forward(window, shape.w));
    let (lines, step, chunk_width) = (shape.n * shape.h, cx.padded(shape.c), chunk_width(cx, shape.c));
    let tasks = cx.tasks((lines / 8).max(lines.min(cx.thread_pool.size())), x.shape.count() + shape.count());
    let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let [ring, data] = scratch.parts([Ring::size(cx, x.shape, window.size), chunk_width * step]);
        let (mut weights, tile) = (Weights::of(cx, filter, shape.c), Tile { data, step });
        // SAFETY: the ring and the tile were sized for this, and the lines are the task's own.
        unsafe {
            let mut ring = Ring::new(cx, x.shape, window.size, ring);
            for line in partition(lines, task, tasks) {
                let under =
                    Lines::under(&down, line % shape.h, x.shape.h, |y| ring.line(cx, x, line / shape.h, y));
                for positions in chunks(0..shape.w, chunk_width) {
                    weights.convolve(cx, &under, &across, positions.clone(), tile);
                    task_writer.store(line * shape.w + positions.start..line * shape.w + positions.end, tile);
                }
            }
        }
    };
    // SAFETY: each task stores its own lines.
    unsafe { out.run(tasks, job) };
}

/// Both gradients in one pass over the lines of `dy`. `weights` is the input, and where the kernel's gradient goes.
pub(super) fn backward(
    cx: &Context,
    memory: &mut Buffer,
    filter: Filter,
    dy: &Operand,
    dx: Option<&Destination>,
    weights: Option<(Operand, *mut f32)>,
) {
    let (size, channels) = (filter.window.size, dy.shape.c);
    let (lines, step) = (dy.shape.n * dy.shape.h, cx.padded(channels));
    let tasks = cx.tasks((lines / 8).max(lines.min(cx.thread_pool.size())), 4 * dy.shape.count());
    let sums = Tile { data: memory.parts([tasks * size * size * step])[0], step };
    let job = |task, task_writer: Option<&TaskWriter>, scratch: &mut Buffer| {
        let x = weights.as_ref().map(|(x, _)| x);
        let [dy_ring, x_ring, data] = scratch.parts([
            Ring::size(cx, dy.shape, size),
            x.map_or(0, |x| Ring::size(cx, x.shape, size)),
            filter.window.stride * chunk_width(cx, channels) * step,
        ]);
        let sums = sums.at(task * size * size, 0);
        // SAFETY: the rings and the tile were sized for this, and the sums and lines are the task's own.
        unsafe {
            sums.data.write_bytes(0, size * size * step);
            let mut pass = Backward {
                cx,
                filter,
                dy,
                dy_ring: Ring::new(cx, dy.shape, size, dy_ring),
                weights: Weights::of(cx, filter, channels),
                sums: Weights::new(sums, filter, channels),
                tile: Tile { data, step },
            };
            let mut x = x.map(|x| (x, Ring::new(cx, x.shape, size, x_ring)));
            for line in partition(lines, task, tasks) {
                let (n, y) = (line / dy.shape.h, line % dy.shape.h);
                if let Some((x, ring)) = &mut x {
                    pass.weight_gradient(x, ring, n, y);
                }
                if let Some((dx, task_writer)) = dx.zip(task_writer) {
                    pass.input_gradient(dx, task_writer, n, y);
                }
            }
        }
    };
    // SAFETY: each task has its own lines and sums.
    unsafe {
        match dx {
            Some(dx) => dx.run(tasks, |task, task_writer, scratch| job(task, Some(task_writer), scratch)),
            None => cx.thread_pool.run(tasks, &|task, scratch| job(task, None, scratch)),
        }
        if let Some((_, data)) = weights {
            sum_partials(cx, sums, tasks, size * size, Tile { data, step: channels });
        }
    }
}

/// One task of the backward pass.
struct Backward<'a> {
    cx: &'a Context<'a>,
    filter: Filter,
    dy: &'a Operand,
    dy_ring: Ring,
    weights: Weights,
    sums: Weights,
    tile: Tile,
}

impl Backward<'_> {
    /// Adds what line `y` of `dy` gives to the kernel's gradient.
    unsafe fn weight_gradient(&mut self, x: &Operand, ring: &mut Ring, n: usize, y: usize) {
        let (cx, window, shape) = (self.cx, self.filter.window, self.dy.shape);
        let (down, across) = (WindowAxis::forward(window, shape.h), WindowAxis::forward(window, shape.w));
        let under = Lines::under(&down, y, x.shape.h, |y| ring.line(cx, x, n, y));
        let gradient = self.dy_ring.line(cx, self.dy, n, y);
        for positions in chunks(0..shape.w, chunk_width(cx, shape.c)) {
            let job = Correlation {
                taps: self.sums.taps(&under, &across, positions.start, window.size),
                input_step: window.stride * gradient.step,
                gradient: gradient.at(positions.start, 0),
                channels: shape.c,
                pixels: positions.len(),
            };
            // SAFETY: the ring's padding covers the window's reach, and the sums are padded.
            unsafe { (cx.kernels.correlate)(&job) };
        }
    }

    /// Stores the lines of the input's gradient that go with line `y` of `dy`.
    unsafe fn input_gradient(&mut self, dx: &Destination, task_writer: &TaskWriter, n: usize, y: usize) {
        let (cx, window, shape, dy) = (self.cx, self.filter.window, dx.shape, self.dy);
        let stride = window.stride;
        let end = if y + 1 == dy.shape.h { shape.h } else { shape.h.min((y + 1) * stride) };
        for y in y * stride..end {
            let down = WindowAxis::backward(window, shape.h, y % stride);
            let under = Lines::under(&down, y / stride, dy.shape.h, |y| self.dy_ring.line(cx, dy, n, y));
            let first = (n * shape.h + y) * shape.w;
            for cells in chunks(0..shape.w, stride * chunk_width(cx, shape.c)) {
                // SAFETY: the phases fill the tile's rows in turns, and the cells are the task's own.
                unsafe {
                    for phase in 0..stride.min(cells.len()) {
                        let across = WindowAxis::backward(window, cells.end, phase);
                        let out = Tile { step: stride * self.tile.step, ..self.tile.at(phase, 0) };
                        self.weights.convolve(
                            cx,
                            &under,
                            &across,
                            cells.start / stride..across.positions,
                            out,
                        );
                    }
                    task_writer.store(first + cells.start..first + cells.end, self.tile);
                }
            }
        }
    }
}
