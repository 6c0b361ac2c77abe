//! Rejecting files whose data contradicts their header, before a decoder allocates for either.

use super::header::undecodable;

/// Deflate expands its input by at most this factor.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// Every 8x8 block of a JPEG takes at least one bit.
const MAX_JPEG_PIXELS_PER_BYTE: u64 = 512;

/// Fails if a PNG file is too short to hold an image of `size`.
pub(super) fn check_png_length(file: &[u8], size: (u32, u32)) -> Result<(), String> {
    let Some(&[bit_depth, color_type]) = file.get(24..26) else { return Ok(()) };
    let channel_count = match color_type {
        2 => 3,
        4 => 2,
        6 => 4,
        _ => 1,
    };
    let max_bits = file.len() as u64 * MAX_DEFLATE_RATIO * 8;
    check_pixel_count(file, size, max_bits / (u64::from(bit_depth.max(1)) * channel_count))
}

/// Fails if a JPEG file is too short to hold an image of `size`.
pub(super) fn check_jpeg_length(file: &[u8], size: (u32, u32)) -> Result<(), String> {
    check_pixel_count(file, size, file.len() as u64 * MAX_JPEG_PIXELS_PER_BYTE)
}

fn check_pixel_count(file: &[u8], (width, height): (u32, u32), max_pixels: u64) -> Result<(), String> {
    if u64::from(width) * u64::from(height) > max_pixels {
        return Err(format!(
            "the file is cut short: {} bytes cannot hold a {width}x{height} image",
            file.len()
        ));
    }
    Ok(())
}

/// Fails if a lossy frame of a WebP file exceeds the `canvas`. The decoder compares them only after decoding.
pub(super) fn check_webp_frames(file: &[u8], canvas: (u32, u32)) -> Result<(), String> {
    /// The fields of an `ANMF` chunk before its own chunks.
    const FRAME_HEADER_BYTES: usize = 16;
    let check_frame = |data: &[u8]| {
        let Some(&[w0, w1, h0, h1]) = data.get(6..10) else { return Ok(()) };
        let [width, height] = [[w0, w1], [h0, h1]].map(|side| u32::from(u16::from_le_bytes(side) & 0x3fff));
        if width > canvas.0 || height > canvas.1 {
            return Err(describe_contradiction(canvas, "frame", (width, height)));
        }
        Ok(())
    };
    for (name, data) in list_chunks(file.get(12..).unwrap_or_default()) {
        if name == b"VP8 " {
            check_frame(data)?;
        } else if name == b"ANMF" {
            let mut chunks = list_chunks(data.get(FRAME_HEADER_BYTES..).unwrap_or_default());
            // Whatever follows the alpha chunk is decoded as a lossy frame.
            match chunks.next() {
                Some((b"VP8 ", data)) => check_frame(data)?,
                Some((b"ALPH", _)) => chunks.next().map_or(Ok(()), |(_, data)| check_frame(data))?,
                _ => {}
            }
        }
    }
    Ok(())
}

/// The name of each RIFF chunk, and the bytes from its data to the end of `bytes`.
fn list_chunks(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    std::iter::from_fn(move || {
        let (name, rest) = bytes.split_first_chunk()?;
        let (length, data) = rest.split_first_chunk()?;
        bytes = data.get((u32::from_le_bytes(*length) as usize).next_multiple_of(2)..).unwrap_or_default();
        Some((name, data))
    })
}

pub(super) fn describe_contradiction(stated: (u32, u32), kind: &str, inner: (u32, u32)) -> String {
    undecodable(format!(
        "its header states {}x{}, but it holds a {}x{} {kind}",
        stated.0, stated.1, inner.0, inner.1
    ))
}
