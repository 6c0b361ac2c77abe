//! Scoring a run's weights on its held-out images.

use std::sync::OnceLock;

use foveate_data::augment::SkippedImages;
use foveate_data::{Problem, Sample};
use foveate_eval::{Protocol, Threshold};

use super::distributed::Team;
use crate::config::Sources;
use crate::config::training::Settings;
use crate::detection::DEFAULT_CONFIDENCE;
use crate::device::{Compute, PrecisionChoice};
use crate::error::{Error, Result};
use crate::evaluation::Evaluation;
use crate::inference::detector::Detector;
use crate::model::Model;
use crate::preprocess::input::PreprocessedImage;

/// A few held-out images can put the best threshold anywhere, so it is kept within these.
const THRESHOLD_RANGE: (f32, f32) = (0.1, 0.6);

pub(super) struct Validator {
    detector: Detector,
    /// Those of all ranks.
    samples: Vec<Sample>,
    /// The inputs of this rank's first samples, as many as the budget holds.
    cache: Vec<OnceLock<PreprocessedImage>>,
    cache_bytes: usize,
    protocol: Protocol,
    team: Team,
    skipped: SkippedImages,
    /// The network inputs of one validation: each image, and its tiles.
    pub input_count: usize,
}

impl Validator {
    pub fn new(
        model: &Model,
        settings: &Settings,
        samples: Vec<Sample>,
        protocol: Protocol,
        budget: usize,
        team: Team,
    ) -> Result<Self> {
        let detector = build_detector(model, settings)?;
        let totals = samples[team.portion().of(samples.len())].iter().scan(0, |total, sample| {
            *total += model.preprocess.preprocessed_bytes([sample.width, sample.height]);
            Some(*total)
        });
        let (count, cache_bytes) =
            (1..).zip(totals).take_while(|&(_, total)| total <= budget).last().unwrap_or_default();
        let input_count =
            samples.iter().map(|own| model.preprocess.windows([own.width, own.height]).len()).sum();
        let (cache, skipped) = (vec![OnceLock::new(); count], SkippedImages::new(samples.len()));
        Ok(Self { detector, samples, cache, cache_bytes, protocol, team, skipped, input_count })
    }

    /// Takes another model with the same inputs.
    pub fn set_model(&mut self, model: &Model, settings: &Settings) -> Result<()> {
        self.detector = build_detector(model, settings)?;
        Ok(())
    }

    /// The bytes that its cache grows to.
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }

    /// See [`SkippedImages::take_problems`].
    pub fn take_problems(&self) -> Vec<Problem> {
        self.skipped.take_problems()
    }

    /// Scores `weights` on the images that can still be read, of which each rank takes its portion.
    /// Returns `None` if `is_interrupted` became true on any rank.
    pub fn score(
        &mut self,
        weights: Vec<Vec<f32>>,
        is_interrupted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Evaluation>> {
        self.detector.set_weights(weights)?;
        let (classes, loader) = (self.detector.model().classes.clone(), self.detector.loader());
        let (matched, portion) =
            (Vec::from_iter((0..classes.len()).map(Some)), self.team.portion().of(self.samples.len()));
        let load = |index: usize| {
            if is_interrupted() {
                return Err(Error::invalid("validation was interrupted"));
            }
            let slot = self.cache.get(index - portion.start);
            let input = match slot.and_then(OnceLock::get) {
                Some(input) => input.clone(),
                None => loader.sample(&self.samples[index])?,
            };
            Ok(slot.map_or(input.clone(), |slot| slot.get_or_init(|| input).clone()))
        };
        let mut predictions = self.detector.predict(&matched, portion.clone(), load, drop)?;
        if self.team.any(is_interrupted())? {
            return Ok(None);
        }
        for (index, error) in std::mem::take(&mut predictions.failures) {
            self.skipped.record(&self.samples[index], error.into_data_error())?;
        }
        self.team.gather_predictions(predictions)?.score(&classes, &self.samples, self.protocol).map(Some)
    }
}

impl Error {
    /// The same failure to load an image, as [`SkippedImages`] takes it.
    pub(super) fn into_data_error(self) -> foveate_data::Error {
        match self {
            Self::Data(error) => error,
            other => foveate_data::Error::Invalid(other.to_string()),
        }
    }
}

pub(super) fn build_detector(model: &Model, settings: &Settings) -> Result<Detector> {
    // As `eval` runs it, whatever the precision of training.
    let detector =
        Detector::new(model.clone(), &Compute { precision: PrecisionChoice::Auto, ..settings.compute })?;
    // The weights will change, which a cache of features would not follow.
    detector.with_sources(&Sources { feature_cache: None, ..settings.sources() })
}

/// For each class, the score that best balances precision and recall.
pub(super) fn best_thresholds(classes: &[String], evaluation: &Evaluation) -> Result<Vec<f32>> {
    let best = foveate_eval::best_thresholds(classes, &evaluation.samples, &evaluation.detections)?;
    let bounded = |best: Threshold| (best.score as f32).clamp(THRESHOLD_RANGE.0, THRESHOLD_RANGE.1);
    Ok(best.into_iter().map(|best| best.map_or(DEFAULT_CONFIDENCE, bounded)).collect())
}
