//! Plain arrays, for processors with none of the other instruction sets.

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Portable;

macro_rules! by_lane {
    ($($name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: [f32; 4]),*) -> [f32; 4] {
            std::array::from_fn(|lane| {
                $(let $argument = $argument[lane];)*
                $body
            })
        }
    )*};
}

impl Simd for Portable {
    type V = [f32; 4];
    const LANES: usize = 4;
    const PANEL: usize = 2;

    by_lane! {
        add(a, b) = a + b;
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        div(a, b) = a / b;
        sqrt(a) = a.sqrt();
        fma(a, b, c) = a * b + c;
        max(a, b) = if a > b { a } else { b };
        min(a, b) = if a < b { a } else { b };
        if_greater(a, b, yes, no) = if a > b { yes } else { no };
        low_bits_as_exponent(a) = f32::from_bits(a.to_bits() << 23);
        whole_to_float(a) = a.to_bits().cast_signed() as f32;
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> [f32; 4] = from.cast::<[f32; 4]>().read_unaligned();
        unsafe fn store(to: *mut f32, value: [f32; 4]) = to.cast::<[f32; 4]>().write_unaligned(value);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }
}
