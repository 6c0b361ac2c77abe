//! Running a refinement head on an anchor-free detector's boxes.

use foveate_data::BoundingBox;
use foveate_engine::{Input, Output, Precision, Region, Shape};

use super::two_stage::{SecondStage, Trace};
use crate::detection::Detection;
use crate::device::Compute;
use crate::error::Result;
use crate::model::Model;
use crate::nn::heads::roi::refinement::RefinementHead;
use crate::ops::nms::batched_nms;
use crate::preprocess::input::PreprocessedImage;

/// A refinement head on a device.
pub(crate) struct Refiner {
    stage: SecondStage,
    refinement: RefinementHead,
}

impl Refiner {
    pub fn new(refinement: RefinementHead, compute: &Compute, precision: Precision) -> Result<Self> {
        Ok(Self {
            stage: SecondStage::new(&refinement.network, refinement.head, compute, precision)?,
            refinement,
        })
    }

    pub fn set_weights(&mut self, model: &Model) -> Result<()> {
        self.stage.set_weights(model.trainable_network())
    }

    /// The confidence threshold that the detector must decode for the results to be whole from `requested` on.
    pub fn min_confidence(&self, requested: f32) -> f32 {
        requested.min(self.refinement.uncertain[0])
    }

    /// Revises the uncertain ones of `found`, which are the boxes, best first, of the image in `slot` of the
    /// detector's `outputs`. Returns them all after NMS at `iou_threshold`, and the traces of the revised ones.
    /// Every box is in pixels of the input, whose width and height are `input_size`.
    pub fn refine(
        &mut self,
        (outputs, slot): (&[Output], usize),
        input_size: [u32; 2],
        mut found: Vec<Detection>,
        iou_threshold: f32,
    ) -> Result<(Vec<Detection>, Vec<Trace>)> {
        let (chosen, limits) = (self.refinement.select_uncertain(&found), input_size.map(|side| side as f32));
        let region = |found: &Detection| Region { sample: 0, edges: found.bounds.to_array(), limits };
        let regions: Vec<_> = found[chosen.clone()].iter().map(region).collect();
        let mut traces = Vec::with_capacity(regions.len());
        self.stage.classify_regions(&[slice_feature_map(outputs, slot)], &regions, |region, rows| {
            let own = &mut found[chosen.start + traces.len()];
            let proposal = own.bounds;
            *own = RefinementHead::refine(own, [rows[0], rows[1]]);
            let glimpses = rows[2..].iter().map(|glimpse| region.window(glimpse).into()).collect();
            traces.push(Trace { detection: *own, proposal, glimpses });
        })?;
        Ok((batched_nms(found, iou_threshold), traces))
    }

    /// Does the most work that an image can cause, on boxes of every size up to the whole input.
    pub fn run_worst_case(&mut self, place: (&[Output], usize), input_size: [u32; 2]) -> Result<()> {
        let (count, [width, height]) =
            (self.refinement.head.regions.proposals, input_size.map(|side| side as f32));
        let make_detection = |number: usize| {
            let fraction = (number as f32 / count as f32).powi(2);
            let bounds =
                BoundingBox::from_centre(width / 2.0, height / 2.0, width * fraction, height * fraction);
            Detection { class: 0, score: self.refinement.uncertain[0], bounds }
        };
        let found = (1..=count).map(make_detection).collect();
        self.refine(place, input_size, found, 1.0).map(drop)
    }
}

/// One image's part of the map, which is the last output.
fn slice_feature_map<'a>(outputs: &[Output<'a>], slot: usize) -> Input<'a> {
    let Output { shape, values, .. } = outputs[outputs.len() - 1];
    let shape = Shape { n: 1, ..shape };
    Input::f32(shape, &values[slot * shape.count()..][..shape.count()])
}

/// How each of `found`, in the pixels of `input`'s image, came about: as one of `refined` tells, or at first sight.
pub(crate) fn build_traces(
    input: &PreprocessedImage,
    found: Vec<Detection>,
    mut refined: Vec<Trace>,
) -> Vec<Trace> {
    for Trace { detection, proposal, glimpses } in &mut refined {
        let boxes = [&mut detection.bounds, proposal].into_iter().chain(glimpses);
        boxes.for_each(|bounds| *bounds = input.to_image(bounds));
    }
    let trace = |detection: Detection| {
        let own = refined.iter().find(|trace| trace.detection == detection);
        own.cloned().unwrap_or(Trace { detection, proposal: detection.bounds, glimpses: Vec::new() })
    };
    found.into_iter().map(trace).collect()
}
