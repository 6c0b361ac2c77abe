//! Recognising a converted copy inside its source dataset, so that the images do not count twice.
//!
//! The copy holds a hidden file with the relative paths of some source images. It counts as a dataset of its own
//! again once it is moved elsewhere, or those images are gone.

use std::path::{Component, Path};

use crate::{limits, text};

pub(crate) const MARKER_FILE: &str = ".foveate-copy";

/// Whether `directory` is a copy of images that a search finds too, if it starts `depth` levels above.
pub(crate) fn is_nested_copy(directory: &Path, depth: usize) -> bool {
    let marker = text::read(&directory.join(MARKER_FILE), limits::LABEL_BYTES).unwrap_or_default();
    marker.lines().map(Path::new).any(|image| {
        let level_count = image.components().take_while(|part| *part == Component::ParentDir).count();
        (1..=depth).contains(&level_count) && directory.join(image).is_file()
    })
}
