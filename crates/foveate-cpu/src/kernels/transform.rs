//! Winograd's transforms for 3x3 kernels (Lavin and Gray 2016), across channels.

use super::cursor::{Cursor, opaque};
use crate::simd::Simd;

/// What is being transformed.
#[derive(Debug, Clone, Copy)]
pub enum Stage {
    /// A kernel's 3x3 cells, to `tile + 2` a side.
    Kernel,
    /// The `tile + 2` pixels a side that a tile reads, to as many.
    Input,
    /// Their products, to the tile.
    Output,
}

/// `out = M * cells * Mᵀ`, for the matrix `M` of a stage.
#[derive(Debug, Clone, Copy)]
pub struct Transform<'a> {
    pub stage: Stage,
    /// The side of a tile of the result: 2 or 4.
    pub tile: usize,
    /// Row by row, each with `channels` values.
    pub cells: &'a [*const f32],
    /// A whole number of registers.
    pub channels: usize,
    /// Cell `(i, j)` of the result goes to `out + i * out_steps[0] + j * out_steps[1]`.
    pub out: *mut f32,
    pub out_steps: [usize; 2],
}

/// `M` times a vector, for each stage of the algorithm with tiles of 2: the points 0, 1, -1 and infinity.
mod two {
    use crate::simd::Simd;

    #[inline(always)]
    pub fn kernel<S: Simd>(s: S, [a, b, c]: [S::V; 3]) -> [S::V; 4] {
        let (ends, half) = (s.add(a, c), s.splat(0.5));
        [a, s.mul(s.add(ends, b), half), s.mul(s.sub(ends, b), half), c]
    }

    #[inline(always)]
    pub fn input<S: Simd>(s: S, [a, b, c, d]: [S::V; 4]) -> [S::V; 4] {
        [s.sub(a, c), s.add(b, c), s.sub(c, b), s.sub(d, b)]
    }

    #[inline(always)]
    pub fn output<S: Simd>(s: S, [a, b, c, d]: [S::V; 4]) -> [S::V; 2] {
        [s.add(a, s.add(b, c)), s.add(s.sub(b, c), d)]
    }
}

/// The same with tiles of 4: the points 0, 1, -1, 2, -2 and infinity.
mod four {
    use crate::simd::Simd;

    #[inline(always)]
    pub fn kernel<S: Simd>(s: S, [a, b, c]: [S::V; 3]) -> [S::V; 6] {
        let (at_one, at_two, odd) = (s.add(a, c), s.fma(c, s.splat(4.0), a), s.add(b, b));
        let (sixth, part) = (s.splat(-1.0 / 6.0), s.splat(1.0 / 24.0));
        [
            s.mul(a, s.splat(0.25)),
            s.mul(s.add(at_one, b), sixth),
            s.mul(s.sub(at_one, b), sixth),
            s.mul(s.add(at_two, odd), part),
            s.mul(s.sub(at_two, odd), part),
            c,
        ]
    }

    #[inline(always)]
    pub fn input<S: Simd>(s: S, [a, b, c, d, e, f]: [S::V; 6]) -> [S::V; 6] {
        let (even, odd) = (s.fma(c, s.splat(-4.0), e), s.fma(b, s.splat(-4.0), d));
        let (far_even, far_odd) = (s.sub(e, c), s.sub(d, b));
        [
            s.fma(a, s.splat(4.0), s.fma(c, s.splat(-5.0), e)),
            s.add(even, odd),
            s.sub(even, odd),
            s.fma(far_odd, s.splat(2.0), far_even),
            s.fma(far_odd, s.splat(-2.0), far_even),
            s.fma(b, s.splat(4.0), s.fma(d, s.splat(-5.0), f)),
        ]
    }

    #[inline(always)]
    pub fn output<S: Simd>(s: S, [a, b, c, d, e, f]: [S::V; 6]) -> [S::V; 4] {
        let (even, odd, far_even, far_odd) = (s.add(b, c), s.sub(b, c), s.add(d, e), s.sub(d, e));
        [
            s.add(a, s.add(even, far_even)),
            s.fma(far_odd, s.splat(2.0), odd),
            s.fma(far_even, s.splat(4.0), even),
            s.add(s.fma(far_odd, s.splat(8.0), odd), f),
        ]
    }
}

/// Applies `$matrix`, from `$given` values to `$made`, to the rows and then to the columns.
macro_rules! both_ways {
    ($s:ident, $job:ident, $matrix:path, $given:literal, $made:literal) => {{
        assert!($job.cells.len() == $given * $given);
        let mut channel = 0;
        while channel < $job.channels {
            let (at, mut halfway) = (opaque(channel), [[$s.zero(); $made]; $given]);
            for (i, halfway) in halfway.iter_mut().enumerate() {
                let mut row = [$s.zero(); $given];
                for (j, cell) in row.iter_mut().enumerate() {
                    *cell = $s.load($job.cells[i * $given + j].add(at));
                }
                *halfway = $matrix($s, row);
            }
            for j in 0..$made {
                let mut column = [$s.zero(); $given];
                for (cell, halfway) in column.iter_mut().zip(&halfway) {
                    *cell = halfway[j];
                }
                let mut out = Cursor::new($job.out, at + j * $job.out_steps[1], $job.out_steps[0]);
                for value in $matrix($s, column) {
                    $s.store(out.next(), value);
                }
            }
            channel += S::LANES;
        }
    }};
}

#[inline(always)]
pub unsafe fn run<S: Simd>(s: S, job: &Transform) {
    // SAFETY: the caller vouches for the job.
    unsafe {
        match (job.stage, job.tile) {
            (Stage::Kernel, 2) => both_ways!(s, job, two::kernel, 3, 4),
            (Stage::Input, 2) => both_ways!(s, job, two::input, 4, 4),
            (Stage::Output, 2) => both_ways!(s, job, two::output, 4, 2),
            (Stage::Kernel, _) => both_ways!(s, job, four::kernel, 3, 6),
            (Stage::Input, _) => both_ways!(s, job, four::input, 6, 6),
            (Stage::Output, _) => both_ways!(s, job, four::output, 6, 4),
        }
    }
}
