//! COCO's greedy matching of detections to ground truth, in memory that is linear in their number.
//!
//! No IoU matrix is stored: each detection is matched for every area range and IoU threshold in one pass.

use std::ops::Range;

use foveate_data::{BoundingBox, Object, Sample};
use rayon::prelude::*;

use crate::detection::{Detection, counts_as_object, rank_by_group};
use crate::precision_recall::{MatchResult, average_precision, curve};
use crate::scores::{CurvePoint, mean};

/// The number of IoU thresholds, which run from 0.5 to 0.95.
pub(crate) const IOU_COUNT: usize = 10;
/// The inclusive area ranges: all, small, medium and large.
pub(crate) const AREA_RANGES: [[f64; 2]; 4] = [[0.0, 1e10], [0.0, 1024.0], [1024.0, 9216.0], [9216.0, 1e10]];

/// The bit of a mask that stands for an area range and an IoU threshold.
const fn mask_bit(range: usize, iou_index: usize) -> u64 {
    1 << (range * IOU_COUNT + iou_index)
}

/// The values of NumPy's `linspace(0.5, 0.95, 10)`, bit for bit.
fn iou_threshold(index: usize) -> f64 {
    if index + 1 == IOU_COUNT { 0.95 } else { 0.5 + index as f64 * ((0.95 - 0.5) / 9.0) }
}

/// The area as pycocotools computes it, from the width and height in the file.
fn coco_area(bounds: &BoundingBox<f64>) -> f64 {
    let [_, _, width, height] = bounds.to_corner_and_size();
    width * height
}

fn is_in_range(area: f64, range: usize) -> bool {
    (AREA_RANGES[range][0]..=AREA_RANGES[range][1]).contains(&area)
}

/// For each area range, whether the object counts towards recall.
fn counted_ranges(object: &Object) -> [bool; AREA_RANGES.len()] {
    let area = object.area.unwrap_or_else(|| coco_area(&object.bounds));
    std::array::from_fn(|range| counts_as_object(object) && is_in_range(area, range))
}

/// Some of an image's objects, sorted by their left edges so that those near a box are found without a full scan.
pub(crate) struct ObjectIndex<'a> {
    /// Each with its index in the image.
    objects: Vec<(usize, &'a Object)>,
    /// The greatest right edge among each prefix of `objects`.
    right_edges: Vec<f64>,
}

impl<'a> ObjectIndex<'a> {
    pub fn new(sample: &'a Sample, is_included: impl Fn(&Object) -> bool) -> Self {
        let mut objects: Vec<_> =
            sample.objects.iter().enumerate().filter(|own| is_included(own.1)).collect();
        objects.sort_by(|a, b| a.1.bounds.x1.total_cmp(&b.1.bounds.x1));
        let running_max = |max: &mut f64, (_, object): &(usize, &Object)| {
            *max = max.max(object.bounds.x2);
            Some(*max)
        };
        Self { right_edges: objects.iter().scan(f64::MIN, running_max).collect(), objects }
    }

    /// The objects that intersect `bounds`: each one's slot in this index, its index in the image, and itself.
    pub fn find_intersecting(
        &self,
        bounds: BoundingBox<f64>,
    ) -> impl Iterator<Item = (usize, usize, &'a Object)> {
        let start = self.right_edges.partition_point(|&edge| edge <= bounds.x1);
        let end = self.objects.partition_point(|(_, object)| object.bounds.x1 < bounds.x2);
        (start..end)
            .map(|slot| (slot, self.objects[slot].0, self.objects[slot].1))
            .filter(move |(.., object)| object.bounds.intersection(&bounds) > 0.0)
    }
}

/// How one detection was matched.
pub(crate) struct Match {
    /// An index into the detections.
    pub detection: usize,
    pub sample: usize,
    pub score: f64,
    /// The index of the object that it matched at an IoU of 0.5, over all areas.
    pub object: Option<usize>,
    /// Its rank among its image's detections of the class, from 0.
    rank: usize,
    /// Masks of [`mask_bit`]s.
    matched: u64,
    ignored: u64,
}

impl Match {
    /// Whether it is a true positive; `None` if it is ignored.
    pub fn is_true_positive(&self, range: usize, iou_index: usize) -> Option<bool> {
        let bit = mask_bit(range, iou_index);
        (self.ignored & bit == 0).then_some(self.matched & bit != 0)
    }
}

/// The matched detections of one class.
pub(crate) struct ClassMatches {
    /// By descending score, then by image id.
    pub matches: Vec<Match>,
    /// The objects that count in each area range.
    pub object_counts: [usize; AREA_RANGES.len()],
}

impl ClassMatches {
    /// The detections that count, where each image has at most `max_detections`.
    pub fn match_results(&self, range: usize, iou_index: usize, max_detections: usize) -> Vec<MatchResult> {
        let match_result = |own: &Match| {
            let is_true_positive = own.is_true_positive(range, iou_index)?;
            Some(MatchResult { sample: own.sample, score: own.score, is_true_positive })
        };
        self.matches.iter().filter(|own| own.rank < max_detections).filter_map(match_result).collect()
    }

    pub fn curve(&self, range: usize, iou_index: usize, max_detections: usize) -> Vec<CurvePoint> {
        curve(&self.match_results(range, iou_index, max_detections), self.object_counts[range], |_| 1)
    }

    /// AP, averaged over some IoU thresholds; `None` if the area range has no object.
    pub fn mean_ap(&self, range: usize, iou_indices: Range<usize>, max_detections: usize) -> Option<f64> {
        let iou_indices = iou_indices.filter(|_| self.object_counts[range] > 0);
        mean(iou_indices.map(|index| average_precision(&self.curve(range, index, max_detections))))
    }

    /// Recall, averaged over all IoU thresholds; `None` if the area range has no object.
    pub fn mean_recall(&self, range: usize, max_detections: usize) -> Option<f64> {
        let mask: u64 = (0..IOU_COUNT).map(|index| mask_bit(range, index)).sum();
        let counted = self.matches.iter().filter(|own| own.rank < max_detections);
        let hits: u64 = counted.map(|own| u64::from((own.matched & !own.ignored & mask).count_ones())).sum();
        let object_count = self.object_counts[range];
        (object_count > 0).then(|| hits as f64 / (object_count * IOU_COUNT) as f64)
    }
}

/// Matches every detection. Matching is greedy by score, so a cap on detections only drops matches.
pub(crate) fn match_classes(
    class_count: usize,
    samples: &[Sample],
    detections: &[Detection],
) -> Vec<ClassMatches> {
    let mut object_counts = vec![[0; AREA_RANGES.len()]; class_count];
    for object in samples.iter().flat_map(|sample| &sample.objects) {
        let counts = object_counts[object.class].iter_mut().zip(counted_ranges(object));
        counts.for_each(|(count, is_counted)| *count += usize::from(is_counted));
    }
    let image_ranks = rank_image_ids(samples);
    let match_class = |(mut ranked, object_counts): (Vec<usize>, _)| {
        ranked.sort_by_key(|&index| image_ranks[detections[index].sample]);
        let mut matches: Vec<_> = ranked
            .par_chunk_by(|&a, &b| detections[a].sample == detections[b].sample)
            .flat_map_iter(|ranked| match_image(samples, detections, ranked))
            .collect();
        matches.sort_by(|a, b| b.score.total_cmp(&a.score));
        ClassMatches { matches, object_counts }
    };
    let by_class = rank_by_group(samples, detections, class_count, |detection| detection.class);
    by_class.into_par_iter().zip(object_counts).map(match_class).collect()
}

/// Each sample's rank in the order of image ids, which breaks ties between scores.
fn rank_image_ids(samples: &[Sample]) -> Vec<usize> {
    let mut order: Vec<_> = (0..samples.len()).collect();
    order.sort_by_key(|&index| {
        let sample = &samples[index];
        (sample.id.parse::<i64>().ok().filter(|_| !sample.id_is_quoted), &sample.id)
    });
    let mut ranks = vec![0; samples.len()];
    order.into_iter().enumerate().for_each(|(rank, index)| ranks[index] = rank);
    ranks
}

/// An object that a detection overlaps by the lowest IoU threshold.
struct Candidate {
    slot: usize,
    index: usize,
    iou: f64,
    is_crowd: bool,
    is_counted: [bool; AREA_RANGES.len()],
}

/// Matches `ranked`, the indices of one image's detections of one class by descending score.
fn match_image(samples: &[Sample], detections: &[Detection], ranked: &[usize]) -> Vec<Match> {
    let Detection { sample, class, .. } = detections[ranked[0]];
    let objects = ObjectIndex::new(&samples[sample], |object| object.class == class);
    let mut taken_masks = vec![0_u64; objects.objects.len()];
    let match_detection = |(rank, &detection): (usize, &usize)| {
        let Detection { score, bounds, .. } = detections[detection];
        let area = coco_area(&bounds);
        let candidate = |(slot, index, object): (usize, usize, &Object)| {
            let intersection = bounds.intersection(&object.bounds);
            let union = if object.crowd { area } else { area + coco_area(&object.bounds) - intersection };
            let iou = intersection / union;
            (iou >= iou_threshold(0)).then(|| Candidate {
                slot,
                index,
                iou,
                is_crowd: object.crowd,
                is_counted: counted_ranges(object),
            })
        };
        let mut candidates: Vec<_> = objects.find_intersecting(bounds).filter_map(candidate).collect();
        // Among equal IoUs, pycocotools takes the last object.
        candidates.sort_by(|a, b| b.iou.total_cmp(&a.iou).then(b.index.cmp(&a.index)));

        let mut result = Match { detection, sample, score, object: None, rank, matched: 0, ignored: 0 };
        for range in 0..AREA_RANGES.len() {
            for iou_index in 0..IOU_COUNT {
                let bit = mask_bit(range, iou_index);
                let mut available = candidates
                    .iter()
                    .take_while(|own| own.iou >= iou_threshold(iou_index))
                    .filter(|own| own.is_crowd || taken_masks[own.slot] & bit == 0);
                let best = available.clone().find(|own| own.is_counted[range]).or_else(|| available.next());
                if !best.map_or(is_in_range(area, range), |best| best.is_counted[range]) {
                    result.ignored |= bit;
                }
                if let Some(best) = best {
                    taken_masks[best.slot] |= bit;
                    result.matched |= bit;
                    result.object = result.object.or((bit == mask_bit(0, 0)).then_some(best.index));
                }
            }
        }
        result
    };
    ranked.iter().enumerate().map(match_detection).collect()
}
