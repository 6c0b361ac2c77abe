//! What the one-stage losses share: target assignment and then the loss, each in parallel over a batch.

use std::ops::Range;
use std::sync::Arc;

use foveate_data::{BoundingBox, PartiallyLabelledArea, TrainingLabels, TrainingObject};
use foveate_engine::Output;
use rayon::prelude::*;

use super::FeatureMap;

/// The loss of a batch.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Loss {
    /// Each part with its name, weighted as it is in the total.
    pub parts: Vec<(&'static str, f32)>,
    /// What else is worth watching, in the order of [`Head::metric_names`](crate::Head::metric_names).
    pub metrics: Vec<f32>,
    /// What the parts are means over, such as the matched anchors. They were divided by this, or by 1 if that is more.
    pub divisor: f32,
}

impl Loss {
    /// The sum of the parts.
    pub fn total(&self) -> f32 {
        self.parts.iter().map(|part| part.1).sum()
    }
}

/// The terms of a one-stage detector's loss. One that a detector lacks is 0.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LossTerms {
    pub box_loss: f32,
    pub object_loss: f32,
    pub class_loss: f32,
}

/// A detector's loss on one image.
pub(crate) trait Criterion: Sync {
    /// What each output should be. No gradient flows through it.
    type Targets: Send + Sync;

    /// The targets, and the image's contribution to the number that divides the batch's loss.
    fn assign(&self, maps: &[FeatureMap], labels: &TrainingLabels, size: [f32; 2]) -> (Self::Targets, f32);

    /// The parts of the undivided loss. Fills `gradients` with `scale` times the gradient of their sum.
    fn apply(
        &self,
        maps: &[FeatureMap],
        targets: &Self::Targets,
        gradients: &mut [&mut [f32]],
        scale: f32,
    ) -> LossTerms;
}

/// The parts of a batch's loss, and its [`Loss::divisor`]. Every sum over images runs in their order.
pub(crate) fn compute_batch_loss<C: Criterion>(
    criterion: &C,
    outputs: &mut [Output],
    labels: &[TrainingLabels],
    size: [f32; 2],
) -> (LossTerms, f32) {
    let maps_of = |image| outputs.iter().map(|output| FeatureMap::of(output, image)).collect();
    let maps: Vec<Vec<FeatureMap>> = (0..labels.len()).map(maps_of).collect();
    let mut gradients: Vec<Vec<&mut [f32]>> = labels.iter().map(|_| Vec::new()).collect();
    for output in outputs {
        let parts = output.gradient.chunks_mut(output.values.len() / labels.len());
        gradients.iter_mut().zip(parts).for_each(|(image, part)| image.push(part));
    }

    let assigned: Vec<_> =
        (&maps, labels).into_par_iter().map(|(maps, labels)| criterion.assign(maps, labels, size)).collect();
    let divisor = assigned.iter().map(|image| image.1).sum::<f32>();
    let scale = divisor.max(1.0).recip();
    let losses: Vec<_> = (&maps, &assigned, &mut gradients)
        .into_par_iter()
        .map(|(maps, (targets, _), gradients)| criterion.apply(maps, targets, gradients, scale))
        .collect();
    let mean = |term: fn(&LossTerms) -> f32| losses.iter().map(term).sum::<f32>() * scale;
    let terms = LossTerms {
        box_loss: mean(|terms| terms.box_loss),
        object_loss: mean(|terms| terms.object_loss),
        class_loss: mean(|terms| terms.class_loss),
    };
    (terms, divisor)
}

/// The objects that can be learned: those whose box covers something.
pub(crate) fn objects(labels: &TrainingLabels) -> impl Iterator<Item = &TrainingObject> {
    labels.objects.iter().filter(|object| object.bounds.is_finite() && object.bounds.area() > 0.0)
}

/// The classes that are not labelled at a point of the input, if there are any.
pub(crate) fn find_unlabelled_classes(
    areas: &[PartiallyLabelledArea],
    (x, y): (f32, f32),
) -> Option<&Arc<[usize]>> {
    let contains =
        |bounds: &BoundingBox| (bounds.x1..bounds.x2).contains(&x) && (bounds.y1..bounds.y2).contains(&y);
    areas.iter().find(|area| contains(&area.bounds)).map(|area| &area.unlabelled_classes)
}

/// Along one side of a grid of `count` cells, those whose centres lie from `start` to `end`, given in cells.
pub(crate) fn centres_between(start: f32, end: f32, count: usize) -> Range<usize> {
    let first_from = |edge: f32| ((edge - 0.5).ceil() as usize).min(count);
    first_from(start)..first_from(end)
}

/// The cells of a map whose centres lie in `bounds`, which is given in cells.
pub(crate) fn cells_inside(map: &FeatureMap, bounds: BoundingBox) -> impl Iterator<Item = usize> + use<> {
    let (width, columns) = (map.width, centres_between(bounds.x1, bounds.x2, map.width));
    let rows = centres_between(bounds.y1, bounds.y2, map.height);
    rows.flat_map(move |row| columns.clone().map(move |column| row * width + column))
}
