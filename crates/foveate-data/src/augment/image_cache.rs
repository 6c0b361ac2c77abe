//! The images that batches are drawn from, decoded once if memory allows.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rand::RngExt;
use rayon::prelude::*;

use super::layout::Canvas;
use super::sampler::Sampler;
use super::skipped::SkippedImages;
use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::picture::{Band, Picture};
use crate::resize::{Filter, resize};
use crate::sample::{Sample, TrainingLabels};
use crate::tiles::{Grid, Window};

/// Images are kept at this many times the size that fits the canvas, at most. More would make zooming in
/// sharper, but zooming out would alias, since sampling is bilinear.
const DETAIL: f32 = 1.3;

/// How a [`ImageCache`] holds its images.
#[derive(Clone, Copy, Debug)]
pub struct ImageCacheSettings {
    /// The largest canvas that will be drawn on.
    pub canvas: Canvas,
    /// The levels of 16-bit images that become black and white.
    pub band: Band,
    /// The maximum number of bytes of decoded images to keep. The others are decoded at each use, to the same pixels.
    pub budget: usize,
    /// With a grid, batches show tiles of the images.
    pub tiles: Option<Grid>,
}

/// Labelled images, each of which is known to decode.
#[derive(Debug)]
pub struct ImageCache {
    entries: Vec<Entry>,
    settings: ImageCacheSettings,
    sampler: Sampler,
    skipped: SkippedImages,
}

#[derive(Debug)]
pub(super) struct Entry {
    sample: Sample,
    /// The width and height before shrinking.
    pub size: (u32, u32),
    /// In fractions of the image's size.
    pub labels: TrainingLabels,
    pub mean_level: f32,
    /// See [`Grid::list_training_windows`]; without tiles there are none.
    window_groups: Vec<Vec<Window>>,
    levels: Option<Arc<[Picture]>>,
}

impl Entry {
    pub fn has_tiles(&self) -> bool {
        self.window_groups.len() > 1
    }

    /// The part of the image to show, unless it has no tiles.
    pub fn draw_window(&self, rng: &mut impl RngExt) -> Option<Window> {
        let mut below = |count: usize| rng.random_range(0..count as u64) as usize;
        let group = self.has_tiles().then(|| &self.window_groups[below(self.window_groups.len())])?;
        Some(group[below(group.len())])
    }
}

impl ImageCache {
    /// Decodes every image in parallel, and tells `failed` of each that is left out because it cannot be.
    ///
    /// Fails if none is left.
    pub fn load(
        samples: Vec<Sample>,
        settings: ImageCacheSettings,
        mut failed: impl FnMut(Error),
    ) -> Result<Self> {
        let used = AtomicUsize::new(0);
        let decode = |sample: &Sample| -> Result<_> {
            let whole = sample.load_image_in_band(settings.band)?;
            let size = (whole.width(), whole.height());
            let levels = levels(whole, &settings)?;
            let bytes = bytes(&levels);
            let fits = used.fetch_add(bytes, Ordering::Relaxed) + bytes <= settings.budget;
            Ok((size, mean_level(&levels[0]), fits.then(|| Arc::from(levels))))
        };
        // A dataset that is joined several times, to weight it, is decoded and cached once.
        let mut seen = HashSet::new();
        let distinct: Vec<_> = samples.iter().filter(|sample| seen.insert(&sample.picture)).collect();
        let outcomes: Vec<_> =
            distinct.into_par_iter().map(|sample| (sample.picture.clone(), decode(sample))).collect();
        let decoded: HashMap<_, _> = outcomes
            .into_iter()
            .filter_map(|(source, outcome)| Some((source, outcome.map_err(&mut failed).ok()?)))
            .collect();
        let build_entry = |sample: Sample| {
            let (size, mean_level, levels) = decoded.get(&sample.picture)?.clone();
            let labels = labels_in_fractions(&sample, size);
            let window_groups =
                settings.tiles.map(|grid| grid.list_training_windows(&sample)).unwrap_or_default();
            Some(Entry { sample, size, labels, mean_level, window_groups, levels })
        };
        let entries: Vec<_> = samples.into_par_iter().filter_map(build_entry).collect();
        if entries.is_empty() {
            return Err(Error::Invalid("no training image can be decoded".into()));
        }
        Ok(Self {
            sampler: Sampler::even(entries.len()),
            skipped: SkippedImages::new(entries.len()),
            entries,
            settings,
        })
    }

    /// The same images, drawn by a sampler that was made for just these.
    pub fn with_sampler(self, sampler: Sampler) -> Self {
        Self { sampler, ..self }
    }

    /// Which images each batch shows; at first, all equally often.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The number of images, which is never 0.
    #[allow(clippy::len_without_is_empty, reason = "the cache is never empty")]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The sample that a batch's [`sources`](super::Batch::sources) call `index`.
    pub fn sample(&self, index: usize) -> &Sample {
        &self.entries[index].sample
    }

    /// The bytes of decoded images that are kept.
    #[cfg(test)]
    pub(super) fn cached_bytes(&self) -> usize {
        let mut seen = HashSet::new();
        let distinct = self.entries.iter().filter(|entry| seen.insert(&entry.sample.picture));
        distinct.flat_map(|entry| &entry.levels).map(|levels| bytes(levels)).sum()
    }

    pub(super) fn entry(&self, index: usize) -> &Entry {
        &self.entries[index]
    }

    /// The images that could no longer be read when a batch needed them.
    pub fn skipped(&self) -> &SkippedImages {
        &self.skipped
    }

    /// The index and the levels of the first readable image from `index` on.
    pub(super) fn load_or_substitute(&self, index: usize) -> Result<(usize, Cow<'_, [Picture]>)> {
        self.skipped.load_or_substitute(index, |index| self.sample(index), |index| self.levels(index))
    }

    /// An image, from the most detail that is drawn to the least.
    pub(super) fn levels(&self, index: usize) -> Result<Cow<'_, [Picture]>> {
        let Entry { sample, levels: cached, .. } = &self.entries[index];
        match cached {
            Some(cached) => Ok(Cow::Borrowed(cached)),
            None => levels(sample.load_image_in_band(self.settings.band)?, &self.settings).map(Cow::Owned),
        }
    }
}

/// Of an image's levels, the one to draw over `destination`.
pub(super) fn level_for(levels: &[Picture], destination: BoundingBox) -> &Picture {
    let is_sharp = |level: &&Picture| {
        level.width() as f32 * DETAIL >= destination.width()
            && level.height() as f32 * DETAIL >= destination.height()
    };
    levels.iter().rfind(is_sharp).unwrap_or(&levels[0])
}

/// The image with the detail that the canvas can show of it, or of each size of its tiles.
fn levels(image: Picture, settings: &ImageCacheSettings) -> Result<Vec<Picture>> {
    let size = [image.width(), image.height()];
    let windows = settings.tiles.map(|grid| grid.windows(size)).unwrap_or_default();
    let mut parts: Vec<_> = windows.iter().rev().map(|window| window.size).chain([size]).collect();
    parts.dedup();
    let mut levels = vec![image];
    for (number, part) in parts.into_iter().enumerate() {
        let fitted: [f32; 2] = settings.canvas.fit(part.into()).into();
        let [width, height] = [0, 1].map(|axis| {
            let whole = fitted[axis] * (size[axis] as f32 / part[axis] as f32);
            ((whole * DETAIL).ceil() as u32).clamp(1, size[axis])
        });
        let finer = &levels[levels.len() - 1];
        if (width, height) != (finer.width(), finer.height()) {
            let level = resize(finer, width, height, Filter::Smooth)?;
            if number == 0 {
                levels.clear();
            }
            levels.push(level);
        }
    }
    Ok(levels)
}

fn bytes(levels: &[Picture]) -> usize {
    levels.iter().map(|level| level.pixels().len()).sum()
}

fn labels_in_fractions(sample: &Sample, (width, height): (u32, u32)) -> TrainingLabels {
    let mut labels = sample.training_labels();
    for bounds in labels.boxes_mut() {
        *bounds = bounds.scale((width as f32).recip(), (height as f32).recip());
    }
    labels
}

fn mean_level(image: &Picture) -> f32 {
    let levels = image.pixels();
    levels.iter().map(|&level| u64::from(level)).sum::<u64>() as f32 / levels.len() as f32
}
