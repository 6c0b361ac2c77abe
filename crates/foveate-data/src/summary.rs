//! What a dataset holds, in figures.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::dataset::{Dataset, Split};
use crate::format::Format;
use crate::problem::Problem;

/// The counts and problems of a set, which serialise as `foveate check --json` prints them.
#[derive(Clone, Debug, Serialize)]
pub struct Summary<'a> {
    /// How the labels are stored.
    pub format: Format,
    /// The class names.
    pub classes: &'a [String],
    /// The counts of each split, by its name.
    pub splits: BTreeMap<&'a str, Counts>,
    /// For each class, the size of its boxes; `None` if it has none.
    pub box_sizes: Vec<Option<BoxSizes>>,
    /// Everything that was repaired, left out or unreadable.
    pub problems: &'a [Problem],
}

/// What one split holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Counts {
    /// Images.
    pub images: usize,
    /// Boxes as written, with the faulty ones.
    pub boxes: usize,
    /// Images with no box.
    pub backgrounds: usize,
    /// The boxes of each class.
    pub boxes_by_class: Vec<usize>,
}

/// Sizes of boxes in pixels, each the side of a square of the same area.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct BoxSizes {
    /// The smallest.
    pub smallest: f64,
    /// The median.
    pub median: f64,
    /// The largest.
    pub largest: f64,
}

impl Dataset {
    /// Counts the set's images and boxes.
    pub fn summary(&self) -> Summary<'_> {
        let mut sides = vec![Vec::new(); self.classes.len()];
        let repeats_others = |split: &Split| split.name == "trainval" && self.split("train").is_ok();
        let samples =
            self.splits.iter().filter(|split| !repeats_others(split)).flat_map(|split| &split.samples);
        for object in samples.flat_map(|sample| &sample.objects) {
            sides[object.class].push(object.bounds.area().sqrt());
        }
        let sizes = |mut sides: Vec<f64>| {
            sides.sort_by(f64::total_cmp);
            Some(BoxSizes {
                smallest: *sides.first()?,
                median: sides[sides.len() / 2],
                largest: *sides.last()?,
            })
        };
        Summary {
            format: self.format,
            classes: &self.classes,
            splits: self.splits.iter().map(|split| (split.name.as_str(), self.counts(split))).collect(),
            box_sizes: sides.into_iter().map(sizes).collect(),
            problems: &self.problems,
        }
    }

    fn counts(&self, split: &Split) -> Counts {
        let mut boxes_by_class = vec![0; self.classes.len()];
        split
            .samples
            .iter()
            .flat_map(|sample| &sample.objects)
            .for_each(|object| boxes_by_class[object.class] += 1);
        let backgrounds = split.samples.iter().filter(|sample| sample.objects.is_empty()).count();
        Counts { images: split.samples.len(), boxes: split.box_count(), backgrounds, boxes_by_class }
    }
}
