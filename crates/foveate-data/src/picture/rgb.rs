//! A decoded image in memory.

use image::{DynamicImage, RgbImage};

use super::band::Band;
use super::header::check_size;
use crate::error::{Error, Result};

/// An upright image: rows from the top, three bytes (red, green, blue) a pixel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture(RgbImage);

impl Picture {
    /// An image from `width * height * 3` bytes.
    pub fn from_rgb(width: u32, height: u32, pixels: Vec<u8>) -> Result<Self> {
        check_size(width, height).map_err(Error::Invalid)?;
        let (given, needed) = (pixels.len(), width as usize * height as usize * 3);
        RgbImage::from_raw(width, height, pixels).filter(|_| given == needed).map(Self).ok_or_else(|| {
            Error::Invalid(format!("a {width}x{height} RGB image has {needed} bytes, not {given}"))
        })
    }

    /// Width in pixels.
    pub fn width(&self) -> u32 {
        self.0.width()
    }

    /// Height in pixels.
    pub fn height(&self) -> u32 {
        self.0.height()
    }

    /// The `width * height * 3` bytes.
    pub fn pixels(&self) -> &[u8] {
        &self.0
    }

    /// The image as the `image` crate's type.
    pub fn as_image(&self) -> &RgbImage {
        &self.0
    }

    /// The image as the `image` crate's type, without a copy.
    pub fn into_image(self) -> RgbImage {
        self.0
    }

    /// Any decoded image as 8-bit RGB, as a file's would be: deep levels by `band`, and transparency over white.
    pub fn flatten(image: DynamicImage, band: Band) -> Self {
        let has_alpha = image.color().has_alpha();
        let image = band.narrow(image);
        if !has_alpha {
            return Self(image.into_rgb8());
        }
        let image = image.into_rgba8();
        Self(RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
            [red, green, blue].map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
        }))
    }
}

impl From<RgbImage> for Picture {
    fn from(image: RgbImage) -> Self {
        Self(image)
    }
}
