//! A checkpoint: a model file of the averaged weights, with all else that a run needs to go on attached.

use std::path::Path;

use foveate_engine::{ParameterBuffer, Training};
use serde::{Deserialize, Serialize};

use super::data::{SampleHashes, SplitRules, TrainingData};
use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::data_record::DataRecord;
use crate::model::file::{Attachments, Storage};
use crate::report::summary::Epoch;

/// The version of [`State`] and of the attached arrays. Later releases read every earlier one.
///
/// A run of version 1 follows [`SplitRules::Legacy`], and keeps that version when it is resumed.
const VERSION: u64 = 2;

/// The banks that are attached, each as one array of all parameters in the graph's order.
const BANKS: [(ParameterBuffer, &str); 3] = [
    (ParameterBuffer::Weights, "weights"),
    (ParameterBuffer::FirstMoment, "first_moment"),
    (ParameterBuffer::SecondMoment, "second_moment"),
];
/// The attached weights of the best epoch.
const BEST: &str = "best";

/// The best validation so far.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Best {
    pub epoch: usize,
    pub map: f64,
    pub thresholds: Vec<f32>,
    #[serde(skip)]
    pub weights: Vec<Vec<f32>>,
}

/// How far a run has come. The order of images and all randomness follow from the seed and `step`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct State {
    pub version: u64,
    /// With every choice made.
    pub settings: Settings,
    /// That of the data as it was last read.
    pub fingerprint: String,
    /// The samples that the run began with. Release 0.1.0 stored neither these nor the next three.
    pub hashes: Option<SampleHashes>,
    /// Complete, where the model has a sample.
    pub record: Option<DataRecord>,
    pub proposals_hash: Option<String>,
    /// Fixed when the run begins, so that deleting an image does not move the schedule.
    pub steps_per_epoch: Option<u64>,
    /// Steps done.
    pub step: u64,
    /// The steps that were done when a refinement head began to learn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refining_from: Option<u64>,
    /// The fraction of the schedule that is done: the detector's, and then a refinement head's.
    pub progress: f64,
    pub stage: usize,
    /// Steps done in the stage.
    pub stage_step: u64,
    /// Seconds spent, over all sittings.
    pub seconds: f64,
    /// The sum of each part of the loss over this epoch's steps.
    pub loss_sums: Vec<f64>,
    /// Likewise for each metric.
    #[serde(rename = "gauge_sums")]
    pub metric_sums: Vec<f64>,
    /// The moving average of a policy's returns.
    pub average_return: f32,
    pub history: Vec<Epoch>,
    pub best: Option<Best>,
    /// If an epoch's steps are done but its validation was interrupted, the last step's loss and learning rate.
    pub pending_epoch: Option<(f32, f32)>,
    /// The epochs since the validation score last rose, or since the stage began.
    pub stale_epochs: usize,
    pub has_stopped_early: bool,
}

impl State {
    pub fn new(settings: Settings, data: &TrainingData, record: DataRecord) -> Result<Self> {
        Ok(Self {
            version: VERSION,
            fingerprint: data.fingerprint(),
            hashes: Some(data.hashes.clone()),
            record: Some(record),
            proposals_hash: settings.hash_proposals()?,
            settings,
            ..Self::default()
        })
    }

    pub fn split_rules(&self) -> SplitRules {
        if self.version == 1 { SplitRules::Legacy } else { SplitRules::Current }
    }
}

/// Writes a checkpoint of `model`, which has the averaged weights. One that is not finite is refused.
pub(super) fn save(path: &Path, model: &Model, state: &State, training: &mut Training) -> Result<()> {
    model.save_with_attachments(path, Storage::F32, &attachments(state, training)?)
}

/// The same checkpoint in memory, for the other ranks.
pub(super) fn to_bytes(model: &Model, state: &State, training: &mut Training) -> Result<Vec<u8>> {
    model.serialise(Storage::F32, &attachments(state, training)?)
}

fn attachments(state: &State, training: &mut Training) -> Result<Attachments> {
    let mut attachments =
        Attachments { state: serde_json::to_value(state).map_err(Error::invalid)?, ..Default::default() };
    for (bank, name) in BANKS {
        attachments.arrays.insert(name.into(), training.read(bank)?.concat());
    }
    attachments.arrays.extend(state.best.iter().map(|best| (BEST.into(), best.weights.concat())));
    Ok(attachments)
}

/// A checkpoint as it was read.
pub(super) struct Checkpoint {
    /// With the averaged weights.
    pub model: Model,
    pub state: State,
    pub banks: Vec<(ParameterBuffer, Vec<Vec<f32>>)>,
}

pub(super) fn load(path: &Path) -> Result<Checkpoint> {
    check(Model::load_with_attachments(path)?, path)
}

pub(super) fn from_bytes(bytes: &[u8]) -> Result<Checkpoint> {
    check(Model::deserialise(bytes)?, Path::new("rank 0's checkpoint"))
}

fn check((model, Attachments { arrays, state }): (Model, Attachments), path: &Path) -> Result<Checkpoint> {
    match state["version"].as_u64() {
        Some(1..=VERSION) => {}
        Some(_) => return Err(Error::file(path, "the checkpoint is from a later release: update Foveate")),
        None => return Err(Error::file(path, "a model, but not a checkpoint")),
    }
    let damaged =
        |cause: &dyn std::fmt::Display| Error::file(path, format!("the checkpoint is damaged: {cause}"));
    let mut state: State = serde_json::from_value(state).map_err(|cause| damaged(&cause))?;
    state.settings.validate().map_err(|cause| damaged(&cause))?;
    if state.stage >= state.settings.stages.len()
        || state.history.last().is_some_and(|last| last.step > state.step)
        || state.steps_per_epoch == Some(0)
        || state.refining_from > Some(state.step)
        || state.refining_from.is_some() && state.stage > 0
        || state.refining_from.is_some() != model.refinement_head.is_some()
    {
        return Err(damaged(&format_args!(
            "inconsistent schedule: step={}, stage={} of {}, steps_per_epoch={:?}, refining_from={:?}",
            state.step,
            state.stage,
            state.settings.stages.len(),
            state.steps_per_epoch,
            state.refining_from
        )));
    }
    let learned = &model.trainable_network().weights;
    let split = |name: &str| -> Result<Vec<Vec<f32>>> {
        let whole =
            arrays.get(name).filter(|whole| whole.len() == learned.iter().map(Vec::len).sum::<usize>());
        let mut values = whole.ok_or_else(|| damaged(&format!("{name} is missing")))?.iter().copied();
        Ok(learned.iter().map(|own| values.by_ref().take(own.len()).collect()).collect())
    };
    let banks = BANKS.into_iter().map(|(bank, name)| Ok((bank, split(name)?))).collect::<Result<_>>()?;
    if let Some(best) = &mut state.best {
        best.weights = split(BEST)?;
    }
    Ok(Checkpoint { model, state, banks })
}
