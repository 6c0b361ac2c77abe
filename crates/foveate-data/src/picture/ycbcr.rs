//! TIFF images whose samples are luma and chroma, as JPEG compression usually stores them.

use std::io::Cursor;

use image::{DynamicImage, RgbImage};
use tiff::decoder::ifd::Value;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::Tag;
use tiff::{ColorType, TiffResult};

const COEFFICIENTS_TAG: u16 = 529;
const REFERENCE_BLACK_WHITE_TAG: u16 = 532;
/// The weights of red, green and blue in luma, from BT.601.
const DEFAULT_COEFFICIENTS: [f32; 3] = [0.299, 0.587, 0.114];
/// For each of Y, Cb and Cr, the code of zero and that of the maximum.
const FULL_RANGE: [f32; 6] = [0.0, 255.0, 128.0, 255.0, 128.0, 255.0];

/// The image as RGB; `None` unless it has 8 bits per sample.
pub(super) fn decode(
    mut decoder: Decoder<Cursor<&[u8]>>,
    (width, height): (u32, u32),
) -> TiffResult<Option<DynamicImage>> {
    if decoder.colortype()? != ColorType::YCbCr(8) {
        return Ok(None);
    }
    let [red_weight, green_weight, blue_weight] =
        read_rationals(&mut decoder, COEFFICIENTS_TAG).unwrap_or(DEFAULT_COEFFICIENTS);
    let range = read_rationals(&mut decoder, REFERENCE_BLACK_WHITE_TAG).unwrap_or(FULL_RANGE);
    let mut buffer = DecodingResult::U8(Vec::new());
    let is_planar = decoder.read_image_to_buffer(&mut buffer)?.planes > 1;
    let DecodingResult::U8(samples) = buffer else { return Ok(None) };
    let pixel_count = width as usize * height as usize;
    let (pixel_stride, channel_stride) = if is_planar { (1, pixel_count) } else { (3, 1) };
    let convert = |x: u32, y: u32| {
        let index = (y as usize * width as usize + x as usize) * pixel_stride;
        let [luma, cb, cr] = [(0, 255.0), (1, 127.0), (2, 127.0)].map(|(channel, scale): (usize, f32)| {
            let (zero, max) = (range[2 * channel], range[2 * channel + 1]);
            (f32::from(samples[index + channel * channel_stride]) - zero) * scale / (max - zero)
        });
        let (red, blue) = (luma + cr * (2.0 - 2.0 * red_weight), luma + cb * (2.0 - 2.0 * blue_weight));
        let green = (luma - red_weight * red - blue_weight * blue) / green_weight;
        [red, green, blue].map(|level| level.round() as u8).into()
    };
    Ok((samples.len() >= 3 * pixel_count).then(|| RgbImage::from_fn(width, height, convert).into()))
}

fn read_rationals<const N: usize>(decoder: &mut Decoder<Cursor<&[u8]>>, tag: u16) -> Option<[f32; N]> {
    let Value::List(values) = decoder.find_tag(Tag::from_u16_exhaustive(tag)).ok()?? else { return None };
    let to_float = |value: &Value| match *value {
        Value::Rational(numerator, denominator @ 1..) => Some(numerator as f32 / denominator as f32),
        _ => None,
    };
    values.iter().map(to_float).collect::<Option<Vec<_>>>()?.try_into().ok()
}
