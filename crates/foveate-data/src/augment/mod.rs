//! Training batches: images warped, recoloured and laid straight into one buffer of bytes.
//!
//! A batch is a pure function of the seed and the step's number. So a resumed run, another number of threads
//! or another cache budget changes no bit of it.

mod colour;
mod hue;
mod image_cache;
mod invariance;
mod layout;
mod random;
mod sampler;
mod settings;
mod skipped;
#[cfg(test)]
mod tests;
mod warp;

use rand::RngExt;
use rand::seq::SliceRandom;
use rayon::prelude::*;

use self::colour::ColourMatrix;
use self::layout::Tile;
use self::random::{Stream, random};
use crate::error::Result;
use crate::sample::TrainingLabels;

pub use self::image_cache::{ImageCache, ImageCacheSettings};
pub use self::layout::{Canvas, Fit};
pub use self::sampler::{BatchIndices, Request, Sampler, Sampling, Shard};
pub use self::settings::Augment;
pub use self::skipped::SkippedImages;

/// The level of every byte that no image covers.
pub const GREY: u8 = 114;

/// The input and the labels of one training step. Filling it again reuses its memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The width of each image.
    pub width: usize,
    /// The height of each image.
    pub height: usize,
    /// `[image][row][column][red, green, blue]`.
    pub pixels: Vec<u8>,
    /// Each image's boxes, in the canvas's pixels.
    pub labels: Vec<TrainingLabels>,
    /// Every sample of the cache that the batch shows, in rising order.
    pub sources: Vec<usize>,
}

impl Batch {
    /// Makes the batch on the calling thread.
    pub fn fill(&mut self, cache: &ImageCache, request: &Request) -> Result<()> {
        let (indices, bytes) = self.start(cache, request);
        let slots = self.pixels.chunks_mut(bytes).enumerate();
        let made = slots.map(|(slot, pixels)| make(cache, request, &indices, slot, pixels)).collect();
        self.finish(made)
    }

    /// Makes the same batch as [`Batch::fill`], on rayon's threads.
    pub fn fill_in_parallel(&mut self, cache: &ImageCache, request: &Request) -> Result<()> {
        let (indices, bytes) = self.start(cache, request);
        let slots = self.pixels.par_chunks_mut(bytes).enumerate();
        let made = slots.map(|(slot, pixels)| make(cache, request, &indices, slot, pixels)).collect();
        self.finish(made)
    }

    /// Sizes the buffer, and gives the samples to show and the bytes of a slot.
    fn start(&mut self, cache: &ImageCache, request: &Request) -> (BatchIndices, usize) {
        (self.width, self.height) = (request.canvas.width, request.canvas.height);
        let (indices, bytes) = (cache.sampler().sample_batch(request), self.width * self.height * 3);
        self.pixels.resize(bytes * indices.samples.len(), GREY);
        (indices, bytes)
    }

    fn finish(&mut self, made: Result<Vec<(TrainingLabels, Vec<usize>)>>) -> Result<()> {
        let sources: Vec<_>;
        (self.labels, sources) = made?.into_iter().unzip();
        self.sources = sources.concat();
        self.sources.sort_unstable();
        self.sources.dedup();
        Ok(())
    }
}

/// Draws one slot, and gives its labels and the samples that it shows.
fn make(
    cache: &ImageCache,
    request: &Request,
    indices: &BatchIndices,
    slot: usize,
    pixels: &mut [u8],
) -> Result<(TrainingLabels, Vec<usize>)> {
    let Request { canvas, augment, .. } = request;
    let rng = &mut random(Stream::Slot, request.seed, request.step, (indices.first_slot + slot) as u64);
    let is_mosaic = rng.random::<f32>() < augment.mosaic;
    let (windows, scale) = if is_mosaic {
        (canvas.quarters(rng), augment.mosaic_scale)
    } else {
        (canvas.whole(), augment.scale)
    };
    let mut shown = vec![indices.samples[slot]];
    shown.extend(
        (1..windows.len())
            .map(|_| indices.partners[rng.random_range(0..indices.partners.len() as u64) as usize]),
    );
    if cache.entry(shown[0]).has_tiles() {
        // A large image that the cache lacks is then decoded once, where four would be.
        shown = vec![shown[0]; windows.len()];
    }
    shown.shuffle(rng);

    pixels.fill(GREY);
    let mut labels = TrainingLabels::default();
    let mut requested = shown[0];
    let (mut sample, mut levels) = cache.load_or_substitute(requested)?;
    for (window, source) in windows.into_iter().zip(&mut shown) {
        if *source != requested {
            requested = *source;
            (sample, levels) = cache.load_or_substitute(requested)?;
        }
        *source = sample;
        let entry = cache.entry(sample);
        let tile = match entry.draw_window(rng) {
            None => Tile::draw(rng, augment, scale, canvas.fit(entry.size), window),
            Some(part) => {
                Tile::draw(rng, augment, scale, canvas.fit(part.size.into()), window).around(part, entry.size)
            }
        };
        let colour = ColourMatrix::draw(rng, augment, entry.mean_level);
        warp::paint(image_cache::level_for(&levels, tile.destination), &tile, &colour, pixels, canvas.width);
        tile.carry_labels(&entry.labels, augment, &mut labels);
    }
    Ok((labels, shown))
}
