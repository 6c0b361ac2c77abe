//! Pairing the images of a `data.yaml` or Darknet dataset with their label files.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::aliases::{list_aliases, normalize_name};
use super::draft::Draft;
use super::tree::{describe_ambiguity, holds_images, suggests_labels};
use super::yolo_config::{lists_names, read_names};
use super::yolo_line::recognise;
use crate::dataset::split_name;
use crate::files::{has_extension, parent_directory, stem};
use crate::problem::{Problem, ProblemKind};
use crate::text::{quoted, read_start};

type LabelsByStem = BTreeMap<String, Vec<PathBuf>>;

/// For each directory of images, the text files beside them and under `labels`, by stem.
pub(super) struct LabelIndex<'a>(BTreeMap<&'a Path, LabelsByStem>);

impl<'a> LabelIndex<'a> {
    pub fn new(images: &'a [PathBuf]) -> Self {
        let mut stems = HashMap::<_, HashSet<_>>::new();
        for image in images {
            stems.entry(parent_directory(image)).or_default().insert(stem(image));
        }
        Self(
            stems
                .into_iter()
                .map(|(directory, stems)| (directory, Self::labels_for(directory, &stems)))
                .collect(),
        )
    }

    fn labels_for(directory: &Path, image_stems: &HashSet<String>) -> LabelsByStem {
        let image_roots = || directory.ancestors().filter(|part| part.file_name().is_some_and(holds_images));
        let mirror = |image_root: &Path, label_root: PathBuf| {
            label_root.join(directory.strip_prefix(image_root).unwrap_or(directory))
        };
        let swapped = image_roots()
            .flat_map(|root| ["labels", "Labels"].map(|name| mirror(root, root.with_file_name(name))));
        let separate = swapped.chain([directory.join("labels")]).find(|labels| labels.is_dir());
        let labels = index_labels(separate.iter().map(PathBuf::as_path).chain([directory]), image_stems);
        if separate.is_some() || image_stems.iter().any(|stem| labels.contains_key(stem)) {
            return labels;
        }
        let siblings: BTreeSet<_> = (image_roots().chain([directory]))
            .flat_map(|root| list_label_siblings(root).map(move |sibling| mirror(root, sibling)))
            .collect();
        index_labels(siblings.iter().map(PathBuf::as_path).chain([directory]), image_stems)
    }

    pub fn of(&self, image: &Path) -> &[PathBuf] {
        self.0
            .get(parent_directory(image))
            .and_then(|labels| labels.get(&stem(image)))
            .map_or(&[], Vec::as_slice)
    }

    /// Reports labels with two images or none, and lists of names that contradict `names`.
    pub fn check(
        &self,
        images: &[PathBuf],
        whole_directories: &HashSet<PathBuf>,
        names: &[String],
        draft: &mut Draft,
    ) {
        let mut owners = HashMap::new();
        for image in images {
            for label in self.of(image) {
                if let Some(other) = owners.insert(label, image) {
                    draft.problems.push(Problem::new(
                        ProblemKind::Ambiguous,
                        label,
                        None,
                        describe_ambiguity(other, image),
                    ));
                }
            }
        }
        for (&directory, labels) in &self.0 {
            for label in labels.values().flatten().filter(|label| !owners.contains_key(label)) {
                let is_label = || {
                    parent_directory(label) != directory
                        || read_start(label).is_some_and(|start| recognise(&start) > 0)
                };
                if lists_names(label) {
                    draft.problems.extend(contradiction(label, names));
                } else if whole_directories.contains(directory) && is_label() {
                    let message =
                        format!("no image {} was found in {}", quoted(&stem(label)), directory.display());
                    draft.problems.push(Problem::new(ProblemKind::MissingPicture, label, None, message));
                }
            }
        }
    }
}

/// The directories beside `directory` with a name such as `yolo_labels`, but not those of another split.
fn list_label_siblings(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let get_split = |path: &Path| split_name(path.file_name()?.to_str()?);
    let entries = parent_directory(directory).read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(move |path| {
        path != directory
            && path.file_name().is_some_and(suggests_labels)
            && get_split(path) == get_split(directory)
    })
}

/// The text files in `directories`, by the stem of their image, or by their own if they have none.
fn index_labels<'a>(
    directories: impl Iterator<Item = &'a Path>,
    image_stems: &HashSet<String>,
) -> LabelsByStem {
    let mut by_stem = LabelsByStem::new();
    let entries = directories.filter_map(|directory| directory.read_dir().ok()).flatten();
    for path in entries.filter_map(|entry| Some(entry.ok()?.path())) {
        if has_extension(&path, "txt") && !stem(&path).starts_with('.') {
            by_stem.entry(stem(&path)).or_default().push(path);
        }
    }
    let unlabelled: HashMap<_, _> = (image_stems.iter().filter(|stem| !by_stem.contains_key(*stem)))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(|stem| (normalize_name(stem), stem))
        .collect();
    let mut by_image = LabelsByStem::new();
    for (stem, paths) in by_stem {
        let aliases = if image_stems.contains(&stem) { Vec::new() } else { list_aliases(&stem) };
        let image_stem = aliases.iter().find_map(|alias| unlabelled.get(alias).copied());
        by_image.entry(image_stem.cloned().unwrap_or(stem)).or_default().extend(paths);
    }
    by_image
}

/// The problem, if a list among the labels gives one of `names` another index.
fn contradiction(list: &Path, names: &[String]) -> Option<Problem> {
    let index: HashMap<_, _> = names.iter().zip(0..).collect();
    let listed = read_names(list).ok()?;
    let (name, here) = listed.iter().zip(0..).find(|&(name, here)| {
        index.get(name).is_some_and(|&there| there != here && names.get(here) != Some(name))
    })?;
    let message = format!(
        "{} is class {here} here, but {} in the set's names; put one right",
        quoted(name),
        index[name]
    );
    Some(Problem::new(ProblemKind::Ambiguous, list, None, message))
}
