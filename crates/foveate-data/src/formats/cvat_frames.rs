//! Finding the image of each frame that CVAT's tracks refer to by number.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use super::tree::Tree;
use super::xml::Element;
use crate::copies::name_order;
use crate::files::{parent_directory, stem};
use crate::sample::ImageSource;

/// The entries by split and frame number.
pub(super) type Frames = BTreeMap<(Option<&'static str>, u64), Entry>;

/// If no image is named `frame_000012`, numbers the images in sorted order, as CVAT does for a task of images.
///
/// The frames stay unpaired unless the image count agrees with the file at `path`, whose root element is `root`.
pub(super) fn pair_by_order(tree: &Tree, path: &Path, root: &Element, frames: &mut Frames) {
    let is_named = frames.values().any(|entry| entry.sample.has_image());
    if is_named || descendants(root, "task").len() > 1 {
        return;
    }
    let get_text = |name| descendants(root, name).first().map(|element| element.text());
    let get_number = |name| get_text(name)?.parse::<u64>().ok();
    let step = get_text("frame_filter")
        .and_then(|filter| filter.strip_prefix("step=")?.parse().ok())
        .unwrap_or(1_u64);
    let start = get_number("start_frame").unwrap_or(0);
    for split in frames.keys().map(|&(split, _)| split).collect::<BTreeSet<_>>() {
        let mut images = list_task_images(tree, path, split);
        if get_text("mode") == Some("interpolation") {
            // Frames extracted from a video may be numbered without padding.
            images.sort_by_cached_key(|image| name_order(image));
        } else {
            images.sort_by_key(|image| image.as_os_str());
        }
        let numbers: Vec<_> =
            (0..images.len() as u64).map(|index| start.saturating_add(index.saturating_mul(step))).collect();
        let has_image = |&(own, frame): &(_, u64)| own != split || numbers.binary_search(&frame).is_ok();
        if get_number("size").is_some_and(|size| size != images.len() as u64) || !frames.keys().all(has_image)
        {
            continue;
        }
        for (frame, image) in numbers.into_iter().zip(images) {
            let entry = frames.entry((split, frame)).or_insert_with(|| Entry::new(String::new(), Some(path)));
            (entry.sample.id, entry.sample.picture) = (stem(image), ImageSource::File(image.clone()));
        }
    }
}

/// The images under the directory of `path` and in that of `split`, where there are such.
fn list_task_images<'a>(tree: &'a Tree, path: &Path, split: Option<&str>) -> Vec<&'a PathBuf> {
    let rank = |image: &PathBuf| {
        (image.starts_with(parent_directory(path)), split.is_none() || tree.split_of(image) == split)
    };
    let best = tree.images.iter().map(rank).max();
    tree.images.iter().filter(|image| Some(rank(image)) == best).collect()
}

/// Tracks say nothing of a frame with no object, which is background all the same.
pub(super) fn add_empty_frames(tree: &Tree, path: &Path, split: Option<&'static str>, frames: &mut Frames) {
    let directories: BTreeMap<_, _> = frames
        .iter()
        .map(|(key, entry)| (parent_directory(entry.sample.picture.path()).to_owned(), key.0))
        .collect();
    for image in tree.images.iter().filter(|image| directories.contains_key(parent_directory(image))) {
        if let Some(frame) = stem(image).strip_prefix("frame_").and_then(|number| number.parse().ok()) {
            frames.entry((directories[parent_directory(image)].or(split), frame)).or_insert_with(|| {
                let mut entry = Entry::new(stem(image), Some(path));
                entry.sample.picture = ImageSource::File(image.clone());
                entry
            });
        }
    }
}

/// The elements of this name anywhere in `<meta>`, whose layout differs for jobs, tasks and projects.
pub(super) fn descendants<'a>(root: &'a Element, name: &str) -> Vec<&'a Element> {
    let (mut found, mut pending): (_, Vec<_>) = (Vec::new(), root.all("meta").collect());
    while let Some(element) = pending.pop() {
        found.extend((element.name == name).then_some(element));
        pending.extend(element.children.iter().rev());
    }
    found
}
