//! The settings that the training loop follows, with every value resolved.

use foveate_data::augment::Augment;
use foveate_engine::Optimiser;

use crate::config::training::{Freeze, OptimiserKind, OptimiserSettings, Settings, Stage};
use crate::model::file::Storage;

/// AdamW's peak learning rate for a refinement head, as in the light Fast R-CNN.
const REFINEMENT_RATE: f64 = 0.001;

/// The resolved settings of one phase of a run: the detector's, or then its refinement head's.
pub(crate) struct TrainingConfig {
    pub batch_size: usize,
    /// The detector's epochs.
    pub epochs: usize,
    /// 0 if the run trains no refinement head.
    pub refine_epochs: usize,
    /// The epochs without a better validation score that end the phase. 0 disables early stopping.
    pub early_stop_epochs: usize,
    /// In epochs.
    pub validation_interval: usize,
    pub storage: Storage,
    pub augment: Augment,
    pub optimiser: OptimiserConfig,
    pub stages: Vec<StageConfig>,
}

/// A resolved [`Stage`].
pub(crate) struct StageConfig {
    /// Relative to the other stages'.
    pub length: f64,
    pub freeze: Freeze,
    pub peak_rate: f64,
}

/// Resolved [`OptimiserSettings`].
pub(crate) struct OptimiserConfig {
    pub rule: Optimiser,
    pub backbone_rate_factor: f32,
    pub final_rate_factor: f64,
    pub warm_up_steps: u64,
    pub head_start_steps: u64,
    pub weight_decay: f32,
    pub max_gradient_norm: f32,
    pub ema_decay: f64,
}

impl TrainingConfig {
    /// From settings that `auto_config` has completed. What an edited checkpoint leaves unset gets a neutral value.
    pub fn resolve(settings: &Settings, is_refining: bool) -> Self {
        let (optimiser, stages, augment) = if is_refining {
            let optimiser = OptimiserSettings { rate: Some(REFINEMENT_RATE), ..OptimiserSettings::default() };
            (optimiser, vec![Stage::default()], settings.augment.at(1.0))
        } else {
            (settings.optimiser, settings.stages.clone(), settings.augment)
        };
        let resolve_stage = |stage: Stage| StageConfig {
            length: stage.share,
            freeze: stage.freeze.or(settings.freeze).unwrap_or(Freeze::None),
            peak_rate: stage.rate.or(optimiser.rate).unwrap_or_default(),
        };
        Self {
            batch_size: settings.batch.unwrap_or(1),
            epochs: settings.epochs.unwrap_or(1),
            refine_epochs: settings.refine_epochs.unwrap_or(0),
            early_stop_epochs: settings.early_stop.unwrap_or(0),
            validation_interval: settings.validation.every.unwrap_or(1),
            storage: settings.storage.unwrap_or(Storage::F32),
            augment,
            optimiser: OptimiserConfig::resolve(&optimiser),
            stages: stages.into_iter().map(resolve_stage).collect(),
        }
    }
}

impl OptimiserConfig {
    fn resolve(settings: &OptimiserSettings) -> Self {
        let momentum = settings.momentum as f32;
        Self {
            rule: match settings.kind {
                OptimiserKind::Sgd => Optimiser::Sgd { momentum },
                OptimiserKind::Adam | OptimiserKind::AdamW => {
                    Optimiser::AdamW { betas: [momentum, settings.beta2() as f32], epsilon: 1e-8 }
                }
            },
            backbone_rate_factor: settings.backbone_share.unwrap_or(1.0) as f32,
            final_rate_factor: settings.final_share,
            warm_up_steps: settings.warm_up.max(1),
            head_start_steps: settings.head_start.unwrap_or(0),
            weight_decay: settings.decay() as f32,
            max_gradient_norm: settings.clip as f32,
            ema_decay: settings.average,
        }
    }
}

impl Default for OptimiserConfig {
    fn default() -> Self {
        Self::resolve(&OptimiserSettings::default())
    }
}
