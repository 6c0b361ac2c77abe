//! Videos, cameras and streams.

use std::path::PathBuf;
use std::sync::Arc;

use foveate::video::{self, FoundInFrame, Reader, Source};
use foveate::{Error, Thresholds};
use pyo3::prelude::*;

use crate::detector::{Answer, Model, Options};
use crate::error::parse;
use crate::job::{Job, Worker};

/// The job hands over each frame's index, time, identities and answer. It has a detector of its own, so that
/// the caller can use the session's between frames.
#[pyfunction]
pub fn detect_video(
    model: &Model,
    options: &str,
    input: PathBuf,
    confidence: Option<f32>,
    overlap: Option<f32>,
    track: bool,
    out: Option<PathBuf>,
) -> PyResult<Job> {
    let (model, options) = (Arc::clone(&model.0), parse::<Options>(options)?);
    Ok(Worker::new(options.compute.threads)?.start(move |reporter| {
        let source = match Source::recognise(&input) {
            Some(source) => source,
            None => {
                input.metadata().map_err(|cause| Error::file(&input, cause))?;
                return Err(Error::file(input, "not a video"));
            }
        };
        let mut detector = options.detector(&model, reporter)?;
        detector.thresholds = Thresholds { confidence, iou_threshold: overlap };
        let should_stop = || reporter.is_stopped();
        let options = video::Options { track, drawing: out.as_deref(), should_stop: Some(&should_stop) };
        let hand = |frame: &FoundInFrame| {
            let FoundInFrame { index, time, found, tracks } = frame.clone();
            reporter.hand((index, time, tracks, Answer(Ok(found))));
            Ok::<_, Error>(())
        };
        let outcome = detector.detect_video(Reader::open(&source)?, options, hand)?;
        outcome.warning.into_iter().for_each(|text| reporter.warn(text));
        outcome.failure.map_or(Ok(None::<()>), Err)
    }))
}
