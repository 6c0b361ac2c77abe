//! The rules by which an image becomes a network's input.

pub(crate) mod input;
pub(crate) mod size;
pub(crate) mod tiling;

use foveate_data::Band;
use foveate_engine::Shape;
use serde::{Deserialize, Serialize};

use self::tiling::Tiling;
use crate::named_enum::named_enum;

named_enum! {
    /// How an image is brought to the size of a network's input.
    Resize {
        /// Each side is scaled on its own.
        Stretch = "stretch",
        /// The shape is kept, and the image is centred on a plain ground.
        Letterbox = "letterbox",
        /// The shape is kept, and the input takes it: the longer side is at most the greater of the two sizes, and
        /// the shorter at most the lesser. Only for the two-stage detectors.
        Fit = "fit",
        /// The input takes the image's shape, to multiples of 32, with at most the pixels of the model's size.
        /// Nothing is padded. Not for SSD or the two-stage detectors.
        Follow = "follow",
    }
}

/// How an image becomes a network's input. The network takes RGB from 0 to 255, and normalises it itself.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preprocess {
    /// The input's width and height; for [`Resize::Follow`], those that an image of this shape gets.
    pub size: [u32; 2],
    /// What becomes of an image of another shape.
    pub resize: Resize,
    /// The grey of the ground around a letterboxed image.
    pub fill: u8,
    /// Whether shrinking averages every pixel. Without it each new pixel blends just four, as in Darknet.
    pub antialias: bool,
    /// The levels of 16-bit images that become black and white.
    #[serde(default)]
    pub band: Band,
    /// Whether large images are also searched tile by tile, and how.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tile: Option<Tiling>,
}

impl Preprocess {
    /// Stretching to `size`, with anti-aliasing.
    pub const fn new(size: [u32; 2]) -> Self {
        Self { size, resize: Resize::Stretch, fill: 114, antialias: true, band: Band::FULL, tile: None }
    }

    /// The shape of a batch of inputs.
    pub const fn shape(&self, batch: usize) -> Shape {
        Shape::new(batch, self.size[1] as usize, self.size[0] as usize, 3)
    }
}
