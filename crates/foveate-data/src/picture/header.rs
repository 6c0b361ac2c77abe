//! An image file's size and orientation, and the errors that all decoders share.

use image::ImageDecoder;
use image::metadata::Orientation;

use crate::boxes::BoundingBox;
use crate::error::Result;
use crate::limits;

/// What an image file says of itself before its pixels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub stored_size: (u32, u32),
    pub orientation: Orientation,
}

pub(super) fn check_size(width: u32, height: u32) -> Result<(), String> {
    match u64::from(width) * u64::from(height) {
        0 => Err(format!("the image is {width}x{height}, and has no pixels")),
        pixels if pixels > limits::IMAGE_PIXELS => Err(format!(
            "the image is {width}x{height}: {pixels} pixels, over the limit of {}",
            limits::IMAGE_PIXELS
        )),
        _ => Ok(()),
    }
}

pub(super) fn undecodable(cause: impl std::fmt::Display) -> String {
    format!("cannot decode the image: {}", cause.to_string().trim())
}

impl Header {
    pub(super) fn of_decoder(decoder: &mut impl ImageDecoder) -> Self {
        // Viewers show an image with damaged EXIF data as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Self { stored_size: decoder.dimensions(), orientation }
    }

    /// Whether the stored rows are the upright image's columns.
    pub fn is_transposed(&self) -> bool {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
    }

    pub fn upright_size(&self) -> (u32, u32) {
        let (width, height) = self.stored_size;
        if self.is_transposed() { (height, width) } else { (width, height) }
    }

    /// Where a box in the stored image lies in the upright one.
    pub fn turn_upright(&self, bounds: &BoundingBox<f64>) -> BoundingBox<f64> {
        let (width, height) = (f64::from(self.stored_size.0), f64::from(self.stored_size.1));
        let turn = |x: f64, y: f64| match self.orientation {
            Orientation::NoTransforms => (x, y),
            Orientation::FlipHorizontal => (width - x, y),
            Orientation::FlipVertical => (x, height - y),
            Orientation::Rotate180 => (width - x, height - y),
            Orientation::Rotate90 => (height - y, x),
            Orientation::Rotate270 => (y, width - x),
            Orientation::Rotate90FlipH => (y, x),
            Orientation::Rotate270FlipH => (height - y, width - x),
        };
        let ((x1, y1), (x2, y2)) = (turn(bounds.x1, bounds.y1), turn(bounds.x2, bounds.y2));
        BoundingBox::new(x1, y1, x2, y2).ordered()
    }
}
