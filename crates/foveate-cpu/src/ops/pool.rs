//! Max pooling and nearest-neighbour resizing, with their gradients.

use std::ops::Range;

use foveate_engine::Window;
use foveate_engine::program::TensorId;

use super::context::{Context, Operand};
use super::epilogue::{Destination, TaskWriter};
use super::patch::WindowAxis;
use super::reduce::update_argmax;
use super::ring::Ring;
use super::tiling::{partition, row_of};
use crate::kernels::rows::Tile;
use crate::memory::Buffer;

/// One line of the result, as it is computed.
struct Line<'a> {
    n: usize,
    y: usize,
    ring: &'a mut Ring,
    /// A row per pixel.
    out: Tile,
    /// As large, for the kernel's own use.
    spare: Tile,
}

/// Has `fill` compute each line of the result, from `start`, with a ring of `slots` lines of `x`.
unsafe fn by_lines(
    cx: &Context,
    x: &Operand,
    slots: usize,
    out: &Destination,
    start: f32,
    fill: impl Fn(Line),
) {
    let (shape, step) = (out.shape, cx.padded(out.shape.c));
    let tasks = cx.tasks(shape.n * shape.h, x.shape.count() + shape.count());
    let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
        let [ring, tile, spare] =
            scratch.parts([Ring::size(cx, x.shape, slots), shape.w * step, shape.w * step]);
        let [tile, spare] = [tile, spare].map(|data| Tile { data, step });
        // SAFETY: the ring and the tiles were sized for this, and the lines are the task's own.
        unsafe {
            let mut ring = Ring::new(cx, x.shape, slots, ring);
            for line in partition(shape.n * shape.h, task, tasks) {
                row_of(tile, 0, shape.w * step).fill(start);
                fill(Line { n: line / shape.h, y: line % shape.h, ring: &mut ring, out: tile, spare });
                task_writer.store(line * shape.w..(line + 1) * shape.w, tile);
            }
        }
    };
    // SAFETY: each task stores its own lines.
    unsafe { out.run(tasks, job) }
}

pub(super) fn max(cx: &Context, window: Window, x: &Operand, index: Option<TensorId>, out: &Destination) {
    let shape = out.shape;
    let (down, across) = (WindowAxis::forward(window, shape.h), WindowAxis::forward(window, shape.w));
    // SAFETY: only valid taps are read, and the index has the result's shape.
    unsafe {
        by_lines(cx, x, window.size, out, f32::NEG_INFINITY, |line| {
            row_of(line.spare, 0, shape.w * line.spare.step).fill(0.0);
            for row in down.valid_taps(line.y, x.shape.h) {
                let input = line.ring.line(cx, x, line.n, down.cell(line.y, row));
                for position in 0..shape.w {
                    let [best, argmax] = [line.out, line.spare].map(|tile| row_of(tile, position, shape.c));
                    for column in across.valid_taps(position, x.shape.w) {
                        let values = row_of(input, across.cell(position, column), shape.c);
                        update_argmax(best, argmax, values, (row * window.size + column) as f32);
                    }
                }
            }
            let Some(index) = index else { return };
            for position in 0..shape.w {
                let to = cx.raw(index).data.add(((line.n * shape.h + line.y) * shape.w + position) * shape.c);
                let to = std::slice::from_raw_parts_mut(to, shape.c);
                to.iter_mut()
                    .zip(row_of(line.spare, position, shape.c))
                    .for_each(|(to, max_index)| *to = *max_index as u8);
            }
        });
    }
}

pub(super) fn max_gradient(cx: &Context, window: Window, dy: &Operand, index: TensorId, out: &Destination) {
    let (shape, across) = (dy.shape, WindowAxis::forward(window, dy.shape.w));
    // SAFETY: only valid taps are read, and the index has the shape of `dy`.
    unsafe {
        by_lines(cx, dy, window.size, out, 0.0, |line| {
            let (down, position) =
                (WindowAxis::backward(window, out.shape.h, line.y % window.stride), line.y / window.stride);
            for tap in down.valid_taps(position, shape.h) {
                let y = down.cell(position, tap);
                let gradients = line.ring.line(cx, dy, line.n, y);
                for x in 0..shape.w {
                    let argmax = cx.raw(index).data.add(((line.n * shape.h + y) * shape.w + x) * shape.c);
                    let argmax = std::slice::from_raw_parts(argmax, shape.c);
                    for column in across.valid_taps(x, out.shape.w) {
                        let cell = (down.weight(tap) * window.size + column) as u8;
                        let sums = row_of(line.out, across.cell(x, column), shape.c).iter_mut();
                        for ((sum, gradient), &max_index) in
                            sums.zip(row_of(gradients, x, shape.c)).zip(argmax)
                        {
                            *sum += *gradient * f32::from(u8::from(max_index == cell));
                        }
                    }
                }
            }
        });
    }
}

pub(super) fn resize(cx: &Context, x: &Operand, out: &Destination) {
    let shape = out.shape;
    // SAFETY: the nearest cell is always within the input.
    unsafe {
        by_lines(cx, x, 1, out, 0.0, |line| {
            let input = line.ring.line(cx, x, line.n, line.y * x.shape.h / shape.h);
            for position in 0..shape.w {
                row_of(line.out, position, shape.c).copy_from_slice(row_of(
                    input,
                    position * x.shape.w / shape.w,
                    shape.c,
                ));
            }
        });
    }
}

pub(super) fn resize_gradient(cx: &Context, dy: &Operand, out: &Destination) {
    let shape = out.shape;
    // SAFETY: the copies of a cell are always within `dy`.
    unsafe {
        by_lines(cx, dy, 1, out, 0.0, |line| {
            for y in copies(line.y, shape.h, dy.shape.h) {
                let gradients = line.ring.line(cx, dy, line.n, y);
                for x in 0..dy.shape.w {
                    let sums = row_of(line.out, x * shape.w / dy.shape.w, shape.c).iter_mut();
                    sums.zip(row_of(gradients, x, shape.c)).for_each(|(sum, gradient)| *sum += *gradient);
                }
            }
        });
    }
}

/// The cells that copy `cell` when an axis of `old` cells is resized to `new`.
fn copies(cell: usize, old: usize, new: usize) -> Range<usize> {
    (cell * new).div_ceil(old)..((cell + 1) * new).div_ceil(old)
}
