//! What a machine offers, and whether its devices compute the right values.

use foveate_cpu::Isa;
use foveate_cuda::Library;
use foveate_engine::self_check::Case;
use foveate_engine::{Precision, self_check};
use rayon::prelude::*;
use serde::Serialize;

use crate::device::{Capabilities, Compute, PrecisionChoice};
use crate::error::{Error, Result};

/// The hardware and libraries that were found.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Machine {
    /// The instruction sets that the CPU's kernels can use, the fastest first.
    pub instruction_sets: Vec<String>,
    /// The CPU threads that work is spread over.
    pub threads: usize,
    /// NVIDIA's driver.
    pub driver: Component,
    /// The GPU.
    pub gpu: Component,
    /// The compiler of the GPU's kernels.
    pub nvrtc: Component,
    /// The GPU's library of convolutions.
    pub cudnn: Component,
}

/// Something that a GPU needs.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Component {
    /// Whether it is there.
    pub found: bool,
    /// Its version and place, or else why it is missing and how to get it.
    pub detail: String,
}

impl Component {
    fn of<T>(part: foveate_engine::Result<T>, describe: impl FnOnce(T) -> String) -> Self {
        Self { found: part.is_ok(), detail: part.map_or_else(|cause| cause.to_string(), describe) }
    }
}

impl Machine {
    /// Looks at this one.
    pub fn survey() -> Self {
        let found = foveate_cuda::probe_system();
        let library = |library: Library| format!("{} ({})", library.version, library.path.display());
        Self {
            instruction_sets: Isa::available().iter().map(Isa::to_string).collect(),
            threads: rayon::current_num_threads(),
            driver: Component::of(found.driver, |(major, minor)| format!("for CUDA {major}.{minor}")),
            gpu: Component::of(found.card, |card| {
                let (major, minor, gigabytes) =
                    (card.capability / 10, card.capability % 10, card.memory as f64 / 1e9);
                format!("{}, compute capability {major}.{minor}, {gigabytes:.1} GB", card.name)
            }),
            nvrtc: Component::of(found.nvrtc, library),
            cudnn: Component::of(found.cudnn, library),
        }
    }
}

/// How a device compares with naive loops on every operation, its gradient, and the optimisers.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SelfCheck {
    /// `cpu` or `cuda`.
    pub device: &'static str,
    /// The instruction set or the card.
    pub device_name: String,
    /// The outcome in each precision.
    pub precisions: Vec<Outcome>,
}

/// The self-check in one precision.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Outcome {
    /// The format of activations.
    pub precision: Precision,
    /// The number of small networks that were run.
    pub cases: usize,
    /// The largest relative error in those that passed.
    pub worst_error: f64,
    /// A line for each of the others.
    pub failures: Vec<String>,
}

impl SelfCheck {
    /// Checks the device that `compute` chooses, in the precision that it names or else in all of them.
    pub fn run(compute: &Compute) -> Result<Self> {
        let info = compute.open()?.info();
        let precisions = match compute.precision {
            PrecisionChoice::Auto => info.precisions.clone(),
            _ => vec![compute.inference_precision(&info)],
        };
        if let Some(precision) = precisions.iter().find(|precision| !info.precisions.contains(precision)) {
            return Err(Error::invalid(format!("{} ({}) has no {precision}", info.kind, info.name)));
        }
        let mut cases = self_check::cases();
        if !Capabilities::of(&info).runs_on_host {
            cases.extend(self_check::large_cases());
        }
        let outcome = |precision| {
            let check =
                |case| check(case, compute, precision).map_err(|cause| format!("{}: {cause}", case.name));
            // A CPU device takes all the cores itself. A GPU mostly waits for its compiler.
            let results: Vec<_> = if Capabilities::of(&info).runs_on_host {
                cases.iter().map(check).collect()
            } else {
                cases.par_iter().map(check).collect()
            };
            let worst_error = results.iter().flatten().copied().fold(0.0, f64::max);
            let failures = results.into_iter().filter_map(Result::err).collect();
            Outcome { precision, cases: cases.len(), worst_error, failures }
        };
        let precisions = precisions.into_iter().map(outcome).collect();
        Ok(Self { device: info.kind, device_name: info.name, precisions })
    }

    /// Whether every case passed.
    pub fn passed(&self) -> bool {
        self.precisions.iter().all(|outcome| outcome.failures.is_empty())
    }
}

/// The error of a case that passes.
fn check(case: &Case, compute: &Compute, precision: Precision) -> Result<f64> {
    let finding = self_check::check(case, compute.open()?.as_mut(), precision)?;
    let wrong = || Error::invalid(format!("{} is off by {:.1e}", finding.tensor_name, finding.error));
    finding.passed().then_some(finding.error).ok_or_else(wrong)
}
