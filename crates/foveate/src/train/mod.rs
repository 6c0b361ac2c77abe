//! Training a detector on labelled images.
//!
//! ```no_run
//! use foveate::train::{Run, Settings};
//!
//! let settings = Settings { epochs: Some(20), ..Settings::new("BCCD") };
//! let outcome = Run::start(settings, "runs/cells")?.train(|_| std::ops::ControlFlow::Continue(()))?;
//! println!("validation mAP: {:?}", outcome.scores.map(|scores| scores.map));
//! # Ok::<(), foveate::Error>(())
//! ```

pub(crate) mod auto_config;
pub(crate) mod base_model;
pub(crate) mod checkpoint;
pub(crate) mod config;
pub(crate) mod data;
pub(crate) mod data_loader;
pub(crate) mod describe;
pub(crate) mod distributed;
pub(crate) mod epoch;
pub(crate) mod head_start;
pub(crate) mod memory;
pub(crate) mod naming;
pub(crate) mod preview;
pub(crate) mod provenance;
pub(crate) mod refine;
pub(crate) mod resume;
pub(crate) mod roi_loader;
pub(crate) mod run;
pub(crate) mod run_directory;
pub(crate) mod schedule;
pub(crate) mod setup;
pub(crate) mod trainer;
pub(crate) mod validate;

use std::time::Instant;

use self::base_model::BaseModel;
pub use self::base_model::KEPT_FILE;
use self::checkpoint::State;
use self::config::TrainingConfig;
use self::data_loader::DataLoader;
pub use self::describe::{create_epoch_formatter, describe_early_stop, describe_run};
pub use self::distributed::{Collective, Team};
pub use self::memory::default_cache_bytes;
pub use self::naming::{RUNS_DIRECTORY, RunTarget, create_numbered_directory, data_name};
pub use self::run::Progress;
use self::run_directory::RunDirectory;
pub use self::run_directory::{CHECKPOINT_FILE, CONFIG_FILE, METRICS_FILE, REPORT_FILE};
use self::trainer::Trainer;
use self::validate::Validator;
pub use crate::config::overrides::Overrides;
pub use crate::config::training::{
    Freeze, MAX_BATCH, OptimiserKind, OptimiserSettings, Settings, Stage, ValidationSettings,
};
use crate::model::Model;
pub use crate::model::data_record::{DataRecord, SPLIT_FILE};
pub use crate::report::summary::{Epoch, Outcome, Plan};

/// A run that is ready to [`train`](Run::train). It holds its directory's lock until it is dropped.
pub struct Run {
    /// Only rank 0 has it.
    directory: Option<RunDirectory>,
    /// On rank 0, the model that `model` is added to.
    base_model: Option<BaseModel>,
    /// With the averaged weights as they were last read.
    model: Model,
    state: State,
    /// What `state.settings` resolve to in the current phase.
    config: TrainingConfig,
    steps_per_epoch: u64,
    trainer: Trainer,
    data_loader: DataLoader,
    validator: Option<Validator>,
    is_interrupted: Box<dyn Fn() -> bool + Send + Sync>,
    plan: Plan,
    /// When `state.seconds` was last brought up to date.
    clock: Instant,
}
