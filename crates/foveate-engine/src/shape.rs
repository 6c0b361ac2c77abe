//! Tensor shapes and number formats.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The shape of a channels-last tensor. A vector of features is `[n, 1, 1, c]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Samples.
    pub n: usize,
    /// Height.
    pub h: usize,
    /// Width.
    pub w: usize,
    /// Channels, which are adjacent in memory.
    pub c: usize,
}

impl Shape {
    /// A shape from its four sizes.
    pub const fn new(n: usize, h: usize, w: usize, c: usize) -> Self {
        Self { n, h, w, c }
    }

    /// One row of `c` values.
    pub const fn vector(c: usize) -> Self {
        Self::new(1, 1, 1, c)
    }

    /// The number of pixels over all samples: the rows of the tensor seen as a matrix.
    pub const fn rows(self) -> usize {
        self.n * self.h * self.w
    }

    /// The number of values.
    pub const fn count(self) -> usize {
        self.rows() * self.c
    }

    /// The sizes, outermost first.
    pub const fn dims(self) -> [usize; 4] {
        [self.n, self.h, self.w, self.c]
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}x{}x{}", self.n, self.h, self.w, self.c)
    }
}

/// How a tensor's values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// The upper half of an `F32`.
    Bf16,
    /// IEEE half precision.
    F16,
    /// A whole number from 0 to 255.
    U8,
}

impl DType {
    /// Bytes per value.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }

    /// The nearest value that this type can hold.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::Bf16 => half::bf16::from_f32(value).to_f32(),
            Self::F16 => half::f16::from_f32(value).to_f32(),
            Self::U8 => f32::from(value as u8),
        }
    }
}

/// The format of activations and of the operands of dense products. Weights and sums stay `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Single precision throughout.
    F32,
    /// 8 significant bits, with the range of `f32`.
    Bf16,
    /// 11 significant bits, up to 65,504.
    F16,
    /// For inference: bytes in the layers that a [`Calibration`](crate::Calibration) names. All else is in the
    /// device's first precision, and that is the one that the program states.
    Int8,
}

impl Precision {
    /// The type of the operands of dense products; but for `Int8`, that of stored activations too.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::Bf16,
            Self::F16 => DType::F16,
            Self::Int8 => DType::U8,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        })
    }
}
