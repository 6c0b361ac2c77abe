//! PASCAL VOC. Its corners count from 1 and include the last pixel.

use std::path::Path;

use super::codec::Codec;
use super::draft::Draft;
use super::entry::Entry;
use super::export::{Attribute, Export, Item, decimal};
use super::tree::Tree;
use super::xml::{Element, escape};
use super::{pseudo_labels, sidecar};
use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::problem::ProblemKind;
use crate::sample::Object;
use crate::text::{self, quoted};

const BENCHMARK_CLASSES: [&str; 20] = [
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
];

pub(super) const CODEC: Codec = Codec { extension: "xml", recognise, read, write };

fn recognise(start: &str) -> usize {
    let start = start.to_ascii_lowercase();
    ["<annotation>", "<annotation ", "<annotation/", "<bndbox>", "<robndbox>"]
        .iter()
        .any(|tag| start.contains(tag))
        .into()
}

fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    let mut draft = sidecar::read(tree, labels, |path, entry| parse(tree, path, entry));
    // Many sets borrow VOC2007's directory name or XML boilerplate, but not its classes too.
    let mut names = draft.entries.iter().flat_map(|entry| &entry.names);
    draft.is_voc2007 = names.all(|name| BENCHMARK_CLASSES.contains(&name.as_str()))
        && [labels.first(), labels.last()].into_iter().flatten().all(|label| claims_voc2007(label));
    draft
}

fn claims_voc2007(label: &Path) -> bool {
    let says_so = Element::read(label).is_ok_and(|root| root.text_of("folder") == Some("VOC2007"));
    says_so
        || std::path::absolute(label).is_ok_and(|path| path.iter().any(|directory| directory == "VOC2007"))
}

fn parse(tree: &Tree, path: &Path, entry: &mut Entry) -> Result<()> {
    let root = Element::read(path)?;
    let objects = find_nested(&root, "object", &["part"]);
    if !root.name.eq_ignore_ascii_case("annotation") && objects.is_empty() {
        return Err(Error::at(path, root.line, format!("not a VOC file: its root is <{}>", root.name)));
    }
    if let Some(name) = root.text_of("filename") {
        entry.find_image(tree, path, name, None);
    }
    if let Some(size) = root.child("size") {
        entry.line = Some(size.line);
        let side = |name| {
            size.text_of(name).map_or(Ok(0.0), text::number).map_err(|e| Error::at(path, size.line, e))
        };
        (entry.sample.width, entry.sample.height) = (side("width")? as u32, side("height")? as u32);
    }
    entry.is_upright = root.child("owner").and_then(|owner| owner.text_of("name")) == Some("Label Studio");
    entry.sample.is_draft = root.child(pseudo_labels::FLAG).is_some();
    for element in objects {
        if let Err(cause) = add_object(entry, element) {
            entry.report(ProblemKind::BadLabel, Some(element.line), cause);
        }
    }
    Ok(())
}

/// The elements called `name` at any depth under `parent`, in order, except within those called `excluded`.
fn find_nested<'a>(parent: &'a Element, name: &str, excluded: &[&str]) -> Vec<&'a Element> {
    let mut found = Vec::new();
    for child in &parent.children {
        found.extend(child.name.eq_ignore_ascii_case(name).then_some(child));
        if !excluded.iter().any(|excluded| child.name.eq_ignore_ascii_case(excluded)) {
            found.extend(find_nested(child, name, excluded));
        }
    }
    found
}

/// Adds an object for each box of `element`.
fn add_object(entry: &mut Entry, element: &Element) -> Result<(), String> {
    let names: Vec<_> = element.all("name").map(Element::text).filter(|name| !name.is_empty()).collect();
    let first_name = *names.first().ok_or("the object has no <name>")?;
    let boxes = parse_boxes(element)?;
    let object = Object {
        difficult: flag(element, "difficult")?,
        // These two change no VOC score, so a tool's own wording of them is no reason to stop.
        truncated: u8::from(flag(element, "truncated").unwrap_or(false)).into(),
        occluded: flag(element, "occluded").unwrap_or(false).into(),
        line: Some(element.line),
        ..Object::default()
    };
    for (index, &bounds) in boxes.iter().enumerate() {
        let name = if names.len() == boxes.len() { names[index] } else { first_name };
        entry.push(name, Object { bounds, ..object.clone() });
    }
    Ok(())
}

/// The object's `<bndbox>` elements, or else its `<robndbox>` elements as roLabelImg writes them.
fn parse_boxes(object: &Element) -> Result<Vec<BoundingBox<f64>>, String> {
    let find_boxes = |name| find_nested(object, name, &["part", "parts", "object"]);
    // CVAT stores the angle as an attribute, in degrees.
    let mut attributes = object.all("attributes").flat_map(|attributes| attributes.all("attribute"));
    let rotation = attributes.find(|attribute| attribute.text_of("name") == Some("rotation"));
    let degrees = rotation.and_then(|rotation| text::number(rotation.text_of("value")?).ok()).unwrap_or(0.0);
    let parse_corners = |element| {
        let [xmin, ymin, xmax, ymax] = parse_numbers(element, ["xmin", "ymin", "xmax", "ymax"])?;
        let inclusive = BoundingBox::new(xmin, ymin, xmax, ymax).ordered();
        let bounds = BoundingBox { x1: inclusive.x1 - 1.0, y1: inclusive.y1 - 1.0, ..inclusive };
        Ok(bounds.enclose_rotated(degrees.to_radians()))
    };
    let parse_rotated = |element| {
        let [x, y, width, height, radians] = parse_numbers(element, ["cx", "cy", "w", "h", "angle"])?;
        Ok(BoundingBox::from_centre(x, y, width, height).enclose_rotated(radians))
    };
    // An object's own boxes outrank those in its other children, such as a visible part's.
    let direct: Vec<_> = object.all("bndbox").collect();
    match (if direct.is_empty() { find_boxes("bndbox") } else { direct }, find_boxes("robndbox")) {
        (level, _) if !level.is_empty() => level.into_iter().map(parse_corners).collect(),
        (_, rotated) if !rotated.is_empty() => rotated.into_iter().map(parse_rotated).collect(),
        _ => Err("the object has no <bndbox>".into()),
    }
}

fn parse_numbers<const N: usize>(element: &Element, names: [&str; N]) -> Result<[f64; N], String> {
    let mut numbers = [0.0; N];
    for (number, name) in numbers.iter_mut().zip(names) {
        let value = element.text_of(name).ok_or_else(|| format!("the box has no <{name}>"))?;
        *number = text::number(value).map_err(|cause| format!("<{name}>: {cause}"))?;
    }
    Ok(numbers)
}

fn flag(element: &Element, name: &str) -> Result<bool, String> {
    match element.text_of(name).map(str::to_ascii_lowercase).as_deref() {
        None | Some("false" | "no" | "unspecified" | "none") => Ok(false),
        Some("true" | "yes") => Ok(true),
        Some(other) => match text::number(other) {
            Ok(value) => Ok(value != 0.0),
            Err(_) => Err(format!("<{name}> is {}, not 0 or 1", quoted(other))),
        },
    }
}

fn write(export: &mut Export) -> Result<()> {
    export.note_lost_attributes(&[
        Attribute::Area,
        Attribute::Pose,
        Attribute::Degrees,
        Attribute::Regions,
        Attribute::UnusedClasses,
    ]);
    export.note_objects("crowd boxes are marked difficult", |object| object.crowd);
    export.note_objects("boxes under a pixel wide or high are widened to one", |object| {
        object.bounds.width().min(object.bounds.height()) < 1.0 - 1e-6
    });
    export.note_names("lose control codes and the spaces around them", |name| {
        super::xml::holdable(name).trim().into()
    });
    export.each(|item| {
        export.copy_image(item, "JPEGImages")?;
        export.write(format!("Annotations/{}.xml", item.stem), annotation(item, export.classes))
    })?;
    export.write_lists("ImageSets/Main")
}

fn annotation(item: &Item, classes: &[String]) -> String {
    let (file, width, height) = (escape(&item.file_name), item.sample.width, item.sample.height);
    let mut xml = format!(
        "<annotation>\n  <filename>{file}</filename>\n  \
         <size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n"
    );
    if pseudo_labels::needs_flag(item.sample) {
        xml += &format!("  <{0}>1</{0}>\n", pseudo_labels::FLAG);
    }
    for object in &item.sample.objects {
        let BoundingBox { x1, y1, x2, y2 } = object.bounds;
        let [xmin, ymin, xmax, ymax] = [x1 + 1.0, y1 + 1.0, x2.max(x1 + 1.0), y2.max(y1 + 1.0)].map(decimal);
        let flags = [object.truncated > 0.0, object.occluded > 0, object.difficult || object.crowd];
        let (name, [truncated, occluded, difficult]) = (escape(&classes[object.class]), flags.map(u8::from));
        xml += &format!(
            "  <object>\n    <name>{name}</name>\n    <truncated>{truncated}</truncated>\n    \
             <occluded>{occluded}</occluded>\n    <difficult>{difficult}</difficult>\n    \
             <bndbox><xmin>{xmin}</xmin><ymin>{ymin}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox>\n  \
             </object>\n"
        );
    }
    xml + "</annotation>\n"
}
