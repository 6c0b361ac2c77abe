//! The loop of a run: steps, epochs, validation and checkpoints.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use foveate_data::augment::Request;
use foveate_data::{Problem, write_atomic};
use foveate_engine::ParameterBuffer;
use foveate_eval::Protocol;

use super::preview::detect_previews;
use super::run_directory::{CHECKPOINT_FILE, REPORT_FILE};
use super::schedule::{Position, canvas_at, stage_at};
use super::{Run, auto_config, checkpoint};
use crate::error::{Error, Result};
use crate::evaluation::Evaluation;
use crate::model::Model;
use crate::model::file::MODEL_FILE;
use crate::report::html::preview::Preview;
use crate::report::html::run::RunReport;
use crate::report::summary::{Epoch, Outcome};

/// A checkpoint waits for this many times as long as the last one took, which bounds their fraction of a run.
const SAVE_INTERVAL_FACTOR: u32 = 40;
/// Checkpoints come at the ends of epochs, and within an epoch after this long.
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The seconds of a time budget that are kept for the last checkpoint and the report.
const CLOSING_SECONDS: f64 = 1.0;

/// Where a run is, after a step.
#[derive(Debug, Clone, Copy)]
pub struct Progress<'a> {
    /// The fraction of the run that is done.
    pub share: f64,
    /// Steps done.
    pub step: u64,
    /// The step's loss.
    pub loss: f32,
    /// The epoch that ended with this step, if one did.
    pub epoch: Option<&'a Epoch>,
    /// The images that became unreadable since the last step. The run continues without them.
    pub problems: &'a [Problem],
}

/// The durations that decide when to save, and when to end a timed run.
struct Timings {
    began: Instant,
    steps: u64,
    saved: Instant,
    saving: Duration,
    validating: Option<Duration>,
}

impl Run {
    /// The same run, which saves and stops once `is_interrupted` is true. That is polled after each step, and for
    /// each validation image. An interrupted validation is repeated when the run is resumed.
    #[must_use]
    pub fn with_interrupt(self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_interrupted: Box::new(is_interrupted), ..self }
    }

    /// Trains until the schedule ends, or until `observe`, which hears of every step, breaks. Either way the
    /// directory then has a checkpoint of the last step.
    ///
    /// In a team every rank calls this, and all stop if any breaks.
    ///
    /// A loss that is not finite is an error, and leaves the last checkpoint as it was.
    pub fn train(mut self, mut observe: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Outcome> {
        let now = Instant::now();
        let mut timings =
            Timings { began: now, steps: 0, saved: now, saving: Duration::from_millis(20), validating: None };
        let mut best = None;
        self.update_clock();
        while !self.is_finished() {
            let (loss, rate) = match self.state.pending_epoch.take() {
                Some(last_step) => last_step,
                None => {
                    self.begin_refinement_if_due()?;
                    let last_step = self.step()?;
                    timings.steps += 1;
                    self.advance(&timings);
                    self.state.progress = self.trainer.team.value_from(0, &self.state.progress)?;
                    last_step
                }
            };
            let ends_epoch =
                self.state.progress >= 1.0 || self.state.step.is_multiple_of(self.steps_per_epoch);
            if ends_epoch {
                let Some(end) = self.end_epoch(rate)? else {
                    self.state.pending_epoch = Some((loss, rate));
                    break;
                };
                (best, timings.validating) = (end.best.or(best), end.validation_time.or(timings.validating));
            }
            let known_count = self.plan.problems.len();
            self.plan.problems.extend(self.data_loader.take_problems());
            self.plan.problems.extend(self.validator.iter().flat_map(|validator| validator.take_problems()));
            let (epoch, problems) =
                (self.state.history.last().filter(|_| ends_epoch), &self.plan.problems[known_count..]);
            let control_flow =
                observe(Progress { share: self.share(), step: self.state.step, loss, epoch, problems });
            if self.trainer.team.any(control_flow.is_break() || (self.is_interrupted)())? {
                break;
            }
            let unsaved = timings.saved.elapsed();
            if !self.is_finished()
                && unsaved > timings.saving * SAVE_INTERVAL_FACTOR
                && (ends_epoch || unsaved > MAX_SAVE_INTERVAL)
            {
                let began = Instant::now();
                self.save()?;
                (timings.saved, timings.saving) = (Instant::now(), began.elapsed());
            }
        }
        self.finish(best)
    }

    fn total_steps(&self) -> u64 {
        self.steps_per_epoch * self.phase().epochs as u64
    }

    /// Learns from one batch, and returns its loss and learning rate.
    fn step(&mut self) -> Result<(f32, f32)> {
        let first_step = self.phase().first_step;
        let (total, base, state) =
            (self.total_steps() as f64, auto_config::canvas(&self.model), &mut self.state);
        let (config, settings) = (&self.config, &state.settings);
        let (stage, stage_progress) = stage_at(&config.stages, state.progress);
        if stage != state.stage {
            (state.stage, state.stage_step, state.stale_epochs) = (stage, 0, 0);
            self.trainer.team.broadcast_statistics(&mut self.trainer.training)?;
            self.trainer.enter_stage(stage, config);
            self.trainer.training.reset_optimiser()?;
        }
        self.trainer.fade_head_start(state.step, stage, config);
        let request = |step| Request {
            seed: settings.seed,
            step,
            size: config.batch_size,
            canvas: canvas_at(base, settings.multi_scale, settings.seed, step),
            augment: config.augment.at((step as f64 / total).max(state.progress) as f32),
        };
        let update = config.optimiser.step(
            config.stages[stage].peak_rate,
            Position { step: state.step - first_step, stage_step: state.stage_step, stage_progress },
        );
        let (batch, sample_indices) = self.data_loader.next_batch(state.step, request)?;
        let loss = self.trainer.train_step(&batch, &update)?;
        if !loss.total().is_finite() {
            let names =
                sample_indices.iter().map(|&index| self.data_loader.sample(index).picture.path().file_name());
            let names: Vec<_> = names.map(|name| name.unwrap_or_default().to_string_lossy()).collect();
            return Err(Error::invalid(format!(
                "the loss is not finite at step {}; the last good checkpoint is kept, and a lower optimiser.rate \
                 may help. The batch showed {}",
                state.step + 1,
                names.join(", ")
            )));
        }
        state.loss_sums.resize(loss.parts.len(), 0.0);
        state.loss_sums.iter_mut().zip(&loss.parts).for_each(|(sum, part)| *sum += f64::from(part.1));
        state.metric_sums.resize(loss.metrics.len(), 0.0);
        state.metric_sums.iter_mut().zip(&loss.metrics).for_each(|(sum, &metric)| *sum += f64::from(metric));
        state.average_return = self.trainer.average_return;
        state.step += 1;
        state.stage_step += 1;
        Ok((loss.total(), update.rate))
    }

    /// Counts the time since the last call, and returns it in seconds.
    pub(super) fn update_clock(&mut self) -> f64 {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.clock, now)).as_secs_f64();
        self.state.seconds += seconds;
        seconds
    }

    /// Moves the schedule on by a step. In a timed run, what is left of it is spread over the time that is left.
    fn advance(&mut self, timings: &Timings) {
        let (passed, phase) = (self.update_clock(), self.phase());
        let by_steps = (self.state.step - phase.first_step) as f64 / self.total_steps() as f64;
        let (state, inputs) = (&mut self.state, self.validator.as_ref().map_or(0, |own| own.input_count));
        let by_time = state.settings.time.map_or(0.0, |budget| {
            let budget = budget.mul_f64(phase.span[1]);
            let images = timings.steps as f64 * self.config.batch_size as f64;
            let estimate = 0.7 * timings.began.elapsed().as_secs_f64() * inputs as f64 / images;
            let validating = timings.validating.map_or(estimate, |last| 1.2 * last.as_secs_f64());
            let reserve = (1.5 * validating + CLOSING_SECONDS).min(budget.as_secs_f64() / 3.0);
            let left = budget.as_secs_f64() - reserve - state.seconds;
            if left <= passed {
                1.0
            } else {
                state.progress + (1.0 - state.progress) * passed / (passed + left)
            }
        });
        state.progress = by_steps.max(by_time);
    }

    /// On rank 0, writes the checkpoint, and then the files that follow from it.
    pub(super) fn save(&mut self) -> Result<()> {
        self.model.trainable_network_mut().weights = self.trainer.training.read(ParameterBuffer::Average)?;
        self.update_clock();
        let Some(directory) = &self.directory else { return Ok(()) };
        checkpoint::save(
            &directory.path.join(CHECKPOINT_FILE),
            &self.model,
            &self.state,
            &mut self.trainer.training,
        )?;
        if self.state.step > 0 {
            self.with_kept_classes(self.best_model().0)?
                .save(directory.path.join(MODEL_FILE), self.config.storage)?;
        }
        directory.write_metrics(&self.model, &self.state.history)
    }

    fn with_kept_classes(&self, trained: Model) -> Result<Model> {
        match &self.base_model {
            Some(base_model) => base_model.join(&trained),
            None => Ok(trained),
        }
    }

    /// The best model, or the last if none was validated, and its epoch.
    pub(super) fn best_model(&self) -> (Model, usize) {
        let (mut model, mut epoch) = (self.model.clone(), self.state.history.len());
        if let Some(best) = &self.state.best {
            (model.trainable_network_mut().weights, model.thresholds) =
                (best.weights.clone(), Some(best.thresholds.clone()));
            model.origin.notes.insert("validation mAP".into(), format!("{:.4}", best.map));
            let metric = self.state.settings.validation.protocol.map(Protocol::metric_name);
            model.origin.notes.extend(metric.map(|name| ("validation metric".into(), name.into())));
            epoch = best.epoch;
        }
        model.origin.notes.insert("epochs".into(), epoch.to_string());
        (model, epoch)
    }

    /// Saves, and sums up. `best` is the best epoch's evaluation, unless that was before a resumption.
    fn finish(mut self, best: Option<Evaluation>) -> Result<Outcome> {
        self.trainer.team.broadcast_statistics(&mut self.trainer.training)?;
        self.save()?;
        let rank_hashes = self.trainer.team.weight_hashes(&mut self.trainer.training)?;
        let ((model, epoch), mut is_finished) = (self.best_model(), self.is_finished());
        let mut evaluation = best.filter(|_| is_finished);
        if is_finished
            && evaluation.is_none()
            && let Some(validator) = &mut self.validator
        {
            evaluation = validator.score(model.trainable_network().weights.clone(), &*self.is_interrupted)?;
            is_finished = evaluation.is_some();
        }
        let outcome = Outcome {
            is_finished,
            has_stopped_early: self.state.has_stopped_early,
            model,
            epoch,
            scores: evaluation.as_ref().map(|own| own.scores.clone()),
            history: self.state.history.clone(),
            rank_hashes,
        };
        let Some(directory) = &self.directory else { return Ok(outcome) };

        let (settings, evaluation) = (&self.state.settings, evaluation.as_ref());
        let previews = match evaluation {
            Some(evaluation) => Preview::select_from(evaluation, &outcome.model),
            None if is_finished => {
                let indices = Preview::select_indices(self.data_loader.len());
                detect_previews(
                    &outcome.model,
                    settings,
                    indices.map(|index| self.data_loader.sample(index).clone()).collect(),
                )?
            }
            None => Vec::new(),
        };
        let name = directory.path.file_name().unwrap_or_default().to_string_lossy();
        let report = RunReport {
            name: &name,
            settings,
            plan: &self.plan,
            outcome: &outcome,
            evaluation,
            previews: &previews,
        };
        write_atomic(directory.path.join(REPORT_FILE), report.render()?)?;
        Ok(Outcome { model: self.with_kept_classes(outcome.model)?, ..outcome })
    }
}
