//! One training step, which `train` and `bench` share.

use std::collections::HashMap;

use foveate_data::augment::Batch;
use foveate_engine::{Inference, Input, Network, Precision, Shape, Step, Training};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::config::TrainingConfig;
use super::data_loader::TrainingBatch;
use super::distributed::Team;
use super::roi_loader::RegionBatch;
use crate::config::training::Freeze;
use crate::device::Compute;
use crate::error::{Error, Result};
use crate::inference::features::Features;
use crate::model::{Model, Part};
use crate::nn::heads::Head;
use crate::nn::heads::loss::Loss;
use crate::nn::heads::roi::network::find_roi_input;
use crate::nn::heads::roi::refinement::RefinementHead;

/// A model being trained on a device.
pub(crate) struct Trainer {
    pub training: Training,
    head: Head,
    /// While a refinement head learns, its detector.
    proposer: Option<Proposer>,
    parts: HashMap<String, Part>,
    /// The head start's first factors, and how much of them is left.
    head_start: (HashMap<String, f32>, f32),
    /// The moving average of a policy's returns.
    pub average_return: f32,
    /// The ranks that learn from the other portions of each batch.
    pub team: Team,
}

impl Trainer {
    /// Starts with every layer trained at the full rate.
    /// With `takes_features`, a two-stage detector's feature extractor is left out, and its batches must bring the features.
    pub fn new(model: &Model, compute: &Compute, takes_features: bool) -> Result<Self> {
        Self::in_team(model, compute, takes_features, &Team::default())
    }

    /// The same as one of a team's ranks.
    pub fn in_team(model: &Model, compute: &Compute, takes_features: bool, team: &Team) -> Result<Self> {
        let device = team.open(compute)?;
        let precision = compute.training_precision(&device.info())?;
        let head = model
            .refinement_head
            .as_ref()
            .map_or_else(|| model.head.clone(), |refinement| Head::Region(refinement.head));
        let (network, proposer) = (model.trainable_network(), Proposer::of(model, compute, precision)?);
        let training = match &head {
            Head::AnchorFree(_) | Head::Ssd(_) | Head::Yolo(_) => Training::new(network, device, precision)?,
            Head::Region(head) => {
                let graph = head.training_graph(&network.graph, model.classes.len())?;
                let graph = if takes_features { graph.from_node(find_roi_input(&graph)?) } else { graph };
                Training::new(&Network { graph, weights: network.weights.clone() }, device, precision)?
            }
        };
        let parts = model.parts()?;
        let head_start = (super::head_start::factors(model, &parts), 0.0);
        Ok(Self { training, head, proposer, parts, head_start, average_return: 0.0, team: team.clone() })
    }

    /// Freezes what a stage freezes, and scales the backbone's learning rate.
    pub fn enter_stage(&mut self, stage: usize, config: &TrainingConfig) {
        let (freeze, fraction) = (config.stages[stage].freeze, config.optimiser.backbone_rate_factor);
        self.training.set_rates(|name| match (self.parts.get(name), freeze) {
            (Some(Part::EarlyBackbone), Freeze::Early | Freeze::Backbone) => 0.0,
            (Some(Part::LateBackbone), Freeze::Backbone) => 0.0,
            (Some(Part::EarlyBackbone | Part::LateBackbone), _) => fraction,
            _ => self.head_start.0.get(name).map_or(1.0, |factor| 1.0 + (factor - 1.0) * self.head_start.1),
        });
    }

    /// Brings the head start to where it is after `step` steps, within the stage that was entered.
    pub fn fade_head_start(&mut self, step: u64, stage: usize, config: &TrainingConfig) {
        let left = config.optimiser.head_start_remaining(step);
        if std::mem::replace(&mut self.head_start.1, left) != left {
            self.enter_stage(stage, config);
        }
    }

    /// Learns from a batch, unless its loss is not finite. It waits for a GPU only to get the outputs.
    pub fn train_step(&mut self, batch: &TrainingBatch, update: &Step) -> Result<Loss> {
        let batch = match batch {
            TrainingBatch::Images(batch) => batch,
            TrainingBatch::Regions(batch) => return self.train_step_on_regions(batch, update),
        };
        if let Some(proposer) = &mut self.proposer {
            let regions = proposer.propose(batch, update.number)?;
            return self.train_step_on_regions(&regions, update);
        }
        let shape = Shape::new(batch.labels.len(), batch.height, batch.width, 3);
        let mut outputs = self.training.forward(&[Input::u8(shape, &batch.pixels)])?;
        let mut loss = self.head.loss(&mut outputs, &batch.labels, [shape.w as u32, shape.h as u32])?;
        self.team.all_reduce_loss(&mut loss, &mut outputs, &mut self.average_return)?;
        self.apply_gradients(loss, update)
    }

    fn train_step_on_regions(&mut self, batch: &RegionBatch, update: &Step) -> Result<Loss> {
        let Head::Region(head) = &self.head else {
            return Err(Error::invalid("the model classifies no regions"));
        };
        let mut outputs = self.training.forward(&batch.inputs())?;
        let mut loss = head.loss(&mut outputs, &batch.roi_samples, &mut self.average_return);
        self.team.all_reduce_loss(&mut loss, &mut outputs, &mut self.average_return)?;
        self.apply_gradients(loss, update)
    }

    fn apply_gradients(&mut self, loss: Loss, update: &Step) -> Result<Loss> {
        if loss.total().is_finite() {
            self.training.backward()?;
            self.training.update(update)?;
        }
        Ok(loss)
    }
}

/// The frozen detector, which turns batches of images into batches for its refinement head.
pub(super) struct Proposer {
    inference: Inference,
    head: Head,
    look: RefinementHead,
}

impl Proposer {
    /// The model's, if it has a refinement head.
    pub fn of(model: &Model, compute: &Compute, precision: Precision) -> Result<Option<Self>> {
        let Some(look) = model.refinement_head.clone() else { return Ok(None) };
        let inference = Inference::new(&model.network_with_feature_map()?, compute.open()?, precision)?;
        Ok(Some(Self { inference, head: model.head.clone(), look }))
    }

    /// The result depends on the batch and the step's `number` alone.
    pub fn propose(&mut self, batch: &Batch, number: u64) -> Result<RegionBatch> {
        let shape = Shape::new(batch.labels.len(), batch.height, batch.width, 3);
        let (head, refinement, size) = (&self.head, &self.look, [shape.w as u32, shape.h as u32]);
        let outputs = self.inference.run(&[Input::u8(shape, &batch.pixels)])?;
        let detect =
            |image| head.detect(&outputs, image, size, refinement.uncertain[0], head.default_iou_threshold());
        let found: Vec<_> = (0..shape.n).into_par_iter().map(detect).collect();
        let random = &mut ChaCha8Rng::seed_from_u64(number);
        let roi_samples = refinement.sample(&found, &batch.labels, size.map(|side| side as f32), random);
        let map = outputs.last().map(|map| (map.shape, map.values.to_vec()));
        Ok(RegionBatch::on_features(Features(Vec::from_iter(map)), roi_samples))
    }
}
