//! The settings of a run. Those that are left unset are chosen from the data, and then recorded.

use std::path::PathBuf;
use std::time::Duration;

use foveate_data::augment::{Augment, Sampling};
use foveate_data::resize::STRIDE;
use foveate_data::{ClassRules, SplitSettings};
use foveate_eval::Protocol;
use serde::{Deserialize, Serialize};

use super::Sources;
use super::model::ModelSettings;
use crate::device::Compute;
use crate::error::{Error, Result, check_range};
use crate::model::file::Storage;
use crate::named_enum::named_enum;

/// The most images in a batch.
pub const MAX_BATCH: usize = 4096;

/// Everything about a run. `config.toml` holds this, with the keys named as the fields are.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The datasets, which are joined.
    pub data: Vec<PathBuf>,
    /// Decides the new weights, the order of images and their augmentation.
    pub seed: u64,
    /// Passes over the training images. With `model.refine`, 0 leaves the detector as it is.
    pub epochs: Option<usize>,
    /// With `model.refine`, the further passes in which the refinement head learns; by default a fifth as many.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refine_epochs: Option<usize>,
    /// Stops after this many epochs without a better validation score. Unset or 0, the whole schedule runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub early_stop: Option<usize>,
    /// A budget of wall-clock time, into which the whole schedule is fitted.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub time: Option<Duration>,
    /// Images in a step.
    pub batch: Option<usize>,
    /// What keeps its weights, in each stage that does not say.
    pub freeze: Option<Freeze>,
    /// The minimum and maximum longer side of the input, which is then drawn for each batch.
    pub multi_scale: Option<[u32; 2]>,
    /// The megabytes of decoded images to keep; by default a quarter of the memory. It changes no result.
    pub cache_mb: Option<usize>,
    /// How the run's model stores its kernels; by default as `f32`.
    pub storage: Option<Storage>,
    /// See [`Sources::proposals`].
    pub proposals: Option<PathBuf>,
    /// See [`Sources::feature_cache`]. It serves while the backbone is frozen, and changes no weight.
    pub feature_cache: Option<PathBuf>,
    /// Whether the result also finds the classes of the model that it starts from, just as that does. A class that
    /// the data has boxes of is learned from them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_classes: bool,
    /// The model to start from.
    pub model: ModelSettings,
    /// How weights move.
    pub optimiser: OptimiserSettings,
    /// Parts of the run, each with a new optimiser and schedule; by default one.
    pub stages: Vec<Stage>,
    /// How images are varied.
    pub augment: Augment,
    /// How often rare classes and empty images are shown. Once a run has started, what is unset is off.
    #[serde(skip_serializing_if = "Sampling::is_unset")]
    pub sampling: Sampling,
    /// Classes to rename, merge or keep.
    pub classes: ClassRules,
    /// Which images are trained on, and which are held out.
    pub split: SplitSettings,
    /// How the best epoch is found.
    pub validation: ValidationSettings,
    /// Where the networks run.
    pub compute: Compute,
}

named_enum! {
    /// The layers that keep their weights and statistics. Attention units always train.
    Freeze {
        /// Every layer trains.
        None = "none",
        /// The backbone through stride 8, which is its costliest part.
        Early = "early",
        /// The whole backbone.
        Backbone = "backbone",
    }
}

named_enum! {
    /// A rule for moving weights.
    OptimiserKind {
        /// Gradient descent with momentum.
        Sgd = "sgd",
        /// Kingma and Ba 2015, with no weight decay.
        Adam = "adam",
        /// Adam with decoupled weight decay (Loshchilov and Hutter 2019).
        AdamW = "adamw",
    }
}

/// How weights move.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OptimiserSettings {
    /// The rule.
    pub kind: OptimiserKind,
    /// The peak learning rate.
    pub rate: Option<f64>,
    /// The fraction of the rate that the backbone gets.
    pub backbone_share: Option<f64>,
    /// The fraction of the peak at which the cosine ends; 1 keeps the rate constant.
    pub final_share: f64,
    /// The steps of linear warm-up, which takes at most a tenth of a stage.
    pub warm_up: u64,
    /// The steps over which the higher first rates of the class outputs and of the head's batch norms fade. By
    /// default only a short or timed run that gives a trained anchor-free detector a new class has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_start: Option<u64>,
    /// SGD's momentum, and Adam's first beta.
    pub momentum: f64,
    /// Adam's second beta; by default 0.999, and 0.99 for AdamW.
    pub beta2: Option<f64>,
    /// Weight decay on kernels; by default 0.05 for AdamW and 0.0005 for SGD.
    pub decay: Option<f64>,
    /// A gradient of a greater norm is scaled down to this.
    pub clip: f64,
    /// The most that the running average of the weights keeps of itself in a step; 0 turns it off.
    pub average: f64,
}

impl Default for OptimiserSettings {
    fn default() -> Self {
        Self {
            kind: OptimiserKind::AdamW,
            rate: None,
            backbone_share: None,
            final_share: 0.01,
            warm_up: 300,
            head_start: None,
            momentum: 0.9,
            beta2: None,
            decay: None,
            clip: 10.0,
            average: 0.9995,
        }
    }
}

impl OptimiserSettings {
    pub(crate) fn beta2(&self) -> f64 {
        self.beta2.unwrap_or(if self.kind == OptimiserKind::Adam { 0.999 } else { 0.99 })
    }

    pub(crate) fn decay(&self) -> f64 {
        self.decay.unwrap_or(match self.kind {
            OptimiserKind::Sgd => 0.0005,
            OptimiserKind::Adam => 0.0,
            OptimiserKind::AdamW => 0.05,
        })
    }
}

/// A part of a run, with its own warm-up and cosine, and an optimiser that starts afresh.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stage {
    /// Its length, relative to the other stages'.
    pub share: f64,
    /// In place of the run's `freeze`.
    pub freeze: Option<Freeze>,
    /// In place of the optimiser's `rate`.
    pub rate: Option<f64>,
}

impl Default for Stage {
    fn default() -> Self {
        Self { share: 1.0, freeze: None, rate: None }
    }
}

/// How the best epoch is found.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ValidationSettings {
    /// Without validation no image is held out, and the model is the last one.
    pub enabled: bool,
    /// Epochs from one validation to the next. The last epoch is always validated.
    pub every: Option<usize>,
    /// The rules to score by.
    pub protocol: Option<Protocol>,
}

impl Default for ValidationSettings {
    fn default() -> Self {
        Self { enabled: true, every: None, protocol: None }
    }
}

impl Settings {
    /// The defaults, on one dataset.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self { data: vec![data.into()], ..Self::default() }
    }

    /// Where a two-stage detector gets its proposals and features.
    pub fn sources(&self) -> Sources {
        Sources { proposals: self.proposals.clone(), feature_cache: self.feature_cache.clone() }
    }

    /// Names the first setting that is out of its range.
    pub fn validate(&self) -> Result<()> {
        let optimiser = &self.optimiser;
        check_range("seed", Some(self.seed), 0..=u32::MAX.into())?;
        check_range("epochs", self.epochs, usize::from(self.model.refine != Some(true))..=1_000_000)?;
        check_range("refine_epochs", self.refine_epochs, 1..=1_000_000)?;
        check_range("early_stop", self.early_stop, 0..=1_000_000)?;
        if self.early_stop > Some(0) && !self.validation.enabled {
            return Err(Error::invalid("early_stop needs validation, but validation.enabled is false"));
        }
        check_range("time, in seconds,", self.time.map(|time| time.as_secs_f64()), 1.0..=1e9)?;
        check_range("batch", self.batch, 1..=MAX_BATCH)?;
        check_range("cache_mb", self.cache_mb, 0..=1 << 30)?;
        check_range("validation.every", self.validation.every, 1..=1_000_000)?;
        check_range("sampling.rare_share", self.sampling.rare_share, 0.0..=1.0)?;
        check_range("sampling.empty_share", self.sampling.empty_share, 0.0..=1.0)?;
        check_range("compute.threads", self.compute.threads, 1..=1024)?;
        check_range("optimiser.rate", optimiser.rate, 0.0..=1e30)?;
        check_range("optimiser.backbone_share", optimiser.backbone_share, 0.0..=100.0)?;
        check_range("optimiser.final_share", Some(optimiser.final_share), 0.0..=1.0)?;
        check_range("optimiser.momentum", Some(optimiser.momentum), 0.0..=0.9999)?;
        check_range("optimiser.beta2", optimiser.beta2, 0.0..=0.99999)?;
        check_range("optimiser.decay", optimiser.decay, 0.0..=10.0)?;
        check_range("optimiser.clip", Some(optimiser.clip), 1e-6..=1e30)?;
        check_range("optimiser.average", Some(optimiser.average), 0.0..=0.99999)?;
        if optimiser.kind == OptimiserKind::Adam && optimiser.decay() != 0.0 {
            return Err(Error::invalid("adam has no weight decay; use adamw"));
        }
        for stage in &self.stages {
            check_range("stages.share", Some(stage.share), 1e-6..=1e6)?;
            check_range("stages.rate", stage.rate, 0.0..=1e30)?;
        }
        if let Some([min, max]) = self.multi_scale {
            let is_side = |side: u32| side.is_multiple_of(STRIDE) && (STRIDE..=4096).contains(&side);
            if !(is_side(min) && is_side(max) && min <= max) {
                return Err(Error::invalid("multi_scale is two rising multiples of 32, up to 4096"));
            }
        }
        self.model.tiling(None)?;
        Ok(self.augment.validate()?)
    }
}

impl Settings {
    /// Every setting that is a path.
    pub(crate) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let files =
            [&mut self.model.from, &mut self.model.weights, &mut self.proposals, &mut self.feature_cache];
        self.data.iter_mut().chain(files.into_iter().flatten())
    }

    /// So that a run can be resumed from any directory.
    pub(crate) fn make_paths_absolute(&mut self) -> Result<()> {
        for path in self.paths_mut() {
            *path = std::path::absolute(&path).map_err(|cause| Error::file(&*path, cause))?;
        }
        Ok(())
    }
}
