//! Writing a dataset in a chosen format.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use super::export::Export;
use super::pseudo_labels;
use crate::dataset::Dataset;
use crate::error::Result;
use crate::files::{self, parent_directory};
use crate::format::Format;
use crate::nested_copy::MARKER_FILE;

impl Dataset {
    /// Writes the set in `format`, with copies of its images, into a directory that is new or empty.
    ///
    /// The directory appears whole or not at all. Returns a line for each thing that the format cannot hold.
    pub fn write(&self, directory: impl AsRef<Path>, format: Format) -> Result<Vec<String>> {
        files::write_directory(directory.as_ref(), |staging_directory| {
            let data = self.mark_drafts();
            let mut export = Export::new(&data, staging_directory);
            (format.codec().write)(&mut export)?;
            if let Some(marker) = create_marker(self, directory.as_ref()) {
                export.write(MARKER_FILE, marker)?;
            }
            Ok(export.notes)
        })
    }

    fn mark_drafts(&self) -> Cow<'_, Self> {
        let mut data = Cow::Borrowed(self);
        if self.splits.iter().flat_map(|split| &split.samples).any(|sample| sample.is_draft) {
            let samples = data.to_mut().splits.iter_mut().flat_map(|split| &mut split.samples);
            samples
                .filter(|sample| sample.is_draft)
                .for_each(|sample| pseudo_labels::embed_checksum(sample, &self.classes));
        }
        data
    }
}

/// The marker lists about this many source images, so that it outlives the deletion of a few.
const LISTED_COUNT: usize = 16;

/// The content of the marker, if `output_directory` is inside `source`. Its parent must exist.
fn create_marker(source: &Dataset, output_directory: &Path) -> Option<String> {
    let samples = source.splits.iter().flat_map(|split| &split.samples);
    // Pseudo-labels are new data, not a copy of labels that are there already.
    let samples: Vec<_> =
        samples.filter(|sample| sample.has_image() && sample.label_file.is_some()).collect();
    let images: Vec<_> = samples
        .iter()
        .step_by(samples.len().div_ceil(LISTED_COUNT).max(1))
        .map(|sample| sample.picture.path())
        .collect();
    let output_directory = match output_directory.canonicalize() {
        Ok(existing) => existing,
        Err(_) => parent_directory(output_directory).canonicalize().ok()?.join(output_directory.file_name()?),
    };
    // A `data.yaml` may name images outside its own directory.
    let bases: BTreeSet<_> =
        images.iter().map(|image| parent_directory(image)).chain([source.root.as_path()]).collect();
    let mut marker = String::new();
    for base in bases {
        let Some(inner) = base.canonicalize().ok().and_then(|base| output_directory.strip_prefix(base).ok())
        else {
            continue;
        };
        for image in images.iter().filter_map(|image| image.strip_prefix(base).ok()) {
            let parts: Vec<_> = image.iter().map(|part| part.to_string_lossy()).collect();
            marker += &format!("{}{}\n", "../".repeat(inner.iter().count()), parts.join("/"));
        }
    }
    (!marker.is_empty()).then_some(marker)
}
