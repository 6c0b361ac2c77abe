//! Pooling one region of a map, and its gradient. A bin's channels stay in registers while its cells pass.

use std::ops::Range;

use foveate_engine::{Pooling, RegionGrid, Shape};

use crate::simd::Simd;

/// The registers of channels that are taken at once.
const GROUP: usize = 4;

/// One region and its bins. Pooling reads `map` and writes `bins`; the gradient reads `bins` and adds to `map`.
pub struct Job<'a> {
    pub grid: RegionGrid,
    pub window: [f32; 4],
    /// Its `c` is the channels of a bin.
    pub shape: Shape,
    /// One sample, with pixels `step` values apart, which is whole registers.
    pub map: *mut f32,
    pub step: usize,
    pub bins: *mut f32,
    /// For maxima, the pixel of each. When pooling, it may be null.
    pub argmax: *mut f32,
    pub scratch: &'a mut Scratch,
}

/// Memory that a task keeps from one region to the next: the axes across and down.
#[derive(Default)]
pub struct Scratch([Axis; 2]);

/// For each bin of an axis, its cells, and `pitch` positions for their weights.
#[derive(Default)]
struct Axis {
    cells: Vec<Range<usize>>,
    weights: Vec<f32>,
    pitch: usize,
}

impl Axis {
    #[inline(always)]
    fn measure(&mut self, grid: RegionGrid, edges: [f32; 2], size: usize) {
        self.cells.clear();
        if grid.pooling == Pooling::Max {
            return self.cells.extend((0..grid.side).map(|bin| grid.cells(edges, bin, size)));
        }
        // Samples are at most a cell apart, and each touches two.
        let count = grid.samples(edges, 0, size).len();
        self.pitch = count + 2;
        self.weights.clear();
        self.weights.resize(grid.side * self.pitch, 0.0);
        for (bin, weights) in self.weights.chunks_exact_mut(self.pitch).enumerate() {
            let (mut first, mut last, inverse_count) = (usize::MAX, 0, (count as f32).recip());
            for at in grid.samples(edges, bin, size) {
                let rest = at - at.floor();
                last = at as u32 as usize;
                first = first.min(last);
                weights[last - first] += (1.0 - rest) * inverse_count;
                weights[last - first + 1] += rest * inverse_count;
            }
            self.cells.push(first..size.min(last + 2));
        }
    }
}

/// # Safety
/// The job's pointers must have room for its sample and its bins, and nothing else may write those.
#[inline(always)]
pub unsafe fn run<S: Simd, const GRADIENT: bool>(s: S, job: &mut Job) {
    let (side, channels, [x1, y1, x2, y2]) = (job.grid.side, job.shape.c, job.window);
    // SAFETY: the axes name only cells of the sample, and the parts only channels of the bins.
    unsafe {
        if GRADIENT && job.grid.pooling == Pooling::Max {
            return max_gradient(job);
        }
        job.scratch.0[0].measure(job.grid, [x1, x2], job.shape.w);
        job.scratch.0[1].measure(job.grid, [y1, y2], job.shape.h);
        let mut channel = 0;
        while channel < channels {
            let is_group = channel + GROUP * S::LANES <= channels;
            for row in 0..side {
                for column in 0..side {
                    let at = (row * side + column) * channels + channel;
                    let part =
                        Part { job, row, column, channel, at, count: S::LANES.min(channels - channel) };
                    match (job.grid.pooling, is_group) {
                        (Pooling::Align, true) => part.align::<S, GROUP, GRADIENT>(s),
                        (Pooling::Align, false) => part.align::<S, 1, GRADIENT>(s),
                        (Pooling::Max, true) => part.max::<S, GROUP>(s),
                        (Pooling::Max, false) => part.max::<S, 1>(s),
                    }
                }
            }
            channel += if is_group { GROUP * S::LANES } else { S::LANES };
        }
    }
}

/// Some registers of one bin's channels.
struct Part<'a> {
    job: &'a Job<'a>,
    row: usize,
    column: usize,
    channel: usize,
    /// Its first value among the bins'.
    at: usize,
    /// The channels in each register.
    count: usize,
}

#[allow(clippy::needless_range_loop, reason = "an index names a register, and a place in memory")]
impl Part<'_> {
    #[inline(always)]
    unsafe fn align<S: Simd, const N: usize, const GRADIENT: bool>(&self, s: S) {
        let (job, [across, down]) = (self.job, &self.job.scratch.0);
        let (cells, lines) = (&across.cells[self.column], down.cells[self.row].clone());
        let weights = &across.weights[self.column * across.pitch..][..cells.len()];
        let mut bin = [s.splat(0.0); N];
        // SAFETY: passed on to the caller.
        unsafe {
            for i in 0..if GRADIENT { N } else { 0 } {
                bin[i] = s.load_some(job.bins.add(self.at + i * S::LANES), self.count);
            }
            for (y, line_weight) in lines.zip(&down.weights[self.row * down.pitch..]) {
                let mut cell = job.map.add((y * job.shape.w + cells.start) * job.step + self.channel);
                for weight in weights {
                    let weight = s.splat(weight * line_weight);
                    for i in 0..N {
                        let address = cell.add(i * S::LANES);
                        if GRADIENT {
                            s.store(address, s.fma(weight, bin[i], s.load(address)));
                        } else {
                            bin[i] = s.fma(weight, s.load(address), bin[i]);
                        }
                    }
                    cell = cell.wrapping_add(job.step);
                }
            }
            for i in 0..if GRADIENT { 0 } else { N } {
                s.store_some(job.bins.add(self.at + i * S::LANES), self.count, bin[i]);
            }
        }
    }

    #[inline(always)]
    unsafe fn max<S: Simd, const N: usize>(&self, s: S) {
        let (job, [across, down]) = (self.job, &self.job.scratch.0);
        let (cells, lines) = (&across.cells[self.column], down.cells[self.row].clone());
        let start = if cells.is_empty() || lines.is_empty() { 0.0 } else { f32::NEG_INFINITY };
        let (mut best, mut argmax) = ([s.splat(start); N], [s.splat(-1.0); N]);
        // SAFETY: passed on to the caller.
        unsafe {
            for y in lines {
                for pixel in y * job.shape.w + cells.start..y * job.shape.w + cells.end {
                    for i in 0..N {
                        let value = s.load(job.map.add(pixel * job.step + self.channel + i * S::LANES));
                        if !job.argmax.is_null() {
                            argmax[i] = s.if_greater(value, best[i], s.splat(pixel as i32 as f32), argmax[i]);
                        }
                        best[i] = s.max(best[i], value);
                    }
                }
            }
            for i in 0..N {
                s.store_some(job.bins.add(self.at + i * S::LANES), self.count, best[i]);
                if !job.argmax.is_null() {
                    s.store_some(job.argmax.add(self.at + i * S::LANES), self.count, argmax[i]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn max_gradient(job: &mut Job) {
    for bin in 0..job.grid.side * job.grid.side {
        for channel in 0..job.shape.c {
            // SAFETY: the winners are pixels of the sample, as pooling left them.
            unsafe {
                let at = bin * job.shape.c + channel;
                if let max_index @ 0.0.. = *job.argmax.add(at) {
                    *job.map.add(max_index as usize * job.step + channel) += *job.bins.add(at);
                }
            }
        }
    }
}
