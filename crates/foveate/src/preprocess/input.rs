//! The one way from an image to a network's input, and from the input's pixels back.

use std::path::Path;
use std::sync::Arc;

use foveate_data::resize::{Filter, STRIDE, follow, resize};
use foveate_data::{BoundingBox, Picture, Shrink};
use foveate_engine::Shape;

use super::{Preprocess, Resize};
use crate::error::Result;
use crate::proposals::cache::Entry;

/// An image at the size of a network's input. Clones share the pixels.
#[derive(Debug, Clone, PartialEq)]
pub struct PreprocessedImage {
    /// The input: rows of red, green and blue bytes.
    pub pixels: Arc<Vec<u8>>,
    /// The width and height of the image.
    pub size: [u32; 2],
    /// Where in the input the image lies.
    pub image_bounds: BoundingBox,
    /// The width and height of the input.
    pub input_size: [u32; 2],
    /// For a two-stage detector, the boxes to classify, in the image's pixels. Without them it searches the input.
    pub proposals: Option<Arc<[BoundingBox]>>,
    /// Its features, in which case it needs no pixels; or where to keep them.
    pub(crate) stored: Option<CachedFeatures>,
    /// The image itself, if tiles are to be cut from it. They are cut a few at a time, as the network takes them.
    pub(crate) to_tile: Option<Arc<Picture>>,
}

impl PreprocessedImage {
    /// A box of the input in pixels of the image, clipped to it.
    pub fn to_image(&self, bounds: &BoundingBox) -> BoundingBox {
        let [width, height] = self.size.map(|side| side as f32);
        bounds
            .translate(-self.image_bounds.x1, -self.image_bounds.y1)
            .scale(width / self.image_bounds.width(), height / self.image_bounds.height())
            .clip(width, height)
    }

    /// A box of the image, clipped to it, in pixels of the input.
    pub fn to_input(&self, bounds: &BoundingBox) -> BoundingBox {
        let [width, height] = self.size.map(|side| side as f32);
        let scaled = bounds
            .clip(width, height)
            .scale(self.image_bounds.width() / width, self.image_bounds.height() / height);
        scaled.translate(self.image_bounds.x1, self.image_bounds.y1)
    }

    /// The shape of the input.
    pub fn shape(&self) -> Shape {
        Preprocess::new(self.input_size).shape(1)
    }

    /// The proposals that cover any of the image, in pixels of the input.
    pub(crate) fn input_proposals(&self) -> impl Iterator<Item = BoundingBox> {
        let all = self.proposals.iter().flat_map(|boxes| boxes.iter());
        all.map(|bounds| self.to_input(bounds)).filter(|bounds| !bounds.is_empty())
    }
}

impl Preprocess {
    /// The network's input for an image.
    pub fn prepare(&self, image: &Picture) -> Result<PreprocessedImage> {
        let size = [image.width(), image.height()];
        let [width, height] = self.resized_size(size);
        let to_tile = (self.windows(size).len() > 1).then(|| Arc::new(image.clone()));
        Ok(PreprocessedImage {
            to_tile,
            ..self.pad_to_input(resize(image, width, height, self.filter())?, size)
        })
    }

    /// The network's input for an image file, and the image itself if `keep_whole`.
    pub(crate) fn open(&self, path: &Path, keep_whole: bool) -> Result<(PreprocessedImage, Option<Picture>)> {
        let shrunk = self.shrink(keep_whole).open(path, |size| self.resized_size(size))?;
        Ok((self.pad_to_input(shrunk.picture, shrunk.size), shrunk.whole))
    }

    /// The network's input for an image file's bytes.
    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<PreprocessedImage> {
        let shrunk = self.shrink(false).decode(bytes, |size| self.resized_size(size))?;
        Ok(self.pad_to_input(shrunk.picture, shrunk.size))
    }

    fn shrink(&self, keep_whole: bool) -> Shrink {
        Shrink { band: self.band, filter: self.filter(), keep_whole }
    }

    fn filter(&self) -> Filter {
        if self.antialias { Filter::Smooth } else { Filter::Bilinear }
    }

    /// The input for an image of this size, which is already resized.
    fn pad_to_input(&self, resized: Picture, size: [u32; 2]) -> PreprocessedImage {
        let input = self.compute_layout(size);
        let ([width, height], input_size) = (self.resized_size(size), input.input_size);
        let mut pixels = resized.into_image().into_raw();
        if [width, height] != input_size {
            let mut ground = vec![self.fill; input.shape().count()];
            let rows = ground.chunks_mut(input_size[0] as usize * 3).skip(input.image_bounds.y1 as usize);
            for (target, row) in rows.zip(pixels.chunks(width as usize * 3)) {
                target[input.image_bounds.x1 as usize * 3..][..row.len()].copy_from_slice(row);
            }
            pixels = ground;
        }
        PreprocessedImage { pixels: Arc::new(pixels), ..input }
    }

    /// The most bytes that the input for an image of this size holds.
    pub(crate) fn preprocessed_bytes(&self, size: [u32; 2]) -> usize {
        let kept = if self.tile.is_some() { size[0] as usize * size[1] as usize * 3 } else { 0 };
        self.shape(1).count() + kept
    }

    /// The input for an image of this size, without its pixels.
    pub(crate) fn compute_layout(&self, size: [u32; 2]) -> PreprocessedImage {
        let [width, height] = self.resized_size(size);
        let (input_size, left, top) = match self.resize {
            Resize::Fit => ([width, height].map(|side| side.next_multiple_of(STRIDE)), 0, 0),
            Resize::Follow => ([width, height], 0, 0),
            _ => (self.size, (self.size[0] - width) / 2, (self.size[1] - height) / 2),
        };
        let image_bounds = BoundingBox::from_corner(left as f32, top as f32, width as f32, height as f32);
        PreprocessedImage {
            pixels: Arc::default(),
            size,
            image_bounds,
            input_size,
            proposals: None,
            stored: None,
            to_tile: None,
        }
    }

    /// The width and height that an image of this size has in the input.
    pub(crate) fn resized_size(&self, size: [u32; 2]) -> [u32; 2] {
        let is_turned = self.resize == Resize::Fit && (size[0] < size[1]) != (self.size[0] < self.size[1]);
        let scale = |axis: usize| f64::from(self.size[axis ^ usize::from(is_turned)]) / f64::from(size[axis]);
        match self.resize {
            Resize::Stretch => self.size,
            Resize::Follow => follow(self.size, size),
            Resize::Letterbox | Resize::Fit => {
                size.map(|side| ((f64::from(side) * scale(0).min(scale(1))).round() as u32).max(1))
            }
        }
    }
}

/// An image's image_bounds in the cache of features.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum CachedFeatures {
    Found(Arc<Vec<u16>>),
    Missing(Entry),
}

impl CachedFeatures {
    /// The packed features, which `compute` gives if the cache lacks them.
    pub fn words(&self, compute: impl FnOnce() -> Result<Vec<u16>>) -> Result<Arc<Vec<u16>>> {
        match self {
            Self::Found(words) => Ok(Arc::clone(words)),
            Self::Missing(entry) => compute().and_then(|words| entry.write(&words).map(|()| words.into())),
        }
    }
}
