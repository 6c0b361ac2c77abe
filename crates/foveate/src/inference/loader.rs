//! From an image, wherever it is, to all that a model needs of it: its input, and perhaps its proposals.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use foveate_data::{BoundingBox, ImageSource, Picture, Sample};

use crate::config::Sources;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::heads::roi::RegionHead;
use crate::preprocess::Preprocess;
use crate::preprocess::input::{CachedFeatures, PreprocessedImage};
use crate::proposals::cache::Cache;
use crate::proposals::file::ProposalFile;
use crate::proposals::search::Search;

/// Prepares images for one model, on any thread.
#[derive(Debug, Clone)]
pub struct Loader {
    preprocess: Preprocess,
    /// For a two-stage detector, how to search and how many boxes to keep.
    search: Option<(Search, usize)>,
    file: Option<Arc<ProposalFile>>,
    /// The cache of this model's features.
    pub(crate) feature_cache: Option<Cache>,
}

impl Loader {
    pub(crate) fn new(model: &Model) -> Self {
        let search =
            |head: &RegionHead| (Search { mode: head.regions.search, seed: 0 }, head.regions.proposals);
        Self {
            preprocess: model.preprocess,
            search: model.region_head().map(search),
            file: None,
            feature_cache: None,
        }
    }

    /// Takes the file of proposals that `sources` name, if they suit the model.
    pub(crate) fn with_proposals(self, sources: &Sources) -> Result<Self> {
        if self.search.is_none() && *sources != Sources::default() {
            return Err(Error::invalid("only fast-rcnn and aod take proposals or a feature cache"));
        }
        if self.preprocess.tile.is_some() && *sources != Sources::default() {
            return Err(Error::invalid(
                "a file of proposals or a feature cache serves whole images, not tiles",
            ));
        }
        Ok(Self {
            file: sources.proposals.as_deref().map(ProposalFile::open).transpose()?.map(Arc::new),
            ..self
        })
    }

    /// The same, for images that are tiles already.
    pub(crate) fn without_tiles(mut self) -> Self {
        self.preprocess.tile = None;
        self
    }

    /// An image in memory.
    pub fn picture(&self, image: &Picture) -> Result<PreprocessedImage> {
        let mut input = self.preprocess.prepare(image)?;
        if let Some((search, count)) = self.search {
            if self.file.is_some() {
                return Err(Error::invalid("a file of proposals serves only whole image files"));
            }
            input.proposals = Some(search.propose(image)?.into_iter().take(count).collect());
        }
        Ok(input)
    }

    /// An image file's bytes.
    pub fn bytes(&self, bytes: &[u8]) -> Result<PreprocessedImage> {
        if self.needs_whole_image() {
            return self.picture(&Picture::decode_in_band(bytes, self.preprocess.band)?);
        }
        self.preprocess.decode(bytes)
    }

    /// An image file.
    pub fn file(&self, path: &Path) -> Result<PreprocessedImage> {
        Ok(self.open(path, false)?.0)
    }

    /// The same, and the image itself, at least if `keep_whole`.
    pub(crate) fn open(&self, path: &Path, keep_whole: bool) -> Result<(PreprocessedImage, Option<Picture>)> {
        if !self.needs_whole_image() {
            return self.preprocess.open(path, keep_whole);
        }
        let image = Picture::open_in_band(path, self.preprocess.band)?;
        let input = match self.listed(path)? {
            None => self.picture(&image)?,
            proposals => PreprocessedImage { proposals, ..self.preprocess.prepare(&image)? },
        };
        Ok((input, Some(image)))
    }

    /// Whether the model looks at more than the resized image. If not, a file is shrunk as it is decoded.
    fn needs_whole_image(&self) -> bool {
        self.search.is_some() || self.preprocess.tile.is_some()
    }

    /// The image's proposals, if a file gives them.
    pub(crate) fn listed(&self, path: &Path) -> Result<Option<Arc<[BoundingBox]>>> {
        let Some((file, (_, count))) = self.file.as_ref().zip(self.search) else { return Ok(None) };
        Ok(Some(file.boxes(path)?.iter().take(count).copied().collect()))
    }

    /// A labelled image, whose proposals go through the default [`Cache`].
    pub fn sample(&self, sample: &Sample) -> Result<PreprocessedImage> {
        match &sample.picture {
            ImageSource::File(path) if !self.needs_whole_image() => self.file(path),
            _ => self.mirrored_sample(sample, false),
        }
    }

    /// The same, perhaps mirrored from left to right. It is not decoded if the caches have all that is needed.
    pub(crate) fn mirrored_sample(&self, sample: &Sample, is_mirrored: bool) -> Result<PreprocessedImage> {
        let (band, decoded) = (self.preprocess.band, OnceCell::new());
        let image = || -> Result<&Picture> {
            match decoded.get() {
                Some(image) => Ok(image),
                None => Ok(sample.load_image_in_band(band).map(|image| decoded.get_or_init(|| image))?),
            }
        };
        let Some((search, count)) = self.search else { return self.preprocess.prepare(image()?) };

        let (bytes, settings) =
            (sample.picture.read()?, serde_json::json!([self.preprocess, is_mirrored]).to_string());
        let entry = self
            .feature_cache
            .as_ref()
            .map(|feature_cache| feature_cache.entry("", &[settings.as_bytes(), &bytes]));
        let stored = entry.map(|entry| {
            entry.read().map_or(CachedFeatures::Missing(entry), |words| CachedFeatures::Found(words.into()))
        });
        let input = match stored {
            Some(CachedFeatures::Found(_)) => self.preprocess.compute_layout([sample.width, sample.height]),
            _ if is_mirrored => self.preprocess.prepare(&mirror(image()?)?)?,
            _ => self.preprocess.prepare(image()?)?,
        };
        let proposals = match self.listed(sample.picture.path())? {
            Some(listed) => listed.to_vec(),
            None => search
                .propose_cached(Cache::default_location().as_ref(), &bytes, band, image)?
                .scaled_to(input.size, count),
        };
        let turned =
            |bounds: BoundingBox| if is_mirrored { bounds.mirror(input.size[0] as f32) } else { bounds };
        Ok(PreprocessedImage {
            proposals: Some(proposals.into_iter().map(turned).collect()),
            stored,
            ..input
        })
    }

    /// The input with proposals: its own, or else those that a search of its pixels gives.
    pub(crate) fn complete(&self, input: &PreprocessedImage) -> Result<PreprocessedImage> {
        let (None, Some((search, count))) = (&input.proposals, self.search) else { return Ok(input.clone()) };
        let boxes = search.propose(&Picture::from_rgb(
            input.input_size[0],
            input.input_size[1],
            input.pixels.to_vec(),
        )?)?;
        let proposals = Some(boxes.iter().take(count).map(|bounds| input.to_image(bounds)).collect());
        Ok(PreprocessedImage { proposals, ..input.clone() })
    }
}

fn mirror(image: &Picture) -> Result<Picture> {
    let mut pixels = image.pixels().to_vec();
    pixels.as_chunks_mut::<3>().0.chunks_mut(image.width() as usize).for_each(<[_]>::reverse);
    Ok(Picture::from_rgb(image.width(), image.height(), pixels)?)
}
