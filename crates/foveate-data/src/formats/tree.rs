//! The files of a dataset, and which image a label means.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::aliases::{list_aliases, normalize_name};
use crate::dataset::split_name;
use crate::error::{Error, Result};
use crate::files::{self, has_extension, parent_directory, stem};
use crate::problem::{Problem, ProblemKind};

/// Names of directories that hold a set's images, where its labels are in a directory beside them.
const IMAGE_DIRECTORIES: &[&str] = &["images", "jpegimages", "image_2", "image", "img", "imgs", "pictures"];

const LABEL_DIRECTORIES: &[&str] = &["labels", "annotations", "label_2", "label", "annotation", "xmls"];

/// Every file under a set's directory, listed once.
pub(super) struct Tree {
    pub root: PathBuf,
    pub images: Vec<PathBuf>,
    pub others: Vec<PathBuf>,
    pub problems: Vec<Problem>,
    /// Indices into `images`.
    by_stem: HashMap<String, Vec<usize>>,
    /// The same by [`Tree::location_key`], as frames of a thousand videos may share each stem.
    by_location: HashMap<PathBuf, Vec<usize>>,
    /// The same by normalized stem.
    by_alias: OnceLock<HashMap<String, Vec<usize>>>,
    image_directories: HashSet<PathBuf>,
}

impl Tree {
    pub fn scan(root: &Path) -> Result<Self> {
        std::fs::read_dir(root).map_err(|cause| Error::file(root, cause))?;
        let (mut found, mut problems) = (Vec::new(), Vec::new());
        for file in files::walk(root) {
            match file {
                Ok(path) => found.push(path),
                Err(error) => problems.push(error.into_problem(ProblemKind::Skipped, root)),
            }
        }
        let (images, others): (Vec<_>, _) = found.into_iter().partition(|path| files::is_primary_image(path));
        let (mut by_stem, mut by_location) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, path) in images.iter().enumerate() {
            by_stem.entry(stem(path)).or_default().push(index);
            by_location.entry(Self::location_key(path, &stem(path))).or_default().push(index);
        }
        let image_directories = images.iter().map(|path| parent_directory(path).to_owned()).collect();
        Ok(Self {
            root: root.to_owned(),
            images,
            others,
            problems,
            by_stem,
            by_location,
            by_alias: OnceLock::new(),
            image_directories,
        })
    }

    /// What an image's path and its label's have in common in the common layouts.
    fn location_key(file: &Path, stem: &str) -> PathBuf {
        let directories = parent_directory(file)
            .iter()
            .filter(|directory| !holds_images(directory) && !holds_labels(directory));
        directories.chain([stem.as_ref()]).collect()
    }

    pub fn with_extension(&self, extension: &str) -> impl Iterator<Item = &Path> {
        self.others.iter().map(PathBuf::as_path).filter(move |path| has_extension(path, extension))
    }

    /// The names of the directories between the root and the file.
    pub fn directories<'a>(&self, file: &'a Path) -> Vec<&'a OsStr> {
        let inner = file.strip_prefix(&self.root).unwrap_or(file);
        inner.parent().map(|directory| directory.iter().collect()).unwrap_or_default()
    }

    /// The split that the file's directories name; a plain `train` outranks `my_test_shots`.
    pub fn split_of(&self, file: &Path) -> Option<&'static str> {
        let names = self.directories(file).into_iter().filter_map(OsStr::to_str);
        let splits = names.filter_map(|name| Some((name.contains(['_', '-', ' ']), split_name(name)?)));
        splits.min_by_key(|&(is_inexact, _)| is_inexact).map(|(_, split)| split)
    }

    /// The image with this stem that is nearest to `label`. The error describes a tie.
    pub fn image_for(&self, label: &Path, stem: &str) -> Result<Option<&Path>, String> {
        let indices =
            self.by_location.get(&Self::location_key(label, stem)).or_else(|| self.by_stem.get(stem));
        self.nearest(label, None, self.images_at(indices.or_else(|| self.find_by_alias(stem))))
    }

    /// The image that `label` calls `name`, which may be a path on another computer.
    /// Among images of one name, one in a directory of `split` comes first.
    pub fn image_named(
        &self,
        label: &Path,
        name: &str,
        split: Option<&str>,
    ) -> Result<Option<&Path>, String> {
        let name = portable_path(name);
        let file_name = name.file_name().unwrap_or_default().to_string_lossy();
        let same_stem = self.by_stem.get(&*file_name).filter(|_| !files::is_image(&name));
        let same_stem =
            same_stem.or_else(|| self.by_stem.get(&stem(&name))).or_else(|| self.find_by_alias(&file_name));
        let shared_tail =
            |path: &Path| path.iter().rev().zip(name.iter().rev()).take_while(|(a, b)| a == b).count();
        let longest = self.images_at(same_stem).map(shared_tail).max();
        self.nearest(
            label,
            split,
            self.images_at(same_stem).filter(|path| Some(shared_tail(path)) == longest),
        )
    }

    /// The indices of the images whose stem is another spelling of `name`.
    fn find_by_alias(&self, name: &str) -> Option<&Vec<usize>> {
        let by_alias = self.by_alias.get_or_init(|| {
            let mut by_alias = HashMap::<_, Vec<_>>::new();
            for (index, path) in self.images.iter().enumerate() {
                by_alias.entry(normalize_name(&stem(path))).or_default().push(index);
            }
            by_alias
        });
        list_aliases(name).iter().find_map(|alias| by_alias.get(alias))
    }

    fn images_at<'a>(&'a self, indices: Option<&'a Vec<usize>>) -> impl Iterator<Item = &'a Path> {
        indices.into_iter().flatten().map(|&index| self.images[index].as_path())
    }

    fn nearest<'a>(
        &self,
        label: &Path,
        split: Option<&str>,
        images: impl Iterator<Item = &'a Path>,
    ) -> Result<Option<&'a Path>, String> {
        let elsewhere = |path| split.is_some() && self.split_of(path) != split;
        let rank = |path| Some(((elsewhere(path), self.distance(label, path)?), path));
        let mut ranked: Vec<_> = images.filter_map(rank).collect();
        ranked.sort();
        match ranked[..] {
            [(a, first), (b, second), ..] if a == b => Err(describe_ambiguity(first, second)),
            _ => Ok(ranked.first().map(|&(_, path)| path)),
        }
    }

    /// How unlikely `image` is to be the one that `label` describes; `None` if it cannot be.
    fn distance(&self, label: &Path, image: &Path) -> Option<(usize, bool, usize)> {
        let label_directory = parent_directory(label);
        if label_directory == parent_directory(image) {
            return Some((0, false, 0));
        }
        let (ours, theirs) = (self.directories(label), self.directories(image));
        let in_other_split = self.split_of(label).zip(self.split_of(image)).is_some_and(|(a, b)| a != b);
        // A label among images has lost its own if that is not there, whatever other directories hold.
        let is_outside =
            self.image_directories.contains(label_directory) && !image.starts_with(label_directory);
        if in_other_split || is_outside || theirs.iter().any(|directory| holds_masks(directory)) {
            return None;
        }
        let unshared = |a: &[&OsStr], b: &[&OsStr]| {
            a.iter().filter(|directory| !b.contains(directory) && !holds_images(directory)).count()
        };
        let lacks_image_directory = !theirs.iter().any(|directory| holds_images(directory));
        Some((1 + unshared(&theirs, &ours), lacks_image_directory, unshared(&ours, &theirs)))
    }
}

/// The message for a label file that two images share.
pub(super) fn describe_ambiguity(first: &Path, second: &Path) -> String {
    format!("could label either {} or {}; rename or remove one", first.display(), second.display())
}

pub(super) fn holds_images(directory: &OsStr) -> bool {
    IMAGE_DIRECTORIES.iter().any(|name| directory.eq_ignore_ascii_case(name))
}

pub(super) fn holds_labels(directory: &OsStr) -> bool {
    LABEL_DIRECTORIES.iter().any(|name| directory.eq_ignore_ascii_case(name))
}

/// Whether a directory name contains a word for labels, as `voc_labels` does.
pub(super) fn suggests_labels(name: &OsStr) -> bool {
    contains_any(name, &["label", "annot", "yolo", "txt"])
}

/// Whether a directory name contains a word for images, as `raw_images` does.
pub(super) fn suggests_images(name: &OsStr) -> bool {
    contains_any(name, &["image", "img", "picture", "photo", "frame", "jpg", "jpeg"])
}

fn contains_any(name: &OsStr, words: &[&str]) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// VOC keeps masks under the same stems as its images.
pub(super) fn holds_masks(directory: &OsStr) -> bool {
    directory == "SegmentationClass" || directory == "SegmentationObject"
}

/// A path as a label file spells it, with Windows separators understood.
pub(super) fn portable_path(written: &str) -> PathBuf {
    written.trim().replace('\\', "/").into()
}
