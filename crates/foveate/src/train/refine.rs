//! The last phase of a run with `refine`, in which a refinement head learns from the finished, frozen detector.
//!
//! The run's model has a refinement head only in that phase, and the run's trainer, best epoch and progress are then
//! the refinement head's.

use super::Run;
use super::config::TrainingConfig;
use super::trainer::Trainer;
use crate::config::model::ModelSettings;
use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::heads::roi::refinement::RefinementHead;
use crate::preprocess::size::Size;

/// By default a refinement head trains for an epoch to this many of the detector's.
const DETECTOR_EPOCHS: usize = 5;

/// The detector alone. The settings of its refinement head go into `requested`, for the last phase to make a new one.
pub(super) fn detach_refinement_head(model: Model, requested: &mut ModelSettings) -> Model {
    if let Some(RefinementHead { head, .. }) = &model.refinement_head {
        (requested.refine, requested.regions) = (Some(true), head.regions.into());
        requested.glimpses = head.glimpses.map(Into::into).unwrap_or_default();
    }
    model.without_refinement_head()
}

impl Settings {
    /// Whether the run trains only a refinement head.
    pub(super) fn keeps_detector(&self) -> bool {
        self.epochs == Some(0)
    }

    /// Checks that a detector that is not trained can find `classes`, and lets it keep its input.
    pub(super) fn check_kept_detector(&mut self, classes: &[String]) -> Result<()> {
        if !self.keeps_detector() {
            return Ok(());
        }
        if let Some(name) = self.model.first_new_class(classes)? {
            return Err(Error::invalid(format!(
                "with 0 epochs the detector stays as it is, and it does not know {name:?}"
            )));
        }
        let own = self.model.build(None, self.seed)?.preprocess;
        self.model.size.get_or_insert(Size::Exact(own.size));
        self.model.resize.get_or_insert(own.resize);
        Ok(())
    }

    /// Chooses the refinement head's epochs. `default` are those that the detector gets unless it is told.
    pub(super) fn choose_refine_epochs(&mut self, default: usize) -> Result<()> {
        let epochs = self.epochs.filter(|&epochs| epochs > 0).unwrap_or(default);
        match self.model.refine {
            Some(true) => self.refine_epochs = self.refine_epochs.or(Some(epochs.div_ceil(DETECTOR_EPOCHS))),
            None if self.refine_epochs.is_some() => {
                return Err(Error::invalid("refine_epochs needs --refine"));
            }
            _ => self.refine_epochs = None,
        }
        Ok(())
    }

    /// The epochs of the whole run, once they are chosen: the detector's, and then a refinement head's.
    pub fn total_epochs(&self) -> Option<usize> {
        Some(self.epochs? + self.refine_epochs.unwrap_or(0))
    }
}

/// The part of a run that is under way.
pub(super) struct Phase {
    /// The steps that were done before it.
    pub first_step: u64,
    pub epochs: usize,
    /// The fractions of the run, and of its time, at which it starts and ends.
    pub span: [f64; 2],
}

impl Run {
    pub(super) fn phase(&self) -> Phase {
        let (first, second) = (self.config.epochs, self.config.refine_epochs);
        let turn = first as f64 / (first + second) as f64;
        match self.state.refining_from {
            None => Phase { first_step: 0, epochs: first, span: [0.0, turn] },
            Some(first_step) => Phase { first_step, epochs: second, span: [turn, 1.0] },
        }
    }

    /// The fraction of the whole run that is done.
    pub(super) fn share(&self) -> f64 {
        let [start, end] = self.phase().span;
        end - (end - start) * (1.0 - self.state.progress.min(1.0))
    }

    fn awaits_refinement(&self) -> bool {
        self.config.refine_epochs > 0 && self.state.refining_from.is_none()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state.progress >= 1.0 && self.state.pending_epoch.is_none() && !self.awaits_refinement()
    }

    /// Once the detector is trained, gives its best epoch a refinement head, and turns the run to that.
    pub(super) fn begin_refinement_if_due(&mut self) -> Result<()> {
        let settings = &self.state.settings;
        if !self.awaits_refinement() || self.state.progress < 1.0 && !settings.keeps_detector() {
            return Ok(());
        }
        let ModelSettings { regions, glimpses, .. } = &settings.model;
        self.trainer.team.broadcast_statistics(&mut self.trainer.training)?;
        self.model.network.weights = self.trainer.training.read(foveate_engine::ParameterBuffer::Average)?;
        self.model = self.best_model().0.refined(regions, glimpses, settings.seed)?;
        self.trainer = Trainer::in_team(&self.model, &settings.compute, false, &self.trainer.team)?;
        self.validator.as_mut().map_or(Ok(()), |validator| validator.set_model(&self.model, settings))?;
        self.config = TrainingConfig::resolve(settings, true);
        let state = &mut self.state;
        (state.refining_from, state.best) = (Some(state.step), None);
        (state.progress, state.stage, state.stage_step, state.stale_epochs) = (0.0, 0, 0, 0);
        Ok(())
    }
}
