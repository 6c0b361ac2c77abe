//! Scoring a model on labelled images.

use std::ops::Range;

use foveate_data::{Dataset, Sample, Split};
use foveate_eval::{Protocol, Scores};

use crate::detection::{Found, Thresholds};
use crate::error::{Error, Result};
use crate::inference::detector::Detector;
use crate::preprocess::input::PreprocessedImage;

/// Average precision counts every detection down to this score, whatever the detector reports otherwise.
pub const SCORING_CONFIDENCE: f32 = 0.005;

/// How a model did on a split.
#[derive(Debug)]
pub struct Evaluation {
    /// The figures.
    pub scores: Scores,
    /// The images that were scored.
    pub samples: Vec<Sample>,
    /// What was found in them, with the dataset's class numbers.
    pub detections: Vec<foveate_eval::Detection>,
    /// Why each other image could not be read.
    pub failures: Vec<Error>,
}

impl Detector {
    /// Scores the model on a split of `data`, with classes matched by name. `progress` hears how many
    /// images are done. A class that the model does not know scores 0, and is named in the notes.
    pub fn evaluate(
        &mut self,
        data: &Dataset,
        split: &Split,
        protocol: Protocol,
        progress: impl FnMut(usize) + Send,
    ) -> Result<Evaluation> {
        let (matched, loader) = (data.match_classes(&self.model().classes)?, self.loader());
        let load = |index: usize| loader.sample(&split.samples[index]);
        let predictions = self.predict(&matched, 0..split.samples.len(), load, progress)?;
        let mut evaluation = predictions.score(&data.classes, &split.samples, protocol)?;
        let known: Vec<_> = matched.into_iter().flatten().collect();
        let cause = "the model has no class of these names (--rename maps a class, and --keep leaves it out)";
        note_absent_classes(&mut evaluation.scores, cause, |class| known.contains(&class));
        Ok(evaluation)
    }

    /// Detects in the samples with these `indices`, which `load` prepares. `matched` has the data's class for each
    /// of the model's.
    pub(crate) fn predict(
        &mut self,
        matched: &[Option<usize>],
        indices: Range<usize>,
        load: impl Fn(usize) -> Result<PreprocessedImage> + Sync,
        mut progress: impl FnMut(usize) + Send,
    ) -> Result<Predictions> {
        let mut all = Predictions::default();
        let collect = |indices: &[usize], results: Vec<Result<Found>>| -> Result<()> {
            for (&sample, result) in indices.iter().zip(results) {
                let Ok(found) = result.map_err(|error| all.failures.push((sample, error))) else { continue };
                all.detections.extend(found.detections.iter().filter_map(|found| {
                    let (score, bounds) = (found.score.into(), found.bounds.to_f64());
                    Some(foveate_eval::Detection { sample, class: matched[found.class]?, score, bounds })
                }));
                all.indices.push(sample);
            }
            progress(all.indices.len() + all.failures.len());
            Ok(())
        };
        let thresholds = Thresholds { confidence: Some(SCORING_CONFIDENCE), ..self.thresholds };
        self.detect_each(&Vec::from_iter(indices), thresholds, |&index| load(index), collect)?;
        Ok(all)
    }
}

/// A model's detections on some samples of a split.
#[derive(Default)]
pub(crate) struct Predictions {
    /// The samples that could be read, in rising order.
    pub indices: Vec<usize>,
    /// Their `sample` is an index into the whole split.
    pub detections: Vec<foveate_eval::Detection>,
    /// Each other sample, and why it could not be read.
    pub failures: Vec<(usize, Error)>,
}

impl Predictions {
    /// Scores those of `samples` that could be read. Fails if there are none.
    pub fn score(self, classes: &[String], samples: &[Sample], protocol: Protocol) -> Result<Evaluation> {
        let Self { indices, mut detections, failures } = self;
        let mut failures: Vec<_> = failures.into_iter().map(|(_, error)| error).collect();
        if indices.is_empty() && !samples.is_empty() {
            let unreadable = || Error::invalid("none of the images to score can be read");
            return Err(failures.drain(..).next().unwrap_or_else(unreadable));
        }
        detections
            .iter_mut()
            .for_each(|found| found.sample = indices.partition_point(|&index| index < found.sample));
        let samples: Vec<_> = indices.iter().map(|&index| samples[index].clone()).collect();
        let scores = foveate_eval::evaluate(classes, &samples, &detections, protocol)?;
        Ok(Evaluation { scores, samples, detections, failures })
    }
}

/// Names in a note, with the `cause`, the classes that score 0 because `is_present` is false for their indices.
pub(crate) fn note_absent_classes(scores: &mut Scores, cause: &str, is_present: impl Fn(usize) -> bool) {
    let absent =
        scores.classes.iter().enumerate().filter(|(index, class)| class.ap.is_some() && !is_present(*index));
    let names: Vec<_> = absent.map(|(_, class)| class.name.as_str()).collect();
    if !names.is_empty() {
        scores.notes.push(format!("scored 0, as {cause}: {}", names.join(", ")));
    }
}
