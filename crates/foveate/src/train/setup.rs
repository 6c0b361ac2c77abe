//! Setting up a run, new or resumed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use foveate_data::augment::{ImageCache, ImageCacheSettings, Sampler};
use foveate_engine::ParameterBuffer;

use super::base_model::BaseModel;
use super::checkpoint::{Checkpoint, State};
use super::config::TrainingConfig;
use super::data::{SplitRules, TrainingData};
use super::data_loader::{DataLoader, ImageLoader};
use super::distributed::Team;
use super::naming::{create_numbered_directory, data_name};
use super::provenance::read_record;
use super::roi_loader::RoiLoader;
use super::run_directory::{CHECKPOINT_FILE, RunDirectory};
use super::trainer::Trainer;
use super::validate::Validator;
use super::{Run, auto_config, checkpoint};
use crate::config::overrides::Overrides;
use crate::config::training::Settings;
use crate::device::Capabilities;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::report::summary::{Epoch, Plan};
use crate::train::naming::RunTarget;

impl Run {
    /// Reads the data, makes every choice that `settings` leave open, and writes a first checkpoint into
    /// `directory`, which must hold no run.
    pub fn start(settings: Settings, directory: impl AsRef<Path>) -> Result<Self> {
        Self::start_in(&Team::default(), settings, directory)
    }

    /// [`start`](Self::start) as rank 0 of a team, whose other ranks [`follow`](Self::follow).
    pub fn start_in(team: &Team, settings: Settings, directory: impl AsRef<Path>) -> Result<Self> {
        RunDirectory::check_unused(directory.as_ref())?;
        Self::start_with(team, settings, || Ok(directory.as_ref().into()))
    }

    /// Starts or resumes the run that `target` names, as rank 0 of `team`. `overrides` apply to the default settings,
    /// or to those of the run that is resumed.
    pub fn start_or_resume(team: &Team, target: &RunTarget, overrides: &Overrides) -> Result<Self> {
        let settings = overrides.apply(&Settings::default())?;
        match (target, data_name(&settings.data)) {
            (RunTarget::Resume(directory), _) => Self::resume_in(team, directory, overrides),
            (_, None) => Err(Error::invalid("name the data to train on")),
            (RunTarget::Directory(directory), _) => Self::start_in(team, settings, directory),
            (RunTarget::Under(parent), Some(name)) => {
                Self::start_with(team, settings, || create_numbered_directory(parent, &name))
            }
        }
    }

    fn start_with(
        team: &Team,
        mut settings: Settings,
        get_directory: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<Self> {
        let clock = Instant::now();
        settings.validate()?;
        settings.make_paths_absolute()?;
        let data = TrainingData::open(&settings, SplitRules::Current)?;
        let (mut model, mut trainer, base_model) = auto_configure(&mut settings, &data, team)?;
        let mut record = data.to_record();
        if let Some(parent) = settings.model.from.as_deref().and_then(|path| read_record(&model, Some(path)))
        {
            record.inherit(&parent, &data.classes);
        }
        model.origin.data = Some(record.truncate());
        let state = State::new(settings, &data, record)?;
        broadcast_checkpoint(&model, &state, &mut trainer)?;

        // Nothing is made until here, so a run that cannot start leaves no directory.
        let directory = RunDirectory::lock(&get_directory()?)?;
        RunDirectory::check_unused(&directory.path)?;
        let mut run = Self::assemble(model, state, trainer, data, clock)?;
        base_model.as_ref().map_or(Ok(()), |base_model| base_model.save(&directory.path))?;
        run.attach_directory(directory, base_model);
        run.save()?;
        run.write_description().map(|()| run)
    }

    /// Takes up the run in `directory` from its checkpoint. On the same kind of device it ends with the bits
    /// that it would have had unbroken.
    ///
    /// `changes`, or edits to the run's `config.toml`, may move the data, and change `compute`, `cache_mb` and
    /// `feature_cache`. Any other change is an error, as is one to the images, their labels or the proposals, except
    /// that the run continues without images that were deleted.
    pub fn resume(directory: impl AsRef<Path>, changes: &Overrides) -> Result<Self> {
        Self::resume_in(&Team::default(), directory, changes)
    }

    /// [`resume`](Self::resume) as rank 0 of a team of any size, whose other ranks [`follow`](Self::follow).
    pub fn resume_in(team: &Team, directory: impl AsRef<Path>, changes: &Overrides) -> Result<Self> {
        let (clock, path) = (Instant::now(), directory.as_ref().join(CHECKPOINT_FILE));
        if !path.exists() {
            return Err(Error::file(directory.as_ref(), format!("no {CHECKPOINT_FILE} to resume from")));
        }
        let directory = RunDirectory::lock(directory.as_ref())?;
        let Checkpoint { mut model, mut state, banks } = checkpoint::load(&path)?;
        state.update_settings(&directory.path, changes)?;
        let data = state.reopen_data(&mut model, &directory.path)?;
        let base_model = BaseModel::stored(&directory.path, &state.settings, &data)?;
        let mut trainer = restore_trainer(&model, &state, banks, team)?;
        broadcast_checkpoint(&model, &state, &mut trainer)?;
        let mut run = Self::assemble(model, state, trainer, data, clock)?;
        run.attach_directory(directory, base_model);
        run.write_description().map(|()| run)
    }

    /// Joins the run that rank 0 starts or resumes, which sends its settings and weights. This rank must have the
    /// same data at the same path. It writes nothing, and its [`Outcome`](crate::train::Outcome) has only the classes that
    /// were trained.
    pub fn follow(team: &Team) -> Result<Self> {
        if team.rank() == 0 {
            return Err(Error::invalid("rank 0 starts or resumes a run, and only the others follow"));
        }
        let clock = Instant::now();
        let Checkpoint { model, state, banks } = checkpoint::from_bytes(&team.bytes_from(0, Vec::new())?)?;
        let data = state.open_data()?;
        if data.fingerprint() != state.fingerprint || state.settings.hash_proposals()? != state.proposals_hash
        {
            return Err(Error::invalid("the proposals, images or labels here differ from those of rank 0"));
        }
        let trainer = restore_trainer(&model, &state, banks, team)?;
        Self::assemble(model, state, trainer, data, clock)
    }

    fn attach_directory(&mut self, directory: RunDirectory, base_model: Option<BaseModel>) {
        directory.sweep();
        self.plan.kept_classes = base_model.as_ref().map(BaseModel::classes).unwrap_or_default();
        (self.directory, self.base_model) = (Some(directory), base_model);
    }

    /// Writes the files that describe the run, and that training does not change.
    fn write_description(&self) -> Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        directory.write_config(&self.state.settings, &self.plan.hardware())?;
        self.state.record.iter().try_for_each(|record| directory.write_record(record))
    }

    fn assemble(
        model: Model,
        mut state: State,
        mut trainer: Trainer,
        data: TrainingData,
        clock: Instant,
    ) -> Result<Self> {
        let (settings, team) = (&state.settings, trainer.team.clone());
        let config = TrainingConfig::resolve(settings, state.refining_from.is_some());
        trainer.enter_stage(state.stage, &config);
        let plan = Plan {
            train_image_count: data.train.len(),
            draft_count: data.train.iter().filter(|sample| sample.is_draft).count(),
            val_image_count: data.val.len(),
            is_held_out: data.is_held_out,
            problems: data.problems,
            device: trainer.training.device(),
            precision: trainer.training.precision(),
            team: team.connect(&trainer.training)?,
            kept_classes: Vec::new(),
        };
        let (budget, protocol) = (
            auto_config::cache_bytes(settings, team.on_this_machine()),
            settings.validation.protocol.unwrap_or(data.protocol),
        );
        let validate = || Validator::new(&model, settings, data.val, protocol, budget / 4, team.clone());
        let validator = (plan.val_image_count > 0).then(validate).transpose()?;

        let budget = budget - validator.as_ref().map_or(0, Validator::cache_bytes);
        let mut deck = Sampler::new(&data.train, settings.sampling, settings.seed)
            .with_tiles(&data.train, model.preprocess.grid());
        deck.shard = team.portion();
        let data_loader = if let Some(&head) = model.region_head() {
            DataLoader::Regions(
                RoiLoader::new(&model, head, settings, plan.precision, data.train, deck, budget)?.into(),
            )
        } else {
            let held = ImageCacheSettings {
                canvas: auto_config::largest_canvas(&model, settings),
                band: model.preprocess.band,
                tiles: model.preprocess.grid(),
                budget,
            };
            let mut failure = None;
            let pool = Arc::new(
                ImageCache::load(data.train, held, |error| failure = Some(error))?.with_sampler(deck),
            );
            // Each image decoded a moment ago.
            failure.map_or(Ok(()), Err)?;
            DataLoader::Images(ImageLoader::new(pool, !Capabilities::of(&plan.device).runs_on_host))
        };
        let steps_per_epoch = data_loader.pass_length().div_ceil(config.batch_size) as u64;
        let steps_per_epoch = *state.steps_per_epoch.get_or_insert(steps_per_epoch);
        let is_interrupted = Box::new(|| false);
        Ok(Self {
            directory: None,
            base_model: None,
            model,
            state,
            config,
            steps_per_epoch,
            trainer,
            data_loader,
            validator,
            is_interrupted,
            plan,
            clock,
        })
    }

    /// The directory that the run writes to, which only rank 0 has.
    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_ref().map(|directory| directory.path.as_path())
    }

    /// The settings, with every choice made.
    pub fn settings(&self) -> &Settings {
        &self.state.settings
    }

    /// The model being trained, which lacks the [kept classes](Plan::kept_classes).
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What the run works on, and with.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The epochs that are done.
    pub fn history(&self) -> &[Epoch] {
        &self.state.history
    }
}

fn auto_configure(
    settings: &mut Settings,
    data: &TrainingData,
    team: &Team,
) -> Result<(Model, Trainer, Option<BaseModel>)> {
    let base_model = BaseModel::choose(settings, data)?;
    let mut model = auto_config::model(settings, data)?;
    if let Some(base_model) = &base_model {
        model = base_model.start(model, settings.seed)?;
    }
    auto_config::configure_two_stage(settings, &model, team.size())?;
    let mut trainer = Trainer::in_team(&model, &settings.compute, settings.keeps_features(&model), team)?;
    auto_config::schedule(settings, &model, data, &mut trainer)?;
    Ok((model, trainer, base_model))
}

fn restore_trainer(
    model: &Model,
    state: &State,
    banks: Vec<(ParameterBuffer, Vec<Vec<f32>>)>,
    team: &Team,
) -> Result<Trainer> {
    let mut trainer =
        Trainer::in_team(model, &state.settings.compute, state.settings.keeps_features(model), team)?;
    trainer.average_return = state.average_return;
    for (bank, values) in banks {
        trainer.training.write(bank, &values)?;
    }
    Ok(trainer)
}

/// Sends any other ranks a checkpoint, so that they need neither the directory nor the files that the run began with.
fn broadcast_checkpoint(model: &Model, state: &State, trainer: &mut Trainer) -> Result<()> {
    let (team, batch) = (&trainer.team, TrainingConfig::resolve(&state.settings, false).batch_size);
    if team.rank() != 0 {
        Err(Error::invalid("only rank 0 starts or resumes a run; the others follow"))
    } else if batch < team.size() {
        Err(Error::invalid(format!("a batch of {batch} cannot be shared among {} ranks", team.size())))
    } else if team.size() > 1 {
        team.bytes_from(0, checkpoint::to_bytes(model, state, &mut trainer.training)?).map(drop)
    } else {
        Ok(())
    }
}

/// What a run would start with.
pub(crate) struct DryRun {
    pub batch: usize,
    pub fingerprint: String,
}

/// Sets up each run without writing anything, so that what would fail fails now.
pub(crate) fn dry_run<'a>(runs: impl Iterator<Item = &'a Settings>) -> Result<Vec<DryRun>> {
    let mut last = None;
    let dry_run = |settings: &'a Settings| {
        settings.validate()?;
        let key = (&settings.data, &settings.classes, &settings.split, settings.validation.enabled);
        let (_, fingerprint, data) = match last.take().filter(|(known, _, _)| *known == key) {
            Some(same) => last.insert(same),
            None => {
                let data = TrainingData::open(settings, SplitRules::Current)?;
                last.insert((key, data.fingerprint(), data))
            }
        };
        let mut settings = settings.clone();
        auto_configure(&mut settings, data, &Team::default())?;
        Ok(DryRun {
            batch: TrainingConfig::resolve(&settings, false).batch_size,
            fingerprint: fingerprint.clone(),
        })
    };
    runs.map(dry_run).collect()
}
