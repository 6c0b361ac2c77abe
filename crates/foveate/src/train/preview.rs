//! Detections on a few training images, for the report of a run without validation.

use foveate_data::Sample;
use foveate_data::tiles::Window;

use super::validate::build_detector;
use crate::config::training::Settings;
use crate::detection::{Found, Thresholds};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::report::html::preview::Preview;

/// Detects in each readable sample at the model's own thresholds. A tiled model is shown one tile of each, so
/// that the work is one forward pass per sample however large the images are.
pub(super) fn detect_previews(
    model: &Model,
    settings: &Settings,
    samples: Vec<Sample>,
) -> Result<Vec<Preview>> {
    let mut untiled = model.clone();
    untiled.preprocess.tile = None;
    let mut detector = build_detector(&untiled, settings)?;
    let loader = detector.loader();
    let inputs: Vec<_> = samples.into_iter().map(|sample| (choose_tile(model, &sample), sample)).collect();
    let load = |(tile, sample): &(Option<Window>, Sample)| match tile {
        Some(tile) => loader.picture(&tile.crop(&sample.load_image_in_band(model.preprocess.band)?)?),
        None => loader.sample(sample),
    };
    let mut previews = Vec::new();
    detector.detect_each(&inputs, Thresholds::default(), load, |inputs, results| {
        for ((tile, sample), result) in inputs.iter().zip(results) {
            let Ok(Found { detections, .. }) = result else { continue };
            previews.push(Preview { sample: sample.clone(), tile: *tile, detections });
        }
        Ok::<_, Error>(())
    })?;
    Ok(previews)
}

/// The smallest tile that holds the sample's first object; `None` if the image is not tiled.
fn choose_tile(model: &Model, sample: &Sample) -> Option<Window> {
    let (windows, objects) =
        (model.preprocess.windows([sample.width, sample.height]), sample.training_labels().objects);
    let holds_object = |window: &&Window| {
        objects.first().is_none_or(|object| object.bounds.fraction_inside(&window.bounds()) > 0.9)
    };
    windows[1..].iter().rfind(holds_object).copied()
}
