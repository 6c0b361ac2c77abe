//! Pooling from regions of a map, and its gradient.

use std::ptr::null_mut;

use foveate_engine::program::{Prologue, TensorId};
use foveate_engine::{Region, RegionGrid, Shape};

use super::context::Context;
use super::epilogue::{Destination, TaskWriter};
use super::tiling::{partition, row_of};
use crate::kernels::regions::{Job, Scratch};
use crate::kernels::rows::Tile;
use crate::memory::Buffer;

/// Each region's sample and window. `inputs` are the regions and perhaps their moves.
fn windows(cx: &Context, grid: RegionGrid, map: Shape, inputs: &[Prologue]) -> Vec<(usize, [f32; 4])> {
    /// A row of either input, in whole registers.
    const STEP: usize = 16;
    let load = |prologue| {
        let x = cx.operand(prologue);
        let mut rows = vec![0.0; x.shape.n * STEP];
        // SAFETY: the vector has room for every row.
        unsafe { cx.load(&x, 0..x.shape.n, Tile { data: rows.as_mut_ptr(), step: STEP }) };
        (rows, x.shape.c)
    };
    let ((regions, _), (moves, size)) = (load(&inputs[0]), inputs.get(1).map(load).unwrap_or_default());
    let window = |(number, row): (usize, &[f32])| {
        let region = Region::from_row(row, map, grid.stride);
        (region.sample, region.window(moves.get(number * STEP..number * STEP + size).unwrap_or_default()))
    };
    regions.chunks(STEP).enumerate().map(window).collect()
}

fn argmax(cx: &Context, index: Option<TensorId>, region: usize) -> *mut f32 {
    index.map_or(null_mut(), |index| cx.floats(index).wrapping_add(region * cx.program[index].shape.c))
}

pub(super) fn pool(
    cx: &Context,
    memory: &mut Buffer,
    grid: RegionGrid,
    inputs: &[Prologue],
    index: Option<TensorId>,
    out: &Destination,
) {
    let x = cx.operand(&inputs[0]);
    let (shape, step, windows) = (x.shape, cx.padded(x.shape.c), windows(cx, grid, x.shape, &inputs[1..]));
    // Regions overlap, so the map passes through its prologue once, ahead of them all.
    let map = Tile { data: memory.parts([shape.rows() * step])[0], step };
    let load = |_, rows: std::ops::Range<usize>, _: &mut Buffer| {
        // SAFETY: the rows are this task's own.
        unsafe { cx.load(&x, rows.clone(), map.at(rows.start, 0)) }
    };
    // SAFETY: the map is whole before it is read, and each region has its own row of the tile and the index.
    unsafe {
        cx.split(cx.tasks(shape.rows(), shape.count()), shape.rows(), load);
        out.fill([], |rows, tile, []| {
            let scratch = &mut Scratch::default();
            for (row, region) in rows.enumerate() {
                let ((sample, window), bins) = (windows[region], tile.at(row, 0).data);
                let (map, argmax) = (map.at(sample * shape.h * shape.w, 0).data, argmax(cx, index, region));
                (cx.kernels.pool_region)(&mut Job { grid, window, shape, map, step, bins, argmax, scratch });
            }
        });
    }
}

pub(super) fn gradient(
    cx: &Context,
    grid: RegionGrid,
    inputs: &[Prologue],
    index: Option<TensorId>,
    out: &Destination,
) {
    let (dy, shape, step) = (cx.operand(&inputs[0]), out.shape, cx.padded(out.shape.c));
    let (windows, pixels) = (windows(cx, grid, shape, &inputs[1..]), shape.h * shape.w);
    let tasks = cx.tasks(shape.n, dy.shape.count());
    let job = |task, task_writer: &TaskWriter, memory: &mut Buffer| {
        let (samples, scratch) = (partition(shape.n, task, tasks), &mut Scratch::default());
        let [sums, bins] = memory.parts([samples.len() * pixels * step, cx.padded(dy.shape.c)]);
        let sums = Tile { data: sums, step };
        // SAFETY: the tiles hold the task's own samples, and one row of `dy`.
        unsafe {
            row_of(sums, 0, samples.len() * pixels * step).fill(0.0);
            for (region, &(sample, window)) in
                windows.iter().enumerate().filter(|(_, own)| samples.contains(&own.0))
            {
                cx.load(&dy, region..region + 1, Tile { data: bins, step: cx.padded(dy.shape.c) });
                let (map, argmax) =
                    (sums.at((sample - samples.start) * pixels, 0).data, argmax(cx, index, region));
                (cx.kernels.scatter_region)(&mut Job {
                    grid,
                    window,
                    shape,
                    map,
                    step,
                    bins,
                    argmax,
                    scratch,
                });
            }
            task_writer.store(samples.start * pixels..samples.end * pixels, sums);
        }
    };
    // SAFETY: each task stores its own samples.
    unsafe { out.run(tasks, job) }
}
