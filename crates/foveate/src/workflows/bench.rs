//! Timing the code that detection and training run.

use std::time::{Duration, Instant};

use foveate_data::augment::Batch;
use foveate_data::synthetic::Shapes;
use foveate_data::{BoundingBox, Object, TrainingLabels, TrainingObject};
use foveate_engine::{DeviceInfo, Input, Precision};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::config::training::MAX_BATCH;
use crate::device::{Capabilities, Compute, PrecisionChoice};
use crate::error::{Error, Result};
use crate::inference::detector::{Detector, DetectorKind};
use crate::inference::features::Features;
use crate::model::Model;
use crate::preprocess::input::PreprocessedImage;
use crate::preprocess::{Preprocess, Resize};
use crate::train::config::OptimiserConfig;
use crate::train::data_loader::TrainingBatch;
use crate::train::roi_loader::RegionBatch;
use crate::train::schedule::Position;
use crate::train::trainer::Trainer;

/// A GPU overlaps one step's end with the next one's start, so it is timed over this many between waits.
const GPU_STEPS: usize = 10;

/// What to time, and for how long.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bench {
    /// Images in a batch.
    pub batch: usize,
    /// The minimum number of timings.
    pub runs: usize,
    /// The minimum time to spend on them.
    pub time: Duration,
}

/// The time of one batch.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Timing {
    /// The median, in milliseconds.
    pub median_ms: f64,
    /// `cpu` or `cuda`.
    pub device: &'static str,
    /// The format of activations.
    pub precision: Precision,
    /// The device's host threads.
    pub threads: usize,
    /// The fastest timing, in milliseconds.
    pub min_ms: f64,
    /// The instruction set or the card.
    pub device_name: String,
    /// Images in a batch.
    pub batch: usize,
    /// The input's width and height.
    pub size: [u32; 2],
    /// The number of timings.
    pub runs: usize,
}

impl Bench {
    /// Times the network alone, from bytes in memory to outputs in memory. A two-stage detector gets its default
    /// number of proposals, at random places, and a refinement head as many boxes as it ever takes.
    pub fn infer(&self, mut model: Model, compute: &Compute) -> Result<Timing> {
        let (images, preprocess) = (self.shapes(&model)?, model.preprocess);
        // Its speed does not depend on what it was calibrated on.
        if compute.precision == PrecisionChoice::Int8 && model.current_quantisation().is_none() {
            model.calibrate(images.iter().map(|(input, _)| input.clone()), compute)?;
        }
        let (batch, mut detector) = (stack_images(&images), Detector::new(model, compute)?);
        let input = [Input::u8(preprocess.shape(self.batch), &batch.pixels)];
        let Detector { inference, kind, .. } = &mut detector;
        let times = self.measure(1, || match kind {
            DetectorKind::OneStage(_) => Ok(inference.run(&input).map(drop)?),
            DetectorKind::Refined(refiner) => {
                let outputs = inference.run(&input)?;
                (0..self.batch).try_for_each(|slot| refiner.run_worst_case((&outputs, slot), preprocess.size))
            }
            DetectorKind::TwoStage(stage) => images.iter().try_for_each(|(input, _)| {
                stage.classify(input, &Features::of(input, inference)?, |_, _| {})
            }),
        })?;
        Ok(self.timing(&times, detector.device(), detector.precision(), preprocess.size))
    }

    /// Times a whole step with no layer frozen: forward, loss, backward, and AdamW with the weight average.
    pub fn train(&self, model: &Model, compute: &Compute) -> Result<Timing> {
        let model = &model.clone().without_refinement_head();
        let (pictures, mut random) = (self.shapes(model)?, ChaCha8Rng::seed_from_u64(0));
        let regions = model.region_head().map(|head| RegionBatch::new(head, &pictures, None, &mut random));
        let (images, mut trainer) = (stack_images(&pictures), Trainer::new(model, compute, false)?);
        let batch = regions.map_or(TrainingBatch::Images(&images), TrainingBatch::Regions);
        let device = trainer.training.device();
        let steps = if Capabilities::of(&device).runs_on_host { 1 } else { GPU_STEPS };
        let mut step = 0;
        let times = self.measure(steps, || {
            for _ in 0..steps {
                let update = OptimiserConfig::default()
                    .step(1e-4, Position { step, stage_step: step, stage_progress: 0.0 });
                let loss = trainer.train_step(&batch, &update)?;
                if !loss.total().is_finite() {
                    return Err(Error::invalid(format!("the loss is not finite at step {}", step + 1)));
                }
                step += 1;
            }
            Ok(trainer.training.gradient_norm().map(drop)?)
        })?;
        Ok(self.timing(&times, device, trainer.training.precision(), model.preprocess.size))
    }

    /// A batch of generated images, with about as many objects as photographs have.
    fn shapes(&self, model: &Model) -> Result<Vec<(PreprocessedImage, TrainingLabels)>> {
        if !(1..=MAX_BATCH).contains(&self.batch) {
            return Err(Error::invalid(format!("a batch has from 1 to {} images", MAX_BATCH)));
        }
        let resize = match model.preprocess.resize {
            // The input would take the images' square shape, and not the model's.
            Resize::Fit | Resize::Follow => Resize::Stretch,
            own => own,
        };
        let (shapes, preprocess) = (Shapes::default(), Preprocess { resize, ..model.preprocess });
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let image = |number| {
            let (image, objects) = shapes.picture(number);
            let object = |object: &Object| TrainingObject {
                class: object.class % model.classes.len(),
                bounds: object.bounds.to_f32(),
                difficult: false,
            };
            let any_box = |_| {
                BoundingBox::from(random.random::<[f32; 4]>().map(|edge| edge * shapes.size as f32)).ordered()
            };
            let mut input = preprocess.prepare(&image)?;
            input.proposals = model
                .region_head()
                .map(|head| 0..head.regions.proposals)
                .map(|count| count.map(any_box).collect());
            Ok((
                input,
                TrainingLabels { objects: objects.iter().map(object).collect(), ..TrainingLabels::default() },
            ))
        };
        (0..self.batch).map(image).collect()
    }

    /// Milliseconds for each of the `steps` that a call of `work` makes, in rising order.
    fn measure(&self, steps: usize, mut work: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
        // The first call compiles, and the second fills the caches.
        work()?;
        work()?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < self.runs.max(1) || start.elapsed() < self.time {
            let began = Instant::now();
            work()?;
            times.push(began.elapsed().as_secs_f64() * 1e3 / steps as f64);
        }
        times.sort_by(f64::total_cmp);
        Ok(times)
    }

    fn timing(&self, times: &[f64], device: DeviceInfo, precision: Precision, size: [u32; 2]) -> Timing {
        Timing {
            median_ms: f64::midpoint(times[(times.len() - 1) / 2], times[times.len() / 2]),
            device: device.kind,
            precision,
            threads: device.threads,
            min_ms: times[0],
            device_name: device.name,
            batch: self.batch,
            size,
            runs: times.len(),
        }
    }
}

/// The images as a one-stage detector takes them.
fn stack_images(images: &[(PreprocessedImage, TrainingLabels)]) -> Batch {
    let mut batch = Batch::default();
    for (input, labels) in images {
        [batch.width, batch.height] = input.input_size.map(|side| side as usize);
        batch.pixels.extend(input.pixels.iter());
        let mut labels = labels.clone();
        labels.objects.iter_mut().for_each(|object| object.bounds = input.to_input(&object.bounds));
        batch.labels.push(labels);
    }
    batch
}
