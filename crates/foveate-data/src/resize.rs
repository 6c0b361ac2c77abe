//! Changing an image's size.

use std::ops::Range;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use crate::error::{Error, Result};
use crate::picture::Picture;

/// The networks' largest stride. Every model takes sides that are multiples of it.
pub const STRIDE: u32 = 32;
/// An image that is longer than this many times its breadth is squeezed, which bounds the number of shapes.
const MAX_ASPECT: f64 = 8.0;

/// The width and height nearest to the shape of `image` that are multiples of [`STRIDE`], with about the
/// pixels of `nominal` and never more. The shorter side decides the longer, so there are few such sizes.
pub fn follow(nominal: [u32; 2], image: [u32; 2]) -> [u32; 2] {
    let cells = (u64::from(nominal[0]) * u64::from(nominal[1]) / u64::from(STRIDE * STRIDE)).max(1);
    let [width, height] = image.map(f64::from);
    let aspect = (width / height).max(height / width).min(MAX_ASPECT);
    let short = ((cells as f64 / aspect).sqrt().round() as u64).clamp(1, cells.isqrt());
    let [long, short] = [cells / short, short].map(|side| (side as u32).saturating_mul(STRIDE));
    if width >= height { [long, short] } else { [short, long] }
}

/// How new pixels are made from old ones. The two differ only when an image shrinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Bilinear, widened so that every old pixel counts, as in Pillow.
    Smooth,
    /// Bilinear between the four nearest pixels, as in OpenCV.
    Bilinear,
}

/// The image stretched to `width` by `height`.
pub fn resize(image: &Picture, width: u32, height: u32, filter: Filter) -> Result<Picture> {
    let rows = 0.0..f64::from(image.height());
    Picture::from_rgb(
        width,
        height,
        resize_rows(image.pixels(), image.width(), rows, [width, height], filter)?,
    )
}

/// The part of some rows of RGB between two heights, stretched. The filter reaches the rows around it.
pub(crate) fn resize_rows(
    rows: &[u8],
    old_width: u32,
    part: Range<f64>,
    [width, height]: [u32; 2],
    filter: Filter,
) -> Result<Vec<u8>> {
    let old_height = (rows.len() / (old_width as usize * 3).max(1)) as u32;
    let failed = |cause: &dyn std::error::Error| Error::Invalid(format!("cannot resize the image: {cause}"));
    let mut pixels = vec![0; width as usize * height as usize * 3];
    let source =
        TypedImageRef::<U8x3>::from_buffer(old_width, old_height, rows).map_err(|cause| failed(&cause))?;
    let mut target =
        TypedImage::<U8x3>::from_buffer(width, height, &mut pixels).map_err(|cause| failed(&cause))?;
    let options = ResizeOptions::new().crop(0.0, part.start, old_width.into(), part.end - part.start);
    let options = options.resize_alg(match filter {
        Filter::Smooth => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bilinear => ResizeAlg::Interpolation(FilterType::Bilinear),
    });
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(|cause| failed(&cause))?;
    Ok(pixels)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn an_input_follows_its_image_within_the_models_pixels() {
        let images = [[500, 375], [375, 500], [9, 9], [1920, 1080], [9000, 1]];
        assert_eq!(
            images.map(|image| follow([480, 480], image)),
            [[544, 416], [416, 544], [480, 480], [640, 352], [1440, 160]]
        );
        for nominal in [[480, 480], [448, 320], [300, 300], [32, 32]] {
            let sizes: HashSet<_> = (1..4000).map(|width| follow(nominal, [width, 400])).collect();
            assert!(sizes.len() <= 21, "{sizes:?}");
            for size in sizes {
                assert!(
                    (nominal[0] * nominal[1] * 3 / 4..=nominal[0] * nominal[1])
                        .contains(&(size[0] * size[1]))
                );
                assert_eq!(follow(nominal, size), size);
            }
        }
    }
}
