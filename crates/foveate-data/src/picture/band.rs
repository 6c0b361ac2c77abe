//! From 16 bits to 8.

use image::{DynamicImage, RgbaImage};
use serde::{Deserialize, Serialize};

/// The levels of 16-bit images that become black and white. 8-bit images are never changed by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Band {
    /// The level that becomes 0.
    pub low: u16,
    /// The level that becomes 255.
    pub high: u16,
}

impl Default for Band {
    fn default() -> Self {
        Self::FULL
    }
}

impl Band {
    /// The whole 16-bit range.
    pub const FULL: Self = Self { low: 0, high: u16::MAX };

    /// The levels that a 16-bit image uses, without the two that mark dead or saturated pixels.
    pub(crate) fn used_by(image: &DynamicImage) -> Option<Self> {
        let deep = is_deep(image).then(|| image.to_rgb16())?;
        let levels = deep.iter().filter(|level| (1..u16::MAX).contains(level));
        levels.map(|&level| Self { low: level, high: level }).reduce(Self::union)
    }

    /// The band for images that use `bands`: all of them together if that is under half the range.
    pub(crate) fn for_set(bands: impl Iterator<Item = Self>) -> Self {
        let is_narrow = |band: &Self| (1..u16::MAX / 2).contains(&(band.high - band.low));
        bands.reduce(Self::union).filter(is_narrow).unwrap_or(Self::FULL)
    }

    fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    /// Stretches the band over 8 bits, if `image` is deeper than that.
    pub(super) fn narrow(self, image: DynamicImage) -> DynamicImage {
        if self == Self::FULL || !is_deep(&image) {
            return image;
        }
        let span = u32::from(self.high.saturating_sub(self.low)).max(1);
        let stretch =
            |level: u16| ((u32::from(level.saturating_sub(self.low)) * 255 + span / 2) / span).min(255);
        let deep = image.into_rgba16();
        DynamicImage::from(RgbaImage::from_fn(deep.width(), deep.height(), |x, y| {
            let [red, green, blue, alpha] = deep.get_pixel(x, y).0;
            [stretch(red) as u8, stretch(green) as u8, stretch(blue) as u8, (alpha >> 8) as u8].into()
        }))
    }
}

fn is_deep(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() > image.color().channel_count()
}
