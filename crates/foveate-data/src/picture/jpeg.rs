//! The header and the segments of a JPEG file.

use std::io::{BufRead, Seek};

use image::metadata::Orientation;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_jpeg::zune_core::options::DecoderOptions;

use super::header::{Header, undecodable};

const PROGRESSIVE_FRAME: u8 = 0xc2;
pub(super) const END_OF_IMAGE: u8 = 0xd9;
pub(super) const START_OF_SCAN: u8 = 0xda;
/// The colour of what is missing.
pub(super) const FILLER: [u8; 3] = [128; 3];

pub(super) fn options() -> DecoderOptions {
    DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX)
}

pub(super) fn header(reader: impl BufRead + Seek) -> Result<Header, String> {
    read_header(&mut JpegDecoder::new_with_options(reader, options()))
}

pub(super) fn read_header(decoder: &mut JpegDecoder<impl ZByteReaderTrait>) -> Result<Header, String> {
    decoder.decode_headers().map_err(undecodable)?;
    let info = decoder.info().ok_or("the JPEG has no frame")?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Header {
        stored_size: (info.width.into(), info.height.into()),
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
    })
}

/// The bytes per pixel that the decoder needs besides its output: a progressive file's 16-bit coefficients.
pub(super) fn estimate_scratch(bytes: &[u8]) -> u64 {
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options());
    let info = decoder.decode_headers().ok().and_then(|()| decoder.info());
    info.filter(|info| info.sof.is_progressive()).map_or(0, |info| 2 * u64::from(info.components))
}

pub(super) fn has_end_marker(bytes: &[u8]) -> bool {
    matches!(ending(bytes), Ending::MarkedAt(_))
}

pub(super) enum Ending {
    MarkedAt(usize),
    /// There is no end marker, but the last scan has begun.
    Unmarked,
    ScansMissing,
}

/// Walks the segments, as a thumbnail inside one has an end marker of its own.
pub(super) fn ending(bytes: &[u8]) -> Ending {
    let (mut rest, mut progressive) = (bytes, false);
    let (mut components, mut finished) = (1, 0);
    while let Some(start) = memchr::memchr(0xff, rest) {
        rest = &rest[start + 1..];
        match *rest {
            [END_OF_IMAGE, ..] => return Ending::MarkedAt(bytes.len() - rest.len() - 1),
            // A stuffed zero, padding, or a marker with no segment.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [marker, high, low, ..] => {
                let end = 1 + usize::from(u16::from_be_bytes([high, low]));
                match (marker, rest.get(3..end).unwrap_or_default()) {
                    (0xc0..=PROGRESSIVE_FRAME, &[_, _, _, _, _, count, ..]) => {
                        (progressive, components) = (marker == PROGRESSIVE_FRAME, usize::from(count));
                    }
                    (START_OF_SCAN, &[count, .., last_coefficient, bits]) => {
                        let is_final = !progressive || (last_coefficient == 63 && bits & 0x0f == 0);
                        finished += if is_final { usize::from(count) } else { 0 };
                    }
                    _ => {}
                }
                rest = rest.get(end..).unwrap_or_default();
            }
            _ => break,
        }
    }
    if finished >= components { Ending::Unmarked } else { Ending::ScansMissing }
}
