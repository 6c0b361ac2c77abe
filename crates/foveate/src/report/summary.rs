//! The facts of a training run that reports present.

use foveate_data::Problem;
use foveate_engine::{DeviceInfo, Precision};
use foveate_eval::Scores;
use serde::{Deserialize, Serialize};

use crate::model::Model;

/// What a run works on, and with.
#[derive(Debug, Clone)]
pub struct Plan {
    /// Images that it learns from.
    pub train_image_count: usize,
    /// How many of those have draft labels, and so could not be validated on.
    pub draft_count: usize,
    /// Images that it is validated on.
    pub val_image_count: usize,
    /// Whether those were held out of training, for want of a validation split.
    pub is_held_out: bool,
    /// What was mended or left out in the data.
    pub problems: Vec<Problem>,
    /// The device.
    pub device: DeviceInfo,
    /// The format of activations.
    pub precision: Precision,
    /// With several ranks, for people: how many, and what carries their gradients.
    pub team: Option<String>,
    /// The classes that the result finds as the model that it starts from does, beside those that are trained.
    pub kept_classes: Vec<String>,
}

impl Plan {
    /// The device and the precision, for people.
    pub fn hardware(&self) -> String {
        let team = self.team.as_ref().map(|team| format!(", {team}")).unwrap_or_default();
        format!("{} ({}) in {}{team}", self.device.kind, self.device.name, self.precision)
    }
}

/// What happened in one epoch: a row of `metrics.csv`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    /// Its number, from 1.
    pub number: usize,
    /// The steps done by its end.
    pub step: u64,
    /// The seconds spent by its end.
    pub seconds: f64,
    /// The learning rate of its last step.
    pub rate: f32,
    /// The mean of each part of the loss, in the order of [`crate::Head::loss_names`].
    pub losses: Vec<f64>,
    /// The mean of each of [`crate::Model::metric_names`].
    #[serde(rename = "gauges", default, skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<f64>,
    /// The validation's mAP, if there was one, [without COCO's cap](foveate_eval::Scores::uncapped_map).
    pub map: Option<f64>,
}

/// How a call of [`Run::train`](crate::train::Run::train) ended.
#[derive(Debug, Clone)]
pub struct Outcome {
    /// Whether the schedule is complete. If not, the run was stopped, and can be resumed.
    pub is_finished: bool,
    /// Whether `early_stop` ended the schedule, or its detector's phase.
    pub has_stopped_early: bool,
    /// The best model so far; without validation, the last.
    pub model: Model,
    /// The epoch that it is from.
    pub epoch: usize,
    /// Its scores on the validation images, once the run is finished.
    pub scores: Option<Scores>,
    /// Every epoch.
    pub history: Vec<Epoch>,
    /// With several ranks, each one's hash of the weights that it ended with.
    pub rank_hashes: Vec<String>,
}

impl Outcome {
    /// If the run trained a detector and then a refinement head, the validation mAP of the detector alone.
    pub fn unrefined_map(&self) -> Option<f64> {
        self.model.refinement_head.as_ref()?;
        // Only a refinement head's epochs have metrics.
        let own = self.history.iter().take_while(|epoch| epoch.metrics.is_empty());
        own.filter_map(|epoch| epoch.map).max_by(f64::total_cmp)
    }
}
