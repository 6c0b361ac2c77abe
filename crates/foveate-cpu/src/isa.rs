//! Finding out what the processor can do.

use std::fmt;

use foveate_engine::{Error, Result};

/// An instruction set that the kernels are compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 with `bf16` and byte products: Zen 4, Sapphire Rapids and later.
    Avx512Bf16,
    /// AVX-512 with byte products: Cascade Lake, Ice Lake.
    Avx512Vnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2 with byte products: Alder Lake and later.
    Avx2Vnni,
    /// AVX2 with FMA.
    Avx2,
    /// 64-bit Arm with byte products: Apple's, Cortex-A76, Graviton 2 and later.
    NeonDot,
    /// 64-bit Arm.
    Neon,
    /// Whatever the compiler makes of plain Rust.
    Portable,
}

impl Isa {
    /// Those that this processor has, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            let vnni = avx512 && has!("avx512vnni");
            found.extend((vnni && has!("avx512bf16")).then_some(Self::Avx512Bf16));
            found.extend(vnni.then_some(Self::Avx512Vnni));
            found.extend(avx512.then_some(Self::Avx512));
            found.extend((avx2 && has!("avxvnni")).then_some(Self::Avx2Vnni));
            found.extend(avx2.then_some(Self::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        found.extend(std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self::NeonDot));
        found.extend(cfg!(target_arch = "aarch64").then_some(Self::Neon));
        found.push(Self::Portable);
        found
    }

    /// Whether it has an instruction for products of bytes. Without one, int8 is no faster than `f32`.
    pub fn has_byte_products(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::Avx512Vnni | Self::Avx2Vnni | Self::NeonDot)
    }

    /// The one that the variable `FOVEATE_ISA` names, or else the fastest.
    pub fn preferred() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var_os("FOVEATE_ISA") else { return Ok(available[0]) };
        available.iter().copied().find(|isa| name == *isa.to_string()).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(Self::to_string).collect();
            Error::Device(format!("FOVEATE_ISA is {name:?}, but this processor has {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512 => "avx512",
            Self::Avx2Vnni => "avx2-vnni",
            Self::Avx2 => "avx2",
            Self::NeonDot => "neon-dot",
            Self::Neon => "neon",
            Self::Portable => "portable",
        })
    }
}
