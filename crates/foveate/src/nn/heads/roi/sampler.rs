//! All that is random in a training step: its regions, their episodes' noise, and dropout.

use std::sync::Arc;

use foveate_data::{BoundingBox, TrainingLabels, TrainingObject};
use foveate_engine::{Input, Region, Shape};
use rand::RngExt;
use rand::seq::SliceRandom;

use super::RegionHead;
use crate::nn::heads::loss::find_unlabelled_classes;
use crate::nn::roi_settings::Policy;

/// A region with at least this IoU shows its object.
pub(super) const FOREGROUND_IOU: f32 = 0.5;

/// What is known of one image of a batch, in pixels of the input.
#[derive(Debug, Clone, Default)]
pub(crate) struct ImageProposals {
    /// The width and height of the image, which lies in the top left corner.
    pub size: [f32; 2],
    pub proposals: Vec<BoundingBox>,
    pub labels: TrainingLabels,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum RoiTarget {
    Object(TrainingObject),
    Background,
    /// The image has no region of the wanted kind, and this only keeps the batch's shape.
    Nothing,
}

#[derive(Debug, Clone)]
pub(super) struct RoiSample {
    pub region: Region,
    pub truth: RoiTarget,
    /// Its rows of the outputs, which follow those of the example before.
    pub episodes: usize,
    /// For a refinement head, the detection that the outputs change.
    pub proposal: Option<ProposalTarget>,
    /// For a background region, the classes that its image does not label, which count as background.
    pub unlabelled_classes: Option<Arc<[usize]>>,
}

/// The examples of a step, and the inputs that follow from them.
pub(crate) struct RoiSamples {
    pub(super) examples: Vec<RoiSample>,
    /// For each episode, what is added to its glimpses.
    pub(super) offsets: Vec<f32>,
    regions: Vec<f32>,
    /// Each episode's row among the regions, and that region.
    episodes: [Vec<f32>; 2],
    masks: Vec<Vec<u8>>,
}

impl ImageProposals {
    /// The regions that show an object, among them the objects' own boxes, and those that show none.
    fn candidates(&self, least_overlap: f32) -> [Vec<(BoundingBox, RoiTarget)>; 2] {
        let TrainingLabels { objects, ignored, .. } = &self.labels;
        let (mut foreground, mut near, mut far) = (Vec::new(), Vec::new(), Vec::new());
        let boxes = objects.iter().map(|object| &object.bounds).chain(&self.proposals);
        for &bounds in boxes.filter(|bounds| !bounds.is_empty()) {
            let overlaps = objects.iter().map(|object| (object.bounds.iou(&bounds), object));
            match overlaps.max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((FOREGROUND_IOU.., object)) => foreground.push((bounds, RoiTarget::Object(*object))),
                _ if ignored.iter().any(|area| bounds.fraction_inside(area) > 0.5) => {}
                Some((overlap, _)) if overlap >= least_overlap => near.push((bounds, RoiTarget::Background)),
                _ => far.push((bounds, RoiTarget::Background)),
            }
        }
        [foreground, if near.is_empty() { far } else { near }]
    }
}

impl RegionHead {
    /// The episodes of a region that shows an object, and of one that shows none.
    pub(super) fn episodes(&self) -> [usize; 2] {
        let exploring = self.glimpses.filter(|own| own.policy != Policy::Fixed);
        [exploring, exploring.filter(|own| own.background)].map(|own| own.map_or(1, |own| own.episodes))
    }

    /// Draws the same number of regions from every image; some twice, where it has too few.
    pub(crate) fn sample(&self, scenes: &[ImageProposals], random: &mut impl RngExt) -> RoiSamples {
        let (settings, episodes) = (&self.regions, self.episodes());
        let mut examples = Vec::new();
        for (sample, scene) in scenes.iter().enumerate() {
            let kinds = scene.candidates(settings.background_overlap as f32).into_iter();
            for ((mut candidates, count), episodes) in
                kinds.zip([settings.foreground, settings.background]).zip(episodes)
            {
                if candidates.is_empty() {
                    candidates.push((BoundingBox::new(0.0, 0.0, 1.0, 1.0), RoiTarget::Nothing));
                }
                let chosen = candidates.partial_shuffle(random, count).0.iter().cycle().take(count);
                examples.extend(chosen.map(|&(bounds, truth)| {
                    RoiSample {
                        region: Region { sample, edges: bounds.to_array(), limits: scene.size },
                        truth,
                        episodes,
                        proposal: None,
                        unlabelled_classes: find_unlabelled_classes(&scene.labels.partial, bounds.centre())
                            .filter(|_| matches!(truth, RoiTarget::Background))
                            .cloned(),
                    }
                }));
            }
        }
        self.sample_image(examples, random)
    }

    /// Draws the noise and the dropout of these examples.
    pub(super) fn sample_image(&self, examples: Vec<RoiSample>, random: &mut impl RngExt) -> RoiSamples {
        let settings = &self.regions;
        let rows: Vec<_> =
            (0..examples.len()).flat_map(|row| std::iter::repeat_n(row, examples[row].episodes)).collect();
        let layers = if settings.dropout > 0.0 { 2 * self.glimpses.map_or(1, |own| own.steps) } else { 0 };
        let mask = |_| {
            let mut mask = vec![0u8; examples.len() * settings.hidden];
            random.fill_bytes(&mut mask);
            let min = (settings.dropout * 256.0).round() as u8;
            mask.iter_mut().for_each(|byte| *byte = u8::from(*byte >= min));
            mask
        };
        RoiSamples {
            masks: (0..layers).map(mask).collect(),
            offsets: self.glimpses.map(|own| own.offsets(rows.len(), true, random)).unwrap_or_default(),
            regions: examples.iter().flat_map(|example| example.region.to_row()).collect(),
            episodes: [
                rows.iter().flat_map(|&row| Region::row(row).to_row()).collect(),
                rows.iter().flat_map(|&row| examples[row].region.to_row()).collect(),
            ],
            examples,
        }
    }
}

impl RoiSamples {
    /// The inputs of the training graph that follow the image.
    pub fn inputs(&self) -> Vec<Input<'_>> {
        let (regions, episodes) = (self.examples.len(), self.episodes[0].len() / Region::CHANNELS);
        let shape = |rows: usize, values: usize| Shape::new(rows, 1, 1, values / rows);
        let mut inputs = vec![Input::f32(shape(regions, self.regions.len()), &self.regions)];
        if !self.offsets.is_empty() {
            let arrays = [&self.offsets, &self.episodes[0], &self.episodes[1]];
            inputs.extend(arrays.map(|values| Input::f32(shape(episodes, values.len()), values)));
        }
        inputs.extend(self.masks.iter().map(|mask| Input::u8(shape(regions, mask.len()), mask)));
        inputs
    }
}

/// What the detector made of a region.
#[derive(Debug, Clone, Copy)]
pub(super) struct ProposalTarget {
    pub class: usize,
    pub logit: f32,
    /// How much more common its kind, right or wrong, is among the detector's boxes than among those drawn. The
    /// loss is weighted by it, so that new scores stay comparable with those of the boxes that get no refinement head.
    pub weight: f32,
}
