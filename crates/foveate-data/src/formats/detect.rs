//! Finding a set's format and label files from its path alone.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::root::{find_root_above, scan_around};
use super::split_lists::split_lists;
use super::tree::{Tree, holds_labels};
use super::{kitti, yolo, yolo_config};
use crate::dataset::{Dataset, split_name};
use crate::error::{Error, Result};
use crate::files::{has_extension, parent_directory, stem};
use crate::format::Format;
use crate::limits;
use crate::problem::{Problem, ProblemKind};
use crate::sample::Sample;
use crate::text::{self, read_start};

fn read(path: &Path) -> Result<Dataset> {
    let is_file = std::fs::metadata(path).map_err(|cause| Error::file(path, cause))?.is_file();
    if is_file && yolo_config::has_config_extension(path) {
        return yolo::read_configured(path);
    }
    let (tree, chosen) = scan_around(path, is_file)?;
    let outcome = read_tree(path, is_file, &tree, &chosen);
    let has_images =
        |data: &Dataset| data.splits.iter().flat_map(|split| &split.samples).any(|sample| sample.has_image());
    if tree.images.is_empty()
        && outcome.as_ref().is_ok_and(|data| !has_images(data))
        && let Ok(chosen) = chosen.canonicalize()
        && let Some(root) = find_root_above(&tree)
        && let Ok(data) = Tree::scan(&root).and_then(|tree| read_tree(path, is_file, &tree, &chosen))
        && has_images(&data)
    {
        return Ok(data);
    }
    outcome
}

/// Reads the labels of `tree` that are under `chosen`, which is `path` as the tree spells it.
fn read_tree(path: &Path, is_file: bool, tree: &Tree, chosen: &Path) -> Result<Dataset> {
    let config = if is_file { None } else { yolo_config::find(tree, chosen)? };
    if let Some(config) = config.filter(|config| tree.directories(config).is_empty()) {
        return yolo::read_configured(config);
    }
    let files: Vec<_> =
        tree.others.iter().map(PathBuf::as_path).filter(|file| file.starts_with(chosen)).collect();
    let mut candidates = candidates(tree, &files);
    if let Some(config) = config.filter(|_| candidates.first().is_none_or(|best| best.format == Format::Yolo))
    {
        return yolo::read_configured(config);
    }
    let Candidate { format, files: mut labels, .. } = match candidates.is_empty() {
        true => damaged_labels(tree, &files).ok_or_else(|| nothing_found(path, tree, &files))?,
        false => candidates.remove(0),
    };
    labels.extend(likely_labels(tree, format, &labels.iter().copied().collect(), &files));
    labels.sort();
    let mut draft = (format.codec().read)(tree, &labels);
    for other in candidates {
        if let Some(file) = other.files.iter().find(|file| labels.binary_search(file).is_err()) {
            let message = format!(
                "{} labels are here too, but the {format} ones are read; name their file or directory to read these",
                other.format
            );
            draft.problems.push(Problem::new(ProblemKind::Skipped, file, None, message));
        }
    }
    draft.problems.extend(tree.problems.iter().cloned());
    draft.finish(&tree.root, format)
}

/// The files that look like one format's labels.
struct Candidate<'a> {
    format: Format,
    files: Vec<&'a Path>,
    /// About how many images they label.
    images: usize,
}

/// The formats among `files`, the likeliest to be the set's first.
fn candidates<'a>(tree: &Tree, files: &[&'a Path]) -> Vec<Candidate<'a>> {
    let mut candidates =
        Vec::from(Format::ALL.map(|format| Candidate { format, files: Vec::new(), images: 0 }));
    let recognised: Vec<_> = files.par_iter().filter_map(|&file| Some((file, recognise(file)?))).collect();
    for candidate in &mut candidates {
        for &(file, (_, images)) in recognised.iter().filter(|(_, (format, _))| *format == candidate.format) {
            candidate.files.push(file);
            candidate.images =
                candidate.images.saturating_add(images).min(tree.images.len().max(recognised.len()));
        }
    }
    candidates.retain(|candidate| !candidate.files.is_empty());
    // A converted copy inside the set's directory must not hide the labels that are being edited.
    let max_image_count = candidates.iter().map(|candidate| candidate.images).max().unwrap_or(0);
    candidates.sort_by_cached_key(|found| {
        (found.images * 4 < max_image_count, depth(tree, &found.files), Reverse(found.images))
    });
    candidates
}

/// How far down lies the directory that holds all these labels and some images.
fn depth(tree: &Tree, labels: &[&Path]) -> usize {
    let holds_all = |directory: &&Path| {
        labels.iter().all(|label| label.starts_with(directory))
            && tree.images.iter().any(|image| image.starts_with(directory))
    };
    labels[0].ancestors().find(holds_all).map_or(0, |directory| tree.directories(&directory.join("_")).len())
}

/// The file's format, and how many images it labels.
fn recognise(path: &Path) -> Option<(Format, usize)> {
    let mut formats =
        Format::ALL.into_iter().filter(|format| has_extension(path, format.codec().extension)).peekable();
    formats.peek().filter(|_| !yolo_config::lists_names(path))?;
    let start = read_start(path)?;
    formats.map(|format| (format, (format.codec().recognise)(&start))).find(|&(_, images)| images > 0)
}

/// The files that lie where labels should, though they do not look like them: empty or damaged ones.
fn likely_labels<'a>(
    tree: &Tree,
    format: Format,
    recognised: &HashSet<&Path>,
    files: &[&'a Path],
) -> Vec<&'a Path> {
    let directories: HashSet<_> = recognised.iter().map(|file| parent_directory(file)).collect();
    let names: HashSet<_> = recognised.iter().map(|file| file.file_name()).collect();
    let lists: HashSet<_> = split_lists(tree).iter().map(|list| list.path).collect();
    let is_likely = |file: &&Path| {
        let (has_sibling_labels, name) = (directories.contains(parent_directory(file)), stem(file));
        if matches!(format, Format::Coco | Format::Cvat) {
            let is_results = read_start(file).is_some_and(|start| start.trim_start().starts_with('['));
            return !is_results
                && (names.contains(&file.file_name()) || has_sibling_labels && split_name(&name).is_some());
        }
        let in_label_directory = tree.directories(file).into_iter().any(holds_labels);
        let is_paired = tree.image_for(file, &name) != Ok(None);
        let is_aside = yolo_config::lists_names(file)
            || lists.contains(file)
            || name.to_lowercase().starts_with("readme");
        if is_paired {
            has_sibling_labels || in_label_directory
        } else {
            has_sibling_labels && in_label_directory && !is_aside
        }
    };
    let unknown = files.iter().copied().filter(|file| !recognised.contains(file));
    unknown.filter(|file| has_extension(file, format.codec().extension)).filter(is_likely).collect()
}

/// Where nothing looks like a label, files named as images are go to the default reader for their extension,
/// which can say what is wrong with them.
fn damaged_labels<'a>(tree: &Tree, files: &[&'a Path]) -> Option<Candidate<'a>> {
    [Format::Voc, Format::Kitti, Format::Yolo, Format::LabelMe].into_iter().find_map(|format| {
        let of_format = files.iter().copied().filter(|file| has_extension(file, format.codec().extension));
        // Only its directory tells an empty KITTI label from an empty YOLO one.
        let of_format = of_format.filter(|file| {
            format != Format::Kitti || parent_directory(file).ends_with(kitti::LABEL_DIRECTORY)
        });
        let paired: Vec<_> = of_format.filter(|file| tree.image_for(file, &stem(file)) != Ok(None)).collect();
        (!paired.is_empty()).then_some(Candidate { format, images: paired.len(), files: paired })
    })
}

fn nothing_found(path: &Path, tree: &Tree, files: &[&Path]) -> Error {
    let formats = "VOC, COCO, YOLO, KITTI, LabelMe or CVAT";
    let Some(file) = files.iter().find(|file| has_extension(file, "json") || has_extension(file, "xml"))
    else {
        return Error::file(path, format!("no {formats} labels found (images: {})", tree.images.len()));
    };
    match text::read(file, limits::LABEL_BYTES).as_deref().map(|contents| text::lines(contents).next()) {
        Ok(Some((_, start))) => {
            Error::file(file, format!("no {formats} labels found; it starts {}", text::quoted(start)))
        }
        Ok(None) => Error::file(file, "the file is empty, and no other labels were found"),
        Err(error) => Error::Invalid(error.to_string()),
    }
}

impl Dataset {
    /// Opens a set for work on its images, from its directory, `data.yaml` or annotation file.
    ///
    /// Fails, listing them all, if any labels are ambiguous. A sample whose image is missing or unreadable
    /// is left out, and is among the [`problems`](Dataset::problems).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut data = Self::open_labels(&path)?;
        for split in &mut data.splits {
            split.samples.retain(Sample::has_image);
        }
        data.splits.retain(|split| !split.samples.is_empty());
        if data.splits.is_empty() {
            let is_about_image = |problem: &&Problem| {
                matches!(problem.kind, ProblemKind::BadPicture | ProblemKind::MissingPicture)
            };
            let example = data.problems.iter().find(is_about_image).map(|problem| format!(" ({problem})"));
            let cause = format!("no label has a usable image{}", example.unwrap_or_default());
            return Err(Error::file(path.as_ref(), cause));
        }
        Ok(data)
    }

    /// Like [`Dataset::open`], but keeps samples with no image: scoring result files needs none.
    pub fn open_labels(path: impl AsRef<Path>) -> Result<Self> {
        let data = Self::inspect(path)?;
        let errors: Vec<_> =
            data.problems.iter().filter(|problem| problem.kind.stops_work()).cloned().collect();
        if errors.is_empty() { Ok(data) } else { Err(Error::Labels(errors)) }
    }

    /// Reads as much of a set as can be read. Fails only if there is no set: all else is a problem.
    pub fn inspect(path: impl AsRef<Path>) -> Result<Self> {
        read(path.as_ref())
    }
}
