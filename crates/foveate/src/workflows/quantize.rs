//! Lower precisions for a model: calibrating int8 on images, measuring what each precision costs, and choosing.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;

use foveate_data::{ClassRules, Dataset, Sample, Split, terminal_safe};
use foveate_engine::Precision;
use foveate_eval::Protocol;
use rayon::prelude::*;
use serde::Deserialize;

use super::evaluate::ScoringEvent;
use super::held_out::EvaluationSelector;
use crate::device::{Compute, DeviceChoice, PrecisionChoice};
use crate::error::{Error, Result};
use crate::inference::detector::Detector;
use crate::inference::loader::Loader;
use crate::model::Model;
use crate::model::file::Storage;
use crate::model::precision::Quantisation;
use crate::preprocess::Preprocess;
use crate::preprocess::input::PreprocessedImage;

/// How many images a model is calibrated on by default.
const CALIBRATION_IMAGES: usize = 200;
/// A tiled model is calibrated on at least this many inputs of each image that has them: the whole, and tiles.
const MIN_INPUTS_PER_IMAGE: usize = 4;

/// How to quantise a model. The default calibrates on 200 images of `train`, and scores on `val`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quantiser {
    /// The split on which each precision is scored; by default `val`, else the one that `eval` takes. If the model
    /// was trained on that, the images that its run held out are scored instead.
    pub split: Option<String>,
    /// How many images set the ranges of the bytes, evenly spaced. Their labels are not scored.
    pub pictures: Option<NonZero<usize>>,
    /// The rules of scoring; by default the data's.
    pub protocol: Option<Protocol>,
    /// The precision to score beside `f32`; by default, or with `Auto`, each that the CPU has.
    pub precision: Option<PrecisionChoice>,
    /// CPU threads; by default every core.
    pub threads: Option<usize>,
    /// Classes to rename, merge or keep.
    pub classes: ClassRules,
}

/// A model with a [`Quantisation`].
#[derive(Debug)]
pub struct Quantised {
    /// Its kernels are rounded to `f16`, as they are in its file.
    pub model: Model,
    /// The rules that it was scored by.
    pub protocol: Protocol,
}

impl Quantiser {
    /// Calibrates the model at `model_path` on the dataset at `data_path`, scores it on the CPU, and writes it to
    /// `output_path`.
    pub fn run(
        &self,
        model_path: &Path,
        data_path: &Path,
        output_path: &Path,
        mut on_event: impl FnMut(ScoringEvent) + Send,
    ) -> Result<Quantised> {
        let (model, mut data) = (Model::open(model_path)?, Dataset::open(data_path)?);
        let protocol = self.protocol.unwrap_or_else(|| Protocol::for_dataset(&data));
        let mut selector = EvaluationSelector::new(&model, Some(model_path), data_path);
        data.apply_class_rules(&selector.extend_class_rules(&data, &self.classes, protocol)?)?;
        on_event(ScoringEvent::Problems(&data.problems));
        let scoring = self.select_scoring_split(&data, &mut selector)?;
        let missing_classes =
            data.match_classes(&model.classes)?.iter().filter(|class| class.is_none()).count();
        let calibration =
            data.split("train").or_else(|_| data.split("trainval")).or_else(|_| data.default_split())?;
        let plan = format!("Calibrating on {}, and scoring {} by {protocol}", calibration.name, scoring.name);
        [plan]
            .iter()
            .chain(&selector.notes)
            .for_each(|note| on_event(ScoringEvent::Note(&terminal_safe(note))));

        let compute =
            Compute { device: DeviceChoice::Cpu, threads: self.threads, precision: PrecisionChoice::F32 };
        let device = compute.open()?.info();
        let mut precisions = match self.precision.unwrap_or(PrecisionChoice::Auto) {
            PrecisionChoice::Auto => device.precisions,
            precision => vec![Compute { precision, ..compute }.inference_precision(&device), Precision::F32],
        };
        precisions.dedup();
        let mut rounded = Model::from_bytes(&model.to_bytes(Storage::F16)?)?;
        let (samples, count) =
            (selector.exclude_held_out(calibration), self.pictures.map_or(CALIBRATION_IMAGES, NonZero::get));
        let samples: Vec<_> = samples.iter().step_by(samples.len().div_ceil(count).max(1)).collect();
        let inputs_per_image = (count / samples.len().max(1)).max(MIN_INPUTS_PER_IMAGE);
        let load = |sample: &&&Sample| load_calibration_inputs(&model, sample, inputs_per_image);
        let inputs = samples.chunks(16).flat_map(|few| few.par_iter().map(load).collect::<Vec<_>>());
        let readable =
            inputs.filter_map(|inputs| inputs.map_err(|error| on_event(ScoringEvent::Failure(&error))).ok());
        rounded.calibrate(readable.flatten(), &compute)?;

        let (mut map, mut pictures, total) = (BTreeMap::new(), 0, precisions.len() * scoring.samples.len());
        for (turn, &precision) in precisions.iter().enumerate() {
            // The baseline is the model as it was given.
            let scored = if precision == Precision::F32 { &model } else { &rounded };
            let mut detector =
                Detector::new(scored.clone(), &Compute { precision: precision.into(), ..compute })?;
            let progress =
                |done| on_event(ScoringEvent::Progress { done: turn * scoring.samples.len() + done, total });
            let evaluation = detector.evaluate(&data, &scoring, protocol, progress)?;
            map.insert(precision, evaluation.scores.map);
            pictures = evaluation.samples.len();
            if turn + 1 == precisions.len() {
                evaluation.failures.iter().for_each(|error| on_event(ScoringEvent::Failure(error)));
                evaluation
                    .scores
                    .notes
                    .iter()
                    .for_each(|note| on_event(ScoringEvent::Note(&terminal_safe(note))));
            }
        }
        rounded.quantisation =
            rounded.quantisation.map(|known| Quantisation { map, pictures, missing_classes, ..known });
        rounded.save(output_path, Storage::F16)?;
        Ok(Quantised { model: rounded, protocol })
    }

    fn select_scoring_split(&self, data: &Dataset, selector: &mut EvaluationSelector) -> Result<Split> {
        let val = data.split("val").ok().filter(|val| val.has_ground_truth());
        let mut split = match &self.split {
            Some(name) => data.split(name)?.clone(),
            None => selector.avoid_training_images(data, val.map_or_else(|| data.default_split(), Ok)?),
        };
        let indices = selector.select_ground_truth(data, &split, self.split.is_some())?;
        split.samples = indices.iter().map(|&index| split.samples[index].clone()).collect();
        if split.box_count() == 0 {
            return Err(Error::invalid(format!("the split {} has no box to score against", split.name)));
        }
        selector.note_overlap(&split);
        Ok(split)
    }
}

/// What the network is shown of a sample: the whole image, and for a tiled model tiles too, up to `max_count` in all.
fn load_calibration_inputs(
    model: &Model,
    sample: &Sample,
    max_count: usize,
) -> Result<Vec<PreprocessedImage>> {
    let Some(grid) = model.preprocess.grid() else { return Ok(vec![Loader::new(model).sample(sample)?]) };
    let image = sample.load_image_in_band(model.preprocess.band)?;
    let untiled = Preprocess { tile: None, ..model.preprocess };
    // As in training, these favour the tiles that hold an object.
    let lessons = grid.list_training_windows(sample);
    let windows = lessons.iter().step_by(lessons.len().div_ceil(max_count).max(1)).map(|windows| windows[0]);
    windows.map(|window| untiled.prepare(&window.crop(&image)?)).collect()
}

#[cfg(test)]
mod tests {
    use foveate_data::synthetic::Shapes;

    use super::*;
    use crate::preprocess::tiling::Tiling;

    #[test]
    fn a_tiled_model_is_calibrated_on_tiles_at_the_images_resolution() {
        let directory = tempfile::tempdir().unwrap();
        Shapes { images: 1, size: 256, seed: 0 }.write(directory.path()).unwrap();
        let sample = Dataset::open(directory.path()).unwrap().splits.remove(0).samples.remove(0);
        let mut model = Model::embedded().unwrap();
        model.preprocess = Preprocess { tile: Some(Tiling::default()), ..Preprocess::new([64, 64]) };

        let inputs = load_calibration_inputs(&model, &sample, 8).unwrap();
        let (image, windows) = (sample.load_image().unwrap(), model.preprocess.windows([256, 256]));
        let is_native_tile = |input: &PreprocessedImage| {
            windows.iter().any(|own| own.crop(&image).unwrap().pixels() == *input.pixels)
        };
        assert!(inputs.len() <= 8 && inputs[0].size == [256, 256]);
        assert!(inputs.iter().any(is_native_tile));
    }
}
