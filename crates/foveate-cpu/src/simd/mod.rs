//! The few vector operations that the kernels are written in, for each instruction set.

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use half::bf16;

/// The maximum number of lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// An instruction set. Holding a value proves that the processor has it, so arithmetic is safe.
///
/// The `unsafe` methods touch the values behind their pointer, which must be valid for that: `count` of them
/// (from 1 to `LANES`) where there is a `count`, else `LANES`. Lanes beyond `count` load as zero.
pub trait Simd: Copy {
    /// A register of `f32`s.
    type V: Copy;
    /// The values in one.
    const LANES: usize;
    /// How many registers wide a matrix product's tile can be, at six rows.
    const PANEL: usize;
    /// What [`Self::store_codes`] takes off each code, so that [`Self::dot_bytes`] can read it.
    const CODE_OFFSET: f32 = 0.0;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    fn sqrt(self, a: Self::V) -> Self::V;
    /// `a * b + c`
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The greater, or NaN if `b` is.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The lesser, or NaN if `b` is.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a > b { yes } else { no }`
    fn if_greater(self, a: Self::V, b: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    /// The float whose exponent field is the low bits of `a`'s mantissa.
    fn low_bits_as_exponent(self, a: Self::V) -> Self::V;
    /// The whole number that each lane's bits spell, as a float.
    fn whole_to_float(self, a: Self::V) -> Self::V;

    unsafe fn load(self, from: *const f32) -> Self::V;
    unsafe fn store(self, to: *mut f32, value: Self::V);

    /// `2^power`, from a polynomial for powers from 0 to 1 whose coefficients fall in degree.
    #[inline(always)]
    fn exp2<const N: usize>(self, power: Self::V, coefficients: [f32; N]) -> Self::V {
        // Adding 1.5 * 2^23 rounds to a whole number in the low bits; 127 more makes that a biased exponent.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // The limits keep the result a normal number.
        let power = self.min(self.splat(100.0), self.max(self.splat(-100.0), power));
        let rounded = self.add(self.sub(power, self.splat(0.499_999_97)), self.splat(ROUNDER));
        let part = self.sub(power, self.sub(rounded, self.splat(ROUNDER)));
        self.mul(self.polynomial(part, coefficients), self.low_bits_as_exponent(rounded))
    }

    #[inline(always)]
    fn polynomial<const N: usize>(self, x: Self::V, coefficients: [f32; N]) -> Self::V {
        let mut sum = self.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = self.fma(sum, x, self.splat(coefficient));
        }
        sum
    }

    /// The whole number in each lane of `sums`, plus the dot product of its four codes and signed weights.
    #[inline(always)]
    fn dot_bytes(self, _codes: Self::V, _weights: Self::V, _sums: Self::V) -> Self::V {
        unreachable!("this instruction set runs no int8")
    }

    /// The same, exactly, through products of 16 bits.
    #[inline(always)]
    fn dot_widened_bytes(self, _codes: Self::V, _weights: Self::V, _sums: Self::V) -> Self::V {
        unreachable!("only x86 widens bytes")
    }

    /// Stores each lane as a byte: rounded, and kept from 0 to 255.
    #[inline(always)]
    unsafe fn store_codes(self, _to: *mut u8, _value: Self::V) {
        unreachable!("this instruction set runs no int8")
    }

    /// `c` plus the dot product of the two `bf16`s in each lane of `a` and `b`.
    #[inline(always)]
    fn dot_bf16(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        let (a, b, mut c) = (self.lanes(a), self.lanes(b), self.lanes(c));
        for (c, (a, b)) in c.iter_mut().zip(a.iter().zip(b)) {
            for shift in [0, 16] {
                let [a, b] = [*a, b].map(|pair| bf16::from_bits((pair.to_bits() >> shift) as u16).to_f32());
                *c += a * b;
            }
        }
        self.vector(c)
    }

    /// In each lane, `low` and `high` rounded to `bf16`, side by side.
    #[inline(always)]
    fn pair_bf16(self, low: Self::V, high: Self::V) -> Self::V {
        let (mut low, high) = (self.lanes(low), self.lanes(high));
        for (low, high) in low.iter_mut().zip(high) {
            let bits = |value| u32::from(bf16::from_f32(value).to_bits());
            *low = f32::from_bits(bits(*low) | bits(high) << 16);
        }
        self.vector(low)
    }

    #[inline(always)]
    unsafe fn load_some(self, from: *const f32, count: usize) -> Self::V {
        // SAFETY: the caller vouches for `count` values.
        unsafe { if count == Self::LANES { self.load(from) } else { self.convert_from(from, count) } }
    }

    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize, value: Self::V) {
        // SAFETY: the caller vouches for `count` values.
        unsafe {
            if count == Self::LANES {
                self.store(to, value)
            } else {
                to.copy_from(self.lanes(value).as_ptr(), count)
            }
        }
    }

    #[inline(always)]
    unsafe fn load_u8(self, from: *const u8, count: usize) -> Self::V {
        // SAFETY: the caller vouches for `count` values.
        unsafe { self.convert_from(from, count) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const bf16, count: usize) -> Self::V {
        // SAFETY: the caller vouches for `count` values.
        unsafe { self.convert_from(from, count) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16, count: usize, value: Self::V) {
        for (lane, &value) in self.lanes(value)[..count].iter().enumerate() {
            // SAFETY: the caller vouches for `count` values.
            unsafe { to.add(lane).write(bf16::from_f32(value)) };
        }
    }

    /// Asks for a cache line that will be needed soon. Any address will do.
    #[inline(always)]
    fn prefetch(self, _at: *const u8) {}

    #[inline(always)]
    unsafe fn convert_from<T: Copy + Into<f32>>(self, from: *const T, count: usize) -> Self::V {
        let mut lanes = [0.0; MAX_LANES];
        for (index, lane) in lanes[..count].iter_mut().enumerate() {
            // SAFETY: the caller vouches for `count` values.
            *lane = unsafe { from.add(index).read() }.into();
        }
        self.vector(lanes)
    }

    /// A register's values, then zeros.
    #[inline(always)]
    fn lanes(self, value: Self::V) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no register is longer than the array.
        unsafe { self.store(lanes.as_mut_ptr(), value) };
        lanes
    }

    #[inline(always)]
    fn vector(self, lanes: [f32; MAX_LANES]) -> Self::V {
        // SAFETY: no register is longer than the array.
        unsafe { self.load(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(0.0)
    }
}

/// Implements safe methods of [`Simd`], each as one expression of intrinsics.
macro_rules! arithmetic {
    ($($name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::V),*) -> Self::V {
            // SAFETY: `self` proves that the processor has these instructions.
            unsafe { $body }
        }
    )*};
}
use arithmetic;

/// Implements other methods of [`Simd`] in the same way.
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        $($keyword)+(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has these instructions, and the caller of an `unsafe`
            // method vouches for its pointer.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
