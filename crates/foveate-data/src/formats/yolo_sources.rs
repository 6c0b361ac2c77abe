//! The images of each split that a `data.yaml` or Darknet `.data` file describes.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::tree::{Tree, portable_path};
use super::yolo_config::{Config, resolve};
use crate::files::{self, is_image, parent_directory};
use crate::problem::{Problem, ProblemKind};
use crate::{limits, text};

/// A directory, image or list that the configuration names.
pub(super) struct Source {
    pub split: &'static str,
    pub path: PathBuf,
    pub images: Vec<PathBuf>,
}

/// A line of a list whose path does not exist.
struct StaleLine {
    written: String,
    problem: Problem,
}

/// The sources of the configuration at `path`, with their images.
pub(super) fn read_sources(path: &Path, config: &Config, draft: &mut Draft) -> Vec<Source> {
    let sources = sources(path, config, draft);
    let listed: Vec<_> = sources.iter().map(|(_, source)| images_in(source, config, draft)).collect();
    let trees =
        LazyCell::new(|| Vec::from_iter(config.bases.iter().filter_map(|base| Tree::scan(base).ok())));
    let claimed = LazyCell::new(|| HashSet::<&PathBuf>::from_iter(listed.iter().flatten().flatten()));
    let read_source =
        |((split, path), lines): ((&'static str, PathBuf), &Vec<Result<PathBuf, StaleLine>>)| {
            let mut images = Vec::new();
            for line in lines {
                match line {
                    Ok(image) => images.push(image.clone()),
                    Err(StaleLine { written, problem }) => {
                        let moved =
                            trees.iter().find_map(|tree| find_moved_image(tree, &path, split, written));
                        // An image that another line names by its path only has the same name.
                        match moved.filter(|image| !claimed.contains(image)) {
                            Some(image) => images.push(image),
                            None => draft.problems.push(problem.clone()),
                        }
                    }
                }
            }
            Source { split, path, images }
        };
    sources.into_iter().zip(&listed).map(read_source).collect()
}

/// The only image with the file name of the stale path `written`, unless the two paths name different splits.
fn find_moved_image(tree: &Tree, list: &Path, split: &str, written: &str) -> Option<PathBuf> {
    let image = tree.image_named(list, written, Some(split)).ok()??;
    let is_consistent =
        |own| own == split || tree.split_of(&portable_path(written)).is_none_or(|named| named == own);
    tree.split_of(image).is_none_or(is_consistent).then(|| image.components().collect())
}

/// The images under the dataset's directory that are not among `listed`.
pub(super) fn find_unlisted_images(config: &Config, listed: &[PathBuf]) -> Vec<PathBuf> {
    let root = &config.bases[0];
    if !listed.iter().any(|image| image.starts_with(root)) {
        return Vec::new();
    }
    let spelled: HashSet<_> = listed.iter().collect();
    let mut unlisted: Vec<_> = files::walk(root)
        .flatten()
        .filter(|path| files::is_primary_image(path) && !spelled.contains(path))
        .collect();
    // A list may reach the same file through `..` or a link.
    let real =
        LazyCell::new(|| HashSet::<PathBuf>::from_iter(listed.iter().flat_map(|path| path.canonicalize())));
    unlisted.retain(|path| path.canonicalize().is_ok_and(|path| !real.contains(&path)));
    unlisted
}

/// The directories and lists of each split.
fn sources(path: &Path, config: &Config, draft: &mut Draft) -> Vec<(&'static str, PathBuf)> {
    let mut found = Vec::new();
    for &(split, ref written) in &config.sources {
        match resolve(written, &config.bases) {
            Ok(source) => found.push((split, source)),
            Err(cause) => {
                // Roboflow names a test directory whether or not it exports one.
                let kind = if split == "test" { ProblemKind::Skipped } else { ProblemKind::BadLabel };
                draft.problems.push(Problem::new(kind, path, None, format!("{split}: {cause}")));
            }
        }
    }
    // It also exports directories that it does not name.
    for (split, name) in [("train", "train"), ("val", "valid"), ("val", "val"), ("test", "test")] {
        let defaults = [format!("{name}/images"), format!("images/{name}")]
            .map(|directory| config.bases[0].join(directory));
        let is_new = |directory: &PathBuf| {
            found.iter().all(|(own, source)| *own != split && !directory.starts_with(source))
        };
        let has_lists = found.iter().any(|(_, source)| source.is_file());
        found.extend(
            defaults
                .into_iter()
                .find(|directory| !has_lists && directory.is_dir() && is_new(directory))
                .map(|directory| (split, directory)),
        );
    }
    if found.is_empty() && config.sources.is_empty() {
        found.push(("all", config.bases[0].clone()));
    }
    found
}

fn images_in(source: &Path, config: &Config, draft: &mut Draft) -> Vec<Result<PathBuf, StaleLine>> {
    if source.is_dir() || is_image(source) {
        let mut images = Vec::new();
        for found in files::list_pictures([source]) {
            match found {
                Ok(image) => images.push(Ok(image)),
                Err(error) => draft.problems.push(error.into_problem(ProblemKind::BadPicture, source)),
            }
        }
        return images;
    }
    let list = draft.or_report(source, text::read(source, limits::LABEL_BYTES)).unwrap_or_default();
    let bases = [&[parent_directory(source).to_owned()], &config.bases[..]].concat();
    let mut lines = Vec::new();
    for (line, written) in text::lines(&list) {
        lines.push(resolve(written, &bases).map_err(|cause| StaleLine {
            written: written.to_owned(),
            problem: Problem::new(ProblemKind::MissingPicture, source, Some(line), cause),
        }));
    }
    lines
}
