//! Testing whether an augmentation turns objects of one class into those of another.
//!
//! Each sampled object is classified by its nearest neighbour among the objects of other images, once as it is and
//! once augmented. If the augmentation moves many objects of two classes from their own class to the other one, it
//! would train the model on wrong labels.

use std::collections::HashMap;
use std::f32::consts::PI;

use rand::seq::SliceRandom;
use rayon::prelude::*;

use super::hue::hue_rotation;
use super::random::{Stream, random};
use crate::boxes::BoundingBox;
use crate::picture::{Band, Picture};
use crate::sample::{Sample, TrainingObject};

const MAX_IMAGES: usize = 400;
const MAX_OBJECTS: usize = 3000;
const MAX_OBJECTS_PER_CLASS: usize = 48;
/// Of one class, so that neighbours come from several images.
const MAX_OBJECTS_PER_IMAGE: usize = 4;
/// The side of a crop, in pixels.
const SIDE: usize = 24;
/// The side of a cell of the descriptors' grids, in pixels.
const CELL: usize = 6;
const GRID: usize = SIDE / CELL;
const ORIENTATION_BINS: usize = 8;
/// McNemar's statistic at which a change of predictions is significant.
const MIN_Z_SCORE: f32 = 2.0;
/// The net fraction of a class's objects that must be taken for another class, judged by their pixels.
const MIN_CONFUSED_BY_APPEARANCE: f32 = 0.25;
/// The same, judged by their positions. It is higher, since many classes are merely more common on one side.
const MIN_CONFUSED_BY_POSITION: f32 = 0.7;
/// The same, judged by their hue, for which one direction is enough.
const MIN_CONFUSED_BY_HUE: f32 = 0.5;

/// Gives the feature vector by which crops are compared.
type Descriptor = fn(&Crop) -> Vec<f32>;

/// An object, resampled to a square.
#[derive(Clone)]
struct Crop {
    image_index: usize,
    class: usize,
    /// In fractions of the image's size.
    centre: [f32; 2],
    /// RGB from 0 to 1, row by row.
    pixels: Vec<[f32; 3]>,
}

/// Objects sampled from a training split, with the classes as balanced as the split allows.
pub struct ObjectCrops(Vec<Crop>);

impl ObjectCrops {
    /// Samples objects, the same ones for the same `samples`. Images that do not decode are skipped.
    pub fn sample(samples: &[Sample], band: Band) -> Self {
        let crop_objects = |(image_index, objects): (usize, Vec<TrainingObject>)| {
            let image = samples[image_index].load_image_in_band(band).ok()?;
            Some(objects.iter().map(|object| Crop::new(&image, image_index, object)).collect::<Vec<_>>())
        };
        Self(select_objects(samples).into_par_iter().filter_map(crop_objects).flatten().collect())
    }

    /// Whether a horizontal flip turns two classes into each other, by shape, shading or position in the image.
    pub fn has_mirrored_classes(&self) -> bool {
        let flipped: Vec<_> = self.0.iter().map(Crop::flip).collect();
        let tests: [(Descriptor, f32); 3] = [
            (describe_edges, MIN_CONFUSED_BY_APPEARANCE),
            (describe_shading, MIN_CONFUSED_BY_APPEARANCE),
            (|crop| crop.centre.into(), MIN_CONFUSED_BY_POSITION),
        ];
        tests.into_iter().any(|(describe, min_fraction)| {
            // A flip is its own inverse, so a true confusion goes both ways. One that does not shows only that the
            // flipped objects are unlike any class.
            let confused = self.find_confusions(&flipped, describe, min_fraction);
            confused.iter().any(|&[from, to]| confused.contains(&[to, from]))
        })
    }

    /// Whether rotating hue by `degrees`, either way, turns one class into another.
    pub fn has_hue_dependent_classes(&self, degrees: f32) -> bool {
        [degrees, -degrees].into_iter().any(|degrees| {
            let rotated: Vec<_> = self.0.iter().map(|crop| crop.rotate_hue(degrees)).collect();
            !self.find_confusions(&rotated, describe_colour, MIN_CONFUSED_BY_HUE).is_empty()
        })
    }

    /// Each pair `[from, to]` where a net `min_fraction` of the objects of `from` is classified as `to` once `augmented`.
    fn find_confusions(
        &self,
        augmented: &[Crop],
        describe: Descriptor,
        min_fraction: f32,
    ) -> Vec<[usize; 2]> {
        let gallery: Vec<_> = self.0.par_iter().map(describe).collect();
        let classify = |query: &Crop| {
            let descriptor = describe(query);
            let distance =
                |other: &[f32]| descriptor.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
            let others =
                self.0.iter().zip(&gallery).filter(|(crop, _)| crop.image_index != query.image_index);
            let nearest =
                others.map(|(crop, other)| (distance(other), crop.class)).min_by(|a, b| a.0.total_cmp(&b.0));
            nearest.map_or(query.class, |(_, class)| class)
        };
        let predictions: Vec<_> = (&self.0, augmented)
            .into_par_iter()
            .map(|(crop, other)| (crop.class, classify(crop), classify(other)))
            .collect();

        let mut object_counts = HashMap::<usize, f32>::new();
        // For each true class and wrong class, the predictions that became wrong and those that became right.
        let mut changes = HashMap::<[usize; 2], [f32; 2]>::new();
        for (class, before, after) in predictions {
            *object_counts.entry(class).or_default() += 1.0;
            match (before == class, after == class) {
                (true, false) => changes.entry([class, after]).or_default()[0] += 1.0,
                (false, true) => changes.entry([class, before]).or_default()[1] += 1.0,
                _ => {}
            }
        }
        changes.retain(|[class, _], [worse, better]| {
            *worse - *better
                >= (MIN_Z_SCORE * (*worse + *better).sqrt()).max(min_fraction * object_counts[class])
        });
        changes.into_keys().collect()
    }
}

/// The objects to crop, by the index of their sample. A split with one class needs none.
fn select_objects(samples: &[Sample]) -> Vec<(usize, Vec<TrainingObject>)> {
    let mut order: Vec<_> = (0..samples.len()).collect();
    order.shuffle(&mut random(Stream::Order, 0, 0, 1));
    let (mut selected, mut counts, mut total) = (Vec::new(), HashMap::<usize, usize>::new(), 0);
    for index in order {
        let (mut objects, mut counts_here) =
            (samples[index].training_labels().objects, HashMap::<usize, usize>::new());
        objects.retain(|object| {
            let (count, count_here) =
                (counts.entry(object.class).or_default(), counts_here.entry(object.class).or_default());
            let is_needed = *count < MAX_OBJECTS_PER_CLASS && *count_here < MAX_OBJECTS_PER_IMAGE;
            *count += usize::from(is_needed);
            *count_here += 1;
            is_needed
        });
        total += objects.len();
        selected.extend((!objects.is_empty()).then_some((index, objects)));
        if selected.len() == MAX_IMAGES || total >= MAX_OBJECTS {
            break;
        }
    }
    if counts.len() < 2 { Vec::new() } else { selected }
}

impl Crop {
    fn new(image: &Picture, image_index: usize, object: &TrainingObject) -> Self {
        /// A crop's pixel is the mean of a grid of samples with this side.
        const SAMPLES: usize = 3;
        let (width, height) = (image.width() as usize, image.height() as usize);
        // The margin puts the object's outline inside the crop.
        let (x, y) = object.bounds.centre();
        let bounds =
            BoundingBox::from_centre(x, y, 1.15 * object.bounds.width(), 1.15 * object.bounds.height());
        let source = |step: usize, start: f32, length: f32, limit: usize| {
            ((start + length * (step as f32 + 0.5) / (SIDE * SAMPLES) as f32) as usize).min(limit - 1)
        };
        let mut pixels = vec![[0.0; 3]; SIDE * SIDE];
        for (row, column) in
            (0..SIDE * SAMPLES).flat_map(|row| (0..SIDE * SAMPLES).map(move |column| (row, column)))
        {
            let index = source(row, bounds.y1, bounds.height(), height) * width
                + source(column, bounds.x1, bounds.width(), width);
            for (sum, &level) in
                pixels[row / SAMPLES * SIDE + column / SAMPLES].iter_mut().zip(&image.pixels()[index * 3..])
            {
                *sum += f32::from(level) / (255 * SAMPLES * SAMPLES) as f32;
            }
        }
        Self { image_index, class: object.class, centre: [x / width as f32, y / height as f32], pixels }
    }

    fn flip(&self) -> Self {
        let pixels = self.pixels.chunks(SIDE).flat_map(|row| row.iter().rev().copied()).collect();
        Self { centre: [1.0 - self.centre[0], self.centre[1]], pixels, ..*self }
    }

    fn rotate_hue(&self, degrees: f32) -> Self {
        let turn = hue_rotation(degrees);
        let rotate = |pixel: &[f32; 3]| {
            std::array::from_fn(|row| (0..3).map(|column| turn[(column + 3 - row) % 3] * pixel[column]).sum())
        };
        Self { pixels: self.pixels.iter().map(rotate).collect(), ..*self }
    }
}

fn cell_of(index: usize) -> usize {
    index / SIDE / CELL * GRID + index % SIDE / CELL
}

fn normalize_length(mut values: Vec<f32>) -> Vec<f32> {
    let length = values.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-3);
    values.iter_mut().for_each(|value| *value /= length);
    values
}

/// Histograms of oriented gradients (Dalal and Triggs 2005), which do not depend on the object's colour.
fn describe_edges(crop: &Crop) -> Vec<f32> {
    let mut histograms = vec![0.0; GRID * GRID * ORIENTATION_BINS];
    for index in (1..SIDE - 1).flat_map(|row| row * SIDE + 1..(row + 1) * SIDE - 1) {
        let gradient = |channel: usize| {
            [1, SIDE].map(|step| crop.pixels[index + step][channel] - crop.pixels[index - step][channel])
        };
        let magnitude = |[x, y]: [f32; 2]| x.hypot(y);
        let [x, y] =
            (1..3).map(gradient).fold(gradient(0), |a, b| if magnitude(b) > magnitude(a) { b } else { a });
        let bin = y.atan2(x).rem_euclid(PI) / PI * ORIENTATION_BINS as f32;
        for (bin, weight) in [(bin as usize, 1.0 - bin.fract()), (bin as usize + 1, bin.fract())] {
            histograms[cell_of(index) * ORIENTATION_BINS + bin % ORIENTATION_BINS] +=
                weight * magnitude([x, y]);
        }
    }
    normalize_length(histograms)
}

/// Each cell's colour, less the crop's mean colour.
fn describe_shading(crop: &Crop) -> Vec<f32> {
    let (mut cells, mut mean) = (vec![[0.0; 3]; GRID * GRID], [0.0; 3]);
    for (index, pixel) in crop.pixels.iter().enumerate() {
        for channel in 0..3 {
            cells[cell_of(index)][channel] += pixel[channel];
            mean[channel] += pixel[channel] / (GRID * GRID) as f32;
        }
    }
    normalize_length(
        cells.iter().flat_map(|cell| [0, 1, 2].map(|channel| cell[channel] - mean[channel])).collect(),
    )
}

/// The hue of the crop's middle, as a unit vector in the plane that is normal to the grey axis.
fn describe_colour(crop: &Crop) -> Vec<f32> {
    let middle = || SIDE / 4..SIDE * 3 / 4;
    let mut chroma = vec![0.0; 3];
    for pixel in middle().flat_map(|row| middle().map(move |column| crop.pixels[row * SIDE + column])) {
        let grey = pixel.iter().sum::<f32>() / 3.0;
        chroma.iter_mut().zip(pixel).for_each(|(sum, level)| *sum += level - grey);
    }
    normalize_length(chroma)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::super::Augment;
    use super::*;
    use crate::sample::{ImageSource, Object};

    /// Whether a point of an object's box, from 0 to 1 along each axis, is inside its outline.
    type Outline = fn(f32, f32) -> bool;
    const DISC: Outline = |x, y| (x - 0.5).hypot(y - 0.5) < 0.5;
    const LEFT_ARROW: Outline = |x, y| (y - 0.5).abs() < if x < 0.5 { x } else { 0.15 };
    const RIGHT_ARROW: Outline = |x, y| LEFT_ARROW(1.0 - x, y);

    /// How the objects of a class are drawn. What is `None` is random.
    #[derive(Clone, Copy)]
    struct Class {
        outline: Outline,
        colour: Option<[u8; 3]>,
        left: Option<u32>,
    }

    const ANY_DISC: Class = Class { outline: DISC, colour: None, left: None };

    /// Whether flips and hue shifts are chosen for 40 noisy images, whose class names give no hint.
    fn choose_augmentations(classes: [Class; 2]) -> (bool, bool) {
        let (directory, mut rng) = (tempfile::tempdir().unwrap(), ChaCha8Rng::seed_from_u64(0));
        let write_sample = |index: usize| {
            let Class { outline, colour, left } = classes[index % 2];
            let (side, colour) = (rng.random_range(20..36), colour.unwrap_or_else(|| rng.random()));
            let (left, top) = (left.unwrap_or_else(|| rng.random_range(0..60)), rng.random_range(0..28));
            let background: [u8; 3] = rng.random();
            let image = image::RgbImage::from_fn(96, 64, |x, y| {
                let [x, y] =
                    [(x, left), (y, top)].map(|(at, start)| (at as f32 - start as f32) / side as f32);
                let is_inside = (0.0..1.0).contains(&x) && (0.0..1.0).contains(&y) && outline(x, y);
                image::Rgb(
                    if is_inside { colour } else { background }
                        .map(|level| level.saturating_add(rng.random_range(0..24))),
                )
            });
            let path = directory.path().join(format!("{index}.bmp"));
            image.save(&path).unwrap();
            let bounds = BoundingBox::from_corner(left.into(), top.into(), side.into(), side.into());
            let objects = vec![Object::new(index % 2, bounds)];
            Sample { picture: ImageSource::File(path), width: 96, height: 64, objects, ..Sample::default() }
        };
        let samples: Vec<_> = (0..40).map(write_sample).collect();
        let chosen = Augment::default().suited_to(&["links".into(), "rechts".into()], &samples, Band::FULL);
        (chosen.flip > Some(0.0), chosen.hue > Some(0.0))
    }

    #[test]
    fn mirror_image_classes_are_not_flipped() {
        let arrows = [LEFT_ARROW, RIGHT_ARROW].map(|outline| Class { outline, ..ANY_DISC });
        assert_eq!(choose_augmentations(arrows), (false, true));
    }

    #[test]
    fn classes_that_differ_only_by_side_are_not_flipped() {
        assert_eq!(
            choose_augmentations([4, 60].map(|left| Class { left: Some(left), ..ANY_DISC })),
            (false, true)
        );
    }

    #[test]
    fn an_asymmetric_class_without_a_mirror_class_is_flipped() {
        assert_eq!(choose_augmentations([Class { outline: LEFT_ARROW, ..ANY_DISC }, ANY_DISC]), (true, true));
    }

    #[test]
    fn hue_is_kept_only_where_a_shift_confuses_classes() {
        let discs = |colours: [[u8; 3]; 2]| colours.map(|colour| Class { colour: Some(colour), ..ANY_DISC });
        assert_eq!(choose_augmentations(discs([[200, 40, 30], [200, 70, 30]])), (true, false));
        assert_eq!(choose_augmentations(discs([[200, 40, 30], [30, 70, 200]])), (true, true));
    }
}
