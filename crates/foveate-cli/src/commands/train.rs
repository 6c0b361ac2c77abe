//! `foveate train`

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use foveate::text::format_scores;
use foveate::train::{
    Freeze, Outcome, Overrides, Progress, REPORT_FILE, RUNS_DIRECTORY, Run, RunTarget, Team,
    create_epoch_formatter, describe_early_stop, describe_run,
};
use foveate::{Compute, MODEL_FILE, Scores};
use serde_json::json;

use crate::options::{SettingsArgs, enum_parser, limit_threads, put, resolve_settings, usage_error};
use crate::output::{self, display_path, note, print_stdout, progress_bar, report_problems};
use crate::ranks::RankArgs;

/// The length of the progress bar.
const TICKS: u64 = 100_000;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The run's directory [default: a new one under runs]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Resume from a run's last checkpoint
    #[arg(long, value_name = "RUN", conflicts_with = "out")]
    resume: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

/// What to train on, and how.
#[derive(clap::Args)]
pub struct TrainingArgs {
    /// A dataset's directory, or its data.yaml or annotation file; several are joined
    data: Vec<PathBuf>,
    /// The model or run to start from [default: the embedded model]
    #[arg(long, value_name = "M")]
    from: Option<PathBuf>,
    /// Add the data's classes to the model's, which it then finds just as before
    #[arg(long)]
    keep_classes: bool,
    /// Training epochs [default: from the number of images]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// Stop after N epochs without a better validation mAP, and keep the best model; 0 never stops early
    #[arg(long, value_name = "N")]
    early_stop: Option<u32>,
    /// Fit the whole schedule into this time, such as 90s, 15m or 2h
    #[arg(long)]
    time: Option<String>,
    /// Batch size [default: from the number of images and the device's memory]
    #[arg(long, value_name = "N")]
    batch: Option<u32>,
    /// The peak learning rate [default: from the optimiser, the model and the batch size]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// Weight decay, on kernels only [default: 0.05 for AdamW, 0.0005 for SGD]
    #[arg(long, value_name = "X")]
    weight_decay: Option<f64>,
    /// The layers to freeze; early is the backbone through stride 8 [default: early]
    #[arg(long, value_parser = enum_parser::<Freeze>(Freeze::NAMES))]
    freeze: Option<Freeze>,
    /// Random seed for new weights, the order of images and augmentation [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    #[command(flatten)]
    settings: SettingsArgs,
}

impl TrainingArgs {
    pub fn overrides(&self) -> Result<Overrides> {
        let mut overrides = self.settings.overrides()?;
        put(&mut overrides, "data", Some(&self.data).filter(|data| !data.is_empty()))?;
        put(&mut overrides, "from", self.from.as_ref())?;
        put(&mut overrides, "keep_classes", self.keep_classes.then_some(true))?;
        put(&mut overrides, "epochs", self.epochs)?;
        put(&mut overrides, "time", self.time.as_ref())?;
        put(&mut overrides, "batch", self.batch)?;
        put(&mut overrides, "early_stop", self.early_stop)?;
        put(&mut overrides, "optimiser.rate", self.lr)?;
        put(&mut overrides, "optimiser.decay", self.weight_decay)?;
        put(&mut overrides, "freeze", self.freeze)?;
        put(&mut overrides, "seed", self.seed)?;
        Ok(overrides)
    }
}

/// What to call a run on these datasets.
pub fn data_name(data: &[PathBuf]) -> Result<String> {
    foveate::train::data_name(data).ok_or_else(|| usage_error("name the DATA to train on"))
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.ranks.run(|team| self.run_in(&team))
    }

    fn run_in(self, team: &Team) -> Result<()> {
        let overrides = self.training.overrides()?;
        let settings = resolve_settings(&overrides)?;
        if team.size() > 1 {
            limit_threads(Compute { threads: Some(team.cores()), ..settings.compute });
        }
        if team.rank() > 0 {
            let run = Run::follow(team)?.with_interrupt(is_interrupted);
            catch_interrupts();
            run.train(|progress| {
                report_problems(progress.problems);
                ControlFlow::Continue(())
            })?;
            return Ok(());
        }
        if self.resume.is_none() {
            data_name(&settings.data)?;
        }
        let target = RunTarget::choose(self.resume, self.out, RUNS_DIRECTORY.into());
        let run = Run::start_or_resume(team, &target, &overrides)?;
        let directory = run.directory().map(PathBuf::from).unwrap_or_default();
        report_problems(&run.plan().problems);
        let outcome = train(run, &directory, "")?;
        if !outcome.is_finished {
            // Not an `Err`, which would abort the other ranks as they leave in good order.
            output::fail(format_args!(
                "stopped, and saved; go on with: foveate train --resume {}",
                display_path(&directory)
            ));
            return Ok(());
        }
        describe_early_stop(&outcome).into_iter().for_each(note);
        if let Some((alone, refined)) =
            outcome.unrefined_map().zip(outcome.scores.as_ref().map(Scores::uncapped_map))
        {
            let advice = if refined < alone { "; --no-refine leaves it out" } else { "" };
            note(format_args!(
                "The refinement head changed the validation mAP from {alone:.4} to {refined:.4}{advice}"
            ));
        }
        let (model, report) = (directory.join(MODEL_FILE), directory.join(REPORT_FILE));
        if self.json {
            return output::json(&json!({
                "run": directory.to_string_lossy(),
                "model": model.to_string_lossy(),
                "epochs": outcome.history.len(),
                "best_epoch": outcome.epoch,
                "stopped_early": outcome.has_stopped_early,
                "seconds": outcome.history.last().map(|last| last.seconds),
                "validation": outcome.scores,
                "rank_hashes": outcome.rank_hashes,
            }));
        }
        if let Some(scores) = &outcome.scores {
            print_stdout(format_args!(
                "On the validation images, at epoch {}:\n{}",
                outcome.epoch,
                format_scores(scores)
            ))?;
        }
        Ok(print_stdout(format_args!("Model:  {}\nReport: {}", display_path(&model), display_path(&report)))?)
    }
}

/// From now on Ctrl-C asks the work to save and stop, and a second one ends the process.
pub fn catch_interrupts() {
    static CATCH: Once = Once::new();
    CATCH.call_once(|| {
        let handle = || {
            if IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
                std::process::exit(1);
            }
        };
        if let Err(cause) = ctrlc::set_handler(handle) {
            note(format_args!("warning: Ctrl-C will not save first: {cause}"));
        }
    });
}

/// Whether the user has asked to stop.
pub fn is_interrupted() -> bool {
    IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// Trains with a progress bar, and a line after `prefix` for each epoch.
pub fn train(run: Run, directory: &Path, prefix: &str) -> Result<Outcome> {
    catch_interrupts();
    output::note_unused_gpu(&run.settings().compute);
    note(describe_run(&run, directory));
    let (bar, line) = (progress_bar(TICKS), create_epoch_formatter(&run));
    let mut is_first = true;
    Ok(run.with_interrupt(is_interrupted).train(|Progress { share, loss, epoch, problems, .. }| {
        bar.set_position((share * TICKS as f64) as u64);
        bar.set_message(format!("loss {loss:.3}"));
        if std::mem::take(&mut is_first) {
            // A resumed run did not come this far in one step.
            bar.reset_eta();
        }
        if let Some(epoch) = epoch {
            bar.suspend(|| note(format_args!("{prefix}{}", line(epoch))));
        }
        if !problems.is_empty() {
            bar.suspend(|| report_problems(problems));
        }
        ControlFlow::Continue(())
    })?)
}
