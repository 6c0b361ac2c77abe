//! Decoding with the `image` crate, within the limits on memory.

use std::io::{BufRead, Cursor, Seek};

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::header::{Header, check_size, undecodable};
use super::{consistency, jpeg, memory};
use crate::error::Result;
use crate::limits;

pub(super) fn decode_as(bytes: &[u8], format: ImageFormat) -> Result<DynamicImage, String> {
    let mut decoder = create_decoder(Cursor::new(bytes), format)?;
    let header = Header::of_decoder(&mut decoder);
    check_size(header.stored_size.0, header.stored_size.1)?;
    let scratch_bytes = match format {
        ImageFormat::Png => consistency::check_png_length(bytes, header.stored_size).map(|()| 0)?,
        ImageFormat::Jpeg => consistency::check_jpeg_length(bytes, header.stored_size)
            .map(|()| jpeg::estimate_scratch(bytes))?,
        // These two decoders fill a buffer of their own first.
        ImageFormat::WebP => consistency::check_webp_frames(bytes, header.stored_size).map(|()| 8)?,
        ImageFormat::Tiff => u64::from(decoder.original_color_type().bits_per_pixel()).div_ceil(8),
        _ => 0,
    };
    let _permit =
        memory::acquire_permit(header, memory::estimate_peak(header, decoder.color_type(), scratch_bytes))?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
    image.apply_orientation(header.orientation);
    Ok(image)
}

pub(super) fn create_decoder<'a>(
    reader: impl BufRead + Seek + 'a,
    format: ImageFormat,
) -> Result<impl ImageDecoder + 'a, String> {
    let mut reader = ImageReader::with_format(reader, format);
    let mut allowance = Limits::no_limits();
    // The largest image at four 32-bit channels; the library's default refuses real aerial images.
    // For a PNG it covers only a row and the metadata, which a small file can inflate a thousandfold.
    allowance.max_alloc = Some(if format == ImageFormat::Png { 64 << 20 } else { limits::IMAGE_PIXELS * 16 });
    reader.limits(allowance);
    reader.into_decoder().map_err(undecodable)
}
