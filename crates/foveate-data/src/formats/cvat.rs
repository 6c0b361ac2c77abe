//! CVAT's `annotations.xml`, for images and for video.

use std::collections::BTreeMap;
use std::path::Path;

use super::codec::Codec;
use super::cvat_frames::{add_empty_frames, descendants, pair_by_order};
use super::draft::Draft;
use super::entry::Entry;
use super::export::{Attribute, Export, decimal};
use super::tree::{Tree, portable_path};
use super::xml::{self, Element, escape};
use super::{pseudo_labels, sidecar};
use crate::boxes::BoundingBox;
use crate::dataset::split_name;
use crate::error::{Error, Result};
use crate::files::stem;
use crate::problem::ProblemKind;
use crate::sample::{ImageSource, Object};
use crate::text::{self, quoted};

pub(super) const CODEC: Codec = Codec { extension: "xml", recognise, read, write };

type BySplit = BTreeMap<Option<&'static str>, Vec<Entry>>;

fn recognise(start: &str) -> usize {
    if start.contains("<annotations") {
        (start.matches("<image ").count() + start.matches(" frame=").count()).max(1)
    } else {
        0
    }
}

fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    let (mut draft, mut by_split) = (Draft::default(), BySplit::new());
    for path in labels {
        let classes = read_file(tree, path, &mut by_split);
        let classes = draft.or_report(path, classes);
        draft.classes.extend(classes.into_iter().flatten());
    }
    for (split, mut entries) in by_split {
        sidecar::merge_repeats(&mut entries);
        entries.into_iter().for_each(|entry| draft.add(split, entry));
    }
    draft
}

/// Adds the file's images to `by_split`, and returns the classes that it declares.
fn read_file(tree: &Tree, path: &Path, by_split: &mut BySplit) -> Result<Vec<String>> {
    let root = Element::read(path)?;
    let split_of = |element: &Element| {
        element
            .attribute("subset")
            .and_then(split_name)
            .or_else(|| split_name(&stem(path)))
            .or_else(|| tree.split_of(path))
    };
    let new_entry = |name: &str, split, line| {
        let mut entry = Entry::new(stem(&portable_path(name)), Some(path));
        (entry.sample.picture, entry.line) = (ImageSource::Missing(portable_path(name)), Some(line));
        entry.find_image(tree, path, name, split);
        entry
    };
    for image in root.all("image") {
        let at_line = |cause| Error::at(path, image.line, cause);
        let name = image.attribute("name").ok_or_else(|| at_line("the <image> has no name".into()))?;
        let mut entry = new_entry(name, split_of(image), image.line);
        let side = |name| image.attribute(name).map_or(Ok(0.0), text::number).map_err(at_line);
        (entry.sample.width, entry.sample.height) = (side("width")? as u32, side("height")? as u32);
        entry.sample.is_draft = image.attribute(pseudo_labels::FLAG).is_some();
        image.children.iter().for_each(|shape| add_shape(&mut entry, shape, shape.attribute("label")));
        by_split.entry(split_of(image)).or_default().push(entry);
    }

    let mut frames = BTreeMap::new();
    for track in root.all("track") {
        for shape in track.children.iter().filter(|shape| shape.attribute("frame").is_some()) {
            let frame = number(shape, "frame").map_err(|cause| Error::at(path, shape.line, cause))? as u64;
            let new_frame = || new_entry(&format!("frame_{frame:06}"), split_of(track), shape.line);
            if shape.attribute("outside") != Some("1") {
                let entry = frames.entry((split_of(track), frame)).or_insert_with(new_frame);
                add_shape(entry, shape, track.attribute("label"));
            }
        }
    }
    if let Some(track) = root.child("track") {
        add_empty_frames(tree, path, split_of(track), &mut frames);
        pair_by_order(tree, path, &root, &mut frames);
    }
    let stated = descendants(&root, "original_size")
        .into_iter()
        .next()
        .filter(|_| descendants(&root, "task").len() <= 1);
    let side = |name| stated.and_then(|size| size.text_of(name)?.parse().ok()).unwrap_or(0);
    for ((split, _), mut entry) in frames {
        (entry.sample.width, entry.sample.height) = (side("width"), side("height"));
        by_split.entry(split).or_default().push(entry);
    }

    let labels = descendants(&root, "label").into_iter();
    let has_area =
        |label: &&Element| !matches!(label.text_of("type"), Some("tag" | "points" | "polyline" | "skeleton"));
    Ok(labels.filter(has_area).filter_map(|label| label.text_of("name")).map(str::to_owned).collect())
}

fn add_shape(entry: &mut Entry, shape: &Element, label: Option<&str>) {
    let line = Some(shape.line);
    let is_set = |name: &str| {
        let mut attributes =
            shape.all("attribute").filter(|attribute| attribute.attribute("name") == Some(name));
        attributes.any(|attribute| matches!(attribute.text(), "true" | "True" | "1"))
    };
    match (label.map(str::trim).filter(|label| !label.is_empty()), outline(shape)) {
        (Some(label), Ok(Some(bounds))) => {
            let (difficult, crowd, occluded) =
                (is_set("difficult"), is_set("crowd"), shape.attribute("occluded") == Some("1"));
            entry.push(
                label,
                Object { difficult, crowd, occluded: occluded.into(), line, ..Object::new(0, bounds) },
            );
        }
        (label, Ok(None)) => {
            let message = format!(
                "the {} {} has no area, and is left out",
                shape.name,
                quoted(label.unwrap_or_default())
            );
            entry.report(ProblemKind::Skipped, line, message);
        }
        (None, Ok(_)) => {
            entry.report(ProblemKind::BadLabel, line, format!("the <{}> has no label", shape.name))
        }
        (_, Err(cause)) => entry.report(ProblemKind::BadLabel, line, cause),
    }
}

/// The box around a shape; `None` for the kinds that have no area.
fn outline(shape: &Element) -> Result<Option<BoundingBox<f64>>, String> {
    let get = |name: &str| number(shape, name);
    let radians = shape.attribute("rotation").map_or(Ok(0.0), text::number)?.to_radians();
    Ok(match shape.name.as_str() {
        "box" => {
            let level = BoundingBox::new(get("xtl")?, get("ytl")?, get("xbr")?, get("ybr")?).ordered();
            Some(level.enclose_rotated(radians))
        }
        "ellipse" => {
            let (rx, ry, (sin, cos)) = (get("rx")?, get("ry")?, radians.sin_cos());
            let (width, height) = (2.0 * (rx * cos).hypot(ry * sin), 2.0 * (rx * sin).hypot(ry * cos));
            Some(BoundingBox::from_centre(get("cx")?, get("cy")?, width, height))
        }
        "mask" => Some(BoundingBox::from_corner(get("left")?, get("top")?, get("width")?, get("height")?)),
        "polygon" => {
            let written = shape.attribute("points").ok_or("the <polygon> has no points")?;
            let points = written.split(';').filter(|point| !point.trim().is_empty()).map(|point| match point
                .split(',')
                .collect::<Vec<_>>()[..]
            {
                [x, y] => Ok((text::number(x)?, text::number(y)?)),
                _ => Err(format!("{} is not a point", quoted(point))),
            });
            BoundingBox::around(points.collect::<Result<Vec<_>, _>>()?)
        }
        "cuboid" => {
            let corners = ["tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2"];
            let points =
                corners.iter().map(|corner| Ok((get(&format!("x{corner}"))?, get(&format!("y{corner}"))?)));
            BoundingBox::around(points.collect::<Result<Vec<_>, String>>()?)
        }
        _ => None,
    })
}

fn number(shape: &Element, name: &str) -> Result<f64, String> {
    let written = shape.attribute(name).ok_or_else(|| format!("the <{}> has no {name}", shape.name))?;
    text::number(written).map_err(|cause| format!("{name}: {cause}"))
}

fn write(export: &mut Export) -> Result<()> {
    export.note_lost_attributes(&[
        Attribute::Truncation,
        Attribute::Area,
        Attribute::Pose,
        Attribute::Regions,
    ]);
    export.note_names("lose control codes and the spaces around them", |name| {
        xml::holdable(name).trim().into()
    });
    export.each(|item| export.copy_image(item, "images"))?;
    let mut xml =
        String::from("<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<annotations>\n  <version>1.1</version>\n");
    xml += "  <meta><project><labels>\n";
    for name in export.classes {
        xml += &format!("    <label><name>{}</name><type>any</type></label>\n", escape(name));
    }
    xml += "  </labels></project></meta>\n";
    let images = export.splits().flat_map(|(split, items)| items.into_iter().map(move |item| (split, item)));
    for (id, (split, item)) in images.enumerate() {
        let (name, width, height) = (escape(&item.file_name), item.sample.width, item.sample.height);
        let subset = if split == "all" { "default" } else { split };
        let flag = if pseudo_labels::needs_flag(item.sample) {
            format!(" {}=\"1\"", pseudo_labels::FLAG)
        } else {
            String::new()
        };
        xml += &format!(
            "  <image id=\"{id}\" name=\"{name}\" subset=\"{subset}\" width=\"{width}\" height=\"{height}\"{flag}>\n"
        );
        xml.extend(item.sample.objects.iter().map(|object| box_element(object, export.classes)));
        xml += "  </image>\n";
    }
    xml += "</annotations>\n";
    if xml.len() as u64 > crate::limits::LABEL_BYTES {
        export.notes.push("annotations.xml is larger than Foveate reads back; COCO holds larger sets".into());
    }
    export.write("annotations.xml", xml)
}

fn box_element(object: &Object, classes: &[String]) -> String {
    let [xtl, ytl, xbr, ybr] = object.bounds.to_array().map(decimal);
    let (label, occluded) = (escape(&classes[object.class]), u8::from(object.occluded > 0));
    let flags =
        [("difficult", object.difficult), ("crowd", object.crowd)].into_iter().filter(|&(_, is_set)| is_set);
    let flags: String =
        flags.map(|(name, _)| format!("<attribute name=\"{name}\">true</attribute>")).collect();
    format!(
        "    <box label=\"{label}\" occluded=\"{occluded}\" xtl=\"{xtl}\" ytl=\"{ytl}\" xbr=\"{xbr}\" ybr=\"{ybr}\">{flags}</box>\n"
    )
}
