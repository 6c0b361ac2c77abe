//! YOLO and Darknet labels: a class index, then centre and size in fractions of the image.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::codec::Codec;
use super::draft::{Draft, report_unlisted};
use super::entry::Entry;
use super::export::{Attribute, Export, Item};
use super::flag_lists::{read_flag_lists, write_flag_lists};
use super::sidecar;
use super::tree::Tree;
use super::yolo_config::{Config, lists_names, read_names};
use super::yolo_index::LabelIndex;
use super::yolo_line::{LineLayout, recognise};
use super::yolo_sources::{Source, find_unlisted_images, read_sources};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::files::{parent_directory, stem};
use crate::format::Format;
use crate::problem::{Problem, ProblemKind};
use crate::sample::{ImageSource, Object};

pub(super) const CODEC: Codec = Codec { extension: "txt", recognise, read, write };

/// Reads a set that has lists of names but no `data.yaml`. Each label takes the nearest list.
fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    let mut failed = Draft::default();
    let name_files = tree.others.iter().filter(|path| lists_names(path));
    let mut lists: Vec<_> =
        name_files.filter_map(|path| Some((path, failed.or_report(path, read_names(path))?))).collect();
    lists.sort_by_key(|(path, _)| (tree.directories(path).len(), tree.split_of(path) != Some("train")));
    if lists.is_empty() && failed.problems.is_empty() {
        let message =
            "YOLO labels with no class names; add a data.yaml, or a classes.txt with a name on each line";
        failed.problems.push(Problem::new(ProblemKind::BadLabel, &tree.root, None, message));
    }
    if !failed.problems.is_empty() {
        return failed;
    }
    let layout = LineLayout::infer(labels, None);
    let mut draft = sidecar::read(tree, labels, |path, entry| {
        let nearness = |list: &Path| {
            let shared = list.iter().zip(parent_directory(path)).take_while(|(a, b)| a == b).count();
            (path.starts_with(parent_directory(list)), shared, tree.split_of(list) == tree.split_of(path))
        };
        let best = lists.iter().map(|(list, _)| nearness(list)).max();
        let nearest: Vec<_> = lists.iter().filter(|(list, _)| Some(nearness(list)) == best).collect();
        match nearest.iter().find(|(_, names)| *names != nearest[0].1) {
            Some((other, _)) => {
                let cause = format!(
                    "{} and {} name its classes differently",
                    nearest[0].0.display(),
                    other.display()
                );
                Err(Error::file(path, cause))
            }
            None => parse(path, entry, &nearest[0].1, layout),
        }
    });
    draft.classes = lists.into_iter().flat_map(|(_, names)| names).collect();
    draft
}

/// Reads the set that a `data.yaml` or Darknet `.data` file describes.
pub(super) fn read_configured(path: &Path) -> Result<Dataset> {
    let config = Config::read(path)?;
    let mut draft = Draft::default();
    let mut images = Vec::new();
    let (mut index_of, mut seen) = (HashMap::new(), HashSet::new());
    let mut whole_directories = HashSet::new();
    for Source { split, path: source, images: source_images } in read_sources(path, &config, &mut draft) {
        if source.is_dir() {
            whole_directories
                .extend(source_images.iter().map(|source_image| parent_directory(source_image).to_owned()));
        }
        for image in source_images {
            let index = *index_of.entry(image.clone()).or_insert(images.len());
            if seen.insert((split, index)) {
                draft.splits.entry(split).or_default().push(index);
            } else {
                let message = format!("listed twice in {split}, and taken once");
                draft.problems.push(Problem::new(ProblemKind::RepeatedPicture, &image, None, message));
            }
            if index == images.len() {
                images.push(image);
            }
        }
    }
    let labels = LabelIndex::new(&images);
    labels.check(&images, &whole_directories, &config.names, &mut draft);
    let label_files: Vec<_> =
        images.iter().flat_map(|image| labels.of(image)).map(PathBuf::as_path).collect();
    let layout = LineLayout::infer(&label_files, config.long_line);
    draft.entries =
        images.par_iter().map(|image| read_entry(image, labels.of(image), &config.names, layout)).collect();
    read_flag_lists(&mut draft.entries);

    let unlisted = find_unlisted_images(&config, &images);
    let unlisted_labels = LabelIndex::new(&unlisted);
    let labelled: Vec<_> = unlisted
        .iter()
        .map(PathBuf::as_path)
        .filter(|source_image| !unlisted_labels.of(source_image).is_empty())
        .collect();
    draft.problems.extend(report_unlisted(&labelled, "labelled, but in no split"));
    draft.classes = config.names.into_iter().filter(|name| !name.is_empty()).collect();
    draft.finish(parent_directory(path), Format::Yolo)
}

fn read_entry(image: &Path, label_files: &[PathBuf], names: &[String], layout: LineLayout) -> Entry {
    let read_one = |label: &PathBuf| {
        let mut entry = Entry::new(stem(image), Some(label));
        entry.sample.picture = ImageSource::File(image.to_owned());
        if let Err(error) = parse(label, &mut entry, names, layout) {
            entry.problems.push(error.into_problem(ProblemKind::BadLabel, label));
        }
        entry
    };
    let mut entries = label_files.iter().map(read_one).collect();
    sidecar::merge_repeats(&mut entries);
    entries.pop().unwrap_or_else(|| sidecar::background(image))
}

fn parse(path: &Path, entry: &mut Entry, names: &[String], layout: LineLayout) -> Result<()> {
    entry.is_relative = true;
    entry.read_lines(path, |entry, number, line| {
        let (index, bounds) = layout.parse_line(line)?;
        let name = names.get(index).filter(|name| !name.is_empty());
        let name = name
            .ok_or_else(|| format!("class {index} has no name; there are {}, counted from 0", names.len()))?;
        entry.push(name, Object { line: Some(number), ..Object::new(0, bounds) });
        Ok(())
    })
}

fn write(export: &mut Export) -> Result<()> {
    use Attribute::{Area, Difficult, Pose, Regions, Visibility};
    export.note_lost_attributes(&[Difficult, Visibility, Area, Pose, Regions]);
    export.note_objects("crowd boxes are left out", |object| object.crowd);
    if let Some(item) = export.items.iter().find(|item| item.sample.width == 0) {
        let file = item.sample.label_file.as_deref().unwrap_or(item.sample.picture.path());
        return Err(Error::file(file, "YOLO labels need the image's size, and there is no image"));
    }
    export.each(|item| {
        export.copy_image(item, &format!("images/{}", item.primary_split))?;
        export.write(format!("labels/{}/{}.txt", item.primary_split, item.stem), label_file(item))
    })?;
    write_flag_lists(export, |item| format!("labels/{}", item.primary_split))?;
    let mut yaml = String::new();
    for (split, items) in export.splits() {
        if items.iter().all(|item| item.primary_split == split) {
            yaml += &format!("{split}: images/{split}\n");
        } else {
            let list: String = items
                .iter()
                .map(|item| format!("./images/{}/{}\n", item.primary_split, item.file_name))
                .collect();
            export.write(format!("{split}.txt"), list)?;
            yaml += &format!("{split}: {split}.txt\n");
        }
        if split == "all" {
            // Other trainers insist on these two.
            yaml += "train: images/all\nval: images/all\n";
        }
    }
    yaml += &format!("nc: {}\nnames:\n", export.classes.len());
    for (index, name) in export.classes.iter().enumerate() {
        // A JSON string is a YAML string too.
        yaml += &format!("  {index}: {}\n", serde_json::Value::from(name.as_str()));
    }
    export.write("data.yaml", yaml)
}

fn label_file(item: &Item) -> String {
    let line = |object: &Object| {
        let bounds =
            object.bounds.scale(f64::from(item.sample.width).recip(), f64::from(item.sample.height).recip());
        let (x, y) = bounds.centre();
        format!("{} {x:.10} {y:.10} {:.10} {:.10}\n", object.class, bounds.width(), bounds.height())
    };
    item.sample.objects.iter().filter(|object| !object.crowd).map(line).collect()
}
