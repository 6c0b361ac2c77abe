//! Images from Python, and drawings for it.

use std::path::PathBuf;

use foveate::data::draw::{Mark, annotate};
use foveate::data::resize::{Filter, resize};
use foveate::data::{self, Band};
use foveate::{BoundingBox, Error, Loader, Picture, PreprocessedImage, Result};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, Luma, LumaA, Rgb, Rgba};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::exception;
use crate::job::{Job, Worker};

const JPEG_QUALITY: u8 = 90;

/// An image as the package hands it over. Bytes are shared with Python, which cannot change them.
#[derive(FromPyObject)]
pub enum Source {
    Encoded(PyBackedBytes),
    Pixels(Pixels),
    File(PathBuf),
}

/// Rows of levels, each of one byte or of two in the machine's order.
#[derive(FromPyObject)]
pub struct Pixels {
    levels: PyBackedBytes,
    width: u32,
    height: u32,
    channels: usize,
    is_deep: bool,
    is_bgr: bool,
    exif: PyBackedBytes,
}

impl Source {
    pub fn prepare(&self, loader: &Loader, band: Band) -> Result<PreprocessedImage> {
        match self {
            Self::File(path) => loader.file(path),
            Self::Encoded(bytes) => loader.bytes(bytes),
            Self::Pixels(_) => loader.picture(&self.picture(band)?),
        }
    }

    fn picture(&self, band: Band) -> Result<Picture> {
        Ok(match self {
            Self::Encoded(bytes) => Picture::decode_in_band(bytes, band)?,
            Self::File(path) => Picture::open_in_band(path, band)?,
            Self::Pixels(pixels) => {
                let image = pixels.image().ok_or_else(|| Error::invalid("the pixels do not fit their shape"));
                let mut image = image?;
                Orientation::from_exif_chunk(&pixels.exif)
                    .into_iter()
                    .for_each(|turn| image.apply_orientation(turn));
                let rgb = Picture::flatten(image, band).into_image();
                // This holds an array to the limits of a file.
                Picture::from_rgb(rgb.width(), rgb.height(), rgb.into_raw())?
            }
        })
    }
}

impl Pixels {
    fn image(&self) -> Option<DynamicImage> {
        let Self { width, height, .. } = *self;
        macro_rules! image_of {
            ($level:ty) => {{
                let mut levels = bytemuck::pod_collect_to_vec::<u8, $level>(&self.levels);
                if self.is_bgr && self.channels >= 3 {
                    levels.chunks_exact_mut(self.channels).for_each(|pixel| pixel.swap(0, 2));
                }
                match self.channels {
                    1 => ImageBuffer::<Luma<$level>, _>::from_raw(width, height, levels).map(Into::into),
                    2 => ImageBuffer::<LumaA<$level>, _>::from_raw(width, height, levels).map(Into::into),
                    3 => ImageBuffer::<Rgb<$level>, _>::from_raw(width, height, levels).map(Into::into),
                    4 => ImageBuffer::<Rgba<$level>, _>::from_raw(width, height, levels).map(Into::into),
                    _ => None,
                }
            }};
        }
        if self.is_deep { image_of!(u16) } else { image_of!(u8) }
    }
}

/// Draws boxes, each with its class's index and name and its score, on an image whose longer side is brought
/// down to `longest`. The job gives the width, the height, and the bytes in `form`: `rgb`, `png` or `jpeg`.
#[pyfunction]
pub fn draw(
    source: Source,
    band: [u16; 2],
    boxes: Vec<([f32; 4], usize, String, f32)>,
    longest: Option<u32>,
    form: String,
) -> PyResult<Job> {
    Ok(Worker::new(Some(1))?.start(move |_| {
        let mut picture = source.picture(Band { low: band[0], high: band[1] })?;
        let size = [picture.width(), picture.height()];
        let scale = longest.map_or(1.0, |side| (side as f32 / size[0].max(size[1]) as f32).min(1.0));
        let [width, height] = size.map(|side| ((side as f32 * scale).round() as u32).max(1));
        if scale < 1.0 {
            picture = resize(&picture, width, height, Filter::Smooth)?;
        }
        let marks = boxes.iter().map(|(corners, class, name, score)| Mark {
            bounds: BoundingBox::from(*corners).scale(scale, scale),
            class: *class,
            name,
            score: Some(*score),
        });
        let drawing = annotate(picture, &marks.collect::<Vec<_>>());
        let (width, height) = (drawing.width(), drawing.height());
        let bytes = match form.as_str() {
            "png" => foveate::data::tag_drawing(drawing.to_png()?),
            "jpeg" => foveate::data::tag_drawing(drawing.to_jpeg(JPEG_QUALITY)?),
            _ => drawing.into_image().into_raw(),
        };
        Ok((width, height, bytes))
    }))
}

/// Writes a file whole or not at all.
#[pyfunction]
pub fn write(py: Python<'_>, path: PathBuf, contents: &[u8]) -> PyResult<()> {
    py.detach(|| data::write_atomic(path, contents)).map_err(|error| exception(error.into()))
}

/// The images among files and directories.
#[pyfunction]
pub fn list_pictures(inputs: Vec<PathBuf>) -> PyResult<Job> {
    Ok(Worker::new(Some(1))?
        .start(|_| Ok(data::list_pictures(inputs).into_iter().collect::<Result<Vec<_>, _>>()?)))
}
