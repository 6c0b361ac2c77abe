//! The choices that a run makes for itself. None depends on timing or on free memory.

use std::time::Duration;

use foveate_data::Sample;
use foveate_data::augment::{Augment, Canvas, Fit, Sampler};
use foveate_engine::{DType, Shape};

use super::config::TrainingConfig;
use super::data::TrainingData;
use super::memory::default_cache_bytes;
use super::schedule::scaled;
use super::trainer::Trainer;
use crate::config::training::{Freeze, MAX_BATCH, OptimiserKind, Settings, Stage};
use crate::error::{Error, Result};
use crate::inference::loader::Loader;
use crate::model::Model;
use crate::model::file::Storage;
use crate::nn::spec::Arch;
use crate::preprocess::Resize;
use crate::preprocess::size::{Size, round_to_stride};

/// Images whose width over height is within this factor of 1 get a square input.
const NEARLY_SQUARE: f64 = 1.28;
/// The input follows each image's shape if more than this fraction of them would otherwise be distorted...
const MIXED_FRACTION: f64 = 0.2;
/// ...by more than this factor.
const DISTORTION: f64 = 1.5;
/// The input grows until all but the smallest tenth of the boxes are this many pixels across...
const SMALL_BOX: f64 = 16.0;
/// ...but not beyond this many pixels.
const MAX_AREA: f64 = 640.0 * 640.0;
/// Where objects are large, the embedded model is trained on as few pixels as this, which saves time.
const QUICK_AREA: f64 = 352.0 * 352.0;
/// A budget with this long for each image that a usual run sees has no need of that saving, even on a laptop.
const AMPLE_TIME: Duration = Duration::from_millis(50);
/// An input has at least this many pixels, so that its coarsest map has several cells.
const MIN_AREA: f64 = 96.0 * 96.0;
/// A small set is passed over until about this many images were seen.
const TARGET_IMAGE_COUNT: usize = 12_000;
/// A large one is passed over this many times.
const MIN_EPOCHS: usize = 30;
/// With a time budget and no number of epochs, a run ends at this many times the default number.
const TIMED_EPOCHS: usize = 8;
/// With fewer images of a batch to each rank, their batch norms get too noisy.
const MIN_BATCH_PER_RANK: usize = 4;
/// The bytes that a step's activations may take on a CPU.
const CPU_ACTIVATIONS: usize = 1200 << 20;

/// The model to start from, with the data's classes and an input that suits its images.
pub(super) fn model(settings: &mut Settings, data: &TrainingData) -> Result<Model> {
    settings.check_kept_detector(&data.classes)?;
    let seen = TARGET_IMAGE_COUNT.max(MIN_EPOCHS * data.train.len());
    let has_ample_time = settings.time.is_some_and(|time| time.div_duration_f64(AMPLE_TIME) >= seen as f64);
    let (is_kept, requested) = (settings.keeps_detector(), &mut settings.model);
    let named_size = requested.size.take();
    let model = requested.build(Some(&data.classes), settings.seed)?;
    let model = super::refine::detach_refinement_head(model, requested);
    let is_embedded = requested.from.is_none() && !requested.is_new();
    let size = input_size(&model, named_size, is_embedded && !has_ample_time, &data.train);
    let mut model = model.with_size(size)?;
    if requested.resize.is_none() && (requested.from.is_none() || model.preprocess.resize == Resize::Follow) {
        model.preprocess.resize = resize(&model, named_size, &data.train);
    }
    (model.preprocess.band, model.thresholds) = (data.band, model.thresholds.take().filter(|_| is_kept));
    model.quantisation = None;
    model.origin.notes.retain(|key, _| key == "backbone weights");

    if requested.is_new() {
        if *requested.pretrained.get_or_insert(true) {
            model.load_imagenet_weights(requested.weights.as_deref())?;
        }
        model.fit_anchors(&box_sizes(&model, &data.train));
        (requested.arch, requested.backbone) = (Some(model.arch()), model.origin.backbone);
    } else {
        let source = requested.from.as_deref().map_or("the embedded model".into(), file_name);
        model.origin.notes.insert("started from".into(), source);
    }
    (requested.size, requested.resize) = (Some(Size::Exact(size)), Some(model.preprocess.resize));
    if let Some(tiling) = model.preprocess.tile {
        (requested.tile, requested.tile_size, requested.tile_overlap) =
            (Some(true), tiling.size, Some(tiling.overlap));
    }
    requested.attention = Some(model.origin.attention.kind);
    let names: Vec<_> = settings.data.iter().map(|path| file_name(path)).collect();
    model
        .origin
        .notes
        .insert("trained on".into(), format!("{} pictures of {}", data.train.len(), names.join(", ")));
    Ok(model)
}

/// Models are passed around, so they record no whole path.
fn file_name(path: &std::path::Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn input_size(model: &Model, requested: Option<Size>, is_quick: bool, samples: &[Sample]) -> [u32; 2] {
    if model.arch().has_regions() || model.preprocess.tile.is_some() {
        // Their input takes each image's own shape, and tiles take the input's.
        let [width, height] = model.preprocess.size.map(f64::from);
        return requested.map_or(model.preprocess.size, |size| size.with_aspect(width / height));
    }
    let log_aspect = |sample: &Sample| (f64::from(sample.width) / f64::from(sample.height)).ln();
    let aspect =
        (samples.iter().map(log_aspect).sum::<f64>() / samples.len() as f64).exp().clamp(1.0 / 16.0, 16.0);
    // SSD's priors and pyramid are made for its square.
    let is_fixed = model.arch() == Arch::Ssd;
    let aspect = if is_fixed || aspect.max(aspect.recip()) < NEARLY_SQUARE { 1.0 } else { aspect };
    match requested {
        Some(size) => size.with_aspect(aspect),
        None if is_fixed => model.preprocess.size,
        None => {
            let own: f64 = model.preprocess.size.map(f64::from).iter().product();
            let area = input_area(if is_quick { QUICK_AREA.min(own) } else { own }, own, samples);
            [(area * aspect).sqrt(), (area / aspect).sqrt()].map(round_to_stride)
        }
    }
}

/// Stretching trains on all of each image and runs one program, so it is kept unless shapes are really mixed.
fn resize(model: &Model, named_size: Option<Size>, samples: &[Sample]) -> Resize {
    if model.arch() == Arch::Ssd || model.arch().has_regions() {
        return model.preprocess.resize;
    }
    let [width, height] = model.preprocess.size.map(f64::from);
    let is_distorted = |sample: &&Sample| {
        let factor = (f64::from(sample.width) * height) / (f64::from(sample.height) * width);
        factor.max(factor.recip()) > DISTORTION
    };
    let is_mixed = samples.iter().filter(is_distorted).count() as f64 > MIXED_FRACTION * samples.len() as f64;
    // Whole images seldom have the shape of their tiles.
    let is_mixed = is_mixed || model.preprocess.tile.is_some();
    if is_mixed && !matches!(named_size, Some(Size::Exact(_))) { Resize::Follow } else { Resize::Stretch }
}

/// The pixels of an input: from `min` for large objects to `default`, within what the images have, and more
/// than either for small objects.
fn input_area(min: f64, default: f64, samples: &[Sample]) -> f64 {
    let area = |sample: &Sample| f64::from(sample.width) * f64::from(sample.height);
    let fractions = samples.iter().flat_map(|sample| {
        sample
            .training_labels()
            .objects
            .into_iter()
            .map(|object| f64::from(object.bounds.area()) / area(sample))
    });
    let needed =
        quantile(fractions.collect(), 0.1).map_or(default, |fraction| SMALL_BOX * SMALL_BOX / fraction);
    let native = quantile(samples.iter().map(area).collect(), 0.5).unwrap_or(default);
    // Four times the pixels are twice the side.
    let ample = (4.0 * needed).clamp(min, default).min(native);
    needed.min(MAX_AREA).min(4.0 * native).max(ample).max(MIN_AREA)
}

fn quantile(mut values: Vec<f64>, fraction: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * fraction) as usize).copied()
}

/// The width and height of each training box, in pixels of the input.
fn box_sizes(model: &Model, samples: &[Sample]) -> Vec<[f32; 2]> {
    let sizes_in = |sample: &Sample| {
        let windows = model.preprocess.windows([sample.width, sample.height]);
        let smallest = windows[windows.len() - 1].size;
        let [x, y] =
            [0, 1].map(|axis| model.preprocess.resized_size(smallest)[axis] as f32 / smallest[axis] as f32);
        let objects = sample.training_labels().objects.into_iter();
        objects.map(move |object| [object.bounds.width() * x, object.bounds.height() * y])
    };
    samples.iter().flat_map(sizes_in).collect()
}

/// What training images are drawn on, unless the scale varies.
pub(super) fn canvas(model: &Model) -> Canvas {
    let Shape { w: width, h: height, .. } = model.preprocess.shape(1);
    let fit = match model.preprocess.resize {
        Resize::Stretch | Resize::Fit => Fit::Stretch,
        Resize::Letterbox => Fit::Inside,
        Resize::Follow => Fit::Area,
    };
    Canvas { width, height, fit }
}

/// The largest canvas of a run.
pub(super) fn largest_canvas(model: &Model, settings: &Settings) -> Canvas {
    settings.multi_scale.map_or(canvas(model), |[_, max]| scaled(canvas(model), max))
}

/// Makes the choices in which the two-stage detectors differ from the others.
pub(super) fn configure_two_stage(settings: &mut Settings, model: &Model, ranks: usize) -> Result<()> {
    let Some(head) = model.region_head() else {
        return Loader::new(model).with_proposals(&settings.sources()).map(drop);
    };
    if model.preprocess.tile.is_some() {
        let cause = format!(
            "{} cannot train on tiles; train it with --no-tile, and detect with --tile",
            model.arch()
        );
        return Err(Error::invalid(cause));
    }
    let mirrored = Augment { flip: settings.augment.flip, ..Augment::NONE };
    let is_default = settings.augment == Augment { flip: mirrored.flip, ..Augment::default() };
    if settings.multi_scale.is_some() || !is_default && settings.augment != mirrored {
        return Err(Error::invalid(format!("{} varies its images only by augment.flip", model.arch())));
    }
    settings.augment = mirrored;
    (settings.model.regions, settings.model.glimpses) =
        (head.regions.into(), head.glimpses.map(Into::into).unwrap_or_default());
    let is_light = head.regions.is_light();
    if is_light && settings.model.pretrained != Some(false) {
        settings.freeze.get_or_insert(Freeze::Backbone);
    }
    settings.batch.get_or_insert(if is_light { 4 } else { 2 }.max(ranks));
    settings.optimiser.rate.get_or_insert(match settings.optimiser.kind {
        OptimiserKind::Sgd if is_light => 0.01,
        OptimiserKind::Sgd => 0.001,
        _ if is_light => 0.001,
        _ => 0.00005,
    });
    Ok(())
}

/// Fills in every setting of the schedule that is unset.
pub(super) fn schedule(
    settings: &mut Settings,
    model: &Model,
    data: &TrainingData,
    trainer: &mut Trainer,
) -> Result<()> {
    settings.sampling = settings.sampling.suited_to(&data.train);
    let deck = Sampler::new(&data.train, settings.sampling, settings.seed)
        .with_tiles(&data.train, model.preprocess.grid());
    let (images, is_random) = (deck.pass_length(), settings.model.pretrained == Some(false));
    settings.freeze.get_or_insert(if is_random { Freeze::None } else { Freeze::Early });
    if settings.stages.is_empty() {
        settings.stages.push(Stage::default());
    }
    let fraction = if model.arch() == Arch::AnchorFree { 0.1 } else { 0.3 };
    settings.optimiser.backbone_share.get_or_insert(if is_random { 1.0 } else { fraction });
    let batch = match settings.batch {
        Some(batch) => batch,
        None => choose_batch_size(settings, model, images, trainer)?,
    };
    settings.batch = Some(batch);

    settings.choose_head_start(model, data, batch)?;
    let rate = rate(settings, model, batch);
    let optimiser = &mut settings.optimiser;
    optimiser.rate.get_or_insert(rate);
    (optimiser.beta2, optimiser.decay) = (Some(optimiser.beta2()), Some(optimiser.decay()));

    // An epoch of tiles draws on each image many times.
    let min = model
        .preprocess
        .tile
        .map_or(MIN_EPOCHS, |_| (MIN_EPOCHS * data.train.len()).div_ceil(images).clamp(5, MIN_EPOCHS));
    let default = (TARGET_IMAGE_COUNT / images).clamp(min, 200).max(deck.passes_to_show_all());
    let max = if settings.time.is_some() { default * TIMED_EPOCHS } else { default };
    let epochs = *settings.epochs.get_or_insert(max);
    settings.choose_refine_epochs(max)?;
    let epochs = epochs.max(settings.refine_epochs.unwrap_or(0));
    // A validated image costs about half a trained one, and a validation a hundred more. This keeps all
    // of them to a tenth of the run, unless that leaves fewer than four.
    let validated: usize =
        data.val.iter().map(|own| model.preprocess.windows([own.width, own.height]).len()).sum();
    let every = ((validated + 100) * 5).div_ceil(images).min(epochs.min(default) / 4).max(1);
    settings.validation.every.get_or_insert(every);
    settings.validation.protocol.get_or_insert(data.protocol);
    settings.augment = settings.augment.suited_to(&data.classes, &data.train, data.band);
    settings.storage.get_or_insert(Storage::F32);
    Ok(())
}

fn rate(settings: &Settings, model: &Model, batch: usize) -> f64 {
    let relative = batch as f64 / 32.0;
    let at_32 = match (model.arch() == Arch::AnchorFree, settings.model.is_new()) {
        (true, true) => 0.01,
        (true, false) => 0.006,
        (false, _) => 0.003,
    };
    let rate = match settings.optimiser.kind {
        OptimiserKind::Sgd => 0.02 * relative,
        OptimiserKind::Adam => 0.001,
        OptimiserKind::AdamW => at_32 * relative.sqrt(),
    };
    (rate * 1e5).round() / 1e5
}

/// A batch that leaves a small set enough steps, in equal portions that are halved until every stage fits the device.
fn choose_batch_size(
    settings: &Settings,
    model: &Model,
    images: usize,
    trainer: &mut Trainer,
) -> Result<usize> {
    let default = match images {
        ..600 => 8,
        600..2000 => 16,
        _ => 32,
    };
    let ranks = trainer.team.size();
    let mut batch = usize::div_ceil(default, ranks).max(MIN_BATCH_PER_RANK);
    // The rest holds five banks of weights, the libraries' workspaces and the validation's network.
    let room = |memory: usize| (memory / 10 * 6).saturating_sub(6 * model.bytes_f32());
    let budget = trainer.training.device().memory.map_or(CPU_ACTIVATIONS, room);
    let Canvas { width, height, .. } = largest_canvas(model, settings);
    let config = TrainingConfig::resolve(settings, false);
    for stage in 0..config.stages.len() {
        trainer.enter_stage(stage, &config);
        while batch > 2
            && trainer.training.activation_bytes(&[(Shape::new(batch, height, width, 3), DType::U8)])?
                > budget
        {
            batch /= 2;
        }
    }
    Ok((batch * ranks).min(MAX_BATCH))
}

/// The bytes of decoded images to keep.
pub(super) fn cache_bytes(settings: &Settings, ranks_here: usize) -> usize {
    settings.cache_mb.map_or_else(|| default_cache_bytes() / ranks_here, |megabytes| megabytes << 20)
}

#[cfg(test)]
mod tests {
    use foveate_data::{BoundingBox, Object};

    use super::*;

    #[test]
    fn the_input_follows_the_size_of_objects() {
        let side = |image: u32, object: f64| {
            let objects = vec![Object::new(0, BoundingBox::new(0.0, 0.0, object, object))];
            let sample = Sample { width: image, height: image, objects, ..Sample::default() };
            input_area(QUICK_AREA, 448.0 * 448.0, &[sample]).sqrt().round()
        };
        assert_eq!(
            [200.0, 80.0, 50.0, 32.0, 5.0].map(|object| side(1000, object)),
            [352.0, 400.0, 448.0, 500.0, 640.0]
        );
        assert_eq!([50.0, 10.0, 2.0].map(|object| side(160, object)), [160.0, 256.0, 320.0]);
    }
}
