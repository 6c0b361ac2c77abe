//! NEON, which every 64-bit Arm processor has. `dot_bytes` needs the dot product extension, and only the product
//! that is compiled for that reaches it.

use std::arch::aarch64::*;

use super::{Simd, arithmetic, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon;

/// The intrinsic for this is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(a: float32x4_t, b: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
    // SAFETY: the instruction touches these registers alone.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags)
        );
    }
    sums
}

impl Simd for Neon {
    type V = float32x4_t;
    const LANES: usize = 4;
    const PANEL: usize = 4;
    const CODE_OFFSET: f32 = 128.0;

    arithmetic! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        sqrt(a) = vsqrtq_f32(a);
        fma(a, b, c) = vfmaq_f32(c, a, b);
        max(a, b) = vmaxq_f32(a, b);
        min(a, b) = vminq_f32(a, b);
        if_greater(a, b, yes, no) = vbslq_f32(vcgtq_f32(a, b), yes, no);
        low_bits_as_exponent(a) = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
        whole_to_float(a) = vcvtq_f32_s32(vreinterpretq_s32_f32(a));
        dot_bytes(codes, weights, sums) = signed_dot(codes, weights, sums);
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        unsafe fn load(from: *const f32) -> float32x4_t = vld1q_f32(from);
        unsafe fn store(to: *mut f32, value: float32x4_t) = vst1q_f32(to, value);
        unsafe fn store_codes(to: *mut u8, value: float32x4_t) = {
            let halves = vqmovun_s32(vcvtnq_s32_f32(value));
            let codes = vreinterpret_u32_u8(vqmovn_u16(vcombine_u16(halves, halves)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(codes) ^ 0x8080_8080)
        };
    }
}
