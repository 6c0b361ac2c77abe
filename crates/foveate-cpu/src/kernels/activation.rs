//! Activation functions and their slopes, on a few registers at a time so that the choice is made seldom.

use foveate_engine::Act;

use crate::simd::Simd;

/// Fits of `2^x` from 0 to 1, with relative errors of 3e-6 and 2e-3. The second serves values that are rounded
/// to `bf16` anyway.
const ACCURATE: [f32; 5] = [0.01342681, 0.05224227, 0.2412803, 0.69304484, 1.0];
const APPROXIMATE: [f32; 3] = [0.32993817, 0.66595775, 1.0];

/// `1 + exp(-x)`, which a sigmoid divides by.
#[inline(always)]
fn divisor<S: Simd, const IS_APPROXIMATE: bool>(s: S, x: S::V) -> S::V {
    let power = s.mul(x, s.splat(-std::f32::consts::LOG2_E));
    s.add(if IS_APPROXIMATE { s.exp2(power, APPROXIMATE) } else { s.exp2(power, ACCURATE) }, s.splat(1.0))
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.div(s.splat(1.0), divisor::<S, false>(s, x))
}

macro_rules! each {
    ($i:ident in $values:ident = $value:expr) => {
        for $i in 0..R {
            $values[$i] = $value;
        }
    };
}
pub(super) use each;

#[inline(always)]
pub fn activate<S: Simd, const R: usize>(s: S, act: Act, is_approximate: bool, x: &mut [S::V; R]) {
    // Asked apart, since a predicted branch is cheaper than the jump table.
    if matches!(act, Act::Identity) {
        return;
    }
    match act {
        Act::Identity => {}
        Act::Relu => each!(i in x = s.max(s.zero(), x[i])),
        Act::Relu6 => each!(i in x = s.min(s.splat(6.0), s.max(s.zero(), x[i]))),
        Act::Leaky(slope) => each!(i in x = s.max(s.mul(x[i], s.splat(slope)), x[i])),
        Act::Sigmoid => each!(i in x = sigmoid(s, x[i])),
        Act::Silu if is_approximate => each!(i in x = s.div(x[i], divisor::<S, true>(s, x[i]))),
        Act::Silu => each!(i in x = s.div(x[i], divisor::<S, false>(s, x[i]))),
    }
}

/// Multiplies `g` by the derivative of `act` at `x`.
#[inline(always)]
pub fn mask<S: Simd, const R: usize>(s: S, act: Act, x: &[S::V; R], g: &mut [S::V; R]) {
    let (zero, one) = (s.zero(), s.splat(1.0));
    match act {
        Act::Identity => {}
        Act::Relu => each!(i in g = s.if_greater(x[i], zero, g[i], zero)),
        Act::Relu6 => {
            each!(i in g = s.if_greater(s.splat(6.0), x[i], s.if_greater(x[i], zero, g[i], zero), zero));
        }
        Act::Leaky(slope) => each!(i in g = s.if_greater(x[i], zero, g[i], s.mul(g[i], s.splat(slope)))),
        Act::Sigmoid => each!(i in g = {
            let y = sigmoid(s, x[i]);
            s.mul(s.mul(g[i], y), s.sub(one, y))
        }),
        Act::Silu => each!(i in g = {
            let y = sigmoid(s, x[i]);
            s.mul(s.mul(g[i], y), s.fma(x[i], s.sub(one, y), one))
        }),
    }
}

/// A bias and an activation, which a kernel applies while its results are in registers.
#[derive(Debug, Clone, Copy)]
pub struct Finish {
    /// A value per channel. A kernel starts its sums at it.
    pub bias: *const f32,
    pub act: Act,
    /// Whether the activation need be no more exact than `bf16`.
    pub is_approximate: bool,
}

impl Finish {
    /// Whether a kernel can apply this activation.
    pub fn takes(act: Act) -> bool {
        act != Act::Sigmoid
    }

    /// The piecewise-linear ones share their code, which every size of tile has a copy of.
    #[inline(always)]
    pub(super) fn activate<S: Simd>(&self, s: S, sums: &mut [S::V]) {
        let (slope, ceiling) = match self.act {
            Act::Identity | Act::Sigmoid => return,
            Act::Relu => (0.0, f32::INFINITY),
            Act::Relu6 => (0.0, 6.0),
            Act::Leaky(slope) => (slope, f32::INFINITY),
            Act::Silu if self.is_approximate => {
                for x in sums {
                    *x = s.div(*x, divisor::<S, true>(s, *x));
                }
                return;
            }
            Act::Silu => {
                for x in sums {
                    *x = s.div(*x, divisor::<S, false>(s, *x));
                }
                return;
            }
        };
        for x in sums {
            *x = s.min(s.splat(ceiling), s.max(s.mul(*x, s.splat(slope)), *x));
        }
    }
}
