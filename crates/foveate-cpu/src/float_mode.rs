//! Treating subnormal numbers as zero. Dead channels and Adam's moments decay into them, and many x86
//! processors then take a hundred times as long per operation.

/// Sets the mode for this thread until it is dropped.
pub struct FlushToZero {
    #[cfg(target_arch = "x86_64")]
    saved: u32,
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushToZero {
    pub fn new() -> Self {
        Self {}
    }
}

#[cfg(target_arch = "x86_64")]
impl FlushToZero {
    pub fn new() -> Self {
        const FLUSH_RESULTS_AND_OPERANDS: u32 = 0x8040;
        let mut saved = 0u32;
        // SAFETY: it writes the control register to a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut saved, options(nostack)) };
        Self::set(saved | FLUSH_RESULTS_AND_OPERANDS);
        Self { saved }
    }

    fn set(mode: u32) {
        // SAFETY: only the treatment of subnormals changes, and no code under the guard branches on them to
        // keep its memory accesses in bounds.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack, readonly)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushToZero {
    fn drop(&mut self) {
        Self::set(self.saved);
    }
}
