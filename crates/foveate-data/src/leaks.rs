//! Finding the held-out images that training has seen.
//!
//! A similar layout is not enough, as all images of a fixed camera share one. Their objects must agree too.

use std::collections::HashMap;

use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};

use crate::boxes::BoundingBox;
use crate::copies::{ADJACENT_PAIR, ANY_PAIR, PerceptualHash, name_order, roboflow_original};
use crate::dataset::Split;
use crate::image_scan::{ImageScan, map_samples};
use crate::picture::{Band, Header};
use crate::problem::{Problem, ProblemKind};
use crate::resize::Filter;
use crate::sample::Sample;
use crate::shrink::Shrink;

/// How many training images on each side of a held-out one, in name order, may be neighbouring frames.
const NEIGHBOUR_COUNT: usize = 2;
/// How many training images of a group are ranked by similarity, and how many of those are compared.
const RANKED_COUNT: usize = 1000;
const COMPARED_COUNT: usize = 3;
/// In a larger group, one box matches that of some other image by chance.
const MAX_SMALL_GROUP: usize = 10;
/// Resizing, recompressing and brightening keep the similarity above this.
const MIN_COPY_SIMILARITY: f32 = 0.9;
/// Pixels are compared at no more than this side.
const MAX_THUMBNAIL_SIDE: u32 = 256;
/// The mean absolute difference, in 8-bit levels, above which a box shows something else.
const MAX_BOX_DIFFERENCE: f32 = 12.0;

type NameKey = (String, usize, String);
type ObjectsKey = (usize, u64);

/// A sample whose image decodes.
#[derive(Clone, Copy)]
struct Member<'a> {
    sample: &'a Sample,
    perceptual_hash: &'a PerceptualHash,
}

/// The training images of one group of similar images.
struct Group<'a> {
    by_name: Vec<(NameKey, Member<'a>)>,
    by_objects: Vec<(ObjectsKey, Member<'a>)>,
}

impl ImageScan<'_> {
    /// A problem for each image of `held_out` that has a copy or near-copy in `training`.
    pub fn leaks(&self, training: &Split, held_out: &Split) -> Vec<Problem> {
        let (mut exact, mut augmented, mut members) =
            (HashMap::new(), HashMap::new(), HashMap::<_, Vec<_>>::new());
        for sample in &training.samples {
            let Some(perceptual_hash) = self.get_perceptual_hash(sample) else { continue };
            exact.entry(self.exact_group(sample)).or_insert(sample);
            if let Some(original) = roboflow_original(sample.picture.path()) {
                augmented.entry(original).or_insert(sample);
            }
            members.entry(self.group(sample)).or_default().push(Member { sample, perceptual_hash });
        }
        let groups: HashMap<_, _> =
            members.into_iter().map(|(id, members)| (id, Group::new(&members))).collect();
        let band = self.band();
        let find_leak = |sample: &Sample| {
            let member = Member { sample, perceptual_hash: self.get_perceptual_hash(sample)? };
            let (relation, source) = match exact.get(&self.exact_group(sample)) {
                Some(&source) => ("the same image as", source),
                None => {
                    let source = roboflow_original(sample.picture.path())
                        .and_then(|name| augmented.get(name).copied());
                    let source =
                        source.or_else(|| groups.get(&self.group(sample))?.find_near_copy(member, band))?;
                    ("a near-copy or a neighbouring frame of", source)
                }
            };
            let (ours, theirs, source) = (&held_out.name, &training.name, source.picture.path().display());
            let message = format!("in {ours}, but {relation} {source} in {theirs}; this flatters the score");
            Some(Problem::new(ProblemKind::Leak, sample.picture.path(), None, message))
        };
        map_samples(held_out.samples.iter(), find_leak).into_iter().flatten().collect()
    }
}

impl<'a> Group<'a> {
    fn new(members: &[Member<'a>]) -> Self {
        Self {
            by_name: sort_members(members, |sample| name_order(sample.picture.path())),
            by_objects: sort_members(members, summarize_objects),
        }
    }

    fn find_near_copy(&self, query: Member, band: Band) -> Option<&'a Sample> {
        let name = name_order(query.sample.picture.path());
        let neighbour = get_window(&self.by_name, &name, NEIGHBOUR_COUNT).find(|other| {
            query.perceptual_hash.resembles(other.perceptual_hash, ADJACENT_PAIR)
                && count_matching_boxes(query, *other).is_some()
        });
        if let Some(neighbour) = neighbour {
            return Some(neighbour.sample);
        }

        let window = get_window(&self.by_objects, &summarize_objects(query.sample), RANKED_COUNT / 2);
        let mut ranked: Vec<_> = window
            .map(|other| (query.perceptual_hash.measure_similarity(other.perceptual_hash), other))
            .collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let is_conclusive = |match_count| match_count != 1 || self.by_name.len() <= MAX_SMALL_GROUP;
        let by_labels = ranked.iter().take(COMPARED_COUNT).find(|(_, other)| {
            query.perceptual_hash.resembles(other.perceptual_hash, ANY_PAIR)
                && count_matching_boxes(query, *other).is_some_and(is_conclusive)
        });
        let by_pixels = || {
            // Small objects hardly affect the ranking, so a copy need not come first. Nor need it have the same labels.
            let same_labels =
                ranked.iter().skip(1).find(|(_, other)| has_same_boxes(query.sample, other.sample));
            ranked.first().into_iter().chain(same_labels).find(|(similarity, other)| {
                *similarity >= MIN_COPY_SIMILARITY && compare_box_pixels(query, *other, band) == Some(true)
            })
        };
        by_labels.or_else(by_pixels).map(|(_, other)| other.sample)
    }
}

fn sort_members<'a, K: Ord>(members: &[Member<'a>], get_key: impl Fn(&Sample) -> K) -> Vec<(K, Member<'a>)> {
    let mut sorted: Vec<_> = members.iter().map(|&member| (get_key(member.sample), member)).collect();
    sorted.sort_by(|a, b| a.0.cmp(&b.0));
    sorted
}

/// Up to `radius` members on each side of `key`.
fn get_window<'a, 'b, K: Ord>(
    sorted: &'b [(K, Member<'a>)],
    key: &K,
    radius: usize,
) -> impl Iterator<Item = Member<'a>> + use<'a, 'b, K> {
    let index = sorted.partition_point(|(own, _)| own < key);
    sorted[index.saturating_sub(radius)..sorted.len().min(index + radius)].iter().map(|&(_, member)| member)
}

/// The number of objects and their area in millionths of the image, which resizing and flipping preserve.
fn summarize_objects(sample: &Sample) -> ObjectsKey {
    let area: f64 =
        normalize_boxes(sample, Orientation::NoTransforms).iter().map(|(_, bounds)| bounds.area()).sum();
    (sample.objects.len(), (area * 1e6) as u64)
}

/// The class and box of each object, in fractions of the image after `orientation` is applied to it.
fn normalize_boxes(sample: &Sample, orientation: Orientation) -> Vec<(usize, BoundingBox<f64>)> {
    let unit_square = Header { stored_size: (1, 1), orientation };
    let [x_scale, y_scale] = [sample.width, sample.height].map(|side| f64::from(side.max(1)).recip());
    let objects = sample.objects.iter();
    objects
        .map(|object| (object.class, unit_square.turn_upright(&object.bounds.scale(x_scale, y_scale))))
        .collect()
}

fn has_same_boxes(a: &Sample, b: &Sample) -> bool {
    let [x_scale, y_scale] =
        [(a.width, b.width), (a.height, b.height)].map(|(a, b)| f64::from(a) / f64::from(b.max(1)));
    let mut pairs = a.objects.iter().zip(&b.objects);
    a.objects.len() == b.objects.len()
        && pairs.all(|(a, b)| a.bounds.iou(&b.bounds.scale(x_scale, y_scale)) >= 0.8)
}

/// The number of boxes that match one to one, if that is at least three quarters of each image's.
fn count_matching_boxes(query: Member, other: Member) -> Option<usize> {
    /// Bounds the quadratic cost in crowded images.
    const MAX_BOXES: usize = 200;
    let (query_count, other_count) = (query.sample.objects.len(), other.sample.objects.len());
    let boxes = normalize_boxes(query.sample, Orientation::NoTransforms);
    let count_matches = |mut candidates: Vec<(usize, BoundingBox<f64>)>| {
        let mut match_count = 0;
        for (class, bounds) in boxes.iter().take(MAX_BOXES) {
            if let Some(index) =
                candidates.iter().position(|other| other.0 == *class && is_same_box(bounds, &other.1))
            {
                candidates.swap_remove(index);
                match_count += 1;
            }
        }
        match_count
    };
    let aligned =
        normalize_boxes(other.sample, query.perceptual_hash.find_orientation(other.perceptual_hash));
    // A crop from the right or the bottom keeps the pixel coordinates instead.
    let unscaled = Sample { width: query.sample.width, height: query.sample.height, ..other.sample.clone() };
    let match_count =
        count_matches(aligned).max(count_matches(normalize_boxes(&unscaled, Orientation::NoTransforms)));
    let has_similar_count = query_count.min(other_count) * 4 >= query_count.max(other_count) * 3;
    (has_similar_count && match_count * 4 >= query_count.max(other_count).min(MAX_BOXES) * 3)
        .then_some(match_count)
}

/// Whether two normalized boxes overlap well, or are small ones of one size that a slight shift separates.
fn is_same_box(a: &BoundingBox<f64>, b: &BoundingBox<f64>) -> bool {
    const MAX_SHIFT: f64 = 0.03;
    let (x, y) = (a.centre().0 - b.centre().0, a.centre().1 - b.centre().1);
    a.iou(b) >= 0.6 || x.hypot(y) <= MAX_SHIFT && a.iou(&b.translate(x, y)) >= 0.75
}

/// Whether the images have the same pixels within most boxes of either; `None` if one cannot be read.
fn compare_box_pixels(query: Member, other: Member, band: Band) -> Option<bool> {
    let sides = [query.sample, other.sample].map(|sample| sample.width.min(sample.height));
    let side = sides[0].min(sides[1]).clamp(1, MAX_THUMBNAIL_SIDE);
    let load = |sample: &Sample, orientation| {
        let shrink = Shrink { band, filter: Filter::Smooth, keep_whole: false };
        let shrunk = shrink.decode(&sample.picture.read().ok()?, |_| [side; 2]).ok()?;
        let mut image = DynamicImage::from(shrunk.picture.into_image());
        image.apply_orientation(orientation);
        Some((image.into_rgb8(), normalize_boxes(sample, orientation)))
    };
    let (query_image, query_boxes) = load(query.sample, Orientation::NoTransforms)?;
    let (other_image, other_boxes) =
        load(other.sample, query.perceptual_hash.find_orientation(other.perceptual_hash))?;
    let difference = measure_difference(&query_image, &other_image);
    let is_unchanged = |(_, bounds): &&(usize, BoundingBox<f64>)| {
        let bounds = bounds.clip(1.0, 1.0).scale(side.into(), side.into());
        let (columns, rows) =
            (bounds.x1 as usize..bounds.x2.ceil() as usize, bounds.y1 as usize..bounds.y2.ceil() as usize);
        let sum: f32 = rows.clone().flat_map(|row| &difference[row * side as usize..][columns.clone()]).sum();
        sum <= MAX_BOX_DIFFERENCE * (rows.len() * columns.len()) as f32
    };
    let unchanged_count = query_boxes.iter().chain(&other_boxes).filter(is_unchanged).count();
    Some(unchanged_count * 4 >= (query_boxes.len() + other_boxes.len()) * 3)
}

/// The mean absolute difference of each pixel, after each channel of `b` is given the mean and variance of `a`'s.
fn measure_difference(a: &RgbImage, b: &RgbImage) -> Vec<f32> {
    let mut difference = vec![0.0; a.pixels().len()];
    for channel in 0..3 {
        let [(a_mean, a_deviation), (b_mean, b_deviation)] = [a, b].map(|image| {
            let levels = || image.pixels().map(|pixel| f32::from(pixel[channel]));
            let mean = levels().sum::<f32>() / difference.len() as f32;
            (
                mean,
                (levels().map(|level| (level - mean).powi(2)).sum::<f32>() / difference.len() as f32).sqrt(),
            )
        });
        // Unbounded, the gain would erase the only object on a plain background.
        let gain = (a_deviation / b_deviation.max(1.0)).clamp(0.67, 1.5);
        for (sum, (a, b)) in difference.iter_mut().zip(a.pixels().zip(b.pixels())) {
            *sum += (f32::from(a[channel]) - a_mean - (f32::from(b[channel]) - b_mean) * gain).abs() / 3.0;
        }
    }
    difference
}
