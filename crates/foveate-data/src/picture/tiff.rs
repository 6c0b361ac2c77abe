//! The kinds of TIFF that the `image` crate refuses: with a palette, grey with alpha, and YCbCr.

use std::io::{Cursor, Read, Seek};

use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageFormat, LumaA, RgbImage};
use tiff::decoder::{ChunkType, Decoder, DecodingResult, Limits};
use tiff::tags::Tag;
use tiff::{ColorType, TiffResult};

use super::consistency::describe_contradiction;
use super::decoder::decode_as;
use super::header::{Header, check_size, undecodable};
use super::{jpeg, memory, ycbcr};
use crate::limits;

const BLACK_IS_ZERO: u16 = 1;
const PALETTE: u16 = 3;
const YCBCR: u16 = 6;
const STRAIGHT_ALPHA: u16 = 2;
const JPEG_COMPRESSION: u16 = 7;
/// A strip or tile may have this side even in a smaller image.
const MAX_PADDED_SIDE: u32 = 2048;
/// Extra samples are decoded before they are dropped.
const MAX_SAMPLES_PER_PIXEL: u16 = 64;

pub(super) fn header(reader: impl Read + Seek) -> Result<Header, String> {
    let mut decoder = open(reader)?;
    // A whole row of a tile is decoded, however little of it lies in the image.
    if decoder.chunk_dimensions().0 > decoder.dimensions().map_err(undecodable)?.0.max(1 << 16) {
        return Err(undecodable("its tiles are far wider than the image"));
    }
    let orientation = number(&mut decoder, Tag::Orientation).and_then(|code| u8::try_from(code).ok());
    let orientation = orientation.and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms);
    Ok(Header { stored_size: decoder.dimensions().map_err(undecodable)?, orientation })
}

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    let header @ Header { stored_size: size, orientation } = header(Cursor::new(bytes))?;
    check_size(size.0, size.1)?;
    let mut decoder = open(Cursor::new(bytes))?;
    if number(&mut decoder, Tag::Compression) == Some(JPEG_COMPRESSION) {
        check_jpeg_chunks(&mut decoder, bytes, size)?;
    }
    let kind = [Tag::PhotometricInterpretation, Tag::SamplesPerPixel, Tag::ExtraSamples];
    let acquire_permit = |color, scratch_bytes| {
        memory::acquire_permit(header, memory::estimate_peak(header, color, scratch_bytes))
    };
    let (_permit, image) = match kind.map(|tag| number(&mut decoder, tag)) {
        [_, Some(count), _] if count > MAX_SAMPLES_PER_PIXEL => {
            return Err(undecodable(format!(
                "{count} samples per pixel, over the limit of {MAX_SAMPLES_PER_PIXEL}"
            )));
        }
        [Some(PALETTE), ..] => {
            (acquire_permit(image::ColorType::Rgb8, 1)?, with_palette(decoder, bytes, size)?)
        }
        [Some(BLACK_IS_ZERO), Some(2), Some(STRAIGHT_ALPHA)] => {
            (acquire_permit(image::ColorType::La16, 0)?, grey_with_alpha(decoder, size).map_err(undecodable)?)
        }
        [Some(YCBCR), ..] => {
            (acquire_permit(image::ColorType::Rgb8, 3)?, ycbcr::decode(decoder, size).map_err(undecodable)?)
        }
        _ => return decode_as(bytes, ImageFormat::Tiff),
    };
    let mut image = image.ok_or_else(|| undecodable("this layout of TIFF samples is not supported"))?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Fails if the JPEG of a strip or tile has another size than the header gives it. The library decodes each whole.
fn check_jpeg_chunks(
    decoder: &mut Decoder<Cursor<&[u8]>>,
    bytes: &[u8],
    size: (u32, u32),
) -> Result<(), String> {
    let tags = match decoder.get_chunk_type() {
        ChunkType::Strip => [Tag::StripOffsets, Tag::StripByteCounts],
        ChunkType::Tile => [Tag::TileOffsets, Tag::TileByteCounts],
    };
    let [offsets, lengths] = tags.map(|tag| decoder.get_tag_u64_vec(tag).map_err(undecodable));
    let tables = decoder.get_tag_u8_vec(Tag::JPEGTables).unwrap_or_default();
    let (chunk_width, chunk_height) = decoder.chunk_dimensions();
    let get_max_side = |chunk_side: u32, side: u32| chunk_side.min(MAX_PADDED_SIDE.max(2 * side));
    let (max_width, max_height) =
        (get_max_side(chunk_width, size.0), get_max_side(chunk_height, size.1).next_multiple_of(16));
    for (offset, length) in offsets?.into_iter().zip(lengths?) {
        let chunk = bytes.get(offset as usize..).unwrap_or_default();
        let chunk = &chunk[..chunk.len().min(length as usize)];
        // Shared tables go between the chunk's start marker and the rest, without their own end marker.
        let stream = match tables.split_last_chunk::<2>() {
            Some((tables, _)) => [tables, chunk.get(2..).unwrap_or_default()].concat(),
            None => chunk.to_vec(),
        };
        let (width, height) = jpeg::header(Cursor::new(stream))?.stored_size;
        if width != chunk_width || width > max_width || !(1..=max_height).contains(&height) {
            return Err(describe_contradiction(size, "JPEG", (width, height)));
        }
    }
    Ok(())
}

fn open<R: Read + Seek>(reader: R) -> Result<Decoder<R>, String> {
    let mut allowance = Limits::default();
    allowance.decoding_buffer_size = limits::IMAGE_PIXELS as usize * 4;
    allowance.intermediate_buffer_size = allowance.decoding_buffer_size;
    Ok(Decoder::new(reader).map_err(undecodable)?.with_limits(allowance))
}

fn number(decoder: &mut Decoder<impl Read + Seek>, tag: Tag) -> Option<u16> {
    decoder.find_tag_unsigned(tag).ok().flatten()
}

fn grey_with_alpha(
    mut decoder: Decoder<Cursor<&[u8]>>,
    (width, height): (u32, u32),
) -> TiffResult<Option<DynamicImage>> {
    Ok(match decoder.read_image()? {
        DecodingResult::U8(levels) => {
            ImageBuffer::<LumaA<u8>, _>::from_raw(width, height, levels).map(Into::into)
        }
        DecodingResult::U16(levels) => {
            ImageBuffer::<LumaA<u16>, _>::from_raw(width, height, levels).map(Into::into)
        }
        _ => None,
    })
}

/// The library decodes no palette image, but does decode the same file once it calls its indices grey.
fn with_palette(
    mut decoder: Decoder<Cursor<&[u8]>>,
    bytes: &[u8],
    (width, height): (u32, u32),
) -> Result<Option<DynamicImage>, String> {
    let palette = decoder.get_tag_u16_vec(Tag::ColorMap).map_err(undecodable)?;
    let Some(grey) = decoder.ifd_pointer().and_then(|directory| relabelled(bytes, directory.0 as usize))
    else {
        return Ok(None);
    };
    let mut decoder = open(Cursor::new(grey))?;
    let (ColorType::Gray(bits @ (1 | 2 | 4 | 8)), DecodingResult::U8(packed)) =
        (decoder.colortype().map_err(undecodable)?, decoder.read_image().map_err(undecodable)?)
    else {
        return Ok(None);
    };
    let (bits, colours) = (usize::from(bits), 1 << bits);
    let row = (width as usize * bits).div_ceil(8);
    let colour = |x: u32, y: u32| {
        let bit = x as usize * bits;
        let index = usize::from(packed[y as usize * row + bit / 8]) >> (8 - bits - bit % 8) & (colours - 1);
        [0, 1, 2].map(|channel| (palette[channel * colours + index] >> 8) as u8).into()
    };
    let is_whole = palette.len() == 3 * colours && packed.len() >= row * height as usize;
    Ok(is_whole.then(|| RgbImage::from_fn(width, height, colour).into()))
}

/// A copy of a file in which the directory at `start` says that black is zero.
fn relabelled(bytes: &[u8], start: usize) -> Option<Vec<u8>> {
    let word = |value: u16| if bytes[0] == b'I' { value.to_le_bytes() } else { value.to_be_bytes() };
    let is_big_tiff = bytes[2..4] == word(43);
    let (count_size, entry_size, value_at) = if is_big_tiff { (8, 20, 12) } else { (2, 12, 8) };
    let mut copy = bytes.to_vec();
    let mut entries = copy.get_mut(start.checked_add(count_size)?..)?.chunks_exact_mut(entry_size);
    let entry = entries.find(|entry| entry[..2] == word(Tag::PhotometricInterpretation.to_u16()))?;
    entry[value_at..][..2].copy_from_slice(&word(BLACK_IS_ZERO));
    Some(copy)
}
