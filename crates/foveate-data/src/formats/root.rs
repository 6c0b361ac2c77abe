//! Finding a dataset's root directory when only its labels are named.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::tree::{Tree, holds_labels, suggests_images, suggests_labels};
use crate::dataset::split_name;
use crate::error::{Error, Result};
use crate::files::{is_image, parent_directory, stem};

/// The files of the set that `path` is, or holds the labels of, and `path` as those files spell it.
pub(super) fn scan_around(path: &Path, is_file: bool) -> Result<(Tree, PathBuf)> {
    let directory = if is_file { parent_directory(path) } else { path };
    let chosen = if is_file { directory.join(path.file_name().unwrap_or_default()) } else { path.to_owned() };
    let tree = Tree::scan(directory)?;
    let whole = std::path::absolute(&chosen).map_err(|cause| Error::file(path, cause))?;
    let label_directory =
        whole.ancestors().take(2).find(|directory| directory.file_name().is_some_and(holds_labels));
    match label_directory.and_then(Path::parent) {
        Some(parent) if tree.images.is_empty() => Ok((Tree::scan(parent)?, whole.clone())),
        _ => Ok((tree, chosen)),
    }
}

/// The parent or grandparent of a directory of labels, if the images appear to be under it.
pub(super) fn find_root_above(labels: &Tree) -> Option<PathBuf> {
    let stems: HashSet<_> = labels.others.iter().map(|file| stem(file)).collect();
    let list_entries =
        |directory: &Path| directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let has_same_stem = |path: &Path| is_image(path) && stems.contains(&stem(path));
    let directory = labels.root.canonicalize().ok()?;
    let is_split = |name: &OsStr| name.to_str().and_then(split_name).is_some();
    // In `labels/train`, the images are beside `labels`.
    let depth = if directory.file_name().is_some_and(is_split) { 2 } else { 1 };
    let has_image_siblings = |own: &&Path| {
        let has_label_name = own.file_name().is_some_and(suggests_labels);
        list_entries(parent_directory(own)).filter(|path| path != own).any(|path| {
            let name = path.file_name().unwrap_or_default();
            let has_image_name = suggests_images(name) || has_label_name && is_split(name);
            let is_visible_directory = !name.as_encoded_bytes().starts_with(b".") && path.is_dir();
            has_same_stem(&path)
                || is_visible_directory
                    && (has_image_name || list_entries(&path).any(|file| has_same_stem(&file)))
        })
    };
    Some(directory.ancestors().take(depth).find(has_image_siblings)?.parent()?.to_owned())
}
