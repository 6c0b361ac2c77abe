//! How much training images are varied.

use std::cell::LazyCell;

use serde::{Deserialize, Serialize};

use super::invariance::ObjectCrops;
use crate::error::{Error, Result};
use crate::picture::Band;
use crate::sample::Sample;

/// How much training images are varied.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Augment {
    /// The fraction of images mirrored left to right. If unset, [`Augment::suited_to`] chooses.
    pub flip: Option<f32>,
    /// The fraction of images mirrored top to bottom.
    pub flip_vertical: f32,
    /// The minimum and maximum size of an image, relative to the one that fits the input.
    pub scale: [f32; 2],
    /// The greatest factor by which an image's width over its height changes, either way.
    pub aspect: f32,
    /// How freely an image is placed: 0 centres it, and 1 allows any position.
    pub placement: f32,
    /// The fraction of inputs that show four images.
    pub mosaic: f32,
    /// Like `scale`, for the images of a mosaic.
    pub mosaic_scale: [f32; 2],
    /// The last fraction of the run, which has no mosaics.
    pub mosaic_off: f32,
    /// Brightness is multiplied by 1 plus or minus up to this.
    pub brightness: f32,
    /// Contrast is multiplied by 1 plus or minus up to this.
    pub contrast: f32,
    /// Saturation is multiplied by 1 plus or minus up to this.
    pub saturation: f32,
    /// The greatest turn of hue, in degrees. If unset, [`Augment::suited_to`] chooses.
    pub hue: Option<f32>,
    /// A box is kept if more than this fraction of it shows.
    pub min_visible: f32,
    /// A box is kept if both its sides are longer than this many pixels.
    pub min_side: f32,
}

impl Default for Augment {
    fn default() -> Self {
        Self {
            flip: None,
            flip_vertical: 0.0,
            scale: [0.6, 1.6],
            aspect: 4.0 / 3.0,
            placement: 1.0,
            mosaic: 0.5,
            mosaic_scale: [0.45, 1.0],
            mosaic_off: 0.15,
            brightness: 0.3,
            contrast: 0.3,
            saturation: 0.5,
            hue: None,
            min_visible: 0.3,
            min_side: 2.0,
        }
    }
}

/// Words in the names of classes that a mirror would confuse.
const SIDED_WORDS: &[&str] =
    &["left", "right", "clockwise", "anticlockwise", "counterclockwise", "east", "west", "cw", "ccw"];

/// Words in the names of classes that another hue would confuse.
const COLOUR_WORDS: &[&str] = &[
    "red", "orange", "yellow", "amber", "green", "blue", "purple", "violet", "pink", "brown", "cyan",
    "magenta", "gold", "ripe", "unripe", "overripe",
];

/// Small enough to keep red from orange.
const HUE_DEGREES: f32 = 9.0;

impl Augment {
    /// Every image as a detector sees it, with no variation.
    pub const NONE: Self = Self {
        flip: Some(0.0),
        flip_vertical: 0.0,
        scale: [1.0; 2],
        aspect: 1.0,
        placement: 0.0,
        mosaic: 0.0,
        mosaic_scale: [1.0; 2],
        mosaic_off: 0.0,
        brightness: 0.0,
        contrast: 0.0,
        saturation: 0.0,
        hue: Some(0.0),
        min_visible: 0.0,
        min_side: 0.0,
    };

    /// Chooses `flip` and `hue` where they are unset. Each is turned off if it makes objects of `samples` look like
    /// another class. That test can miss a subtle difference, so class names that state one also turn it off.
    #[must_use]
    pub fn suited_to(self, classes: &[String], samples: &[Sample], band: Band) -> Self {
        let crops = LazyCell::new(|| ObjectCrops::sample(samples, band));
        let naming = |list: &[&str]| {
            classes.iter().filter(|name| words(name).iter().any(|word| list.contains(&&**word))).count()
        };
        let is_glyph = |name: &&String| name.chars().count() == 1 || name.chars().all(char::is_numeric);
        let choose_flip = || {
            // A few classes called 0, 1 and 2 are merely unnamed; ten are probably digits.
            let names_sides = naming(SIDED_WORDS) > 0 || classes.iter().filter(is_glyph).count() >= 6;
            if names_sides || crops.has_mirrored_classes() { 0.0 } else { 0.5 }
        };
        let choose_hue = || {
            let is_significant = naming(COLOUR_WORDS) >= 2 || crops.has_hue_dependent_classes(HUE_DEGREES);
            if is_significant { 0.0 } else { HUE_DEGREES }
        };
        Self {
            flip: Some(self.flip.unwrap_or_else(choose_flip)),
            hue: Some(self.hue.unwrap_or_else(choose_hue)),
            ..self
        }
    }

    /// The settings in force when `progress` (0 to 1) of the run is done.
    #[must_use]
    pub fn at(self, progress: f32) -> Self {
        Self { mosaic: if progress >= 1.0 - self.mosaic_off { 0.0 } else { self.mosaic }, ..self }
    }

    /// Names the first setting that is out of its range.
    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("flip", self.flip.unwrap_or(0.0), 0.0, 1.0),
            ("flip_vertical", self.flip_vertical, 0.0, 1.0),
            ("scale", self.scale[0], 0.01, self.scale[1]),
            ("scale", self.scale[1], 0.01, 100.0),
            ("aspect", self.aspect, 1.0, 10.0),
            ("placement", self.placement, 0.0, 1.0),
            ("mosaic", self.mosaic, 0.0, 1.0),
            ("mosaic_scale", self.mosaic_scale[0], 0.01, self.mosaic_scale[1]),
            ("mosaic_scale", self.mosaic_scale[1], 0.01, 100.0),
            ("mosaic_off", self.mosaic_off, 0.0, 1.0),
            ("brightness", self.brightness, 0.0, 1.0),
            ("contrast", self.contrast, 0.0, 1.0),
            ("saturation", self.saturation, 0.0, 1.0),
            ("hue", self.hue.unwrap_or(0.0), 0.0, 180.0),
            ("min_visible", self.min_visible, 0.0, 0.99),
            ("min_side", self.min_side, 0.0, 1000.0),
        ];
        match ranges.into_iter().find(|&(_, value, low, high)| !(low..=high).contains(&value)) {
            Some((key, value, low, high)) => {
                Err(Error::Invalid(format!("augment.{key} is {value}; it must be from {low} to {high}")))
            }
            None => Ok(()),
        }
    }
}

/// The lower-case words of a name, split at punctuation and at the capitals of `camelCase`.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for letter in name.chars() {
        if after_lower && letter.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = letter.is_lowercase();
        spaced.extend(letter.to_lowercase());
    }
    spaced.split(|letter: char| !letter.is_alphabetic()).map(str::to_owned).collect()
}
