//! The loss of Li et al. 2020: GIoU, and cross-entropy on objectness and on each class.

use std::sync::Arc;

use foveate_data::{BoundingBox, TrainingLabels, TrainingObject};

use super::{OBJECTNESS, YoloHead, YoloLevel};
use crate::nn::heads::FeatureMap;
use crate::nn::heads::loss::{Criterion, LossTerms, cells_inside, objects};
use crate::ops::iou::{giou_loss, shape_iou};
use crate::ops::math::{MASKED_LOGIT, cross_entropy, negative_cross_entropy, sigmoid};

/// An object takes its best anchor, and every other whose shape is this like its own.
const MATCH_IOU: f32 = 0.3;
/// An unmatched box that overlaps an object by more is not taught that it is empty.
const IGNORE_IOU: f32 = 0.5;
/// In the loss, a box's side is within `e` to this power of its anchor's.
const MAX_LOG_SIZE: f32 = 10.0;

#[derive(Debug, Clone, Copy)]
struct Positive {
    level: usize,
    /// The anchor's number in its level, counted cell by cell.
    slot: usize,
    iou: f32,
    object: TrainingObject,
}

pub(crate) struct Targets {
    positives: Vec<Positive>,
    /// For each level and anchor, whether it should say that it is empty.
    is_empty: Vec<Vec<bool>>,
    /// The level, anchor and unlabelled classes of each anchor that is empty only of the labelled classes.
    partial_negatives: Vec<(usize, usize, Arc<[usize]>)>,
    size: [f32; 2],
}

impl Criterion for YoloHead {
    type Targets = Targets;

    fn assign(&self, maps: &[FeatureMap], labels: &TrainingLabels, size: [f32; 2]) -> (Targets, f32) {
        let mut positives: Vec<_> =
            objects(labels).flat_map(|object| self.matches(maps, object, size)).collect();
        positives.sort_by(|a, b| (a.level, a.slot).cmp(&(b.level, b.slot)).then(b.iou.total_cmp(&a.iou)));
        positives.dedup_by_key(|positive| (positive.level, positive.slot));
        let mut is_empty: Vec<_> =
            self.levels.iter().zip(maps).map(|(level, map)| level.empty_slots(map, labels, size)).collect();
        positives.iter().for_each(|positive| is_empty[positive.level][positive.slot] = false);
        let mut partial_negatives = Vec::new();
        for (level, (map, is_empty)) in maps.iter().zip(&mut is_empty).enumerate() {
            let anchor_count = is_empty.len() / map.cells();
            for area in &labels.partial {
                let cells = cells_inside(map, map.in_cells(&area.bounds, size));
                let slots = cells.flat_map(|cell| cell * anchor_count..(cell + 1) * anchor_count);
                let empty_slots = slots.filter(|&slot| std::mem::take(&mut is_empty[slot]));
                partial_negatives
                    .extend(empty_slots.map(|slot| (level, slot, area.unlabelled_classes.clone())));
            }
        }
        let count = positives.len() as f32;
        (Targets { positives, is_empty, partial_negatives, size }, count)
    }

    fn apply(
        &self,
        maps: &[FeatureMap],
        targets: &Targets,
        gradients: &mut [&mut [f32]],
        scale: f32,
    ) -> LossTerms {
        let [mut box_loss, mut object_loss, mut class_loss] = [0.0; 3];
        for ((map, is_empty), gradient) in maps.iter().zip(&targets.is_empty).zip(&mut *gradients) {
            let width = map.values.len() / is_empty.len();
            let logit = |(values, &is_empty): (&[f32], &bool)| {
                if is_empty { values[OBJECTNESS] } else { MASKED_LOGIT }
            };
            let logits: Vec<_> = map.values.chunks(width).zip(is_empty).map(logit).collect();
            let mut grads = vec![0.0; logits.len()];
            object_loss += negative_cross_entropy(&logits, &mut grads, scale);
            gradient.fill(0.0);
            for ((gradient, grad), _) in
                gradient.chunks_mut(width).zip(grads).zip(is_empty).filter(|slot| *slot.1)
            {
                gradient[OBJECTNESS] = grad;
            }
        }

        for (level, slot, unlabelled) in &targets.partial_negatives {
            let width = maps[*level].channels / self.levels[*level].anchors.len();
            let logits = slot * width + OBJECTNESS..(slot + 1) * width;
            object_loss += partial_negative_loss(
                &maps[*level].values[logits.clone()],
                unlabelled,
                &mut gradients[*level][logits],
                scale,
            );
        }

        for positive in &targets.positives {
            let (level, map) = (&self.levels[positive.level], &maps[positive.level]);
            let width = map.channels / level.anchors.len();
            let values = &map.values[positive.slot * width..][..width];
            let gradient = &mut gradients[positive.level][positive.slot * width..][..width];
            let (loss, grads) = level.box_loss(map, positive, targets.size);
            box_loss += loss;
            gradient[..OBJECTNESS].copy_from_slice(&grads.map(|grad| grad * scale));

            let (loss, grad) = cross_entropy(values[OBJECTNESS], 1.0);
            object_loss += loss;
            gradient[OBJECTNESS] = grad * scale;

            let (logits, grads) = (&values[OBJECTNESS + 1..], &mut gradient[OBJECTNESS + 1..]);
            class_loss += negative_cross_entropy(logits, grads, scale) - logits[positive.object.class];
            grads[positive.object.class] -= scale;
        }
        LossTerms { box_loss, object_loss, class_loss }
    }
}

/// The loss of an anchor that may hold an object of an unlabelled class, and so is no negative for objectness alone:
/// the cross-entropy against zero of each labelled class's score, `objectness * class probability`.
///
/// `logits` are the objectness and then the classes. Adds `scale` times the gradient to `gradient`.
fn partial_negative_loss(logits: &[f32], unlabelled: &[usize], gradient: &mut [f32], scale: f32) -> f32 {
    let (objectness, no_object, mut loss) = (sigmoid(logits[0]), sigmoid(-logits[0]), 0.0);
    for index in (1..logits.len()).filter(|index| unlabelled.binary_search(&(index - 1)).is_err()) {
        let (score, other_class) = (objectness * sigmoid(logits[index]), sigmoid(-logits[index]));
        // `1 - score`, without cancellation.
        let complement = no_object + objectness * other_class;
        loss -= complement.ln();
        gradient[0] += scale * score * no_object / complement;
        gradient[index] += scale * score * other_class / complement;
    }
    loss
}

impl YoloHead {
    /// The anchors, in the cells of an object's centre, that should find it.
    fn matches(&self, maps: &[FeatureMap], object: &TrainingObject, size: [f32; 2]) -> Vec<Positive> {
        let shape = [object.bounds.width(), object.bounds.height()];
        let mut offers = Vec::new();
        for (level, (YoloLevel { anchors, .. }, map)) in self.levels.iter().zip(maps).enumerate() {
            let first = map.cell_at(map.in_cells(&object.bounds, size).centre()) * anchors.len();
            offers.extend((first..).zip(anchors).map(|(slot, &anchor)| Positive {
                level,
                slot,
                iou: shape_iou(anchor, shape),
                object: *object,
            }));
        }
        let best = offers.iter().fold(0.0, |best, offer| offer.iou.max(best));
        offers.retain(|offer| offer.iou >= best.min(MATCH_IOU));
        offers
    }
}

impl YoloLevel {
    /// Whether each anchor lies outside the ignored regions, and has a box that fits no object.
    fn empty_slots(&self, map: &FeatureMap, labels: &TrainingLabels, size: [f32; 2]) -> Vec<bool> {
        let (count, width) = (self.anchors.len(), map.channels / self.anchors.len());
        let mut is_empty = vec![true; map.cells() * count];
        for cell in labels.ignored.iter().flat_map(|region| cells_inside(map, map.in_cells(region, size))) {
            is_empty[cell * count..][..count].fill(false);
        }
        for TrainingObject { bounds, .. } in objects(labels) {
            // At an IoU over a half, each side is within a factor of two of the object's, and the centres are
            // under a third of the object's side apart. Both tests are far cheaper than decoding.
            let cells = map.in_cells(bounds, size);
            let ((x, y), side) = (cells.centre(), |side: f32| side * 2.0 / 3.0 + self.reach);
            let near = BoundingBox::from_centre(x, y, side(cells.width()), side(cells.height()));
            for (number, anchor) in self.anchors.iter().enumerate() {
                let exact = [(bounds.width() / anchor[0]).ln(), (bounds.height() / anchor[1]).ln()];
                for slot in cells_inside(map, near).map(|cell| cell * count + number) {
                    let values = map.array::<4>(slot * width);
                    if (0..2).all(|axis| (values[2 + axis] - exact[axis]).abs() < std::f32::consts::LN_2)
                        && self.decode_box(map, slot, values, size).iou(bounds) > IGNORE_IOU
                    {
                        is_empty[slot] = false;
                    }
                }
            }
        }
        is_empty
    }

    /// A matched anchor's GIoU loss, which counts up to double for a small object, and its gradient.
    fn box_loss(&self, map: &FeatureMap, positive: &Positive, size: [f32; 2]) -> (f32, [f32; 4]) {
        let values = map.array::<4>(positive.slot * (map.channels / self.anchors.len()));
        let [x, y, width, height] = values;
        let [width, height] = [width, height].map(|value| value.clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE));
        let (prediction, ground_truth) =
            (self.decode_box(map, positive.slot, [x, y, width, height], size), positive.object.bounds);
        let (loss, edges) = giou_loss(&prediction, &ground_truth);
        let weight = 2.0 - (ground_truth.area() / (size[0] * size[1])).min(1.0);
        let by_centre = |axis: usize| {
            let within = sigmoid(values[axis]);
            (edges[axis] + edges[axis + 2]) * map.strides(size)[axis] * self.reach * within * (1.0 - within)
        };
        let by_side = |axis: usize, side: f32| (edges[axis + 2] - edges[axis]) * 0.5 * side;
        let gradients =
            [by_centre(0), by_centre(1), by_side(0, prediction.width()), by_side(1, prediction.height())];
        (weight * loss, gradients.map(|gradient| weight * gradient))
    }
}

#[cfg(test)]
mod tests {
    use crate::nn::heads::Head;
    use crate::nn::heads::tests::{Batch, SIZE};

    #[test]
    fn the_boxes_left_out_are_all_those_that_fit_an_object() {
        let mut left_out = 0;
        for seed in 0..20 {
            let mut batch = Batch::new(crate::Arch::Yolov3, seed);
            batch.labels[0].ignored.clear();
            let Head::Yolo(head) = &batch.head else { unreachable!() };
            for (level, map) in head.levels.iter().zip(batch.maps(0)) {
                for (slot, is_empty) in
                    level.empty_slots(&map, &batch.labels[0], SIZE).into_iter().enumerate()
                {
                    let prediction = level.decode_box(&map, slot, map.array(slot * map.channels / 3), SIZE);
                    assert_eq!(
                        is_empty,
                        batch.labels[0]
                            .objects
                            .iter()
                            .all(|ground_truth| prediction.iou(&ground_truth.bounds) <= 0.5)
                    );
                    left_out += usize::from(!is_empty);
                }
            }
        }
        assert!(left_out > 20);
    }
}
