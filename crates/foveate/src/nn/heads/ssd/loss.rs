//! SSD's matching, hard negatives, softmax cross-entropy and smooth L1.

use std::sync::Arc;

use foveate_data::{BoundingBox, TrainingLabels, TrainingObject};

use super::{SsdHead, encode_box, prior_at};
use crate::nn::heads::FeatureMap;
use crate::nn::heads::loss::{Criterion, LossTerms, cells_inside, find_unlabelled_classes, objects};
use crate::ops::iou::shape_iou;
use crate::ops::math::{exp, softmax_cross_entropy};

const MATCH_IOU: f32 = 0.5;
const NEGATIVES_PER_POSITIVE: usize = 3;

/// A prior: its level, and its number there, counted cell by cell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    level: usize,
    index: usize,
}

/// What a prior should find.
#[derive(Debug, Clone, Copy)]
enum Role {
    Background,
    Ignored,
    /// An object's number, and the strength of its claim.
    Object(u32, f32),
}

pub(crate) struct Targets {
    /// Each matched prior, with its object's class and offsets.
    positives: Vec<(Slot, usize, [f32; 4])>,
    /// Each hard negative, with the classes that are not labelled there and so count as background.
    negatives: Vec<(Slot, Option<Arc<[usize]>>)>,
}

/// A level's class logits, and where its priors lie.
struct Level<'a> {
    scores: FeatureMap<'a>,
    priors: &'a [[f32; 2]],
    size: [f32; 2],
}

impl Level<'_> {
    /// A cell's priors, with their numbers.
    fn priors_at(&self, cell: usize) -> impl Iterator<Item = (usize, BoundingBox)> {
        let place = self.scores.coordinates(cell);
        let priors = self.priors.iter().map(move |&shape| prior_at(&self.scores, place, shape, self.size));
        (cell * self.priors.len()..).zip(priors)
    }

    /// Every prior that has half its area in `bounds`, among others: such a prior has its centre there too.
    fn priors_near(&self, bounds: &BoundingBox) -> impl Iterator<Item = (usize, BoundingBox)> {
        cells_inside(&self.scores, self.scores.in_cells(bounds, self.size))
            .flat_map(|cell| self.priors_at(cell))
    }

    fn may_match(&self, bounds: &BoundingBox) -> bool {
        self.priors.iter().any(|&shape| shape_iou(shape, [bounds.width(), bounds.height()]) >= MATCH_IOU)
    }
}

impl SsdHead {
    fn levels<'a>(&'a self, maps: &[FeatureMap<'a>], size: [f32; 2]) -> Vec<Level<'a>> {
        maps.iter()
            .step_by(2)
            .zip(&self.priors)
            .map(|(&scores, priors)| Level { scores, priors, size })
            .collect()
    }
}

impl Criterion for SsdHead {
    type Targets = Targets;

    fn assign(&self, maps: &[FeatureMap], labels: &TrainingLabels, size: [f32; 2]) -> (Targets, f32) {
        let levels = self.levels(maps, size);
        let objects: Vec<_> = objects(labels).copied().collect();
        let roles = match_priors(&levels, &objects, &labels.ignored);

        let unlabelled_at = |Slot { level, index }| {
            let Level { scores, priors, .. } = &levels[level];
            let areas = Some(&labels.partial).filter(|areas| !areas.is_empty())?;
            find_unlabelled_classes(areas, scores.cell_centre(index / priors.len(), size))
        };

        let (mut positives, mut candidates, mut odds) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (level, roles)) in levels.iter().zip(&roles).enumerate() {
            odds.clear();
            odds.extend(level.scores.values.iter().map(|logit| exp(logit.clamp(-40.0, 40.0))));
            for (index, (role, odds)) in roles.iter().zip(odds.chunks(odds.len() / roles.len())).enumerate() {
                let slot = Slot { level: number, index };
                match *role {
                    // The background's loss rises with this ratio, and the bits of a positive float keep its order.
                    Role::Background => {
                        let unlabelled: f32 = unlabelled_at(slot)
                            .map_or(0.0, |classes| classes.iter().map(|class| odds[class + 1]).sum());
                        let ratio =
                            (odds[1..].iter().sum::<f32>() - unlabelled).max(0.0) / (odds[0] + unlabelled);
                        candidates.push((ratio.to_bits(), slot))
                    }
                    Role::Ignored => {}
                    Role::Object(object, _) => {
                        let TrainingObject { class, bounds, .. } = &objects[object as usize];
                        let (cell, shape) =
                            (index / level.priors.len(), level.priors[index % level.priors.len()]);
                        let prior = prior_at(&level.scores, level.scores.coordinates(cell), shape, size);
                        positives.push((slot, *class, encode_box(&prior, bounds)));
                    }
                }
            }
        }
        // An image with no object still teaches what background looks like.
        let requested = NEGATIVES_PER_POSITIVE * positives.len().max(1);
        if requested < candidates.len() {
            candidates.select_nth_unstable_by(requested, |a, b| b.cmp(a));
            candidates.truncate(requested);
        }
        let count = positives.len() as f32;
        let negatives =
            candidates.into_iter().map(|(_, slot)| (slot, unlabelled_at(slot).cloned())).collect();
        (Targets { positives, negatives }, count)
    }

    fn apply(
        &self,
        maps: &[FeatureMap],
        targets: &Targets,
        gradients: &mut [&mut [f32]],
        scale: f32,
    ) -> LossTerms {
        gradients.iter_mut().for_each(|gradient| gradient.fill(0.0));
        let (mut box_loss, mut class_loss) = (0.0, 0.0);
        let positives = targets.positives.iter().map(|&(slot, class, _)| (slot, class + 1, None));
        let negatives = targets.negatives.iter().map(|(slot, unlabelled)| (*slot, 0, unlabelled.as_deref()));
        for (Slot { level, index }, answer, unlabelled) in positives.chain(negatives) {
            let width = maps[2 * level].channels / self.priors[level].len();
            let logits = &maps[2 * level].values[index * width..][..width];
            let grads = &mut gradients[2 * level][index * width..][..width];
            class_loss += softmax_cross_entropy(logits, answer, unlabelled.unwrap_or_default(), grads).0;
            grads.iter_mut().for_each(|grad| *grad *= scale);
        }
        for &(Slot { level, index }, _, offsets) in &targets.positives {
            for (at, offset) in (index * 4..).zip(offsets) {
                let error = maps[2 * level + 1].values[at] - offset;
                let grad = error.clamp(-1.0, 1.0);
                box_loss += grad * (error - 0.5 * grad);
                gradients[2 * level + 1][at] = grad * scale;
            }
        }
        LossTerms { box_loss, object_loss: 0.0, class_loss }
    }
}

/// Each prior goes to the object that it overlaps most, if enough, and each object gets its best prior.
fn match_priors(levels: &[Level], objects: &[TrainingObject], ignored: &[BoundingBox]) -> Vec<Vec<Role>> {
    let mut roles: Vec<_> = levels
        .iter()
        .map(|level| vec![Role::Background; level.scores.cells() * level.priors.len()])
        .collect();
    for (level, roles) in levels.iter().zip(&mut roles) {
        for region in ignored {
            let inside =
                level.priors_near(region).filter(|(_, prior)| prior.fraction_inside(region) >= MATCH_IOU);
            inside.for_each(|(index, _)| roles[index] = Role::Ignored);
        }
    }
    for (number, TrainingObject { bounds, .. }) in (0..).zip(objects) {
        let mut offer = |Slot { level, index }, strength: f32| {
            if !matches!(roles[level][index], Role::Object(_, held) if held >= strength) {
                roles[level][index] = Role::Object(number, strength);
            }
        };
        let mut best = (Slot { level: 0, index: 0 }, 0.0);
        for (number, level) in levels.iter().enumerate() {
            // Of the priors of one shape, none overlaps more than the one nearest to the object's centre.
            let cell = level.scores.cell_at(level.scores.in_cells(bounds, level.size).centre());
            for (index, prior) in level.priors_at(cell) {
                if prior.iou(bounds) > best.1 {
                    best = (Slot { level: number, index }, prior.iou(bounds));
                }
            }
            if level.may_match(bounds) {
                let overlaps = level.priors_near(bounds).map(|(index, prior)| (index, prior.iou(bounds)));
                for (index, iou) in overlaps.filter(|overlap| overlap.1 >= MATCH_IOU) {
                    offer(Slot { level: number, index }, iou);
                }
            }
        }
        if best.1 > 0.0 {
            offer(best.0, 1.0 + best.1);
        }
    }
    roles
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nn::heads::Head;
    use crate::nn::heads::tests::{Batch, SIZE};

    #[test]
    fn matching_equals_a_search_of_every_prior() {
        for seed in 0..20 {
            let batch = Batch::new(crate::Arch::Ssd, seed);
            let Head::Ssd(head) = &batch.head else { unreachable!() };
            let (maps, objects) = (batch.maps(0), &batch.labels[0].objects);
            let levels = head.levels(&maps, SIZE);
            let roles = match_priors(&levels, objects, &[]).concat();
            let cells =
                levels.iter().flat_map(|level| (0..level.scores.cells()).map(move |cell| (level, cell)));
            let priors: Vec<_> = cells.flat_map(|(level, cell)| level.priors_at(cell)).map(|p| p.1).collect();
            let best_of = |ground_truth: &BoundingBox| {
                priors.iter().map(|prior| prior.iou(ground_truth)).fold(0.0, f32::max)
            };
            for (prior, role) in priors.iter().zip(&roles) {
                let max = objects.iter().map(|object| prior.iou(&object.bounds)).fold(0.0, f32::max);
                match *role {
                    Role::Object(object, strength) if strength > 1.0 => {
                        let ground_truth = &objects[object as usize].bounds;
                        assert!((prior.iou(ground_truth) - best_of(ground_truth)).abs() < 1e-5);
                    }
                    Role::Object(_, strength) => assert!(strength == max && max >= 0.5),
                    _ => assert!(max < 0.5),
                }
            }
        }
    }
}
