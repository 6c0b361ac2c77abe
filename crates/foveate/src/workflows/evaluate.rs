//! Scoring from end to end: from a dataset's path and a model, or any tool's result files, to the figures.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use foveate_data::{ClassRules, Dataset, Format, Problem, ProblemKind, Sample, Split, files, terminal_safe};
use foveate_eval::{Detection, Protocol, Results, Scores, Submission, evaluate};
use serde::Deserialize;

use super::held_out::EvaluationSelector;
use crate::error::{Error, Result};
use crate::evaluation::note_absent_classes;
use crate::inference::detector::Detector;
use crate::report::text::display_path;

/// What to score, and how. The default scores a model on the set's default split, by its default protocol.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scoring {
    /// Result files to score in place of a model. See [`Results::read`].
    pub detections: Option<PathBuf>,
    /// The file or run directory that the model was read from, where its run's split may be stored.
    pub model_path: Option<PathBuf>,
    /// The split; by default `test`, else `val`, else what there is, without draft labels. If the model was
    /// trained on that, the images that its run held out are scored instead.
    pub split: Option<String>,
    /// The rules; by default the data's.
    pub protocol: Option<Protocol>,
    /// A new or empty directory for the detections, as the protocol's benchmark takes them.
    pub submission: Option<PathBuf>,
    /// A directory of unlabelled images to make the submission for, in place of a split.
    pub unlabelled: Option<PathBuf>,
    /// See [`Submission::outside_data`].
    pub outside_data: bool,
    /// Classes to rename, merge or keep.
    pub classes: ClassRules,
}

/// What a front end may tell its user while [`Scoring::run`] or [`Quantiser::run`](crate::Quantiser::run) works.
#[derive(Debug)]
pub enum ScoringEvent<'a> {
    /// Those of the set's problems that bear on its scores.
    Problems(&'a [Problem]),
    /// A line about the work or its figures, safe to print.
    Note(&'a str),
    /// How far the model has come.
    Progress {
        /// Images that are done.
        done: usize,
        /// Images in all.
        total: usize,
    },
    /// An image could not be read, and is left out.
    Failure(&'a Error),
}

impl Scoring {
    /// Scores the set at `path`, and returns the protocol and the scores. A submission for unlabelled images
    /// has no scores. `detector` is called only if there are no result files.
    pub fn run<E: From<Error>>(
        &self,
        path: &Path,
        detector: impl FnOnce() -> Result<Detector, E>,
        mut on_event: impl FnMut(ScoringEvent) + Send,
    ) -> Result<(Protocol, Option<Scores>), E> {
        let mut data = Dataset::open_labels(path).map_err(Error::from)?;
        let protocol = self.protocol.unwrap_or_else(|| Protocol::for_dataset(&data));
        let detector = self.detections.is_none().then(detector).transpose()?;
        let mut selector = detector.as_ref().map_or_else(EvaluationSelector::default, |detector| {
            EvaluationSelector::new(detector.model(), self.model_path.as_deref(), path)
        });
        let results = self.select(path, &mut data, &mut selector, protocol, &mut on_event)?;
        let split = &data.splits[0];
        let count = split.samples.len();
        on_event(ScoringEvent::Note(&format!(
            "Evaluating split={} ({count} images), protocol={protocol} ({})",
            split.name,
            protocol.metric_name()
        )));
        let (mut scores, results) = match detector {
            Some(detector) => run_model(
                detector,
                &data,
                &select_samples_with_images(path, split)?,
                protocol,
                &mut on_event,
            )?,
            None => (score_results(&results, split, protocol)?, results),
        };
        if let Some(directory) = &self.submission {
            let Results { classes, detections, .. } = &results;
            let submission =
                Submission { protocol, classes, split, detections, outside_data: self.outside_data };
            submission.write(directory).map_err(Error::from)?;
            on_event(ScoringEvent::Note(&format!(
                "The {protocol} submission is in {}",
                display_path(directory)
            )));
        }
        if split.box_count() == 0 {
            on_event(ScoringEvent::Note("There are no labels, and so no score"));
            return Ok((protocol, None));
        }
        scores.notes.extend(results.notes.into_iter().chain(selector.notes));
        scores.notes.iter().for_each(|text| on_event(ScoringEvent::Note(&terminal_safe(text))));
        Ok((protocol, Some(scores)))
    }

    /// Leaves `data` with the one split to score, and returns what any result files hold for that.
    fn select(
        &self,
        path: &Path,
        data: &mut Dataset,
        selector: &mut EvaluationSelector,
        protocol: Protocol,
        on_event: &mut impl FnMut(ScoringEvent),
    ) -> Result<Results> {
        let mut split = match (&self.unlabelled, &self.split) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("name a split or unlabelled images, not both"));
            }
            (Some(directory), None) => Split {
                category_ids: data.default_split()?.category_ids.clone(),
                ..Split::unlabelled("test", directory)?
            },
            (None, Some(name)) => data.split(name)?.clone(),
            (None, None) => selector.avoid_training_images(data, data.default_split()?),
        };
        let results = self.detections.as_ref().map(|path| Results::read(path, data, &split)).transpose()?;
        let indices = selector.select_ground_truth(data, &split, self.split.is_some())?;
        split.samples = indices.iter().map(|&index| split.samples[index].clone()).collect();
        selector.note_overlap(&split);
        data.splits = vec![split];
        let rules = selector.extend_class_rules(data, &self.classes, protocol)?;
        data.apply_class_rules(&rules)?;
        on_event(ScoringEvent::Problems(&self.select_scoring_problems(data)));
        self.submission.as_deref().map_or(Ok(()), files::require_unused)?;
        let split = &data.splits[0];
        if split.box_count() == 0 && self.submission.is_none() {
            return Err(Error::file(path, format!("the split {} has no box to score against", split.name)));
        }
        Ok(results.unwrap_or_default().for_samples(&indices).with_class_rules(&rules, &data.classes))
    }

    /// Scoring takes boxes as written, and result files need images only to size YOLO's labels.
    fn select_scoring_problems(&self, data: &Dataset) -> Vec<Problem> {
        use ProblemKind::{
            BadPicture, ClippedBox, DuplicateBox, EmptyBox, MissingPicture, OutsideBox, UntrainedClass,
        };
        let needs_images = self.detections.is_none() || data.format == Format::Yolo;
        let matters = |problem: &&Problem| match problem.kind {
            ClippedBox | DuplicateBox | EmptyBox | OutsideBox | UntrainedClass => false,
            BadPicture | MissingPicture => needs_images,
            _ => true,
        };
        data.problems.iter().filter(matters).cloned().collect()
    }
}

fn score_results(results: &Results, split: &Split, protocol: Protocol) -> Result<Scores> {
    let mut scores = evaluate(&results.classes, &split.samples, &results.detections, protocol)?;
    // KITTI's protocol names such classes itself.
    if protocol != Protocol::Kitti {
        let detected: HashSet<_> = results.detections.iter().map(|found| found.class).collect();
        note_absent_classes(&mut scores, "the results have no detection of these classes", |class| {
            detected.contains(&class)
        });
    }
    Ok(scores)
}

/// The samples that have an image.
fn select_samples_with_images(path: &Path, split: &Split) -> Result<Split> {
    let samples: Vec<_> = split.samples.iter().filter(|sample| sample.has_image()).cloned().collect();
    if samples.is_empty() {
        let cause = format!(
            "the split {} has no usable image; --detections scores result files without any",
            split.name
        );
        return Err(Error::file(path, cause));
    }
    Ok(Split::new(&split.name, samples))
}

/// Scores the model on the images that can be read. Its detections index the set's whole split.
fn run_model(
    mut detector: Detector,
    data: &Dataset,
    usable: &Split,
    protocol: Protocol,
    on_event: &mut (impl FnMut(ScoringEvent) + Send),
) -> Result<(Scores, Results)> {
    let total = usable.samples.len();
    on_event(ScoringEvent::Progress { done: 0, total });
    let evaluation =
        detector.evaluate(data, usable, protocol, |done| on_event(ScoringEvent::Progress { done, total }))?;
    evaluation.failures.iter().for_each(|error| on_event(ScoringEvent::Failure(error)));
    let index: HashMap<_, _> =
        data.splits[0].samples.iter().map(|Sample { picture, .. }| picture).zip(0..).collect();
    let in_split =
        |found: &Detection| Detection { sample: index[&evaluation.samples[found.sample].picture], ..*found };
    let detections = evaluation.detections.iter().map(in_split).collect();
    Ok((evaluation.scores, Results { classes: data.classes.clone(), detections, notes: Vec::new() }))
}
