//! LabelMe's JSON files, which may hold their image.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::codec::Codec;
use super::draft::Draft;
use super::entry::Entry;
use super::export::{Attribute, Export, Item, decimal};
use super::tree::Tree;
use super::{pseudo_labels, sidecar};
use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::json::{self, JsonFile, has_key};
use crate::labelme_file::Labels;
use crate::limits;
use crate::problem::ProblemKind;
use crate::sample::{ImageSource, Object, Region};
use crate::text::quoted;

pub(super) const CODEC: Codec = Codec { extension: "json", recognise, read, write };

/// LabelMe's reserved labels, for areas that are neither object nor background and for background.
const IGNORE_LABEL: &str = "__ignore__";
const BACKGROUND_LABEL: &str = "_background_";

/// The object index of each pair of label and `group_id`.
type Groups = HashMap<(String, String), usize>;

#[derive(Deserialize)]
struct Shape {
    label: Value,
    points: Vec<[Value; 2]>,
    shape_type: Option<String>,
    /// Shapes with the same label and group id are pieces of one object.
    #[serde(default)]
    group_id: Value,
    #[serde(default)]
    flags: Value,
    /// X-AnyLabeling's field for the flag.
    #[serde(default)]
    difficult: Value,
}

fn recognise(start: &str) -> usize {
    (has_key(start, "shapes", "[") || has_key(start, "imageData", "")).into()
}

fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    sidecar::read(tree, labels, |path, entry| parse(tree, path, entry))
}

fn parse(tree: &Tree, path: &Path, entry: &mut Entry) -> Result<()> {
    let file = JsonFile::read(path, limits::LABEL_BYTES)?;
    let labels: Labels = file.parse()?;
    if let Some(name) = &labels.image_path {
        entry.find_image(tree, path, name, None);
    }
    if !entry.sample.has_image() && labels.image_data.is_some_and(|data| data.get() != "\"\"") {
        entry.sample.picture = ImageSource::Embedded(path.to_owned());
    }
    let side =
        |value| json::side(value).map_err(|cause| Error::file(path, format!("the image's size: {cause}")));
    (entry.sample.width, entry.sample.height) = (side(&labels.image_width)?, side(&labels.image_height)?);
    entry.sample.is_draft = labels.draft_flag == true;
    let mut groups = Groups::new();
    for (index, raw) in labels.shapes.into_iter().enumerate() {
        let line = Some(file.line_of(raw));
        if let Err(cause) = json::record(raw).and_then(|shape| add_shape(entry, &mut groups, &shape, line)) {
            entry.report(ProblemKind::BadLabel, line, format!("shapes[{index}]: {cause}"));
        }
    }
    Ok(())
}

fn add_shape(
    entry: &mut Entry,
    groups: &mut Groups,
    shape: &Shape,
    line: Option<usize>,
) -> Result<(), String> {
    let name = json::class_name(&shape.label)?;
    let points = shape.points.iter().map(|[x, y]| Ok((json::number(x)?, json::number(y)?)));
    let points = points.collect::<Result<Vec<_>, String>>()?;
    let bounds = match (shape.shape_type.as_deref().unwrap_or("polygon"), &points[..]) {
        (kind @ ("point" | "points" | "line" | "linestrip"), _) => {
            entry.report(
                ProblemKind::Skipped,
                line,
                format!("the {kind} {} has no area, and is left out", quoted(&name)),
            );
            return Ok(());
        }
        ("circle", &[(x, y), (rim_x, rim_y)]) => {
            let diameter = 2.0 * (rim_x - x).hypot(rim_y - y);
            BoundingBox::from_centre(x, y, diameter, diameter)
        }
        _ => BoundingBox::around(points).ok_or("the shape has no points")?,
    };
    let (difficult, crowd) =
        (shape.flags["difficult"] == true || shape.difficult == true, shape.flags["crowd"] == true);
    if name == IGNORE_LABEL {
        entry.sample.regions.push(Region { name: Region::DONT_CARE.into(), bounds });
    } else if name != BACKGROUND_LABEL {
        let next_index = entry.sample.objects.len();
        let group_id = json::key(&shape.group_id).ok().filter(|id| !id.is_empty());
        let index = group_id.map_or(next_index, |id| *groups.entry((name.clone(), id)).or_insert(next_index));
        match entry.sample.objects.get_mut(index) {
            Some(object) => {
                object.bounds = object.bounds.enclose(&bounds);
                object.difficult |= difficult;
                object.crowd |= crowd;
            }
            None => entry.push(name, Object { difficult, crowd, line, ..Object::new(0, bounds) }),
        }
    }
    Ok(())
}

fn write(export: &mut Export) -> Result<()> {
    export.note_lost_attributes(&[
        Attribute::Visibility,
        Attribute::Area,
        Attribute::Pose,
        Attribute::UnusedClasses,
    ]);
    export.each(|item| {
        export.copy_image(item, item.primary_split)?;
        export.write(
            format!("{}/{}.json", item.primary_split, item.stem),
            format!("{:#}\n", labels(item, export.classes)),
        )
    })?;
    // Directories alone cannot say that splits overlap.
    let overlap = export.splits().any(|(split, items)| items.iter().any(|item| item.primary_split != split));
    if overlap { export.write_lists(".") } else { Ok(()) }
}

fn labels(item: &Item, classes: &[String]) -> Value {
    let shape = |label: &str, object: &Object| {
        let [x1, y1, x2, y2] = object.bounds.to_array().map(decimal);
        let flags = [("difficult", object.difficult), ("crowd", object.crowd)];
        json!({
            "label": label,
            "points": [[x1, y1], [x2, y2]],
            "group_id": null,
            "shape_type": "rectangle",
            "flags": flags.into_iter().filter(|&(_, is_set)| is_set).collect::<Value>(),
        })
    };
    let objects = item.sample.objects.iter().map(|object| shape(&classes[object.class], object));
    let regions = item.sample.regions.iter().filter(|region| region.is_dont_care());
    let regions = regions.map(|region| shape(IGNORE_LABEL, &Object::new(0, region.bounds)));
    let mut labels = json!({
        "version": "5.0.0",
        "flags": {},
        "shapes": objects.chain(regions).collect::<Value>(),
        "imagePath": item.file_name,
        "imageData": null,
        "imageWidth": item.sample.width,
        "imageHeight": item.sample.height,
    });
    if pseudo_labels::needs_flag(item.sample) {
        labels[pseudo_labels::FLAG] = true.into();
    }
    labels
}
