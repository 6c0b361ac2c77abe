//! Tests a device against the [`ReferenceDevice`]: every operation, its gradient, and the optimisers.

mod case;
mod cases;
mod large;
mod regions;

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub use case::Case;
pub use cases::{cases, quick_cases};
pub use large::large_cases;

use crate::calibrate::Calibrator;
use crate::compile::{Layout, Request, compile};
use crate::device::{Device, Input, ParameterBuffer, PlanId};
use crate::error::{Error, Result};
use crate::graph::Role;
use crate::program::Program;
use crate::reference::ReferenceDevice;
use crate::shape::{DType, Precision};
use crate::update::{Optimiser, Segment, Step};

/// The worst disagreement between a device and the reference device on one case.
#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    /// The output, gradient or buffer in which it lies.
    pub tensor_name: String,
    /// The distance from the reference device's values over their length; infinite if a value is not finite.
    pub error: f64,
    /// The largest error that rounding explains.
    pub tolerance: f64,
}

impl Finding {
    /// Whether the device is right.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Named arrays that a device computed.
type Results = Vec<(String, Vec<f32>)>;

/// Runs a case on a device that has run nothing yet: in training, through an update by each optimiser, and
/// then in inference. In int8 there is only inference, with the case calibrated on its own input.
///
/// In `f32` the reference device runs the unfused program, which tests fusion too. In other precisions it runs the
/// device's own, since fusion moves the points at which values are rounded.
pub fn check(case: &Case, device: &mut dyn Device, precision: Precision) -> Result<Finding> {
    let tolerance = if precision == Precision::F32 { 1e-3 } else { 4e-2 };
    let mut worst = Finding { tensor_name: String::new(), error: 0.0, tolerance };
    let (mut reference_device, trained) = (ReferenceDevice::default(), case.trained());
    let mut folded = Case { network: case.network.fold_batch_norms()?, ..case.clone() };
    if precision == Precision::Int8 {
        let shapes: Vec<_> = case.signature().iter().map(|input| input.0).collect();
        let mut calibrator = Calibrator::new(&folded.network, &shapes, Box::new(ReferenceDevice::default()))?;
        with_inputs(case, |inputs| calibrator.observe(inputs))?;
        folded.network = calibrator.finish().apply(&folded.network)?;
    }
    let length = Layout::of(&case.network.graph).total.max(Layout::of(&folded.network.graph).total);
    for (id, case, trained) in [(PlanId(1), case, Some(trained.as_slice())), (PlanId(2), &folded, None)] {
        if precision == Precision::Int8 && trained.is_some() {
            continue;
        }
        let request = Request { inputs: &case.signature(), precision, trained };
        let program = Arc::new(compile(&case.network.graph, &request, device)?);
        let reference = match precision {
            Precision::F32 => Arc::new(compile(&case.network.graph, &request, &reference_device)?),
            _ => program.clone(),
        };
        let (found, expected) = (
            run(case, length, device, id, program)?,
            run(case, length, &mut reference_device, id, reference)?,
        );
        if found.len() != expected.len() {
            return Err(Error::Device(format!("{}: the wrong number of outputs", case.name)));
        }
        for ((tensor_name, found), (_, expected)) in found.into_iter().zip(expected) {
            let error = distance(&found, &expected);
            if error > worst.error {
                worst = Finding { tensor_name, error, tolerance };
            }
        }
    }
    Ok(worst)
}

fn noise(random: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// Hands a case's inputs, the same each time, to `take`. Returns the random generator for further noise.
fn with_inputs(case: &Case, take: impl FnOnce(&[Input]) -> Result<()>) -> Result<ChaCha8Rng> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let floats = noise(&mut random, case.input.count());
    let bytes: Vec<u8> = floats.iter().map(|value| (value * 128.0 + 128.0) as u8).collect();
    take(&case.inputs(match case.dtype {
        DType::U8 => Input::u8(case.input, &bytes),
        _ => Input::f32(case.input, &floats),
    }))?;
    Ok(random)
}

/// Runs a program with buffers of this length.
fn run(
    case: &Case,
    length: usize,
    device: &mut dyn Device,
    id: PlanId,
    program: Arc<Program>,
) -> Result<Results> {
    let (graph, training) = (&case.network.graph, !program.output_gradients.is_empty());
    let layout = Layout { total: length, ..Layout::of(graph) };
    let weights = layout.join(&case.network.weights);
    for buffer in ParameterBuffer::ALL {
        // Moments well above zero keep Adam's step from magnifying rounding errors.
        let is_weights = matches!(buffer, ParameterBuffer::Weights | ParameterBuffer::Average);
        device.write(buffer, if is_weights { weights.clone() } else { vec![0.25; layout.total] })?;
    }
    device.load(id, program)?;
    let mut random = with_inputs(case, |inputs| device.forward(id, inputs))?;
    let mut results = Results::new();
    for (number, output) in device.outputs(id)?.into_iter().enumerate() {
        results.push((format!("output {number} (training: {training})"), output.values.to_vec()));
        output.gradient.copy_from_slice(&noise(&mut random, output.gradient.len()));
    }
    if training {
        device.backward(id)?;
        let gradients = layout.split(graph, &device.read(ParameterBuffer::Gradients)?);
        let weights = layout.split(graph, &device.read(ParameterBuffer::Weights)?);
        for (index, (param, trained)) in graph.params.iter().zip(case.trained()).enumerate() {
            if trained {
                results.push((format!("gradient of {}", param.name), gradients[index].clone()));
            } else {
                results.push((param.name.clone(), weights[index].clone()));
            }
        }
        update(case, device, &layout, &mut results)?;
    }
    device.unload(id);
    Ok(results)
}

fn update(case: &Case, device: &mut dyn Device, layout: &Layout, results: &mut Results) -> Result<()> {
    let graph = &case.network.graph;
    let segments: Vec<_> = (graph.params.iter().zip(&layout.offsets).zip(case.trained()))
        .map(|((param, &offset), trained)| Segment {
            offset,
            count: param.count(),
            rate: if trained { 0.5 } else { 0.0 },
            decays: param.role == Role::Kernel,
        })
        .collect();
    let adam = Optimiser::AdamW { betas: [0.9, 0.99], epsilon: 1e-8 };
    for (optimiser, clip) in [(adam, f32::INFINITY), (Optimiser::Sgd { momentum: 0.9 }, 0.5)] {
        let step = Step { optimiser, number: 3, rate: 0.4, decay: 0.3, clip, ema_decay: 0.6 };
        device.update(&step, &segments, 0.5)?;
        results.push(("gradient norm".into(), vec![device.gradient_norm()?]));
        for buffer in ParameterBuffer::ALL.into_iter().filter(|&buffer| buffer != ParameterBuffer::Gradients)
        {
            let values = layout.split(graph, &device.read(buffer)?).concat();
            results.push((format!("{buffer:?} after {optimiser:?}"), values));
        }
    }
    Ok(())
}

fn distance(found: &[f32], expected: &[f32]) -> f64 {
    let squares = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
    let length = expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>();
    let error = squares.sqrt() / length.sqrt().max(1e-6);
    if error.is_finite() && found.len() == expected.len() { error } else { f64::INFINITY }
}
