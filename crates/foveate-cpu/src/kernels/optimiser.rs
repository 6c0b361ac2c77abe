//! The optimiser's pass over the buffers.

use foveate_engine::{Optimiser, Step};

use crate::simd::Simd;

/// The sum of the squares.
#[inline(always)]
pub fn squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut sums = [s.zero(); 4];
    for group in values.chunks(4 * S::LANES) {
        for (sum, part) in sums.iter_mut().zip(group.chunks(S::LANES)) {
            // SAFETY: it reads just this part.
            let x = unsafe { s.load_some(part.as_ptr(), part.len()) };
            *sum = s.fma(x, x, *sum);
        }
    }
    s.lanes(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))).iter().sum()
}

/// An update of `count` weights of one parameter.
#[derive(Debug, Clone, Copy)]
pub struct Update {
    /// Their address in each buffer, in the buffers' order.
    pub buffers: [*mut f32; 5],
    pub count: usize,
    /// If not, only their average moves.
    pub is_trained: bool,
    /// With this parameter's rate and decay.
    pub step: Step,
    pub corrections: [f32; 2],
    /// What the gradient is multiplied by, clipping included.
    pub scale: f32,
}

#[inline(always)]
pub unsafe fn update<S: Simd>(s: S, job: &Update) {
    let Update { buffers: [weights, gradients, first, second, average], step, corrections, .. } = *job;
    let (descent, decay) = (s.splat(-step.rate), s.splat(step.decay));
    let mut at = 0;
    while at < job.count {
        let count = S::LANES.min(job.count - at);
        // SAFETY: each buffer has `job.count` values from its position on.
        unsafe {
            let mut w = s.load_some(weights.add(at), count);
            if job.is_trained {
                let g = s.mul(s.load_some(gradients.add(at), count), s.splat(job.scale));
                let m = s.load_some(first.add(at), count);
                let (m, change) = match step.optimiser {
                    Optimiser::Sgd { momentum } => {
                        let m = s.fma(m, s.splat(momentum), s.fma(w, decay, g));
                        (m, m)
                    }
                    Optimiser::AdamW { betas, epsilon } => {
                        let m = towards(s, m, g, betas[0]);
                        let v = towards(s, s.load_some(second.add(at), count), s.mul(g, g), betas[1]);
                        s.store_some(second.add(at), count, v);
                        let denominator =
                            s.add(s.sqrt(s.mul(v, s.splat(corrections[1].recip()))), s.splat(epsilon));
                        (m, s.fma(w, decay, s.div(s.mul(m, s.splat(corrections[0].recip())), denominator)))
                    }
                };
                w = s.fma(change, descent, w);
                s.store_some(first.add(at), count, m);
                s.store_some(weights.add(at), count, w);
            }
            let mean = towards(s, s.load_some(average.add(at), count), w, step.ema_decay);
            s.store_some(average.add(at), count, mean);
        }
        at += S::LANES;
    }
}

/// One step of a running mean. It leaves a value that equals its target exactly as it is.
#[inline(always)]
fn towards<S: Simd>(s: S, old: S::V, new: S::V, get_or_pack: f32) -> S::V {
    s.fma(s.sub(new, old), s.splat(1.0 - get_or_pack), old)
}
