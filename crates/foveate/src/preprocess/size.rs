//! Input sizes as the user gives them.

use std::str::FromStr;

use foveate_data::resize::STRIDE;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The nearest length that [`STRIDE`] divides.
pub(crate) fn round_to_stride(length: f64) -> u32 {
    ((length / f64::from(STRIDE)).round() as u32).max(1) * STRIDE
}

/// The size of a network's input: `320` or `640x192` as text, and `320` or `[640, 192]` in TOML.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a size such as 320 or [640, 192]")]
pub enum Size {
    /// The longer side. The shape is the model's, or in training that of the images.
    Longer(u32),
    /// The width and height. A model that would [follow](Resize::Follow) each image is stretched to them.
    Exact([u32; 2]),
}

impl Size {
    /// The width and height, where a free shape has `aspect` as its width over its height.
    pub fn with_aspect(self, aspect: f64) -> [u32; 2] {
        match self {
            Self::Exact(size) => size,
            Self::Longer(side) if aspect > 1.0 => [side, round_to_stride(f64::from(side) / aspect)],
            Self::Longer(side) if aspect < 1.0 => [round_to_stride(f64::from(side) * aspect), side],
            Self::Longer(side) => [side; 2],
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split('x').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[side]) => Ok(Self::Longer(side)),
            Ok(&[width, height]) => Ok(Self::Exact([width, height])),
            _ => Err(Error::invalid(format!("{text:?} is not a size such as 320 or 640x192"))),
        }
    }
}
