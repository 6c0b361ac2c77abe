//! Decoding a JPEG file and detecting truncation, which its decoder fills with grey and does not report.

use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageFormat};

use super::decoder::decode_as;
use super::jpeg::{END_OF_IMAGE, Ending, FILLER, ending};
use super::stripes::Stripes;

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    // Turning a whole large image is slower than decoding it, and takes its memory twice.
    let turned = Stripes::of(bytes).filter(|stripes| stripes.header.orientation != Orientation::NoTransforms);
    if let Some(upright) = turned.and_then(Stripes::into_picture) {
        return Ok(upright.into_image().into());
    }
    let image = match ending(bytes) {
        Ending::MarkedAt(end) => {
            let image = decode_as(bytes, ImageFormat::Jpeg)?;
            // Some programs close a broken download with an end marker.
            if has_grey_corner(&image) && decode_if_whole(&bytes[..end]).is_none() {
                None
            } else {
                Some(image)
            }
        }
        Ending::Unmarked => decode_if_whole(bytes.strip_suffix(&[0xff]).unwrap_or(bytes)),
        Ending::ScansMissing => None,
    };
    image.ok_or_else(|| "the JPEG is cut short in its data".into())
}

/// If the data is all there, nothing that follows it can change a pixel.
fn decode_if_whole(data: &[u8]) -> Option<DynamicImage> {
    let followed_by = |filler: u8| {
        decode_as(&[data, &[filler; 256], &[0xff, END_OF_IMAGE]].concat(), ImageFormat::Jpeg).ok()
    };
    followed_by(0x00).filter(|image| followed_by(0xb5).as_ref() == Some(image))
}

fn has_grey_corner(image: &DynamicImage) -> bool {
    let (right, bottom) = (image.width() - 1, image.height() - 1);
    [(0, 0), (right, bottom), (right, 0), (0, bottom)]
        .iter()
        .any(|&(x, y)| image.get_pixel(x, y).0[..3] == FILLER)
}
