//! The grid of tiles that a large image is split into.

use foveate_data::tiles::{Grid, Window};
use serde::{Deserialize, Serialize};

use super::Preprocess;
use crate::error::{Result, check_range};

/// How a model cuts up large images.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tiling {
    /// The longer side of the smallest tiles, in the image's pixels. By default it is the input's, so that the
    /// network sees the image at its own resolution.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u32>,
    /// The minimum fraction of a tile's side that its neighbour also shows.
    pub overlap: f64,
}

impl Default for Tiling {
    fn default() -> Self {
        Self { size: None, overlap: 0.4 }
    }
}

impl Tiling {
    /// Names the first setting that is out of its range.
    pub fn validate(&self) -> Result<()> {
        check_range("tile_size", self.size, 32..=1 << 20)?;
        check_range("tile_overlap", Some(self.overlap), 0.05..=0.75)
    }
}

impl Preprocess {
    /// How images are cut up, if they are. Tiles have the shape of the model's size.
    pub fn grid(&self) -> Option<Grid> {
        let (Tiling { size, overlap }, longer) = (self.tile?, self.size[0].max(self.size[1]));
        let scale = size.map_or(1.0, |size| f64::from(size) / f64::from(longer));
        Some(Grid { tile: self.size.map(|side| (f64::from(side) * scale).round() as u32), overlap })
    }

    /// What the network is shown of an image: the whole, and then any tiles, with the smallest last.
    pub(crate) fn windows(&self, size: [u32; 2]) -> Vec<Window> {
        self.grid().map_or_else(|| vec![Window { corner: [0; 2], size }], |grid| grid.windows(size))
    }
}
