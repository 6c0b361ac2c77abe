//! HEIC and AVIF images, which the `ffmpeg` program decodes if it is installed and new enough.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use image::metadata::Orientation;
use image::{DynamicImage, ImageFormat};

use super::decoder::decode_as;
use super::header::{Header, check_size, undecodable};
use super::heif_properties::{MAX_PADDING, Properties};
use super::memory;

const BRANDS: [&[u8; 4]; 6] = [b"heic", b"heix", b"heim", b"heis", b"mif1", b"avif"];

pub(super) fn is_heif(start: &[u8]) -> bool {
    start.get(4..8) == Some(b"ftyp") && BRANDS.iter().any(|brand| start.get(8..12) == Some(*brand))
}

/// Only decoding shows whether the image can be decoded, and which way up it is.
pub(super) fn header(mut reader: impl Read) -> Result<Header, String> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map_err(undecodable)?;
    let image = decode(&bytes)?;
    Ok(Header { stored_size: (image.width(), image.height()), orientation: Orientation::NoTransforms })
}

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    const UNSUPPORTED: &str =
        "a HEIC or AVIF image that no ffmpeg here can decode; convert it with `heif-convert IN.heic OUT.jpg`";
    let properties = Properties::parse(bytes).ok_or(UNSUPPORTED)?;
    let (width, height) = properties.max_item_size;
    check_size(properties.size.0, properties.size.1).and(check_size(width, height))?;
    // A coded image that is larger than the container states is refused before it is decoded.
    let max_pixels = u64::from(width + 2 * MAX_PADDING) * u64::from(height + 2 * MAX_PADDING);
    let png = to_png(&properties.remove_transforms(bytes), max_pixels).map_err(|_| UNSUPPORTED)?;
    let decoded = decode_as(&png, ImageFormat::Png).map_err(|_| UNSUPPORTED)?;
    drop(png);
    // Two RGBA copies exist during a transform.
    let _permit = memory::acquire_permit(
        Header { stored_size: properties.size, orientation: Orientation::NoTransforms },
        8,
    )?;
    // Phones store a grid of tiles, of which an older ffmpeg returns one as if it were the image.
    Ok(properties.apply_transforms(&decoded).ok_or(UNSUPPORTED)?)
}

fn to_png(bytes: &[u8], max_pixels: u64) -> std::io::Result<Vec<u8>> {
    // The format needs seeking, so a pipe will not do.
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    let mut input = std::ffi::OsString::from("file:");
    input.push(file.path());
    let output = Command::new("ffmpeg")
        .args(["-v", "error", "-xerror", "-protocol_whitelist", "file", "-f", "mov"])
        .args(["-max_pixels", &max_pixels.min(i32::MAX as u64).to_string(), "-i"])
        .arg(input)
        .args([
            "-frames:v",
            "1",
            "-c:v",
            "png",
            "-pix_fmt",
            "rgba",
            "-compression_level",
            "0",
            "-f",
            "image2pipe",
            "-",
        ])
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() { Ok(output.stdout) } else { Err(std::io::Error::other("ffmpeg failed")) }
}
