//! Addresses that the optimiser cannot see through.
//!
//! Left to itself, it gives each row of each optional operand a pointer of its own, and then spends more time
//! updating those on the stack than the kernel spends on its arithmetic.

/// `value`, at no cost, but as something that the optimiser knows nothing about.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the assembly is a comment.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(nomem, nostack, preserves_flags));
    }
    value
}

/// Walks down the rows of a matrix.
pub struct Cursor<T> {
    at: *mut T,
    step: usize,
}

impl<T> Cursor<T> {
    /// Starts `start` elements into `data`, with rows `step` elements apart.
    #[inline(always)]
    pub fn new<U>(data: *const U, start: usize, step: usize) -> Self {
        Self { at: data.cast_mut().cast::<T>().wrapping_add(start), step }
    }

    /// The next row.
    #[inline(always)]
    pub fn next(&mut self) -> *mut T {
        let row = self.at.with_addr(opaque(self.at.addr()));
        self.at = row.wrapping_add(self.step);
        row
    }
}
