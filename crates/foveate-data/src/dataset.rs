//! A labelled dataset, whatever its format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::class_names::match_names;
use crate::error::{Error, Result};
use crate::files;
use crate::format::Format;
use crate::picture::Picture;
use crate::problem::Problem;
use crate::sample::{ImageSource, Sample};
use crate::text::quoted;

/// Classes, splits of labelled images, and everything that was found wrong with them.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// The directory that was searched.
    pub root: PathBuf,
    /// How the labels are stored.
    pub format: Format,
    /// The class names: in the order that the set declares, or else sorted.
    pub classes: Vec<String>,
    /// Those of `train`, `val`, `trainval` and `test` that the set has, or the one split `all`.
    pub splits: Vec<Split>,
    /// What was repaired, left out or unreadable.
    pub problems: Vec<Problem>,
    /// Whether this is the VOC2007 benchmark, which has a protocol of its own.
    pub is_voc2007: bool,
}

/// A named part of a dataset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    /// `train`, `val`, `trainval`, `test` or `all`.
    pub name: String,
    /// The images, in the order of the split's list, or else of their paths.
    pub samples: Vec<Sample>,
    /// The class name of each of COCO's category ids, which result files carry.
    pub category_ids: BTreeMap<i64, String>,
}

impl Split {
    /// A split of these samples.
    pub fn new(name: impl Into<String>, samples: Vec<Sample>) -> Self {
        Self { name: name.into(), samples, category_ids: BTreeMap::new() }
    }

    /// A split of the images under `directory`, with no labels: a benchmark's test images, say.
    pub fn unlabelled(name: impl Into<String>, directory: &Path) -> Result<Self> {
        let sample = |path: Result<PathBuf>| {
            let path = path?;
            let (width, height) = Picture::size_of(&path)?;
            Ok(Sample {
                id: files::stem(&path),
                picture: ImageSource::File(path),
                width,
                height,
                ..Sample::default()
            })
        };
        Ok(Self::new(name, files::list_pictures([directory]).into_iter().map(sample).collect::<Result<_>>()?))
    }

    /// Whether an image whose labels are not [drafts](Sample::is_draft) has an object.
    pub fn has_ground_truth(&self) -> bool {
        self.samples.iter().any(|sample| !sample.is_draft && !sample.objects.is_empty())
    }

    /// How many objects the split has.
    pub fn box_count(&self) -> usize {
        self.samples.iter().map(|sample| sample.objects.len()).sum()
    }
}

impl Dataset {
    /// The split of this name, however it is spelled: `valid` and `validation` are `val`.
    pub fn split(&self, name: &str) -> Result<&Split> {
        let canonical = split_name(name).unwrap_or(name);
        self.splits.iter().find(|split| split.name == canonical).ok_or_else(|| {
            let names: Vec<_> = self.splits.iter().map(|split| split.name.as_str()).collect();
            Error::file(&self.root, format!("no split {}; the set has {}", quoted(name), names.join(", ")))
        })
    }

    /// The split to score when none is named: `test`, else `val`, else what there is.
    ///
    /// A split with only draft labels comes later, and one with no box, such as a benchmark's test images, last.
    pub fn default_split(&self) -> Result<&Split> {
        let in_order =
            ["test", "val", "all", "trainval", "train"].iter().filter_map(|name| self.split(name).ok());
        in_order
            .min_by_key(|split| (!split.has_ground_truth(), split.box_count() == 0))
            .ok_or_else(|| Error::file(&self.root, "the set has no images"))
    }

    /// For each of a model's classes, the index of the set's class that [`match_names`] pairs it with.
    ///
    /// Fails if they have no name in common.
    pub fn match_classes(&self, model_classes: &[String]) -> Result<Vec<Option<usize>>> {
        let matched = match_names(model_classes, &self.classes);
        if matched.iter().all(Option::is_none) {
            let (theirs, ours) = (quoted(&model_classes.join(", ")), quoted(&self.classes.join(", ")));
            let cause = format!("no class name in common: the model has {theirs}, and the data has {ours}");
            return Err(Error::file(&self.root, cause));
        }
        Ok(matched)
    }
}

/// The canonical name of the split that a directory or file is named for: `Validation`, `val2017` and
/// `instances_val` all give `val`.
pub(crate) fn split_name(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphabetic());
    let mut splits = words.filter_map(|word| match word {
        "train" | "training" | "trainset" => Some("train"),
        "val" | "valid" | "validation" | "validate" | "valset" => Some("val"),
        "test" | "testing" | "testset" => Some("test"),
        "trainval" => Some("trainval"),
        _ => None,
    });
    match (splits.next(), splits.next()) {
        (Some("train"), Some("val")) => Some("trainval"),
        (only, None) => only,
        _ => None,
    }
}
