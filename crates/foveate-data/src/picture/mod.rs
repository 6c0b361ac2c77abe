//! Images as they are saved, decoded to upright 8-bit RGB.

mod band;
mod consistency;
mod decoder;
mod encode;
mod header;
mod heif;
mod heif_properties;
mod jpeg;
mod jpeg_decode;
mod memory;
mod rgb;
mod stripes;
mod tiff;
mod ycbcr;

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use image::{DynamicImage, ImageFormat};

use self::decoder::{create_decoder, decode_as};
use self::header::{check_size, undecodable};
use crate::error::{Error, Result};
use crate::{bounded_read, files, limits};

pub use self::band::Band;
pub(crate) use self::stripes::{Stripes, Upright};

pub(crate) use self::header::Header;
pub use self::rgb::Picture;

impl Picture {
    /// Decodes a JPEG, PNG, BMP, WebP or TIFF file, by its content and not its name.
    /// HEIC and AVIF need the `ffmpeg` program.
    ///
    /// The image is turned as its EXIF data says, and transparency goes over white.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_in_band(path, Band::FULL)
    }

    /// Like [`Picture::open`], stretching `band` of a 16-bit image over the 8-bit range.
    pub fn open_in_band(path: impl AsRef<Path>, band: Band) -> Result<Self> {
        Ok(Self::flatten(decode_file(path.as_ref())?, band))
    }

    /// Like [`Picture::open`], for a file's bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::decode_in_band(bytes, Band::FULL)
    }

    /// Like [`Picture::open_in_band`], for a file's bytes.
    pub fn decode_in_band(bytes: &[u8], band: Band) -> Result<Self> {
        Ok(Self::flatten(decode(bytes).map_err(Error::Invalid)?, band))
    }

    /// The upright width and height of an image file, from its header alone.
    pub fn size_of(path: impl AsRef<Path>) -> Result<(u32, u32)> {
        Ok(Header::of_file(path.as_ref())?.upright_size())
    }

    /// Whether a file's bytes start as a format that is decoded in this process, with no other program.
    pub fn is_built_in(bytes: &[u8]) -> bool {
        !heif::is_heif(bytes) && format_of(bytes).is_ok()
    }

    /// The upright width and height that a file's header states, however large.
    pub fn stated_size(bytes: &[u8]) -> Result<(u32, u32)> {
        Ok(Header::stated(Cursor::new(bytes)).map_err(Error::Invalid)?.upright_size())
    }

    /// The bytes of a PNG file.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.as_image()
            .write_with_encoder(image::codecs::png::PngEncoder::new(&mut bytes))
            .map_err(unencodable)?;
        Ok(bytes)
    }

    /// The bytes of a JPEG file, with `quality` from 1 to 100.
    pub fn to_jpeg(&self, quality: u8) -> Result<Vec<u8>> {
        encode::jpeg(self, quality).map_err(unencodable)
    }
}

impl Header {
    pub fn of_file(path: &Path) -> Result<Self> {
        bounded_read::check_size(path, limits::IMAGE_BYTES)?;
        let file = File::open(path).map_err(|cause| Error::file(path, cause))?;
        Self::read(BufReader::new(file)).map_err(|cause| Error::file(path, cause))
    }

    pub fn read(reader: impl BufRead + Seek) -> Result<Self, String> {
        let header = Self::stated(reader)?;
        check_size(header.stored_size.0, header.stored_size.1).map(|()| header)
    }

    fn stated(mut reader: impl BufRead + Seek) -> Result<Self, String> {
        let start = reader.fill_buf().map_err(undecodable)?;
        if heif::is_heif(start) {
            return heif::header(reader);
        }
        let format = format_of(start)?;
        Ok(match format {
            // The `image` crate would read the whole file.
            ImageFormat::Jpeg => jpeg::header(reader)?,
            ImageFormat::Tiff => tiff::header(reader)?,
            _ => Self::of_decoder(&mut create_decoder(reader, format)?),
        })
    }
}

/// The upright image in a file, at its own depth.
pub(crate) fn decode_file(path: &Path) -> Result<DynamicImage> {
    decode(&files::read(path, limits::IMAGE_BYTES)?).map_err(|cause| Error::file(path, cause))
}

pub(crate) fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    if heif::is_heif(bytes) {
        return heif::decode(bytes);
    }
    match format_of(bytes)? {
        ImageFormat::Jpeg => jpeg_decode::decode(bytes),
        ImageFormat::Tiff => tiff::decode(bytes),
        format => decode_as(bytes, format),
    }
}

fn format_of(start: &[u8]) -> Result<ImageFormat, String> {
    match image::guess_format(start) {
        Ok(format) if format.reading_enabled() => Ok(format),
        _ if start.is_empty() => Err("the file is empty".into()),
        _ => Err("not a JPEG, PNG, BMP, WebP or TIFF image".into()),
    }
}

fn unencodable(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot encode the image: {cause}"))
}
