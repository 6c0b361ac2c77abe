//! KITTI's object labels, whose boxes are already continuous and zero-based.

use std::collections::HashMap;
use std::path::Path;

use super::codec::Codec;
use super::draft::Draft;
use super::entry::Entry;
use super::export::{Attribute, Export, decimal};
use super::flag_lists::write_flag_lists;
use super::sidecar;
use super::split_lists::split_lists;
use super::tree::{Tree, holds_labels};
use crate::boxes::BoundingBox;
use crate::error::Result;
use crate::files::parent_directory;
use crate::problem::ProblemKind;
use crate::sample::{Object, Region, Sample};
use crate::text::{self, read_start};

pub(super) const CODEC: Codec = Codec { extension: "txt", recognise, read, write };

pub(super) const LABEL_DIRECTORY: &str = "label_2";

/// What the format writes for an object that has no third dimension.
const NO_POSE: [f64; 8] = [-10.0, -1.0, -1.0, -1.0, -1000.0, -1000.0, -1000.0, -10.0];

/// One line of a KITTI label or result file.
#[derive(Clone, Debug, PartialEq)]
pub struct KittiLine<'a> {
    /// The object's type.
    pub name: &'a str,
    /// The other fields; its `class` means nothing.
    pub object: Object,
    /// The sixteenth field, which result files have.
    pub score: Option<f64>,
}

impl<'a> KittiLine<'a> {
    /// Parses a line. The error is the cause alone.
    pub fn parse(line: &'a str) -> Result<Self, String> {
        let fields = text::fields(line);
        if !(15..=16).contains(&fields.len()) {
            return Err(format!("{} fields, where KITTI has 15 (16 with a score)", fields.len()));
        }
        let values = fields[1..].iter().map(|field| text::number(field)).collect::<Result<Vec<_>, _>>()?;
        let pose = std::array::from_fn(|index| if index == 0 { values[2] } else { values[6 + index] });
        let object = Object {
            truncated: values[0],
            occluded: values[1] as i8,
            bounds: BoundingBox::new(values[3], values[4], values[5], values[6]),
            pose: (pose != NO_POSE).then(|| Box::new(pose)),
            ..Object::default()
        };
        Ok(Self { name: fields[0], object, score: values.get(14).copied() })
    }

    /// A class name as one field.
    pub fn field(name: &str) -> String {
        name.replace(|c: char| c.is_whitespace() || c.is_control() || matches!(c, ',' | ';'), "_")
    }
}

impl std::fmt::Display for KittiLine<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let object = &self.object;
        let [alpha, rest @ ..] = object.pose.as_deref().copied().unwrap_or(NO_POSE);
        let values =
            [object.truncated, object.occluded.into(), alpha].into_iter().chain(object.bounds.to_array());
        f.write_str(&Self::field(self.name))?;
        values.chain(rest).map(decimal).chain(self.score).try_for_each(|value| write!(f, " {value}"))
    }
}

fn recognise(start: &str) -> usize {
    let is_label = |(_, line): (usize, &str)| {
        let fields = text::fields(line);
        // A YOLO polygon can have fifteen fields too, but all are fractions.
        let is_pixels = |field: &&str| text::number(field).is_ok_and(|value| value.abs() > 2.0);
        (15..=16).contains(&fields.len())
            && !fields[0].ends_with(':')
            && (text::number(fields[0]).is_err() || fields[2].len() <= 2 && fields[1..].iter().any(is_pixels))
    };
    text::lines(start).take(3).any(is_label).into()
}

fn read(tree: &Tree, labels: &[&Path]) -> Draft {
    let labels = without_results(tree, labels);
    let mut draft = sidecar::read(tree, &labels, parse);
    unify_case(&mut draft.entries);
    // The benchmark's `training` directory is all that has labels, and not a split.
    let in_training =
        |label: &&Path| tree.directories(label).iter().any(|directory| *directory == "training");
    if draft.splits.len() == 1 && split_lists(tree).is_empty() && labels.iter().all(in_training) {
        draft.splits = draft.splits.into_values().map(|members| ("all", members)).collect();
    }
    draft
}

/// A detector's results lie in the same form beside the labels, often.
fn without_results<'a>(tree: &Tree, labels: &[&'a Path]) -> Vec<&'a Path> {
    let mut has_scores = HashMap::new();
    for &label in labels {
        if !has_scores.contains_key(parent_directory(label))
            && let Some((_, line)) = text::lines(&read_start(label).unwrap_or_default()).next()
        {
            has_scores.insert(parent_directory(label), text::fields(line).len() == 16);
        }
    }
    let rank = |label: &Path| {
        has_scores.get(parent_directory(label)) == Some(&true)
            && !tree.directories(label).into_iter().any(holds_labels)
    };
    let best = labels.iter().map(|label| rank(label)).min();
    labels.iter().copied().filter(|label| Some(rank(label)) == best).collect()
}

fn parse(path: &Path, entry: &mut Entry) -> Result<()> {
    entry.read_lines(path, |entry, number, line| {
        let KittiLine { name, object, .. } = KittiLine::parse(line)?;
        if name.eq_ignore_ascii_case(Region::DONT_CARE) {
            entry.sample.regions.push(Region { name: name.into(), bounds: object.bounds.ordered() });
        } else {
            entry.push(name, Object { line: Some(number), ..object });
        }
        Ok(())
    })?;
    // KITTI's own way to say that a frame has nothing.
    entry.problems.retain(|problem| problem.kind != ProblemKind::EmptyLabel);
    Ok(())
}

/// Types compare without case, so each takes its commonest spelling.
fn unify_case(entries: &mut [Entry]) {
    let mut counts = HashMap::<&str, usize>::new();
    entries.iter().flat_map(|entry| &entry.names).for_each(|name| *counts.entry(name).or_default() += 1);
    let mut spellings: Vec<_> = counts.into_iter().collect();
    spellings.sort_by_key(|&(name, count)| (count, std::cmp::Reverse(name)));
    let canonical: HashMap<_, _> =
        spellings.iter().map(|(name, _)| (name.to_ascii_lowercase(), name.to_string())).collect();
    for name in entries.iter_mut().flat_map(|entry| &mut entry.names) {
        name.clone_from(&canonical[&name.to_ascii_lowercase()]);
    }
}

fn write(export: &mut Export) -> Result<()> {
    export.note_lost_attributes(&[Attribute::Difficult, Attribute::Area, Attribute::UnusedClasses]);
    export.note_objects("crowd boxes become DontCare areas", |object| object.crowd);
    export.note_names("have spaces and commas replaced", KittiLine::field);
    export.require_distinct_names(|name| KittiLine::field(name).to_ascii_lowercase())?;
    export.each(|item| {
        export.copy_image(item, "image_2")?;
        export.write(format!("{LABEL_DIRECTORY}/{}.txt", item.stem), label_file(item.sample, export.classes))
    })?;
    write_flag_lists(export, |_| LABEL_DIRECTORY.into())?;
    export.write_lists("ImageSets")
}

fn label_file(sample: &Sample, classes: &[String]) -> String {
    let objects = sample.objects.iter().map(|object| {
        (if object.crowd { Region::DONT_CARE } else { classes[object.class].as_str() }, object.clone())
    });
    let regions = sample.regions.iter().map(|region| {
        (region.name.as_str(), Object { truncated: -1.0, occluded: -1, ..Object::new(0, region.bounds) })
    });
    objects
        .chain(regions)
        .map(|(name, object)| format!("{}\n", KittiLine { name, object, score: None }))
        .collect()
}
