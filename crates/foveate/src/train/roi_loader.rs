//! Batches for the detectors that classify regions. An image is varied only by mirroring, as in Fast R-CNN,
//! so that its proposals, and the features of a frozen backbone, are computed once.

use std::collections::HashMap;
use std::sync::Arc;

use foveate_data::augment::{GREY, Request, Sampler, SkippedImages};
use foveate_data::{BoundingBox, Sample, TrainingLabels};
use foveate_engine::{Inference, Input, Precision, Shape};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::config::training::{Freeze, Settings};
use crate::error::{Error, Result};
use crate::inference::features::{FeatureExtractor, Features};
use crate::inference::loader::Loader;
use crate::model::Model;
use crate::nn::attention::Attention;
use crate::nn::heads::roi::RegionHead;
use crate::nn::heads::roi::sampler::{ImageProposals, RoiSamples};
use crate::preprocess::input::{CachedFeatures, PreprocessedImage};
use crate::proposals::cache::Cache;

/// The inputs and the labels of one step.
pub(crate) struct RegionBatch {
    batch_input: BatchInput,
    pub roi_samples: RoiSamples,
}

enum BatchInput {
    Pixels(Shape, Vec<u8>),
    Features(Features),
}

impl RegionBatch {
    /// From each image's input and its labels, in its own pixels. With `features`, the feature extractor is left out.
    pub fn new(
        head: &RegionHead,
        images: &[(PreprocessedImage, TrainingLabels)],
        features: Option<Vec<Features>>,
        random: &mut impl RngExt,
    ) -> Self {
        let scene = |(input, labels): &(PreprocessedImage, TrainingLabels)| ImageProposals {
            size: [input.image_bounds.width(), input.image_bounds.height()],
            proposals: input.input_proposals().collect(),
            labels: transform_labels(labels.clone(), |bounds| input.to_input(bounds)),
        };
        let batch_input = match features {
            Some(features) => {
                let level = |level: usize| {
                    stack(features.iter().map(|own| (own.0[level].0, &own.0[level].1[..])), 0.0)
                };
                BatchInput::Features(Features((0..features[0].0.len()).map(level).collect()))
            }
            None => {
                let (shape, pixels) =
                    stack(images.iter().map(|(input, _)| (input.shape(), &input.pixels[..])), GREY);
                BatchInput::Pixels(shape, pixels)
            }
        };
        Self { batch_input, roi_samples: head.sample(&images.iter().map(scene).collect::<Vec<_>>(), random) }
    }

    pub fn on_features(features: Features, roi_samples: RoiSamples) -> Self {
        Self { batch_input: BatchInput::Features(features), roi_samples }
    }

    pub fn inputs(&self) -> Vec<Input<'_>> {
        let batch_input = match &self.batch_input {
            BatchInput::Pixels(shape, pixels) => vec![Input::u8(*shape, pixels)],
            BatchInput::Features(features) => features.inputs().collect(),
        };
        [batch_input, self.roi_samples.inputs()].concat()
    }
}

fn transform_labels(
    mut labels: TrainingLabels,
    change: impl Fn(&BoundingBox) -> BoundingBox,
) -> TrainingLabels {
    labels.boxes_mut().for_each(|bounds| *bounds = change(bounds));
    labels
}

/// Maps as one batch, each in the top left corner of the largest size among them.
fn stack<'a, T: Copy + 'a>(maps: impl Iterator<Item = (Shape, &'a [T])> + Clone, fill: T) -> (Shape, Vec<T>) {
    let widen =
        |all: Shape, (own, _): (Shape, _)| Shape::new(all.n + 1, all.h.max(own.h), all.w.max(own.w), own.c);
    let shape = maps.clone().fold(Shape::new(0, 1, 1, 1), widen);
    let mut values = Vec::with_capacity(shape.count());
    for (number, (own, map)) in (1..).zip(maps) {
        for row in map.chunks(own.w * own.c) {
            values.extend_from_slice(row);
            values.resize(values.len().next_multiple_of(shape.w * shape.c), fill);
        }
        values.resize(number * shape.count() / shape.n, fill);
    }
    (shape, values)
}

impl Settings {
    /// Whether nothing before a two-stage detector's regions ever trains, so that its features can be kept.
    pub(super) fn keeps_features(&self, model: &Model) -> bool {
        let mut stages = self.stages.iter().map(|stage| stage.freeze.or(self.freeze));
        let is_frozen = if self.stages.is_empty() {
            self.freeze == Some(Freeze::Backbone)
        } else {
            stages.all(|own| own == Some(Freeze::Backbone))
        };
        is_frozen && model.region_head().is_some() && model.origin.attention.kind == Attention::None
    }
}

/// Yields the batch of any step.
pub(super) struct RoiLoader {
    pub samples: Vec<Sample>,
    pub deck: Sampler,
    pub skipped: SkippedImages,
    head: RegionHead,
    loader: Loader,
    /// The frozen layers, if their features are kept.
    trunk: Option<Inference>,
    /// By sample and mirroring, the inputs that were prepared while there was room.
    input_cache: HashMap<(usize, bool), PreprocessedImage>,
    /// In bytes.
    cache_bytes: usize,
}

impl RoiLoader {
    pub fn new(
        model: &Model,
        head: RegionHead,
        settings: &Settings,
        precision: Precision,
        samples: Vec<Sample>,
        deck: Sampler,
        cache_bytes: usize,
    ) -> Result<Self> {
        let (mut loader, mut trunk) = (Loader::new(model).with_proposals(&settings.sources())?, None);
        samples.iter().try_for_each(|sample| loader.listed(sample.picture.path()).map(drop))?;
        if settings.keeps_features(model) {
            let network = FeatureExtractor::of(model)?;
            loader.feature_cache = settings
                .feature_cache
                .clone()
                .map(|directory| network.feature_cache(&Cache(directory), precision));
            trunk = Some(Inference::new(&network.0, settings.compute.open()?, precision)?);
        }
        // The system already keeps what it can of a cache's files in memory.
        let cache_bytes = if loader.feature_cache.is_some() { 0 } else { cache_bytes };
        Ok(Self {
            skipped: SkippedImages::new(samples.len()),
            samples,
            deck,
            head,
            loader,
            trunk,
            input_cache: HashMap::new(),
            cache_bytes,
        })
    }

    /// The batch, which depends on the request alone, and the samples that it shows.
    pub fn batch(&mut self, request: &Request) -> Result<(RegionBatch, Vec<usize>)> {
        let mut random = ChaCha8Rng::seed_from_u64(!request.seed);
        random.set_stream(request.step);
        // Each portion of a batch has its own stretch of the stream.
        random.set_word_pos((self.deck.shard.index as u128) << 40);
        let (shown, flip) = (self.deck.sample_batch(request).samples, request.augment.flip.unwrap_or(0.0));
        let keys: Vec<_> = shown.iter().map(|&sample| (sample, random.random::<f32>() < flip)).collect();
        let (input_cache, loader, samples, skipped) =
            (&self.input_cache, &self.loader, &self.samples, &self.skipped);
        let load = |&(requested, is_mirrored): &(usize, bool)| {
            let load_input = |index: usize| match input_cache.get(&(index, is_mirrored)) {
                Some(input) => Ok(input.clone()),
                None => loader.mirrored_sample(&samples[index], is_mirrored).map_err(Error::into_data_error),
            };
            let (index, input) =
                skipped.load_or_substitute(requested, |index| &samples[index], load_input)?;
            let turn = |bounds: &BoundingBox| {
                if is_mirrored { bounds.mirror(input.size[0] as f32) } else { *bounds }
            };
            let labels = transform_labels(samples[index].training_labels(), turn);
            Ok(((index, is_mirrored), (input, labels)))
        };
        let (keys, mut images): (Vec<_>, Vec<_>) = keys.par_iter().map(load).collect::<Result<_>>()?;

        let mut features = Vec::new();
        for (key, (input, _)) in keys.into_iter().zip(&mut images) {
            let mut bytes = input.pixels.len() + input.proposals.as_deref().map_or(0, size_of_val);
            if let Some(trunk) = &mut self.trunk {
                // They are rounded whether or not they are kept, so the room changes no result.
                let mut compute = || Ok(Features::of(input, trunk)?.pack());
                let words = match &input.stored {
                    Some(stored) => stored.words(compute)?,
                    None => compute()?.into(),
                };
                bytes = bytes - input.pixels.len() + 2 * words.len();
                (input.stored, input.pixels) =
                    (Some(CachedFeatures::Found(Arc::clone(&words))), Arc::default());
                features.push(Features::unpack(&words));
            }
            if bytes <= self.cache_bytes && self.input_cache.insert(key, input.clone()).is_none() {
                self.cache_bytes -= bytes;
            }
        }
        let features = self.trunk.is_some().then_some(features);
        Ok((RegionBatch::new(&self.head, &images, features, &mut random), shown))
    }
}
