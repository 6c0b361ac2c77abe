//! The part of a two-stage detector that runs once for an image, and its results.

use foveate_engine::{Inference, Input, Network, Precision, Shape};
use half::bf16;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::model::Model;
use crate::nn::heads::roi::network::find_roi_input;
use crate::preprocess::input::PreprocessedImage;
use crate::proposals::cache::Cache;

/// An image's maps, or a batch's.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Features(pub Vec<(Shape, Vec<f32>)>);

impl Features {
    /// Runs a feature extractor.
    pub fn of(input: &PreprocessedImage, extractor: &mut Inference) -> Result<Self> {
        let outputs = extractor.run(&[Input::u8(input.shape(), &input.pixels)])?;
        Ok(Self(outputs.iter().map(|output| (output.shape, output.values.to_vec())).collect()))
    }

    /// Like [`of`](Self::of), but through the cache of features if the image was prepared with one.
    pub fn cached(input: &PreprocessedImage, extractor: &mut Inference) -> Result<Self> {
        match &input.stored {
            None => Self::of(input, extractor),
            Some(stored) => Ok(Self::unpack(&stored.words(|| Ok(Self::of(input, extractor)?.pack()))?)),
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = Input<'_>> {
        self.0.iter().map(|(shape, values)| Input::f32(*shape, values))
    }

    /// One image's maps at half their size: for each, its height, width and channels, and its values as bf16.
    pub fn pack(&self) -> Vec<u16> {
        let mut words = Vec::new();
        for (shape, values) in &self.0 {
            words.extend([shape.h, shape.w, shape.c].map(|size| size as u16));
            words.extend(values.iter().map(|&value| bf16::from_f32(value).to_bits()));
        }
        words
    }

    pub fn unpack(mut words: &[u16]) -> Self {
        let mut maps = Vec::new();
        while let Some((&[h, w, c], rest)) = words.split_first_chunk() {
            let (shape, values);
            shape = Shape::new(1, h.into(), w.into(), c.into());
            (values, words) = rest.split_at(shape.count().min(rest.len()));
            maps.push((shape, values.iter().map(|&word| f32::from_bits(u32::from(word) << 16)).collect()));
        }
        Self(maps)
    }
}

/// A model's layers before its regions.
pub(crate) struct FeatureExtractor(pub Network);

impl FeatureExtractor {
    pub fn of(model: &Model) -> Result<Self> {
        Ok(Self(model.network.before_node(find_roi_input(&model.network.graph)?)?))
    }

    /// The part of `cache` for the features that it computes at this precision.
    pub fn feature_cache(&self, cache: &Cache, precision: Precision) -> Cache {
        let mut hash = Xxh3::new();
        hash.update(serde_json::json!([self.0.graph, precision]).to_string().as_bytes());
        // Training flushes subnormal numbers to zero, even in frozen layers.
        let bits = |value: &f32| if value.is_normal() { value.to_bits() } else { 0 };
        for values in &self.0.weights {
            hash.update(bytemuck::cast_slice(&values.iter().map(bits).collect::<Vec<_>>()));
        }
        Cache(cache.0.join(format!("{:032x}", hash.digest128())))
    }
}
