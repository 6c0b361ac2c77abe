//! Choosing where networks run, and in which precision.

use foveate_cpu::Cpu;
use foveate_cuda::Cuda;
use foveate_engine::{Device, DeviceInfo, Precision};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::named_enum::named_enum;

named_enum! {
    /// Where to run a network.
    DeviceChoice {
        /// A working GPU, or else the CPU.
        Auto = "auto",
        /// The CPU.
        Cpu = "cpu",
        /// An NVIDIA GPU.
        Cuda = "cuda",
    }
}

named_enum! {
    /// The format of a network's activations.
    PrecisionChoice {
        /// For training, the device's fastest. For detection, `f16` on a GPU, and on a CPU `f32` or what
        /// [`Model::precision_on`](crate::Model::precision_on) finds faster.
        Auto = "auto",
        /// Single precision.
        F32 = "f32",
        /// 16 bits with the range of `f32`.
        Bf16 = "bf16",
        /// IEEE half precision.
        F16 = "f16",
        /// Bytes, for detection on a CPU with a calibrated model.
        Int8 = "int8",
    }
}

impl From<Precision> for PrecisionChoice {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::Bf16,
            Precision::F16 => Self::F16,
            Precision::Int8 => Self::Int8,
        }
    }
}

/// Where and how networks run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Compute {
    /// The device.
    pub device: DeviceChoice,
    /// The CPU device's threads; by default as many as `rayon`'s pool has.
    pub threads: Option<usize>,
    /// The format of activations.
    pub precision: PrecisionChoice,
}

impl Default for Compute {
    fn default() -> Self {
        Self { device: DeviceChoice::Auto, threads: None, precision: PrecisionChoice::Auto }
    }
}

impl Compute {
    /// A new device, which serves one network.
    pub fn open(&self) -> Result<Box<dyn Device>> {
        let gpu = match self.device {
            DeviceChoice::Auto => Cuda::open_checked().ok(),
            DeviceChoice::Cpu => None,
            DeviceChoice::Cuda => Some(Cuda::open_checked()?),
        };
        Ok(match gpu {
            Some(gpu) => Box::new(gpu),
            None => Box::new(Cpu::new(self.threads.unwrap_or_else(rayon::current_num_threads))?),
        })
    }

    /// If `auto` takes the CPU on a machine that has a GPU: a line that says why.
    pub fn unused_gpu(&self) -> Option<String> {
        let cause = (self.device == DeviceChoice::Auto).then(Cuda::open_checked)?.err()?;
        let card = foveate_cuda::card().ok()?;
        Some(format!("not using the {}: {}", card.name, Error::from(cause)))
    }

    /// The precision to train in on a device.
    pub fn training_precision(&self, device: &DeviceInfo) -> Result<Precision> {
        match self.precision_or(device.precisions.first().copied().unwrap_or(Precision::F32)) {
            Precision::Int8 => {
                Err(Error::invalid("int8 cannot train; train in auto, and then run `foveate quantize`"))
            }
            float => Ok(float),
        }
    }

    /// The precision to detect in on a device, for a model of which nothing is known.
    pub fn inference_precision(&self, device: &DeviceInfo) -> Precision {
        let is_half = !Capabilities::of(device).runs_on_host && device.precisions.contains(&Precision::F16);
        self.precision_or(if is_half { Precision::F16 } else { Precision::F32 })
    }

    fn precision_or(&self, auto: Precision) -> Precision {
        match self.precision {
            PrecisionChoice::Auto => auto,
            PrecisionChoice::F32 => Precision::F32,
            PrecisionChoice::Bf16 => Precision::Bf16,
            PrecisionChoice::F16 => Precision::F16,
            PrecisionChoice::Int8 => Precision::Int8,
        }
    }
}

/// The properties of a device that decide how work is scheduled around it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether it computes on the host's cores. If so, decoding and augmentation must not run concurrently with it.
    pub runs_on_host: bool,
    /// The batch size at which its inference is fastest.
    pub inference_batch_size: usize,
}

impl Capabilities {
    /// Those of `device`, which is the host unless it has memory of its own.
    pub fn of(device: &DeviceInfo) -> Self {
        let runs_on_host = device.memory.is_none();
        // A CPU is fastest while a layer's activations stay in its cache.
        Self { runs_on_host, inference_batch_size: if runs_on_host { 1 } else { 32 } }
    }
}
