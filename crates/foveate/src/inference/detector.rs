//! A model on a device: batching, the forward pass, and postprocessing.

use foveate_engine::{DeviceInfo, Inference, Input, Precision, Shape};
use rayon::prelude::*;

use super::features::{FeatureExtractor, Features};
use super::loader::Loader;
use super::refiner::Refiner;
use super::two_stage::{SecondStage, Trace};
use super::workers::Workers;
use crate::config::Sources;
use crate::detection::{DEFAULT_CONFIDENCE, Detection, Thresholds};
use crate::device::{Capabilities, Compute};
use crate::error::{Error, Result};
use crate::model::{Model, first_stage};
use crate::preprocess::Resize;
use crate::preprocess::input::PreprocessedImage;
use crate::proposals::cache::Cache;

impl Thresholds {
    /// The confidence threshold in force for each of a model's classes.
    pub fn resolve_confidences(&self, model: &Model) -> Vec<f32> {
        let stored = |class: usize| model.thresholds.as_ref().map(|stored| stored[class]);
        (0..model.classes.len())
            .map(|class| self.confidence.or(stored(class)).unwrap_or(DEFAULT_CONFIDENCE))
            .collect()
    }
}

/// A model on a device, ready to find objects.
pub struct Detector {
    /// The thresholds of the methods that take none as an argument.
    pub thresholds: Thresholds,
    model: Model,
    loader: Loader,
    /// The layers that take the image; for a two-stage detector, its feature extractor.
    pub(crate) inference: Inference,
    pub(crate) kind: DetectorKind,
    pub(super) batch_size: usize,
    pixels: Vec<u8>,
}

/// What a [`Detector`] runs besides its first network.
pub(crate) enum DetectorKind {
    OneStage(Workers),
    Refined(Box<Refiner>),
    TwoStage(Box<SecondStage>),
}

impl Detector {
    /// Moves a model to the device that `compute` names.
    pub fn new(model: Model, compute: &Compute) -> Result<Self> {
        model.validate()?;
        let device = compute.open()?;
        let info = device.info();
        let precision = model.precision_on(&info, compute)?;
        let inference = Inference::new(&*model.first_stage_in(precision)?, device, precision)?;
        let kind = match (model.region_head(), &model.refinement_head) {
            (Some(&head), _) => {
                DetectorKind::TwoStage(SecondStage::new(&model.network, head, compute, precision)?.into())
            }
            (None, Some(head)) => {
                DetectorKind::Refined(Refiner::new(head.clone(), compute, precision)?.into())
            }
            (None, None) => DetectorKind::OneStage(Workers::default()),
        };
        let (loader, batch_size) = (Loader::new(&model), Capabilities::of(&info).inference_batch_size);
        Ok(Self {
            thresholds: Thresholds::default(),
            model,
            loader,
            inference,
            kind,
            batch_size,
            pixels: Vec::new(),
        })
    }

    /// The same two-stage detector, with proposals from a file or a cache of features.
    pub fn with_sources(mut self, sources: &Sources) -> Result<Self> {
        self.loader = Loader::new(&self.model).with_proposals(sources)?;
        if let Some(directory) = &sources.feature_cache {
            self.loader.feature_cache = Some(
                FeatureExtractor::of(&self.model)?.feature_cache(&Cache(directory.clone()), self.precision()),
            );
        }
        Ok(self)
    }

    /// What prepares images for [`detect_each`](Self::detect_each).
    pub fn loader(&self) -> Loader {
        self.loader.clone()
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The device.
    pub fn device(&self) -> DeviceInfo {
        self.inference.device()
    }

    /// The format of activations.
    pub fn precision(&self) -> Precision {
        self.inference.precision()
    }

    /// The detections in each input, without regard to tiles.
    pub(super) fn run(
        &mut self,
        inputs: &[&PreprocessedImage],
        thresholds: Thresholds,
    ) -> Result<Vec<Vec<Detection>>> {
        let (Model { head, preprocess, .. }, selection) =
            (&self.model, Selection::new(&self.model, thresholds));
        let has_input_size = |input: &&PreprocessedImage| {
            input.pixels.len() == input.shape().count()
                && input.input_size == preprocess.compute_layout(input.size).input_size
        };
        let mut found = match &mut self.kind {
            DetectorKind::TwoStage(stage) => {
                let detect = |input: &&PreprocessedImage| {
                    let input = self.loader.complete(input)?;
                    selection.detect_in_proposals(
                        stage,
                        &input,
                        &Features::cached(&input, &mut self.inference)?,
                    )
                };
                return inputs.iter().map(detect).collect();
            }
            _ if !inputs.iter().all(has_input_size) => {
                return Err(Error::invalid("an image was prepared for another input size"));
            }
            DetectorKind::Refined(_) => Vec::new(),
            DetectorKind::OneStage(workers) => workers.run(&self.inference, inputs, |input, outputs| {
                selection.keep(
                    input,
                    head.detect(
                        outputs,
                        0,
                        input.input_size,
                        selection.min_confidence,
                        selection.iou_threshold,
                    ),
                )
            })?,
        };
        let mut order = Vec::from_iter(found.len()..inputs.len());
        order.sort_by_key(|&index| inputs[index].input_size);
        found.resize(inputs.len(), Vec::new());
        for mut group in order.chunk_by(|&a, &b| inputs[a].input_size == inputs[b].input_size) {
            while !group.is_empty() {
                let slots = self.slots(group.len());
                let batch: Vec<_> = group.iter().take(slots).map(|&index| inputs[index]).collect();
                match self.run_batch(&batch, slots, &selection) {
                    Err(Error::Engine(foveate_engine::Error::OutOfMemory { .. })) if self.batch_size > 1 => {
                        self.batch_size /= 2
                    }
                    results => {
                        group.iter().zip(results?).for_each(|(&index, (own, _))| found[index] = own);
                        group = &group[batch.len()..];
                    }
                }
            }
        }
        Ok(found)
    }

    /// The size of the next batch, when this many inputs wait. Each size needs a program of its own, so there
    /// are few: empty slots cost a GPU little.
    fn slots(&self, waiting: usize) -> usize {
        // Where every shape of image multiplies the programs, only powers of four.
        let step = if self.model.preprocess.resize == Resize::Follow { 2 } else { 1 };
        self.batch_size.min(1 << waiting.next_power_of_two().ilog2().next_multiple_of(step))
    }

    /// Runs inputs of one shape. Returns each one's detections, and the traces of those that were refined.
    fn run_batch(
        &mut self,
        inputs: &[&PreprocessedImage],
        slots: usize,
        selection: &Selection,
    ) -> Result<Vec<(Vec<Detection>, Vec<Trace>)>> {
        let (head, one) = (&self.model.head, inputs[0].shape());
        let (shape, bytes) = (Shape { n: slots, ..one }, one.count());
        self.pixels.resize(shape.count(), 0);
        self.pixels
            .par_chunks_mut(bytes)
            .zip(inputs)
            .for_each(|(slot, input)| slot.copy_from_slice(&input.pixels));
        let outputs = self.inference.run(&[Input::u8(shape, &self.pixels)])?;

        let mut refiner =
            if let DetectorKind::Refined(refiner) = &mut self.kind { Some(refiner) } else { None };
        let min_confidence = refiner
            .as_ref()
            .map_or(selection.min_confidence, |refiner| refiner.min_confidence(selection.min_confidence));
        let decode = |(slot, input): (usize, &&PreprocessedImage)| {
            head.detect(&outputs, slot, input.input_size, min_confidence, selection.iou_threshold)
        };
        let decoded: Vec<_> = inputs.par_iter().enumerate().map(decode).collect();
        let postprocess = |(slot, (input, found)): (usize, (&&PreprocessedImage, _))| {
            let (found, traces) = match &mut refiner {
                Some(refiner) => {
                    refiner.refine((&outputs, slot), input.input_size, found, selection.iou_threshold)?
                }
                None => (found, Vec::new()),
            };
            Ok((selection.keep(input, found), traces))
        };
        inputs.iter().zip(decoded).enumerate().map(postprocess).collect()
    }

    /// The detections of a two-stage or refined detector, each with its proposal and its glimpses.
    /// See [`Model::has_traces`].
    pub fn trace(&mut self, input: &PreprocessedImage, thresholds: Thresholds) -> Result<Vec<Trace>> {
        let selection = Selection::new(&self.model, thresholds);
        match &mut self.kind {
            DetectorKind::OneStage(_) => {
                Err(Error::invalid("the model classifies no regions, and has no second look"))
            }
            DetectorKind::Refined(_) => {
                let (found, refined) = self.run_batch(&[input], 1, &selection)?.swap_remove(0);
                Ok(super::refiner::build_traces(input, found, refined))
            }
            DetectorKind::TwoStage(stage) => {
                let input = self.loader.complete(input)?;
                let features = Features::cached(&input, &mut self.inference)?;
                let found = selection.detect_in_proposals(stage, &input, &features)?;
                stage.trace(&input, &features, &found)
            }
        }
    }

    /// Takes other weights for the network that training changes.
    pub(crate) fn set_weights(&mut self, weights: Vec<Vec<f32>>) -> Result<()> {
        self.model.trainable_network_mut().weights = weights;
        self.model.validate()?;
        match &mut self.kind {
            DetectorKind::Refined(refiner) => return refiner.set_weights(&self.model),
            DetectorKind::OneStage(workers) => *workers = Workers::default(),
            DetectorKind::TwoStage(stage) => stage.set_weights(&self.model.network)?,
        }
        Ok(self.inference.set_weights(&*first_stage(&self.model)?)?)
    }
}

/// The thresholds in force.
pub(crate) struct Selection {
    /// Each class's confidence threshold, and the least of those.
    pub confidences: Vec<f32>,
    pub min_confidence: f32,
    pub iou_threshold: f32,
}

impl Selection {
    pub fn new(model: &Model, thresholds: Thresholds) -> Self {
        let (confidences, iou_threshold) = (thresholds.resolve_confidences(model), thresholds.iou_threshold);
        Self {
            min_confidence: confidences.iter().copied().fold(1.0, f32::min),
            confidences,
            iou_threshold: iou_threshold.unwrap_or(model.head.default_iou_threshold()),
        }
    }

    fn detect_in_proposals(
        &self,
        stage: &mut SecondStage,
        input: &PreprocessedImage,
        features: &Features,
    ) -> Result<Vec<Detection>> {
        Ok(self.keep(input, stage.detect(input, features, self.min_confidence, self.iou_threshold)?))
    }

    /// Those of an input's detections that are reported, in its image's pixels.
    fn keep(&self, input: &PreprocessedImage, mut found: Vec<Detection>) -> Vec<Detection> {
        found.retain_mut(|detection| {
            detection.bounds = input.to_image(&detection.bounds);
            detection.score >= self.confidences[detection.class] && !detection.bounds.is_empty()
        });
        found
    }
}
