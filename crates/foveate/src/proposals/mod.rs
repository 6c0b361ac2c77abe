//! Boxes that may hold an object, for the detectors that classify regions.

pub(crate) mod cache;
pub(crate) mod file;
pub(crate) mod search;

use foveate_data::{Band, Picture};

pub use self::cache::Cache;
use self::cache::Entry;
pub use self::file::ProposalFile;
pub use self::search::{Proposals, Search, SearchMode};
use crate::error::Result;

/// Part of every cached search's name. It changes whenever the boxes would.
const SEARCH_VERSION: u32 = 1;

impl Search {
    /// Like [`propose`](Self::propose), but looked up in `cache` by the bytes of the image's `file`, and kept
    /// there. `decode` is called only if they are not there; it takes 16-bit images in `band`.
    pub fn propose_cached<P: std::borrow::Borrow<Picture>>(
        &self,
        cache: Option<&Cache>,
        file: &[u8],
        band: Band,
        decode: impl FnOnce() -> Result<P>,
    ) -> Result<Proposals> {
        let settings = format!("{SEARCH_VERSION} {} {} {}", self.mode, self.seed, serde_json::json!(band));
        let entry = cache.map(|cache| cache.entry("proposals", &[settings.as_bytes(), file]));
        if let Some(words) = entry.as_ref().and_then(Entry::read).filter(|words| words.len() >= 4) {
            return Ok(Proposals { boxes: words.as_chunks().0.to_vec() });
        }
        let found = self.rank(decode()?.borrow())?;
        // A cache that cannot be written costs only time.
        let _ = entry.map(|entry| entry.write(found.boxes.as_flattened()));
        Ok(found)
    }
}
