//! Task-aligned assignment (Feng et al. 2021), with cross-entropy on IoU-aware scores and a GIoU loss.

use std::borrow::Cow;

use foveate_data::{BoundingBox, PartiallyLabelledArea, TrainingLabels, TrainingObject};

use super::{AnchorFreeHead, MAX_LOG_DISTANCE, box_around, distance};
use crate::nn::heads::FeatureMap;
use crate::nn::heads::loss::{Criterion, LossTerms, cells_inside, centres_between, objects};
use crate::ops::iou::giou_loss;
use crate::ops::math::{MASKED_LOGIT, negative_cross_entropy, sigmoid};

/// How many cells an object claims.
const TOP_K: usize = 10;
const BOX_WEIGHT: f32 = 2.5;

/// A cell that should find an object.
#[derive(Debug, Clone, Copy)]
struct Assignment {
    level: usize,
    cell: usize,
    /// The object's number in its image.
    object: usize,
    iou: f32,
    /// `sqrt(score) * iou^6`
    alignment: f32,
}

pub(crate) struct Targets {
    /// Each claim that stands, with its object and the score that the cell should give it.
    positives: Vec<(Assignment, TrainingObject, f32)>,
    /// The level and cell of each unclaimed cell in an ignored region, in order.
    ignored: Vec<(usize, usize)>,
    partial: Vec<PartiallyLabelledArea>,
}

/// A level's outputs, with every cell's distances decoded.
struct Level<'a> {
    scores: FeatureMap<'a>,
    distances: Vec<f32>,
    per_pixel: f32,
}

impl Criterion for AnchorFreeHead {
    type Targets = Targets;

    fn assign(&self, maps: &[FeatureMap], labels: &TrainingLabels, _: [f32; 2]) -> (Targets, f32) {
        let levels: Vec<_> = (maps.as_chunks().0.iter().zip(&self.strides))
            .map(|(&[scores, sides], stride)| Level {
                scores,
                distances: sides.values.iter().map(|&side| distance(side)).collect(),
                per_pixel: stride.recip(),
            })
            .collect();
        let objects: Vec<_> = objects(labels).copied().collect();
        let mut assignments: Vec<_> = objects
            .iter()
            .enumerate()
            .flat_map(|(number, object)| assign_object(&levels, number, object))
            .collect();
        // A cell that is claimed twice goes to the object that its box fits best.
        assignments.sort_by(|a, b| (a.level, a.cell).cmp(&(b.level, b.cell)).then(b.iou.total_cmp(&a.iou)));
        assignments.dedup_by_key(|assign_object| (assign_object.level, assign_object.cell));

        let mut best = vec![(f32::MIN_POSITIVE, 0.0f32); objects.len()];
        for assign_object in &assignments {
            let (alignment, iou) = &mut best[assign_object.object];
            (*alignment, *iou) = (alignment.max(assign_object.alignment), iou.max(assign_object.iou));
        }
        let with_score = |assign_object: &Assignment| {
            let (alignment, iou) = best[assign_object.object];
            (*assign_object, objects[assign_object.object], assign_object.alignment / alignment * iou)
        };
        let positives: Vec<_> = assignments.iter().map(with_score).collect();
        let total = positives.iter().map(|positive| positive.2).sum();
        let ignored = ignored_cells(&levels, &labels.ignored, &assignments);
        (Targets { positives, ignored, partial: labels.partial.clone() }, total)
    }

    fn apply(
        &self,
        maps: &[FeatureMap],
        targets: &Targets,
        gradients: &mut [&mut [f32]],
        scale: f32,
    ) -> LossTerms {
        let (maps, gradients) = (maps.as_chunks::<2>().0, gradients.as_chunks_mut::<2>().0);
        let (mut box_loss, mut class_loss) = (0.0, 0.0);
        for (level, ([scores, _], [score_gradients, side_gradients])) in
            maps.iter().zip(&mut *gradients).enumerate()
        {
            side_gradients.fill(0.0);
            let logits = mask_unlabelled_classes(scores, &targets.partial, self.strides[level]);
            let gaps = targets.ignored.iter().filter(|ignored| ignored.0 == level).map(|ignored| ignored.1);
            let mut start = 0;
            for end in gaps.chain([scores.cells()]).map(|cell| cell * scores.channels) {
                class_loss +=
                    negative_cross_entropy(&logits[start..end], &mut score_gradients[start..end], scale);
                start = scores.values.len().min(end + scores.channels);
                score_gradients[end..start].fill(0.0);
            }
        }

        for &(Assignment { level, cell, .. }, object, score) in &targets.positives {
            let ([scores, sides], [score_gradients, side_gradients]) = (&maps[level], &mut gradients[level]);
            // Cross-entropy is linear in its target, so this corrects the target of zero above.
            let index = cell * scores.channels + object.class;
            class_loss -= score * scores.values[index];
            score_gradients[index] -= score * scale;

            let (outputs, per_pixel) = (sides.array::<4>(cell * 4), self.strides[level].recip());
            let distances = outputs.map(distance);
            let prediction = box_around(sides.coordinates(cell), distances);
            let (loss, grads) = giou_loss(&prediction, &object.bounds.scale(per_pixel, per_pixel));
            box_loss += BOX_WEIGHT * score * loss;
            for (side, outwards) in [-1.0, -1.0, 1.0, 1.0].into_iter().enumerate() {
                let gradient = BOX_WEIGHT * score * scale * grads[side] * outwards * distances[side];
                // An output beyond the cap may still come back.
                side_gradients[cell * 4 + side] =
                    if outputs[side] > MAX_LOG_DISTANCE { gradient.max(0.0) } else { gradient };
            }
        }
        LossTerms { box_loss, object_loss: 0.0, class_loss }
    }
}

/// The level's class logits, with those of unlabelled classes replaced by [`MASKED_LOGIT`].
fn mask_unlabelled_classes<'a>(
    scores: &FeatureMap<'a>,
    areas: &[PartiallyLabelledArea],
    stride: f32,
) -> Cow<'a, [f32]> {
    let mut logits = Cow::Borrowed(scores.values);
    for area in areas {
        let logits = logits.to_mut();
        for cell in cells_inside(scores, area.bounds.scale(stride.recip(), stride.recip())) {
            area.unlabelled_classes
                .iter()
                .for_each(|class| logits[cell * scores.channels + class] = MASKED_LOGIT);
        }
    }
    logits
}

/// The best aligned of the cells whose centres are in the object, best first.
fn assign_object(levels: &[Level], number: usize, object: &TrainingObject) -> Vec<Assignment> {
    let mut best: Vec<Assignment> = Vec::with_capacity(TOP_K + 1);
    let mut min_alignment = -1.0;
    // Coarse levels come first, as their few cells soon raise the bar for a large object.
    for (level, Level { scores, distances, per_pixel }) in levels.iter().enumerate().rev() {
        let ground_truth = object.bounds.scale(*per_pixel, *per_pixel);
        // An object that lies between the centres of even the finest level takes the cells nearest to it.
        let (x, y) = ground_truth.centre();
        let reach = if level == 0 {
            ground_truth.enclose(&BoundingBox::from_centre(x, y, 1.0, 1.0))
        } else {
            ground_truth
        };
        let columns = centres_between(reach.x1, reach.x2, scores.width);
        for row in centres_between(reach.y1, reach.y2, scores.height) {
            for column in columns.clone() {
                let cell = row * scores.width + column;
                let iou =
                    box_around([column as f32, row as f32], distances.as_chunks().0[cell]).iou(&ground_truth);
                let fit = (iou * iou) * (iou * iou) * (iou * iou);
                if fit <= min_alignment {
                    continue;
                }
                let alignment = sigmoid(scores.values[cell * scores.channels + object.class]).sqrt() * fit;
                if alignment > min_alignment {
                    let place = best.partition_point(|assign_object| assign_object.alignment >= alignment);
                    best.insert(place, Assignment { level, cell, object: number, iou, alignment });
                    best.truncate(TOP_K);
                    min_alignment = best.get(TOP_K - 1).map_or(min_alignment, |last| last.alignment);
                }
            }
        }
    }
    best
}

/// `assignments` are in the order of their levels and cells.
fn ignored_cells(
    levels: &[Level],
    regions: &[BoundingBox],
    assignments: &[Assignment],
) -> Vec<(usize, usize)> {
    let mut ignored = Vec::new();
    for (level, Level { scores, per_pixel, .. }) in levels.iter().enumerate().filter(|_| !regions.is_empty())
    {
        let mut is_inside = vec![false; scores.cells()];
        for region in regions {
            cells_inside(scores, region.scale(*per_pixel, *per_pixel))
                .for_each(|cell| is_inside[cell] = true);
        }
        ignored.extend((0..is_inside.len()).filter(|&cell| is_inside[cell]).map(|cell| (level, cell)));
    }
    ignored.retain(|place| {
        assignments
            .binary_search_by_key(place, |assign_object| (assign_object.level, assign_object.cell))
            .is_err()
    });
    ignored
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nn::heads::Head;
    use crate::nn::heads::tests::{Batch, SIZE};

    #[test]
    fn an_object_takes_the_ten_best_aligned_cells_inside_it() {
        for seed in 0..20 {
            let mut batch = Batch::new(crate::Arch::AnchorFree, seed);
            batch.labels[0].objects.truncate(1);
            let Head::AnchorFree(head) = &batch.head else { unreachable!() };
            let (maps, TrainingObject { class, bounds, .. }) = (batch.maps(0), batch.labels[0].objects[0]);
            let mut all = Vec::new();
            for (level, stride) in head.strides.iter().enumerate() {
                for cell in 0..maps[2 * level].cells() {
                    let [x, y] = maps[2 * level].coordinates(cell).map(|at| (at + 0.5) * stride);
                    let [left, top, right, bottom] =
                        maps[2 * level + 1].array(cell * 4).map(|v| v.exp() * stride);
                    let iou = BoundingBox::new(x - left, y - top, x + right, y + bottom).iou(&bounds);
                    let score = 1.0 / (1.0 + (-maps[2 * level].values[cell * 3 + class]).exp());
                    if (bounds.x1..bounds.x2).contains(&x) && (bounds.y1..bounds.y2).contains(&y) {
                        all.push((score.sqrt() * iou.powi(6), iou, level, cell));
                    }
                }
            }
            all.sort_by(|a, b| b.0.total_cmp(&a.0));
            all.truncate(10);
            let best_iou = all.iter().map(|cell| cell.1).fold(0.0, f32::max);
            let positives = head.assign(&maps, &batch.labels[0], SIZE).0.positives;
            assert_eq!(positives.len(), all.len());
            for (assign_object, _, score) in positives {
                let expected = all
                    .iter()
                    .find(|cell| (cell.2, cell.3) == (assign_object.level, assign_object.cell))
                    .unwrap();
                assert!((score - expected.0 / all[0].0 * best_iou).abs() < 1e-4);
            }
        }
    }
}
