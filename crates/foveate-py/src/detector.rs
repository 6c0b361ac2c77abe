//! Models, and models on their devices.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use foveate::{Compute, Detector, Error, Found, ModelSettings, Result, Sources, Storage, Thresholds};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use serde::Deserialize;

use crate::error::{exception, parse};
use crate::job::{Job, Reporter, Worker};
use crate::picture::Source;

/// A model, which no thread changes, and so a forked child can use.
#[pyclass(frozen, module = "foveate._native")]
pub struct Model(pub Arc<foveate::Model>);

/// Opens the model at `path`, or the embedded one, with the changes in `settings`.
#[pyfunction]
pub fn load_model(path: Option<PathBuf>, settings: &str) -> PyResult<Job> {
    let settings = ModelSettings { from: path, ..parse(settings)? };
    Ok(Worker::new(Some(1))?.start(move |_| Ok(Model(settings.build(None, 0)?.into()))))
}

/// Reads the contents of a model file.
#[pyfunction]
pub fn parse_model(contents: PyBackedBytes) -> PyResult<Job> {
    Ok(Worker::new(Some(1))?.start(move |_| Ok(Model(foveate::Model::from_bytes(&contents)?.into()))))
}

#[pymethods]
impl Model {
    #[getter]
    fn classes(&self) -> Vec<String> {
        self.0.classes.clone()
    }

    #[getter]
    fn has_second_look(&self) -> bool {
        self.0.refinement_head.is_some()
    }

    #[getter]
    fn band(&self) -> (u16, u16) {
        (self.0.preprocess.band.low, self.0.preprocess.band.high)
    }

    /// The job gives the contents of a model file.
    fn serialise(&self) -> PyResult<Job> {
        let model = Arc::clone(&self.0);
        Ok(Worker::new(Some(1))?.start(move |_| model.to_bytes(Storage::F32)))
    }
}

/// How a model is run.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub compute: Compute,
    proposals: Option<PathBuf>,
    feature_cache: Option<PathBuf>,
}

impl Options {
    pub fn detector(self, model: &foveate::Model, reporter: &Reporter) -> Result<Detector> {
        self.compute.unused_gpu().into_iter().for_each(|why| reporter.warn(why));
        let sources = Sources { proposals: self.proposals, feature_cache: self.feature_cache };
        Detector::new(model.clone(), &self.compute)?.with_sources(&sources)
    }
}

/// A model on its device, with the threads that serve it. It is of use only in the process that opened it.
#[pyclass(frozen, module = "foveate._native")]
pub struct Session {
    worker: Arc<Worker>,
    /// Only the worker locks it.
    detector: Arc<Mutex<Detector>>,
    /// `cpu` or `cuda`.
    #[pyo3(get)]
    device: &'static str,
}

/// The job gives a [`Session`].
#[pyfunction]
pub fn open_session(model: &Model, options: &str) -> PyResult<Job> {
    let (model, options) = (Arc::clone(&model.0), parse::<Options>(options)?);
    let worker = Arc::new(Worker::new(options.compute.threads)?);
    Ok(Arc::clone(&worker).start(move |reporter| {
        let detector = options.detector(&model, reporter)?;
        Ok(Session { worker, device: detector.device().kind, detector: Arc::new(detector.into()) })
    }))
}

#[pymethods]
impl Session {
    #[getter]
    fn is_inherited(&self) -> bool {
        self.worker.is_inherited()
    }

    /// The job gives a list with an answer for each source, or with `stop_at_error` up to the first exception.
    fn detect(
        &self,
        sources: Vec<Source>,
        confidence: Option<f32>,
        overlap: Option<f32>,
        stop_at_error: bool,
    ) -> Job {
        let detector = Arc::clone(&self.detector);
        self.worker.start(move |reporter| {
            reporter.unwind_if_stopped();
            let mut detector = detector.lock().unwrap_or_else(PoisonError::into_inner);
            let thresholds = Thresholds { confidence, iou_threshold: overlap };
            let (loader, band) = (detector.loader(), detector.model().preprocess.band);
            let mut answers = Vec::with_capacity(sources.len());
            let collect = |_: &[Source], results: Vec<Result<Found>>| {
                let has_error = results.iter().any(Result::is_err);
                answers.extend(results.into_iter().map(Answer));
                reporter.progress(answers.len() as f64 / sources.len() as f64, String::new());
                if reporter.is_stopped() || (has_error && stop_at_error) { Err(None) } else { Ok(()) }
            };
            match detector.detect_each(&sources, thresholds, |source| source.prepare(&loader, band), collect)
            {
                Err::<_, Option<Error>>(Some(error)) => Err(error),
                _ => Ok(Answers { answers, _sources: sources }),
            }
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            // Dropping it would signal threads that are not here, or free a parent's memory on the GPU.
            std::mem::forget(Arc::clone(&self.detector));
        }
    }
}

/// For Python, a list.
struct Answers {
    answers: Vec<Answer>,
    /// They go back to be freed under the GIL. Elsewhere that takes a lock, which a fork could leave held.
    _sources: Vec<Source>,
}

impl<'py> IntoPyObject<'py> for Answers {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.answers.into_pyobject(py)
    }
}

/// For Python, an exception, or the width, the height, and the bytes of the boxes, scores and classes.
pub struct Answer(pub Result<Found>);

impl<'py> IntoPyObject<'py> for Answer {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let Found { size: [width, height], detections, .. } = match self.0 {
            Ok(found) => found,
            Err(error) => return Ok(exception(error).into_value(py).into_bound(py).into_any()),
        };
        let boxes: Vec<_> = detections.iter().map(|found| found.bounds.to_array()).collect();
        let scores: Vec<_> = detections.iter().map(|found| found.score).collect();
        let classes: Vec<_> = detections.iter().map(|found| found.class as i64).collect();
        let columns =
            [bytemuck::cast_slice(&boxes), bytemuck::cast_slice(&scores), bytemuck::cast_slice(&classes)];
        let [boxes, scores, classes] = columns.map(|bytes| PyByteArray::new(py, bytes));
        Ok((width, height, boxes, scores, classes).into_pyobject(py)?.into_any())
    }
}
