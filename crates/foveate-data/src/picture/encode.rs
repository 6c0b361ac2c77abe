//! Writing JPEG files, a large one on every thread.

use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use rayon::prelude::*;

use super::jpeg::START_OF_SCAN;
use super::rgb::Picture;

/// From this many pixels, colour is stored at half the resolution, as cameras do. In a smaller image that
/// would blur a box's thin lines.
const LARGE: usize = 1 << 20;
/// The side of the blocks of a large image, and the rows that one thread takes.
const BLOCK: u16 = 16;
const STRIP_ROWS: u16 = 8 * BLOCK;
const BASELINE_FRAME: u8 = 0xc0;
const FIRST_RESTART: u8 = 0xd0;

pub(super) fn jpeg(image: &Picture, quality: u8) -> Result<Vec<u8>, String> {
    let (Ok(width), Ok(height)) = (u16::try_from(image.width()), u16::try_from(image.height())) else {
        return Err(format!("a JPEG's sides are at most {} pixels", u16::MAX));
    };
    let (stride, is_large) = (usize::from(width) * 3, image.pixels().len() >= LARGE * 3);
    let encode = |rows: &[u8]| -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        let mut encoder = Encoder::new(&mut bytes, quality);
        encoder.set_sampling_factor(if is_large { SamplingFactor::F_2_2 } else { SamplingFactor::F_1_1 });
        encoder.set_restart_interval(if is_large { width.div_ceil(BLOCK) * (STRIP_ROWS / BLOCK) } else { 0 });
        encoder
            .encode(rows, width, (rows.len() / stride) as u16, ColorType::Rgb)
            .map_err(|cause| cause.to_string())?;
        Ok(bytes)
    };
    if !is_large {
        return encode(image.pixels());
    }
    let strips: Vec<_> =
        image.pixels().par_chunks(stride * usize::from(STRIP_ROWS)).map(encode).collect::<Result<_, _>>()?;
    join(&strips, height).ok_or_else(|| "the encoder wrote no frame".into())
}

/// One file of `height` rows, from a file for each strip. After a restart marker a decoder starts afresh, just
/// as each strip's encoder did.
fn join(strips: &[Vec<u8>], height: u16) -> Option<Vec<u8>> {
    let first = strips.first()?;
    let (frame, data) = (segment(first, BASELINE_FRAME)?.start, segment(first, START_OF_SCAN)?.end);
    let mut file = Vec::with_capacity(strips.iter().map(Vec::len).sum());
    file.extend_from_slice(&first[..data]);
    file[frame + 5..frame + 7].copy_from_slice(&height.to_be_bytes());
    for (index, strip) in strips.iter().enumerate() {
        file.extend_from_slice(&strip[data..]);
        if index + 1 < strips.len() {
            // In place of the marker of the end.
            *file.last_mut()? = FIRST_RESTART + (index % 8) as u8;
        }
    }
    Some(file)
}

/// Where the first segment with this marker lies.
fn segment(file: &[u8], requested: u8) -> Option<std::ops::Range<usize>> {
    let mut start = 2;
    loop {
        let &[_, marker, high, low] = file.get(start..)?.first_chunk::<4>()?;
        let end = start + 2 + usize::from(u16::from_be_bytes([high, low]));
        if marker == requested {
            return Some(start..end);
        }
        start = end;
    }
}
