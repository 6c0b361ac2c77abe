//! AVX2 with FMA, and AVX-512 with or without its `bf16` extension. `dot_bytes` needs VNNI too, and only the
//! product that is compiled for that reaches it.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::{Simd, arithmetic, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    /// # Safety
    /// The processor must have AVX2 and FMA.
    pub unsafe fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn first(self, count: usize) -> __m256i {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }

    /// Up to eight bytes, without reading past them.
    #[inline(always)]
    unsafe fn bytes(from: *const u8, count: usize) -> i64 {
        // SAFETY: the caller vouches for `count` bytes.
        unsafe {
            match count {
                8 => from.cast::<i64>().read_unaligned(),
                _ => (0..count).rev().fold(0, |word, at| word << 8 | i64::from(*from.add(at))),
            }
        }
    }
}

impl Simd for Avx2 {
    type V = __m256;
    const LANES: usize = 8;
    const PANEL: usize = 2;

    arithmetic! {
        add(a, b) = _mm256_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b);
        sqrt(a) = _mm256_sqrt_ps(a);
        fma(a, b, c) = _mm256_fmadd_ps(a, b, c);
        max(a, b) = _mm256_max_ps(a, b);
        min(a, b) = _mm256_min_ps(a, b);
        if_greater(a, b, yes, no) = _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_GT_OQ>(a, b));
        low_bits_as_exponent(a) = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
        dot_widened_bytes(codes, weights, sums) = {
            let (codes, weights) = (_mm256_castps_si256(codes), _mm256_castps_si256(weights));
            let even_weights = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(weights));
            let even = _mm256_madd_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(255)), even_weights);
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(codes), _mm256_srai_epi16::<8>(weights));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), _mm256_add_epi32(even, odd)))
        };
        whole_to_float(a) = _mm256_cvtepi32_ps(_mm256_castps_si256(a));
        dot_bytes(codes, weights, sums) = _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(
            _mm256_castps_si256(sums),
            _mm256_castps_si256(codes),
            _mm256_castps_si256(weights),
        ));
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn prefetch(at: *const u8) = _mm_prefetch::<_MM_HINT_T1>(at.cast());
        unsafe fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        unsafe fn store(to: *mut f32, value: __m256) = _mm256_storeu_ps(to, value);
        unsafe fn load_u8(from: *const u8, count: usize) -> __m256 =
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Self::bytes(from, count))));
    }

    #[inline(always)]
    unsafe fn store_codes(self, to: *mut u8, value: __m256) {
        // SAFETY: `self` proves that the processor has these instructions, and the caller vouches for the bytes.
        unsafe {
            let whole = _mm256_cvtps_epi32(self.min(value, self.splat(255.0)));
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
            _mm_storel_epi64(to.cast(), _mm_packus_epi16(halves, halves));
        }
    }

    #[inline(always)]
    unsafe fn load_some(self, from: *const f32, count: usize) -> __m256 {
        // SAFETY: the caller vouches for `count` values, and masked lanes are not touched.
        unsafe { if count == 8 { self.load(from) } else { _mm256_maskload_ps(from, self.first(count)) } }
    }
}

/// Its `bf16` methods need that extension too; only programs in `bf16` reach them, and only
/// [`crate::Isa::Avx512Bf16`] accepts those.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    /// # Safety
    /// The processor must have AVX-512 F, BW, DQ and VL.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

/// Takes the words of two halves of a register in turns.
const INTERLEAVE: [u16; 32] = {
    let (mut order, mut word) = ([0; 32], 0);
    while word < 32 {
        order[word] = (word / 2 + word % 2 * 16) as u16;
        word += 1;
    }
    order
};

impl Simd for Avx512 {
    type V = __m512;
    const LANES: usize = 16;
    const PANEL: usize = 4;

    arithmetic! {
        add(a, b) = _mm512_add_ps(a, b);
        sub(a, b) = _mm512_sub_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        div(a, b) = _mm512_div_ps(a, b);
        sqrt(a) = _mm512_sqrt_ps(a);
        fma(a, b, c) = _mm512_fmadd_ps(a, b, c);
        max(a, b) = _mm512_max_ps(a, b);
        min(a, b) = _mm512_min_ps(a, b);
        if_greater(a, b, yes, no) = _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes);
        low_bits_as_exponent(a) = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
        dot_widened_bytes(codes, weights, sums) = {
            let (codes, weights) = (_mm512_castps_si512(codes), _mm512_castps_si512(weights));
            let even_weights = _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(weights));
            let even = _mm512_madd_epi16(_mm512_and_si512(codes, _mm512_set1_epi16(255)), even_weights);
            let odd = _mm512_madd_epi16(_mm512_srli_epi16::<8>(codes), _mm512_srai_epi16::<8>(weights));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), _mm512_add_epi32(even, odd)))
        };
        whole_to_float(a) = _mm512_cvtepi32_ps(_mm512_castps_si512(a));
        dot_bytes(codes, weights, sums) = _mm512_castsi512_ps(_mm512_dpbusd_epi32(
            _mm512_castps_si512(sums),
            _mm512_castps_si512(codes),
            _mm512_castps_si512(weights),
        ));
        dot_bf16(a, b, c) = _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b));
        pair_bf16(low, high) = _mm512_castsi512_ps(_mm512_permutexvar_epi16(
            transmute::<[u16; 32], __m512i>(INTERLEAVE),
            transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low)),
        ));
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn prefetch(at: *const u8) = _mm_prefetch::<_MM_HINT_T1>(at.cast());
        unsafe fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        unsafe fn store(to: *mut f32, value: __m512) = _mm512_storeu_ps(to, value);
        unsafe fn load_some(from: *const f32, count: usize) -> __m512 = _mm512_maskz_loadu_ps(first(count), from);
        unsafe fn store_some(to: *mut f32, count: usize, value: __m512) =
            _mm512_mask_storeu_ps(to, first(count), value);
        unsafe fn load_u8(from: *const u8, count: usize) -> __m512 =
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first(count), from.cast())));
        unsafe fn load_bf16(from: *const bf16, count: usize) -> __m512 = _mm512_castsi512_ps(
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from.cast()))),
        );
        unsafe fn store_bf16(to: *mut bf16, count: usize, value: __m512) = _mm256_mask_storeu_epi16(
            to.cast(),
            first(count),
            transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(value)),
        );
        unsafe fn store_codes(to: *mut u8, value: __m512) = _mm_storeu_si128(
            to.cast(),
            _mm512_cvtusepi32_epi8(_mm512_cvtps_epi32(_mm512_max_ps(value, _mm512_setzero_ps()))),
        );
    }

    #[inline(always)]
    fn exp2<const N: usize>(self, power: __m512, coefficients: [f32; N]) -> __m512 {
        const DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { _mm512_scalef_ps(self.polynomial(_mm512_reduce_ps::<DOWN>(power), coefficients), power) }
    }
}
