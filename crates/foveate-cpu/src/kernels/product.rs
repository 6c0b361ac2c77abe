//! The matrix product's register tile.
//!
//! Operands are four-byte words: an `f32`, or two `bf16`s or four bytes that are neighbours along the depth.

use foveate_engine::DType;

use super::activation::Finish;
use super::cursor::{Cursor, opaque};
use super::rows::Tile;
use crate::simd::Simd;

/// `c (+)= a * b`, for one panel of columns.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    /// The word for `row` and `k` is at `a + row * a_steps[0] + k * a_steps[1]`.
    pub a: *const f32,
    pub a_steps: [usize; 2],
    /// `depth` rows of `registers` registers.
    pub b: Tile,
    /// `rows` rows of `registers` registers.
    pub c: Tile,
    pub rows: usize,
    pub registers: usize,
    pub depth: usize,
    pub accumulate: bool,
    pub operands: DType,
    /// For bytes: per column, in whole registers, the factor of its sums, and a term or null.
    pub rescale: [*const f32; 2],
    /// Applied to the results. Its bias is read in whole registers.
    pub finish: Option<Finish>,
    /// An address to prefetch from, and the bytes that it moves on by at each step of the depth.
    pub ahead: (*const u8, usize),
}

impl Product {
    /// The same, while `words` from `next` on are fetched into the cache at an even pace.
    pub fn prefetching(self, next: *const f32, words: usize) -> Self {
        let steps = (self.rows.div_ceil(6) * self.depth).max(1);
        Self { ahead: (next.cast(), (4 * words).div_ceil(steps).min(64)), ..self }
    }
}

/// How words are multiplied.
const FLOATS: u8 = 0;
const HALVES: u8 = 1;
pub const BYTES: u8 = 2;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub const WIDENED_BYTES: u8 = 3;

/// For floats of either size.
#[inline(always)]
pub unsafe fn run<S: Simd, const BF16: bool>(s: S, job: &Product) {
    // SAFETY: the caller vouches for the job.
    unsafe {
        if BF16 && job.operands == DType::Bf16 {
            panel::<S, HALVES>(s, job)
        } else {
            panel::<S, FLOATS>(s, job)
        }
    }
}

#[inline(always)]
pub unsafe fn panel<S: Simd, const KIND: u8>(s: S, job: &Product) {
    // SAFETY: the caller vouches for the job.
    unsafe {
        match job.registers {
            4 if S::PANEL >= 4 => columns::<S, KIND, 4>(s, job),
            3 if S::PANEL >= 3 => columns::<S, KIND, 3>(s, job),
            2 => columns::<S, KIND, 2>(s, job),
            _ => columns::<S, KIND, 1>(s, job),
        }
    }
}

#[inline(always)]
unsafe fn columns<S: Simd, const KIND: u8, const N: usize>(s: S, job: &Product) {
    let mut row = 0;
    // SAFETY: each tile stays within the job's rows.
    unsafe {
        // A single column needs more rows to cover the latency of a multiply-add.
        if N == 1 {
            tiles::<S, KIND, 12, 1>(s, job, &mut row);
        }
        tiles::<S, KIND, 6, N>(s, job, &mut row);
        tiles::<S, KIND, 5, N>(s, job, &mut row);
        tiles::<S, KIND, 4, N>(s, job, &mut row);
        tiles::<S, KIND, 2, N>(s, job, &mut row);
        tiles::<S, KIND, 1, N>(s, job, &mut row);
    }
}

/// As many tiles of `M` rows as fit from `row` on.
#[inline(always)]
unsafe fn tiles<S: Simd, const KIND: u8, const M: usize, const N: usize>(
    s: S,
    job: &Product,
    row: &mut usize,
) {
    let Product { a_steps: [row_step, depth_step], depth, .. } = *job;
    // SAFETY: all addresses are within the rows, registers and depth of the job.
    unsafe {
        while *row + M <= job.rows {
            let first = opaque(*row);
            let mut start = [s.zero(); N];
            if let Some(finish) = &job.finish {
                for (j, start) in start.iter_mut().enumerate() {
                    *start = s.load(finish.bias.add(j * S::LANES));
                }
            }
            let mut sums = [if KIND >= BYTES { [s.zero(); N] } else { start }; M];
            let (mut a, mut b) = (job.a.add(first * row_step), job.b.data);
            let (mut ahead, pace) =
                (job.ahead.0.wrapping_add(first.div_ceil(6) * depth * job.ahead.1), job.ahead.1);
            for _ in 0..depth {
                s.prefetch(ahead);
                ahead = ahead.wrapping_add(pace);
                let mut right = [s.zero(); N];
                for (j, right) in right.iter_mut().enumerate() {
                    *right = s.load(b.add(j * S::LANES));
                }
                for (i, sums) in sums.iter_mut().enumerate() {
                    let left = s.splat(a.add(i * row_step).read_unaligned());
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = match KIND {
                            FLOATS => s.fma(left, right, *sum),
                            HALVES => s.dot_bf16(right, left, *sum),
                            BYTES => s.dot_bytes(left, right, *sum),
                            _ => s.dot_widened_bytes(left, right, *sum),
                        };
                    }
                }
                (a, b) = (a.wrapping_add(depth_step), b.wrapping_add(job.b.step));
            }
            if KIND >= BYTES {
                let [factors, terms] = job.rescale;
                for (j, &start) in start.iter().enumerate() {
                    let factor = s.load(factors.add(j * S::LANES));
                    let term =
                        if terms.is_null() { start } else { s.add(start, s.load(terms.add(j * S::LANES))) };
                    for sums in &mut sums {
                        sums[j] = s.fma(s.whole_to_float(sums[j]), factor, term);
                    }
                }
            }
            if job.accumulate {
                let mut rows = Cursor::<f32>::new(job.c.data, first * job.c.step, job.c.step);
                for sums in &mut sums {
                    let c = rows.next();
                    for (j, sum) in sums.iter_mut().enumerate() {
                        *sum = s.add(*sum, s.load(c.add(j * S::LANES)));
                    }
                }
            }
            if let Some(finish) = &job.finish {
                // The optimiser would not unroll a loop as long as this, and would then keep the sums in memory.
                macro_rules! each_row {
                    ($($i:literal)*) => {$(if let Some(sums) = sums.get_mut($i) { finish.activate(s, sums) })*};
                }
                each_row!(0 1 2 3 4 5 6 7 8 9 10 11);
            }
            let mut rows = Cursor::<f32>::new(job.c.data, first * job.c.step, job.c.step);
            for sums in &sums {
                let c = rows.next();
                for (j, &sum) in sums.iter().enumerate() {
                    s.store(c.add(j * S::LANES), sum);
                }
            }
            *row += M;
        }
    }
}

/// Packs rows of floats, each times its own factor, as the right-hand side of a product.
#[derive(Debug, Clone, Copy)]
pub struct Scaling {
    /// `rows` rows of `from.step` floats, and as many words of room.
    pub from: Tile,
    pub to: Tile,
    pub factors: *const f32,
    pub rows: usize,
    pub as_bf16: bool,
}

#[inline(always)]
pub unsafe fn scale<S: Simd, const BF16: bool>(s: S, job: &Scaling) {
    let Scaling { from, to, factors, rows, .. } = *job;
    let per_word = if BF16 && job.as_bf16 { 2 } else { 1 };
    // SAFETY: the caller vouches for the job. An odd last row is paired with itself times zero.
    unsafe {
        for word in 0..rows.div_ceil(per_word) {
            let (first, second) = (word * per_word, (word * per_word + 1).min(rows - 1));
            let (factor, next) =
                (*factors.add(first), if second > first { *factors.add(second) } else { 0.0 });
            for column in (0..from.step / S::LANES).map(|register| register * S::LANES) {
                let mut value = s.mul(s.load(from.at(first, column).data), s.splat(factor));
                if per_word == 2 {
                    value = s.pair_bf16(value, s.mul(s.load(from.at(second, column).data), s.splat(next)));
                }
                s.store(to.at(word, column).data, value);
            }
        }
    }
}
