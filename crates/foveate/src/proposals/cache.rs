//! A directory of results that are costly to compute, each named by a hash of all that it depends on.

use std::env;
use std::path::PathBuf;

use foveate_data::{files, write_atomic};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::error::Result;

const MAX_ENTRY_BYTES: u64 = 1 << 32;

/// Entries may be deleted at any time, and several processes may share them.
#[derive(Debug, Clone, PartialEq)]
pub struct Cache(pub PathBuf);

impl Cache {
    /// `$FOVEATE_CACHE`, or else `foveate` in the user's directory of caches.
    pub fn default_location() -> Option<Self> {
        let directory = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = || directory("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        directory("FOVEATE_CACHE").or_else(|| Some(caches()?.join("foveate"))).map(Self)
    }

    /// The place of the result of this kind that follows from `causes`.
    pub(crate) fn entry(&self, kind: &str, causes: &[&[u8]]) -> Entry {
        let mut hash = Xxh3::new();
        for cause in causes {
            hash.update(&(cause.len() as u64).to_le_bytes());
            hash.update(cause);
        }
        Entry(self.0.join(kind).join(format!("{:032x}", hash.digest128())))
    }
}

/// A file of 16-bit words, and then their checksum.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry(PathBuf);

impl Entry {
    /// The words, unless they are missing or damaged.
    pub fn read(&self) -> Option<Vec<u16>> {
        let bytes = files::read(&self.0, MAX_ENTRY_BYTES).ok()?;
        let (bytes, checksum) = bytes.split_last_chunk()?;
        (xxh3_64(bytes).to_le_bytes() == *checksum).then(|| bytemuck::pod_collect_to_vec(bytes))
    }

    pub fn write(&self, words: &[u16]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(words);
        Ok(write_atomic(&self.0, [bytes, &xxh3_64(bytes).to_le_bytes()].concat())?)
    }
}
