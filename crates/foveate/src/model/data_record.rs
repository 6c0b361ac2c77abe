//! The record of which images a model was trained on and which were held out, by content.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use foveate_data::Sample;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;

/// The file in a run's directory that holds its complete [`DataRecord`].
pub const SPLIT_FILE: &str = "split.json";

/// A model file holds at most this many digests of each set: 22 kB in all.
const MAX_MODEL_DIGESTS: usize = 1024;

/// The digest of an image's encoded bytes, which renaming or moving its file does not change.
pub(crate) fn hash_image(sample: &Sample) -> Result<u64> {
    Ok(xxh3_64(&sample.picture.read()?))
}

/// A list of 64-bit digests, stored as the base64 of their little-endian bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Digests(pub Vec<u64>);

impl Serialize for Digests {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes: Vec<u8> = self.0.iter().flat_map(|digest| digest.to_le_bytes()).collect();
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de> Deserialize<'de> for Digests {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        match bytes.as_chunks() {
            (words, []) => Ok(Self(words.iter().copied().map(u64::from_le_bytes).collect())),
            _ => Err(D::Error::custom("a list of digests is not a multiple of 8 bytes")),
        }
    }
}

/// A set of images. If it is truncated it lists the smallest digests, which are a uniform sample of the set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImageSet {
    /// Sorted and distinct.
    digests: Digests,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_truncated: bool,
}

impl FromIterator<u64> for ImageSet {
    fn from_iter<I: IntoIterator<Item = u64>>(digests: I) -> Self {
        let mut digests = Vec::from_iter(digests);
        digests.sort_unstable();
        digests.dedup();
        Self { digests: Digests(digests), is_truncated: false }
    }
}

impl ImageSet {
    /// Whether the image is listed.
    pub fn contains(&self, digest: u64) -> bool {
        self.digests.0.binary_search(&digest).is_ok()
    }

    /// Whether the image would be listed if it were in the set.
    pub fn covers(&self, digest: u64) -> bool {
        !self.is_truncated || Some(&digest) <= self.digests.0.last()
    }

    fn iter(&self) -> impl Iterator<Item = u64> {
        self.digests.0.iter().copied()
    }

    fn truncate(&self) -> Self {
        let digests = Digests(self.iter().take(MAX_MODEL_DIGESTS).collect());
        Self { is_truncated: self.is_truncated || digests != self.digests, digests }
    }
}

/// Which images a model was trained on, which were held out for validation, and how their classes were renamed.
///
/// A model file holds a bounded sample of the digests. The run's [`SPLIT_FILE`] holds all of them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DataRecord {
    pub(crate) trained: ImageSet,
    pub(crate) held_out: ImageSet,
    /// The model's name for each class of the data that training renamed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) renamed: BTreeMap<String, String>,
}

impl DataRecord {
    /// The part that a model file holds.
    pub(crate) fn truncate(&self) -> Self {
        Self {
            trained: self.trained.truncate(),
            held_out: self.held_out.truncate(),
            renamed: self.renamed.clone(),
        }
    }

    pub(crate) fn is_truncated(&self) -> bool {
        self.trained.is_truncated || self.held_out.is_truncated
    }

    /// Adds what is known of the model that the run starts from. `classes` are those of the run's data.
    pub(crate) fn inherit(&mut self, parent: &Self, classes: &[String]) {
        let unseen = parent.held_out.iter().filter(|&digest| !self.trained.contains(digest));
        self.held_out = self.held_out.iter().chain(unseen).collect();
        self.trained = self.trained.iter().chain(parent.trained.iter()).collect();
        for (old, new) in parent.renamed.iter().filter(|(old, _)| !classes.contains(old)) {
            self.renamed.entry(old.clone()).or_insert_with(|| new.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_holds_a_bounded_sample_of_a_large_record() {
        let digest = |index: u64| xxh3_64(&index.to_le_bytes());
        let (trained, held_out) =
            ((0..130_000).map(digest).collect(), (130_000..135_000).map(digest).collect());
        let record = DataRecord { trained, held_out, ..DataRecord::default() };
        let json = serde_json::to_string(&record.truncate()).unwrap();
        assert!(json.len() < 22_500, "{}", json.len());

        let stored: DataRecord = serde_json::from_str(&json).unwrap();
        assert!(stored.is_truncated() && !record.is_truncated() && stored == record.truncate());
        let covered: Vec<_> = (0..135_000).map(digest).filter(|&own| stored.trained.covers(own)).collect();
        assert!(covered.len() > MAX_MODEL_DIGESTS);
        assert!(covered.iter().all(|&own| stored.trained.contains(own) == record.trained.contains(own)));
    }
}
