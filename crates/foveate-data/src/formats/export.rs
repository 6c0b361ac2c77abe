//! What all writers share: safe and distinct file names, copying images, and saying what is lost.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;

use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::files;
use crate::sample::{ImageSource, Object, Sample};
use crate::text::quoted;

/// A dataset on its way into a directory.
pub(super) struct Export<'a> {
    pub data: &'a Dataset,
    pub classes: &'a [String],
    /// Each image once, however many splits it is in.
    pub items: Vec<Item<'a>>,
    pub notes: Vec<String>,
    /// For each split, indices into `items`.
    members: Vec<Vec<usize>>,
    directory: &'a Path,
}

pub(super) struct Item<'a> {
    pub sample: &'a Sample,
    /// The first split that has the image.
    pub primary_split: &'a str,
    /// Safe in a path and in a list, and unlike any other item's.
    pub stem: String,
    pub file_name: String,
}

/// Something that not every format can hold.
#[derive(Clone, Copy)]
pub(super) enum Attribute {
    Difficult,
    /// Truncation and occlusion.
    Visibility,
    /// Truncation, and more than one level of occlusion.
    Truncation,
    /// Truncation and occlusion as more than yes or no.
    Degrees,
    Area,
    Pose,
    Regions,
    UnusedClasses,
}

impl<'a> Export<'a> {
    pub fn new(data: &'a Dataset, directory: &'a Path) -> Self {
        let mut export = Self {
            data,
            classes: &data.classes,
            items: Vec::new(),
            notes: Vec::new(),
            members: Vec::new(),
            directory,
        };
        let (mut index_of, mut stems, mut renamed) = (HashMap::new(), Stems::default(), 0);
        for split in &data.splits {
            let mut members = Vec::new();
            for sample in &split.samples {
                let same = |&index: &usize| {
                    sample.has_image() && export.items[index].has_boxes_of(sample)
                        || export.items[index].sample == sample
                };
                if let Some(index) = index_of.get(&sample.picture).copied().filter(same) {
                    members.push(index);
                    continue;
                }
                let (own, extension) = name_parts(sample);
                let stem = stems.claim(&own);
                renamed += usize::from(stem != own);
                index_of.insert(&sample.picture, export.items.len());
                members.push(export.items.len());
                export.items.push(Item {
                    sample,
                    primary_split: &split.name,
                    file_name: format!("{stem}.{extension}"),
                    stem,
                });
            }
            export.members.push(members);
        }
        export.note(renamed, "images are renamed, as their names clash or are not safe in a path");
        export.note(
            export.items.iter().filter(|item| !item.sample.has_image()).count(),
            "labels have no image to copy",
        );
        export
    }

    /// Each split's name and images.
    pub fn splits(&self) -> impl Iterator<Item = (&'a str, Vec<&Item<'a>>)> {
        let items =
            self.members.iter().map(|members| members.iter().map(|&index| &self.items[index]).collect());
        self.data.splits.iter().map(|split| split.name.as_str()).zip(items)
    }

    pub fn each(&self, write: impl Fn(&Item) -> Result<()> + Sync + Send) -> Result<()> {
        self.items.par_iter().try_for_each(write)
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        files::write_within(self.directory, name.as_ref(), contents.as_ref())
    }

    /// Copies the image's file byte for byte, so that nothing is compressed again.
    pub fn copy_image(&self, item: &Item, directory: &str) -> Result<()> {
        if !item.sample.has_image() {
            return Ok(());
        }
        self.write(Path::new(directory).join(&item.file_name), item.sample.picture.read()?)
    }

    /// Writes `train.txt` and its like, with a stem on each line.
    pub fn write_lists(&self, directory: &str) -> Result<()> {
        self.splits().filter(|(split, _)| *split != "all").try_for_each(|(split, items)| {
            self.write(
                format!("{directory}/{split}.txt"),
                items.iter().map(|item| format!("{}\n", item.stem)).collect::<String>(),
            )
        })
    }

    /// Notes how much of each trait the set has, and so loses.
    pub fn note_lost_attributes(&mut self, attributes: &[Attribute]) {
        for lost in attributes {
            match lost {
                Attribute::Difficult => {
                    self.note_objects("boxes lose their mark as difficult", |object| object.difficult)
                }
                Attribute::Visibility => self
                    .note_objects("boxes lose their truncation and occlusion", |object| {
                        object.truncated > 0.0 || object.occluded > 0
                    }),
                Attribute::Truncation => self
                    .note_objects("boxes lose their truncation or level of occlusion", |object| {
                        object.truncated > 0.0 || object.occluded > 1
                    }),
                Attribute::Degrees => self
                    .note_objects("boxes keep truncation and occlusion only as yes or no", |object| {
                        object.truncated.fract() != 0.0 || object.occluded > 1
                    }),
                Attribute::Area => self.note_objects("boxes lose the area of their mask", |object| {
                    object.area.is_some_and(|area| (area - object.bounds.area()).abs() > 0.5)
                }),
                Attribute::Pose => {
                    self.note_objects("boxes lose their 3-D pose", |object| object.pose.is_some())
                }
                Attribute::Regions => {
                    self.note(
                        self.items.iter().map(|item| item.sample.regions.len()).sum(),
                        "DontCare areas are left out",
                    );
                }
                Attribute::UnusedClasses => {
                    let used: HashSet<_> = self.objects().map(|object| object.class).collect();
                    self.note(self.classes.len() - used.len(), "classes with no box are left out");
                    if !self.classes.is_sorted() {
                        self.notes.push("the order of the classes is not kept".into());
                    }
                }
            }
        }
    }

    pub fn note_objects(&mut self, what: &str, is_affected: impl Fn(&Object) -> bool) {
        self.note(self.objects().filter(|object| is_affected(object)).count(), what);
    }

    /// Notes the class names that `written` changes.
    pub fn note_names(&mut self, what: &str, written: impl Fn(&str) -> String) {
        let changed = self.classes.iter().filter(|name| written(name) != **name).count();
        self.note(changed, &format!("class names {what}"));
    }

    /// Fails if two classes would be read back as one.
    pub fn require_distinct_names(&self, read_back: impl Fn(&str) -> String) -> Result<()> {
        let mut seen = HashMap::new();
        match self.classes.iter().find_map(|name| Some((seen.insert(read_back(name), name)?, name))) {
            Some((a, b)) => Err(Error::Invalid(format!(
                "this format cannot tell the classes {} and {} apart",
                quoted(a),
                quoted(b)
            ))),
            None => Ok(()),
        }
    }

    fn objects(&self) -> impl Iterator<Item = &'a Object> {
        self.items.iter().flat_map(|item| &item.sample.objects)
    }

    fn note(&mut self, count: usize, what: &str) {
        if count > 0 {
            self.notes.push(format!("{count} {what}"));
        }
    }
}

impl Item<'_> {
    fn has_boxes_of(&self, other: &Sample) -> bool {
        let essence = |object: &Object| (object.class, object.bounds);
        self.sample.objects.iter().map(essence).eq(other.objects.iter().map(essence))
    }
}

/// The stem and extension for the copy of a sample's image.
fn name_parts(sample: &Sample) -> (String, String) {
    let path = sample.picture.path();
    let name = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    match &sample.picture {
        ImageSource::Embedded(_) => {
            let format = sample.picture.read().ok().and_then(|bytes| image::guess_format(&bytes).ok());
            (files::stem(path), format.map_or("jpg", |format| format.extensions_str()[0]).into())
        }
        _ if files::is_image(path) => (files::stem(path), name(path.extension())),
        _ => (name(path.file_name()), "jpg".into()),
    }
}

/// Hands out stems that differ even where a file system ignores case.
#[derive(Default)]
struct Stems {
    /// For each stem in lower case, the last number tried after it.
    taken: HashMap<String, usize>,
}

impl Stems {
    fn claim(&mut self, requested: &str) -> String {
        let safe = files::safe_name(requested);
        let mut stem = safe.clone();
        // A label file of these names would be taken for the list of classes.
        while self.taken.contains_key(&stem.to_lowercase())
            || ["classes", "labels"].contains(&&*stem.to_lowercase())
        {
            let number = self.taken.entry(safe.to_lowercase()).or_insert(1);
            *number += 1;
            stem = format!("{safe}_{number}");
        }
        self.taken.insert(stem.to_lowercase(), 1);
        stem
    }
}

/// A coordinate to a millionth of a pixel, so that arithmetic leaves no tail of digits in a file.
pub(super) fn decimal(value: f64) -> f64 {
    (value * 1e6).round() / 1e6 + 0.0
}
