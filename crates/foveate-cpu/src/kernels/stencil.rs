//! Depth-wise convolution along one row of pixels, and its weight gradient.

use super::activation::Finish;
use super::cursor::{Cursor, opaque};
use super::rows::Tile;
use crate::simd::Simd;

/// The `(width, stride)` pairs that [`apply`] has code for.
pub const SHAPES: [(usize, usize); 6] = [(1, 1), (2, 1), (3, 1), (5, 1), (3, 2), (5, 2)];

/// A row of input pixels, and the weights per channel that go with it.
#[derive(Debug, Clone, Copy)]
pub struct Tap {
    pub input: *const f32,
    pub weights: *mut f32,
}

/// `out[x] = Σ rows, k < width: row.input[(x * stride + k) * input_step] * row.weights[k * weight_step]`
#[derive(Debug, Clone, Copy)]
pub struct Stencil<'a> {
    /// Inputs are read in whole registers; weights are not.
    pub rows: &'a [Tap],
    pub width: usize,
    pub stride: usize,
    pub input_step: usize,
    pub weight_step: isize,
    pub channels: usize,
    pub pixels: usize,
    pub out: Tile,
    pub finish: Option<Finish>,
}

#[inline(always)]
pub unsafe fn apply<S: Simd>(s: S, job: &Stencil) {
    // SAFETY: the caller vouches for the job.
    unsafe {
        match (job.width, job.stride) {
            (1, 1) => row::<S, 1, 1>(s, job),
            (2, 1) => row::<S, 2, 1>(s, job),
            (3, 1) => row::<S, 3, 1>(s, job),
            (5, 1) => row::<S, 5, 1>(s, job),
            (3, 2) => row::<S, 3, 2>(s, job),
            (5, 2) => row::<S, 5, 2>(s, job),
            shape => unreachable!("{shape:?} is not in SHAPES"),
        }
    }
}

#[inline(always)]
unsafe fn row<S: Simd, const WIDTH: usize, const STRIDE: usize>(s: S, job: &Stencil) {
    // Fewer than eight sums leave a multiply-add's latency uncovered, so they take as long as eight.
    let cost = |size: usize| job.pixels.div_ceil(size) * size.max(8);
    let sizes = [if S::PANEL >= 4 { 12 } else { 8 }, 8, 9, 4, 1];
    // SAFETY: each group stays within the job's pixels.
    unsafe {
        match sizes.into_iter().filter(|&size| size <= job.pixels).min_by_key(|&size| cost(size)) {
            Some(12) if S::PANEL >= 4 => groups::<S, WIDTH, STRIDE, 12>(s, job),
            Some(9) => groups::<S, WIDTH, STRIDE, 9>(s, job),
            Some(8) => groups::<S, WIDTH, STRIDE, 8>(s, job),
            Some(4) => groups::<S, WIDTH, STRIDE, 4>(s, job),
            _ => groups::<S, WIDTH, STRIDE, 1>(s, job),
        }
    }
}

/// Groups of `P` pixels, of which the last may overlap the one before.
#[inline(always)]
unsafe fn groups<S: Simd, const WIDTH: usize, const STRIDE: usize, const P: usize>(s: S, job: &Stencil) {
    let Stencil { rows, input_step, weight_step, channels, out, .. } = *job;
    // SAFETY: all addresses are among those that the job's formula names.
    unsafe {
        for group in 0..job.pixels.div_ceil(P) {
            let mut c = 0;
            while c < channels {
                let (first, count) = (opaque((group * P).min(job.pixels - P)), S::LANES.min(channels - c));
                let start = match &job.finish {
                    Some(finish) => s.load_some(finish.bias.add(c), count),
                    None => s.zero(),
                };
                let mut sums = [start; P];
                for row in rows {
                    let mut weights = [s.zero(); WIDTH];
                    for (k, weight) in weights.iter_mut().enumerate() {
                        *weight = s.load_some(row.weights.offset(k as isize * weight_step).add(c), count);
                    }
                    let mut cursor = Cursor::new(row.input, first * STRIDE * input_step + c, input_step);
                    // Each input is loaded once, just before the first sum that it enters.
                    let mut window = [s.zero(); WIDTH];
                    for input in &mut window[STRIDE..] {
                        *input = s.load(cursor.next());
                    }
                    for sum in &mut sums {
                        for k in 0..WIDTH {
                            window[k] =
                                if k + STRIDE < WIDTH { window[k + STRIDE] } else { s.load(cursor.next()) };
                            *sum = s.fma(window[k], weights[k], *sum);
                        }
                    }
                }
                if let Some(finish) = &job.finish {
                    finish.activate(s, &mut sums);
                }
                let mut cursor = Cursor::new(out.data, first * out.step + c, out.step);
                for &sum in &sums {
                    s.store(cursor.next(), sum);
                }
                c += S::LANES;
            }
        }
    }
}

/// For each tap, `tap.weights += Σ x: tap.input[x * input_step] * gradient[x]`, all in whole registers.
#[derive(Debug, Clone, Copy)]
pub struct Correlation<'a> {
    pub taps: &'a [Tap],
    pub input_step: usize,
    pub gradient: Tile,
    pub channels: usize,
    pub pixels: usize,
}

#[inline(always)]
pub unsafe fn correlate<S: Simd>(s: S, job: &Correlation) {
    for taps in job.taps.chunks(9) {
        // SAFETY: the caller vouches for the job.
        unsafe {
            if taps.len() > 6 {
                correlate_taps::<S, 9>(s, job, taps)
            } else {
                correlate_taps::<S, 6>(s, job, taps)
            }
        }
    }
}

#[inline(always)]
unsafe fn correlate_taps<S: Simd, const T: usize>(s: S, job: &Correlation, taps: &[Tap]) {
    // Spare positions repeat the first tap, and their sums are dropped.
    let mut inputs = [taps[0].input; T];
    for (input, tap) in inputs.iter_mut().zip(taps) {
        *input = tap.input;
    }
    // SAFETY: all addresses are among those that the job's formula names.
    unsafe {
        let mut c = 0;
        while c < job.channels {
            let mut sums = [s.zero(); T];
            let (mut gradient, mut offset) = (job.gradient.data.add(c), c);
            for _ in 0..job.pixels {
                let g = s.load(gradient);
                for (sum, input) in sums.iter_mut().zip(&inputs) {
                    *sum = s.fma(s.load(input.add(offset)), g, *sum);
                }
                (gradient, offset) =
                    (gradient.wrapping_add(job.gradient.step), opaque(offset + job.input_step));
            }
            for (t, &sum) in sums.iter().enumerate() {
                if let Some(tap) = taps.get(t) {
                    s.store(tap.weights.add(c), s.add(s.load(tap.weights.add(c)), sum));
                }
            }
            c += S::LANES;
        }
    }
}
