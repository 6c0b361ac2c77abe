//! The end of an epoch: validation, the best model, and early stopping.

use std::time::{Duration, Instant};

use foveate_engine::ParameterBuffer;

use super::Run;
use super::checkpoint::Best;
use super::data::SplitRules;
use super::validate::best_thresholds;
use crate::error::Result;
use crate::evaluation::Evaluation;
use crate::report::summary::Epoch;

/// What ending an epoch gave.
#[derive(Default)]
pub(super) struct EpochEnd {
    /// Its evaluation, if that is the best so far.
    pub best: Option<Evaluation>,
    /// How long its validation took, if it had one.
    pub validation_time: Option<Duration>,
}

impl Run {
    /// Records the epoch whose last step had the learning rate `rate`, and validates it if that is due.
    /// Returns `None`, and records nothing, if the validation is interrupted.
    pub(super) fn end_epoch(&mut self, rate: f32) -> Result<Option<EpochEnd>> {
        let (number, state) = (self.state.history.len() + 1, &self.state);
        // Only the last stage of a phase can stop early.
        let may_stop = self.validator.is_some()
            && state.stage + 1 == self.config.stages.len()
            && (1..=state.stale_epochs + 1).contains(&self.config.early_stop_epochs);
        let is_due =
            state.progress >= 1.0 || may_stop || number.is_multiple_of(self.config.validation_interval);
        let (mut end, mut evaluation) = (EpochEnd::default(), None);
        if is_due && let Some(validator) = &mut self.validator {
            let began = Instant::now();
            self.trainer.team.broadcast_statistics(&mut self.trainer.training)?;
            self.model.trainable_network_mut().weights =
                self.trainer.training.read(ParameterBuffer::Average)?;
            evaluation =
                validator.score(self.model.trainable_network().weights.clone(), &*self.is_interrupted)?;
            if evaluation.is_none() {
                return Ok(None);
            }
            end.validation_time = Some(began.elapsed());
        }
        self.update_clock();
        let state = &mut self.state;
        let steps = (state.step - state.history.last().map_or(0, |last| last.step)) as f64;
        let [losses, metrics] = [&mut state.loss_sums, &mut state.metric_sums]
            .map(|sums| sums.drain(..).map(|sum| sum / steps).collect());
        // A run of release 0.1.0 keeps to the capped AP, which its best epoch so far is measured by.
        let map = evaluation.as_ref().map(|Evaluation { scores, .. }| match state.split_rules() {
            SplitRules::Legacy => scores.map,
            SplitRules::Current => scores.uncapped_map(),
        });
        state.history.push(Epoch {
            number,
            step: state.step,
            seconds: state.seconds,
            rate,
            losses,
            metrics,
            map,
        });

        let best_map = state.best.as_ref().map(|best| best.map);
        state.stale_epochs = if map > best_map { 0 } else { state.stale_epochs + 1 };
        if let Some((evaluation, map)) = evaluation.zip(map).filter(|_| map >= best_map) {
            let (weights, thresholds) = (
                self.model.trainable_network().weights.clone(),
                best_thresholds(&self.model.classes, &evaluation)?,
            );
            state.best = Some(Best { epoch: number, map, thresholds, weights });
            end.best = Some(evaluation);
        }
        if self.trainer.team.any(may_stop && state.stale_epochs > 0 && state.progress < 1.0)? {
            (state.progress, state.has_stopped_early) = (1.0, true);
        }
        Ok(Some(end))
    }
}
