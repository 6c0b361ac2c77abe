//! A large JPEG, a few rows at a time.
//!
//! The rows stay in the cache while they are shrunk or turned, and the whole image need never be in memory.
//! That is as quick as decoding at a quarter of the size, which would change the pixels.

use image::metadata::Orientation;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::header::{Header, check_size};
use super::rgb::Picture;
use super::{consistency, jpeg, memory};

/// An image with fewer pixels gains nothing.
const MIN_PIXELS: u64 = 2_000_000;
const ROWS: usize = 64;

/// Only for an ordinary, whole colour JPEG. Any other gives `None`, and the general decoder handles it.
pub(crate) struct Stripes<'a> {
    pub header: Header,
    bytes: &'a [u8],
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
}

impl<'a> Stripes<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), jpeg::options());
        let header = jpeg::read_header(&mut decoder).ok()?;
        let (width, height) = header.stored_size;
        let suits = u64::from(width) * u64::from(height) >= MIN_PIXELS
            && check_size(width, height).is_ok()
            && consistency::check_jpeg_length(bytes, header.stored_size).is_ok()
            && decoder.input_colorspace() == Some(ColorSpace::YCbCr);
        suits.then_some(Self { header, bytes, decoder })
    }

    /// Hands the stored image's rows of RGB to `take`, from the top.
    pub fn each(mut self, mut take: impl FnMut(&[u8]) -> Option<()>) -> Option<()> {
        jpeg::has_end_marker(self.bytes).then_some(())?;
        let _permit = memory::acquire_permit(self.header, jpeg::estimate_scratch(self.bytes)).ok()?;
        let (stride, height) = (self.header.stored_size.0 as usize * 3, self.header.stored_size.1 as usize);
        let (mut session, mut buffer) = (self.decoder.scanline_output(), vec![0; stride * ROWS]);
        for top in (0..height).step_by(ROWS) {
            let (stripe, mut filled) = (&mut buffer[..stride * ROWS.min(height - top)], 0);
            while filled < stripe.len() {
                match session.read_scanlines(&mut stripe[filled..], stride) {
                    Ok(ScanlineReadStatus::RowsProcessed { rows }) if rows > 0 => filled += rows * stride,
                    _ => return None,
                }
            }
            if top + ROWS >= height && stripe.ends_with(&jpeg::FILLER) {
                return None;
            }
            take(stripe)?;
        }
        Some(())
    }

    /// The whole image, upright.
    pub fn into_picture(self) -> Option<Picture> {
        let mut upright = Upright::new(self.header)?;
        self.each(|rows| upright.push(rows))?;
        upright.finish()
    }
}

/// Builds the upright image from the stored one's rows.
pub(crate) struct Upright {
    header: Header,
    pixels: Vec<u8>,
    /// The rows so far.
    seen: usize,
}

impl Upright {
    /// `None` if the image cannot be allocated.
    pub fn new(header: Header) -> Option<Self> {
        let (width, height) = header.stored_size;
        Some(Self {
            header,
            pixels: memory::allocate_zeroed(u64::from(width) * u64::from(height) * 3)?,
            seen: 0,
        })
    }

    pub fn push(&mut self, rows: &[u8]) -> Option<()> {
        use Orientation::{FlipHorizontal, FlipVertical, Rotate90, Rotate180, Rotate270, Rotate270FlipH};
        let (width, height) = (self.header.stored_size.0 as usize, self.header.stored_size.1 as usize);
        let (source, target) = (rows.as_chunks::<3>().0, self.pixels.as_chunks_mut::<3>().0);
        let (count, top) = (source.len() / width, self.seen);
        self.seen += count;
        // Whether the stored image's x and y run against the upright axis that each becomes.
        let orientation = self.header.orientation;
        let x_is_reversed = matches!(orientation, FlipHorizontal | Rotate180 | Rotate270 | Rotate270FlipH);
        let y_is_reversed = matches!(orientation, FlipVertical | Rotate180 | Rotate90 | Rotate270FlipH);
        let start = if y_is_reversed { height.checked_sub(self.seen)? } else { top };
        let mut lines: Vec<_> = source.chunks_exact(width).collect();
        if y_is_reversed {
            lines.reverse();
        }
        if self.header.is_transposed() {
            for (y, row) in target.chunks_exact_mut(height).enumerate() {
                let x = if x_is_reversed { width - 1 - y } else { y };
                row.get_mut(start..start + count)?
                    .iter_mut()
                    .zip(&lines)
                    .for_each(|(pixel, line)| *pixel = line[x]);
            }
        } else {
            for (row, line) in target.chunks_exact_mut(width).skip(start).zip(lines) {
                row.copy_from_slice(line);
                if x_is_reversed {
                    row.reverse();
                }
            }
        }
        Some(())
    }

    pub fn finish(self) -> Option<Picture> {
        let (width, height) = self.header.upright_size();
        Picture::from_rgb(width, height, self.pixels).ok()
    }
}
