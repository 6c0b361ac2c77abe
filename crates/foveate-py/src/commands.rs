//! The commands other than `detect`. Their jobs give their figures as JSON.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foveate::data::{ClassRules, Format};
use foveate::text::{describe_dataset, display_path, format_scores, summarize_problems};
use foveate::train::{
    Epoch, Overrides, REPORT_FILE, RUNS_DIRECTORY, Run, RunTarget, Settings, Team, create_epoch_formatter,
    describe_early_stop, describe_run,
};
use foveate::{
    Dataset, Detection, Drafts, Error, ExportFormat, Found, MODEL_FILE, Quantiser, Result, Scores, Scoring,
    ScoringEvent,
};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::detector::{Model, Options};
use crate::error::{exception, parse};
use crate::job::{Job, Reporter, Worker};

/// The files, and then a JSON list of keys and values; and the defaults with those changes.
fn read_settings(configs: &[PathBuf], pairs: &str) -> PyResult<(Overrides, Settings)> {
    let (mut overrides, pairs) = (Overrides::default(), parse::<Vec<(String, Value)>>(pairs)?);
    configs.iter().try_for_each(|path| overrides.read(path)).map_err(exception)?;
    pairs.iter().try_for_each(|(key, value)| overrides.put(key, value)).map_err(exception)?;
    let settings = overrides.apply(&Settings::default()).map_err(exception)?;
    Ok((overrides, settings))
}

/// The caller's other threads may change the working directory while a job runs, and the caller itself after it.
fn make_absolute(path: &Path) -> PyResult<PathBuf> {
    std::path::absolute(path).map_err(|cause| exception(Error::file(path, cause)))
}

/// What forwards the events of scoring, and abandons the work once the caller has stopped it.
fn forward_events(reporter: &Reporter) -> impl FnMut(ScoringEvent) + Send {
    move |event: ScoringEvent| {
        reporter.unwind_if_stopped();
        match event {
            ScoringEvent::Problems(problems) => reporter.problems(problems),
            ScoringEvent::Note(text) => reporter.note(text),
            ScoringEvent::Progress { done, total } => {
                reporter.progress(done as f64 / total as f64, String::new())
            }
            ScoringEvent::Failure(error) => reporter.warn(format!("left out of the scores: {error}")),
        }
    }
}

fn scores_json(scores: &Scores) -> Value {
    // A JSON object would lose the order of the protocol's figures and of the classes.
    let classes: Vec<_> = scores.classes.iter().filter_map(|class| Some((&class.name, class.ap?))).collect();
    let Scores { protocol, map, metrics, notes, .. } = scores;
    let table = format_scores(scores);
    json!({"protocol": protocol, "map": map, "metrics": metrics, "classes": classes, "notes": notes, "table": table})
}

/// Starts a run in `out`, or takes up the one in `resume`.
#[pyfunction]
pub fn train(
    configs: Vec<PathBuf>,
    settings: &str,
    out: Option<PathBuf>,
    resume: Option<PathBuf>,
) -> PyResult<Job> {
    let (overrides, settings) = read_settings(&configs, settings)?;
    let out = out.as_deref().map(make_absolute).transpose()?;
    let resume = resume.as_deref().map(make_absolute).transpose()?;
    let target = RunTarget::choose(resume, out, make_absolute(RUNS_DIRECTORY.as_ref())?);
    Ok(Worker::new(settings.compute.threads)?.start(move |reporter| {
        if let RunTarget::Resume(directory) = &target {
            // Python raises `FileNotFoundError` for this.
            directory.metadata().map_err(|cause| Error::file(directory, cause))?;
        }
        let run = Run::start_or_resume(&Team::default(), &target, &overrides)?;
        follow(run.with_interrupt(reporter.to_interrupt()), reporter)
    }))
}

fn follow(run: Run, reporter: &Reporter) -> Result<(PathBuf, String)> {
    let directory = run.directory().map(PathBuf::from).unwrap_or_default();
    reporter.problems(&run.plan().problems);
    run.settings().compute.unused_gpu().into_iter().for_each(|why| reporter.warn(why));
    reporter.note(describe_run(&run, &directory));
    let (line, names) = (create_epoch_formatter(&run), run.model().head.loss_names());
    let epoch_json = |Epoch { number, step, seconds, rate, losses, map, .. }: &Epoch| {
        let losses: Vec<_> = names.iter().zip(losses).collect();
        json!({"number": number, "step": step, "seconds": seconds, "rate": rate, "losses": losses, "map": map})
    };
    let outcome = run.train(|progress| {
        reporter.progress(progress.share, format!("loss {:.3}", progress.loss));
        if let Some(epoch) = progress.epoch {
            reporter.note(line(epoch));
            reporter.epoch(epoch_json(epoch).to_string());
        }
        reporter.problems(progress.problems);
        ControlFlow::Continue(())
    })?;
    describe_early_stop(&outcome).into_iter().for_each(|text| reporter.note(text));
    if !outcome.is_finished {
        reporter.note(format!(
            "Stopped, and saved; go on with: foveate.train(resume={:?})",
            display_path(&directory)
        ));
    }
    let summary = json!({
        "model": MODEL_FILE,
        "report": REPORT_FILE,
        "best_epoch": outcome.epoch,
        "stopped_early": outcome.has_stopped_early,
        "history": outcome.history.iter().map(epoch_json).collect::<Vec<_>>(),
        "validation": outcome.scores.as_ref().map(scores_json),
    });
    Ok((directory, summary.to_string()))
}

/// Scores `model`, unless `scoring` names result files.
#[pyfunction]
pub fn evaluate(data: PathBuf, scoring: &str, model: &Model, options: &str) -> PyResult<Job> {
    let (scoring, model, options) =
        (parse::<Scoring>(scoring)?, Arc::clone(&model.0), parse::<Options>(options)?);
    Ok(Worker::new(options.compute.threads)?.start(move |reporter| {
        let (protocol, scores) =
            scoring.run(&data, || options.detector(&model, reporter), forward_events(reporter))?;
        Ok(scores.as_ref().map_or_else(|| json!({"protocol": protocol}), scores_json).to_string())
    }))
}

/// Counts a set's contents and lists its problems. With `out`, a page there shows up to `draw` images.
#[pyfunction]
pub fn check(data: PathBuf, classes: &str, out: Option<PathBuf>, draw: usize) -> PyResult<Job> {
    let rules = parse::<ClassRules>(classes)?;
    Ok(Worker::new(None)?.start(move |reporter| {
        let mut data = Dataset::inspect(&data)?;
        data.apply_class_rules(&rules)?;
        reporter.unwind_if_stopped();
        let band = data.check_images();
        reporter.unwind_if_stopped();
        let page =
            out.map(|directory| foveate::write_label_page(&directory, &data, band, draw)).transpose()?;
        let mut summary = json!(data.summary());
        summary["table"] = format!("{}\n{}", describe_dataset(&data), summarize_problems(&data)).into();
        Ok((page, summary.to_string()))
    }))
}

/// Writes the model that the settings describe: as ONNX, or as a model file if `out` ends in `.safetensors`.
#[pyfunction]
pub fn export(
    configs: Vec<PathBuf>,
    settings: &str,
    classes: Option<usize>,
    out: PathBuf,
    raw: bool,
    confidence: Option<f32>,
) -> PyResult<Job> {
    let (_, settings) = read_settings(&configs, settings)?;
    Ok(Worker::new(settings.compute.threads)?.start(move |reporter| {
        let model = settings.model.build(classes.map(foveate::numbered_classes).as_deref(), settings.seed)?;
        let warning = ExportFormat::choose(&out, raw, confidence)?.write(&model, &settings, &out)?;
        warning.into_iter().for_each(|text| reporter.warn(text));
        Ok(())
    }))
}

/// Writes the model calibrated for int8. The job gives the mAP in each precision.
#[pyfunction]
pub fn quantize(model: PathBuf, data: PathBuf, out: PathBuf, settings: &str) -> PyResult<Job> {
    let (quantiser, out) = (parse::<Quantiser>(settings)?, make_absolute(&out)?);
    Ok(Worker::new(quantiser.threads)?.start(move |reporter| {
        let quantised = quantiser.run(&model, &data, &out, forward_events(reporter))?;
        Ok(json!(quantised.model.quantisation.unwrap_or_default().map).to_string())
    }))
}

/// An image's file, its size, and each of its boxes with its class.
type Labelled = (PathBuf, [u32; 2], Vec<([f32; 4], usize)>);

/// Writes detections as a dataset, in the `format` that a JSON string names.
#[pyfunction]
pub fn save_labels(
    pictures: Vec<Labelled>,
    classes: Vec<String>,
    out: PathBuf,
    format: &str,
) -> PyResult<Job> {
    let format = parse::<Format>(format)?;
    Ok(Worker::new(None)?.start(move |reporter| {
        let mut drafts = Drafts::new(out, format, &classes)?;
        for (path, size, boxes) in pictures {
            let detection =
                |(corners, class): ([f32; 4], usize)| Detection { class, score: 1.0, bounds: corners.into() };
            drafts.add(&path, &Found { size, detections: boxes.into_iter().map(detection).collect() });
        }
        drafts.write()?.into_iter().for_each(|loss| reporter.warn(loss));
        Ok(())
    }))
}
