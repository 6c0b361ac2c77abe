//! One labelled image.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::labelme_file::embedded_image;
use crate::picture::{self, Band, Picture};
use crate::problem::ProblemKind;

/// An image and its labels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// What result files call the image: COCO's image id as written, and elsewhere the file's stem.
    pub id: String,
    /// Whether a COCO file writes the id as a string, so that result files must too.
    pub id_is_quoted: bool,
    /// Where the pixels are.
    pub picture: ImageSource,
    /// The upright width; 0 if there is no image and the labels do not say.
    pub width: u32,
    /// The upright height; 0 if there is no image and the labels do not say.
    pub height: u32,
    /// The file that the labels came from.
    pub label_file: Option<PathBuf>,
    /// The objects as written, which is how they are scored. Train on [`Sample::training_labels`].
    pub objects: Vec<Object>,
    /// Labelled areas that belong to none of the set's classes.
    pub regions: Vec<Region>,
    /// In a joined dataset, the sorted indices of the classes that this image's own dataset does not label.
    pub unlabelled_classes: Arc<[usize]>,
    /// Whether the labels are pseudo-labels from `detect --save-labels` that have not been edited since.
    /// They are not ground truth, so they must not be used for validation.
    pub is_draft: bool,
}

/// Where a sample's pixels are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ImageSource {
    /// In this image file.
    File(PathBuf),
    /// Inside this LabelMe file.
    Embedded(PathBuf),
    /// Nowhere usable; this is the name that the labels give.
    Missing(PathBuf),
}

impl Default for ImageSource {
    fn default() -> Self {
        Self::Missing(PathBuf::new())
    }
}

impl ImageSource {
    /// The path to show for the image.
    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Embedded(path) | Self::Missing(path)) = self;
        path
    }

    /// The bytes of the image's file.
    pub fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::File(path) => crate::files::read(path, crate::limits::IMAGE_BYTES),
            Self::Embedded(path) => embedded_image(path),
            Self::Missing(path) => Err(Error::file(path, "the image is missing")),
        }
    }

    pub(crate) fn decode(&self) -> Result<image::DynamicImage> {
        picture::decode(&self.read()?).map_err(|cause| Error::file(self.path(), cause))
    }
}

/// A labelled object, with whatever its format says of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Object {
    /// An index into the set's classes.
    pub class: usize,
    /// The box, with its edges in order but not clipped.
    pub bounds: BoundingBox<f64>,
    /// VOC: finding it earns nothing, and missing it costs nothing.
    pub difficult: bool,
    /// COCO: the box holds many objects.
    pub crowd: bool,
    /// KITTI: the fraction of the object outside the image. VOC's flag is 0 or 1.
    pub truncated: f64,
    /// KITTI: 0 is fully visible, 1 partly hidden, 2 largely hidden, 3 unknown.
    pub occluded: i8,
    /// COCO: the area of the object's mask.
    pub area: Option<f64>,
    /// KITTI: alpha, height, width, length, x, y, z and rotation in three dimensions.
    pub pose: Option<Box<[f64; 8]>>,
    /// Where the object is in its label file.
    pub line: Option<usize>,
}

impl Object {
    /// An ordinary object.
    pub fn new(class: usize, bounds: BoundingBox<f64>) -> Self {
        Self { class, bounds, ..Self::default() }
    }
}

/// An area marked `DontCare`, or an object of a class that was not kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    /// The name in the label file.
    pub name: String,
    /// The area.
    pub bounds: BoundingBox<f64>,
}

impl Region {
    /// KITTI's name for an area whose objects were not labelled.
    pub const DONT_CARE: &str = "DontCare";

    /// Whether the area holds objects that were not labelled.
    pub fn is_dont_care(&self) -> bool {
        self.name.eq_ignore_ascii_case(Self::DONT_CARE)
    }
}

/// What a detector should learn from one image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainingLabels {
    /// Each lies inside the image, has an area, and is there once.
    pub objects: Vec<TrainingObject>,
    /// Crowds and `DontCare` areas, which are neither object nor background.
    pub ignored: Vec<BoundingBox>,
    /// Disjoint areas that are no negative examples for some classes.
    pub partial: Vec<PartiallyLabelledArea>,
}

/// An area that may hold unannotated objects of some classes, because its dataset does not label them.
#[derive(Clone, Debug, PartialEq)]
pub struct PartiallyLabelledArea {
    /// The area: a whole image, or its part of a mosaic.
    pub bounds: BoundingBox,
    /// The sorted indices of those classes.
    pub unlabelled_classes: Arc<[usize]>,
}

impl TrainingLabels {
    /// Every box, for a change of coordinates.
    pub fn boxes_mut(&mut self) -> impl Iterator<Item = &mut BoundingBox> {
        let objects = self.objects.iter_mut().map(|object| &mut object.bounds);
        objects.chain(&mut self.ignored).chain(self.partial.iter_mut().map(|area| &mut area.bounds))
    }
}

/// An object that is fit to train on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrainingObject {
    /// An index into the set's classes.
    pub class: usize,
    /// The box, clipped to the image.
    pub bounds: BoundingBox,
    /// Whether VOC marks it as difficult.
    pub difficult: bool,
}

/// Labels rounded to whole pixels, or to a few decimals of the image's size, overshoot by this much.
const ROUNDING_MARGIN: f64 = 1.0;

impl Sample {
    /// Whether there are pixels to load.
    pub fn has_image(&self) -> bool {
        !matches!(self.picture, ImageSource::Missing(_))
    }

    /// Decodes the upright image.
    pub fn load_image(&self) -> Result<Picture> {
        self.load_image_in_band(Band::FULL)
    }

    /// Decodes the upright image, stretching `band` over 8 bits if the image has 16.
    pub fn load_image_in_band(&self, band: Band) -> Result<Picture> {
        Ok(Picture::flatten(self.picture.decode()?, band))
    }

    /// The labels repaired for training. Each change is among the set's problems.
    pub fn training_labels(&self) -> TrainingLabels {
        let mut labels = TrainingLabels::default();
        for (object, problem_kind) in self.objects_with_problems() {
            let bounds = self.clip(&object.bounds).to_f32();
            match problem_kind {
                None | Some(ProblemKind::ClippedBox) if object.crowd => labels.ignored.push(bounds),
                None | Some(ProblemKind::ClippedBox) => {
                    labels.objects.push(TrainingObject {
                        class: object.class,
                        bounds,
                        difficult: object.difficult,
                    });
                }
                Some(_) => {}
            }
        }
        let unlabelled = self.regions.iter().filter(|region| region.is_dont_care());
        labels.ignored.extend(unlabelled.map(|region| self.clip(&region.bounds).to_f32()));
        labels.ignored.retain(|bounds| !bounds.is_empty());
        if !self.unlabelled_classes.is_empty() {
            let bounds = BoundingBox::new(0.0, 0.0, self.width as f32, self.height as f32);
            labels
                .partial
                .push(PartiallyLabelledArea { bounds, unlabelled_classes: self.unlabelled_classes.clone() });
        }
        labels
    }

    /// Each object, with what is wrong with its box.
    pub(crate) fn objects_with_problems(&self) -> impl Iterator<Item = (&Object, Option<ProblemKind>)> {
        let mut seen = HashSet::new();
        self.objects.iter().map(move |object| {
            let (bounds, clipped) = (object.bounds, self.clip(&object.bounds));
            let overshoot = bounds.to_array().into_iter().zip(clipped.to_array()).map(|(a, b)| (a - b).abs());
            // VOC's inclusive corners give a box with no area a side of one pixel.
            let problem_kind = if bounds.width().min(bounds.height()) <= 1.0 {
                Some(ProblemKind::EmptyBox)
            } else if clipped.to_f32().is_empty() {
                Some(ProblemKind::OutsideBox)
            } else if !seen.insert((object.class, bounds.to_array().map(f64::to_bits))) {
                Some(ProblemKind::DuplicateBox)
            } else {
                (overshoot.fold(0.0, f64::max) > ROUNDING_MARGIN).then_some(ProblemKind::ClippedBox)
            };
            (object, problem_kind)
        })
    }

    fn clip(&self, bounds: &BoundingBox<f64>) -> BoundingBox<f64> {
        if self.width == 0 { *bounds } else { bounds.clip(self.width.into(), self.height.into()) }
    }
}
