//! COCO's annotation files. Ids are keys, never indices.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::codec::Codec;
use super::draft::{Draft, report_unlisted};
use super::entry::Entry;
use super::export::{Attribute, Export, Item, decimal};
use super::rle::RunLengthMask;
use super::tree::{Tree, portable_path};
use super::{pseudo_labels, sidecar};
use crate::boxes::BoundingBox;
use crate::dataset::{Split, split_name};
use crate::error::Result;
use crate::files::stem;
use crate::json::{self, JsonFile, has_key};
use crate::limits;
use crate::problem::{Problem, ProblemKind};
use crate::sample::{ImageSource, Object, Sample};
use crate::text::quoted;

pub(super) const CODEC: Codec = Codec { extension: "json", recognise, read, write };

#[derive(Deserialize)]
struct Records<'a> {
    #[serde(borrow)]
    images: Vec<&'a RawValue>,
    #[serde(borrow)]
    annotations: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    categories: Vec<&'a RawValue>,
    #[serde(borrow)]
    info: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Image {
    id: Value,
    #[serde(alias = "filename")]
    file_name: Option<String>,
    #[serde(default)]
    width: Value,
    #[serde(default)]
    height: Value,
    #[serde(default)]
    foveate_draft: Value,
}

#[derive(Deserialize)]
struct Category {
    id: Value,
    name: Value,
    #[serde(default)]
    supercategory: Value,
}

#[derive(Deserialize)]
struct Annotation<'a> {
    image_id: Value,
    category_id: Value,
    #[serde(default)]
    bbox: Value,
    area: Option<Value>,
    #[serde(default)]
    iscrowd: Value,
    #[serde(borrow)]
    segmentation: Option<&'a RawValue>,
    /// CVAT stores a box's `rotation` here, in degrees.
    #[serde(default)]
    attributes: Value,
}

fn recognise(start: &str) -> usize {
    let is_coco = start.trim_start().starts_with('{')
        && (has_key(start, "images", "[") || has_key(start, "annotations", "["));
    if !is_coco || has_key(start, "shapes", "[") {
        return 0;
    }
    // The list of images may lie beyond the start.
    let is_whole = start.len() < 1 << 20;
    if is_whole { start.matches("\"file_name\"").count().max(1) } else { u32::MAX as usize }
}

fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    let split_of = |path: &Path| {
        let given_directory = || {
            std::path::absolute(&tree.root)
                .ok()?
                .file_name()?
                .to_str()
                .filter(|name| name.len() <= 10)
                .and_then(split_name)
        };
        split_name(&stem(path)).or_else(|| tree.split_of(path)).or_else(given_directory)
    };
    // The benchmark's files for captions and key points lie beside `instances_*.json`.
    let is_instances = |path: &Path| stem(path).starts_with("instances");
    let is_other_task = |path: &Path| {
        let is_rival = |other: &&Path| is_instances(other) && split_of(other) == split_of(path);
        stem(path).starts_with("image_info_") || !is_instances(path) && labels.iter().any(is_rival)
    };
    let rank = |path: &Path| (is_other_task(path), split_of(path).is_none());
    let best = labels.iter().map(|path| rank(path)).min();
    let (mut chosen, others): (Vec<&Path>, Vec<_>) = labels.iter().partition(|path| Some(rank(path)) == best);
    chosen.sort_by_key(|path| split_of(path) != Some("train"));

    let mut draft = Draft::default();
    draft.problems.extend(report_unlisted(&others, "not the boxes of a named split"));
    let mut by_split = BTreeMap::<_, Vec<_>>::new();
    for path in chosen {
        let entries = read_file(tree, path, split_of(path), &mut draft);
        by_split
            .entry(split_of(path))
            .or_default()
            .extend(draft.or_report(path, entries).into_iter().flatten());
    }
    for (split, mut entries) in by_split {
        sidecar::merge_repeats(&mut entries);
        entries.into_iter().for_each(|entry| draft.add(split, entry));
    }
    draft
}

fn read_file(tree: &Tree, path: &Path, split: Option<&'static str>, draft: &mut Draft) -> Result<Vec<Entry>> {
    let file = JsonFile::read(path, limits::COCO_BYTES)?;
    let records: Records = file.parse()?;
    let mut report = |list: &str, index: usize, raw: &RawValue, cause: String| {
        let message = format!("{list}[{index}]: {cause}");
        draft.problems.push(Problem::new(ProblemKind::BadLabel, path, Some(file.line_of(raw)), message));
    };

    let (mut categories, mut names) = (Vec::new(), HashMap::new());
    for (index, raw) in records.categories.iter().enumerate() {
        match json::record(raw)
            .and_then(|c: Category| Ok((json::key(&c.id)?, json::class_name(&c.name)?, c.supercategory)))
        {
            Ok((id, name, _)) if names.get(&id).is_some_and(|other| *other != name) => {
                report("categories", index, raw, format!("category id {} has two names", quoted(&id)));
            }
            Ok((id, name, parent)) => {
                names.insert(id.clone(), name.clone());
                categories.push((id, name, parent));
            }
            Err(cause) => report("categories", index, raw, cause),
        }
    }

    let images: Vec<_> = records.images.par_iter().map(|raw| parse_image(tree, path, split, raw)).collect();
    let is_label_studio = records.info.is_some_and(|info| info.get().contains("Label Studio"));
    let (mut entries, mut index_of) = (Vec::new(), HashMap::new());
    for (index, (raw, image)) in records.images.iter().zip(images).enumerate() {
        match image {
            Ok(entry) if index_of.contains_key(&entry.sample.id) => {
                report("images", index, raw, format!("image id {} is repeated", quoted(&entry.sample.id)));
            }
            Ok(mut entry) => {
                (entry.line, entry.is_upright) = (Some(file.line_of(raw)), is_label_studio);
                index_of.insert(entry.sample.id.clone(), entries.len());
                entries.push(entry);
            }
            Err(cause) => report("images", index, raw, cause),
        }
    }

    // Every box of a faulty image or category would be an error of its own.
    if entries.len() < records.images.len() || categories.len() < records.categories.len() {
        return Ok(entries);
    }
    let mut used = HashSet::new();
    for (index, raw) in records.annotations.iter().flatten().enumerate() {
        let outcome = parse_annotation(raw).and_then(|(image, category, object)| {
            let entry =
                index_of.get(&image).ok_or_else(|| format!("no image has the id {}", quoted(&image)))?;
            let name = names
                .get(&category)
                .ok_or_else(|| format!("no category has the id {}", quoted(&category)))?;
            entries[*entry].push(name, Object { line: Some(file.line_of(raw)), ..object });
            used.insert(category);
            Ok(())
        });
        outcome.unwrap_or_else(|cause| report("annotations", index, raw, cause));
    }
    declare(categories, &used, split, draft);
    Ok(entries)
}

/// Adds a file's categories, as id, name and supercategory, to the classes in the order of their ids.
fn declare(
    mut categories: Vec<(String, String, Value)>,
    used: &HashSet<String>,
    split: Option<&'static str>,
    draft: &mut Draft,
) {
    // Roboflow adds a parent of all the classes, which is not one itself.
    let is_parent = |(id, name, parent): &(String, String, Value)| {
        let is_child = |other: &(String, String, Value)| other.0 != *id && other.2 == **name;
        id == "0" && !used.contains(id) && parent != name.as_str() && categories.iter().any(is_child)
    };
    if let Some(parent) = categories.iter().position(is_parent) {
        categories.remove(parent);
    }
    categories.sort_by_key(|(id, ..)| id.parse::<i64>().ok());
    for (id, name, _) in categories {
        if let Ok(id) = id.parse() {
            draft
                .category_ids
                .entry(split.unwrap_or("all"))
                .or_default()
                .entry(id)
                .or_insert_with(|| name.clone());
        }
        draft.classes.push(name);
    }
}

fn parse_image(tree: &Tree, path: &Path, split: Option<&str>, raw: &RawValue) -> Result<Entry, String> {
    let image: Image = json::record(raw)?;
    let mut entry = Entry::new(json::key(&image.id)?, Some(path));
    entry.sample.id_is_quoted = image.id.is_string();
    entry.sample.is_draft = image.foveate_draft == true;
    (entry.sample.width, entry.sample.height) = (json::side(&image.width)?, json::side(&image.height)?);
    let name = image.file_name.unwrap_or_else(|| entry.sample.id.clone());
    entry.sample.picture = ImageSource::Missing(portable_path(&name));
    entry.find_image(tree, path, &name, split);
    Ok(entry)
}

/// The image id, the category id and the object.
fn parse_annotation(raw: &RawValue) -> Result<(String, String, Object), String> {
    let annotation: Annotation = json::record(raw)?;
    let bounds = match &annotation.bbox {
        Value::Array(values) if !values.is_empty() => {
            let degrees = json::number(&annotation.attributes["rotation"]).unwrap_or(0.0);
            json::corner_and_size(values)?.enclose_rotated(degrees.to_radians())
        }
        Value::Array(_) | Value::Null => enclose_segmentation(annotation.segmentation)?,
        other => {
            return Err(format!(
                "bbox is {}; expected an array [x, y, width, height]",
                quoted(&other.to_string())
            ));
        }
    };
    let crowd = match annotation.iscrowd {
        Value::Null => false,
        Value::Bool(flag) => flag,
        other => json::number(&other)? != 0.0,
    };
    let area = annotation.area.as_ref().map(json::number).transpose()?;
    let object = Object { crowd, area, ..Object::new(0, bounds) };
    Ok((json::key(&annotation.image_id)?, json::key(&annotation.category_id)?, object))
}

fn enclose_segmentation(segmentation: Option<&RawValue>) -> Result<BoundingBox<f64>, String> {
    const ABSENT: &str = "neither a bbox nor a segmentation";
    let raw = segmentation.ok_or(ABSENT)?;
    let add_context = |cause| format!("no bbox, and an invalid segmentation: {cause}");
    if raw.get().starts_with('{') {
        return json::record::<RunLengthMask>(raw).map_err(add_context)?.compute_bounds();
    }
    let polygons: Vec<Vec<f64>> = json::record(raw).map_err(add_context)?;
    let points = polygons.iter().flat_map(|polygon| polygon.as_chunks().0).map(|&[x, y]| (x, y));
    Ok(BoundingBox::around(points).ok_or(ABSENT)?)
}

fn write(export: &mut Export) -> Result<()> {
    export.note_lost_attributes(&[
        Attribute::Difficult,
        Attribute::Visibility,
        Attribute::Pose,
        Attribute::Regions,
    ]);
    export.each(|item| export.copy_image(item, "images"))?;
    for ((split, items), source) in export.splits().zip(&export.data.splits) {
        let category_ids = source.category_id_of_each(export.classes);
        let categories =
            export.classes.iter().zip(&category_ids).map(|(name, id)| json!({"id": id, "name": name}));
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for (Item { sample, file_name, .. }, id) in items.into_iter().zip(source.coco_image_ids()) {
            let mut image =
                json!({"id": id, "file_name": file_name, "width": sample.width, "height": sample.height});
            if pseudo_labels::needs_flag(sample) {
                image[pseudo_labels::FLAG] = true.into();
            }
            images.push(image.to_string());
            for object in &sample.objects {
                let record = json!({
                    "id": annotations.len() + 1,
                    "image_id": id,
                    "category_id": category_ids[object.class],
                    "bbox": object.bounds.to_corner_and_size().map(decimal),
                    "area": object.area.unwrap_or_else(|| decimal(object.bounds.area())),
                    "iscrowd": u8::from(object.crowd),
                });
                annotations.push(record.to_string());
            }
        }
        let categories: Vec<_> = categories.map(|category| category.to_string()).collect();
        let [categories, images, annotations] =
            [categories, images, annotations].map(|records| records.join(",\n"));
        let contents = format!(
            "{{\"info\": {{}}, \"licenses\": [],\n\"categories\": [\n{categories}\n],\n\
             \"images\": [\n{images}\n],\n\"annotations\": [\n{annotations}\n]}}\n"
        );
        export.write(format!("annotations/instances_{split}.json"), contents)?;
    }
    Ok(())
}

impl Split {
    /// The COCO category id of each class: the set's own, or else the next that is free, from 1.
    pub fn category_id_of_each(&self, classes: &[String]) -> Vec<i64> {
        let own: HashMap<_, _> = self.category_ids.iter().rev().map(|(&id, name)| (name, id)).collect();
        let mut free = (1..).filter(|id| !self.category_ids.contains_key(id));
        classes.iter().filter_map(|name| own.get(name).copied().or_else(|| free.next())).collect()
    }

    /// The COCO image id of each sample: its own if the set is COCO or every stem is a different number,
    /// and else its position in the split, from 1.
    pub fn coco_image_ids(&self) -> Vec<Value> {
        let own = |sample: &Sample| match sample.id.parse::<i64>() {
            Ok(number) if !sample.id_is_quoted => Some(Value::from(number)),
            _ => (!self.category_ids.is_empty()).then(|| sample.id.as_str().into()),
        };
        let ids: Option<Vec<_>> = self.samples.iter().map(own).collect();
        ids.filter(|ids| ids.iter().collect::<HashSet<_>>().len() == ids.len())
            .unwrap_or_else(|| (1..=self.samples.len()).map(Value::from).collect())
    }
}
