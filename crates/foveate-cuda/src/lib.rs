//! Foveate's back end for NVIDIA GPUs.
//!
//! The driver, NVRTC and cuDNN are loaded at run time, so this crate builds and runs without them, and
//! [`Cuda::open`] says which is missing. A program becomes a list of launches (`plan`), which is replayed as
//! one CUDA graph per half. Heavy dense convolutions go to cuDNN. All else runs in the kernels of
//! `kernels/`, which NVRTC compiles for each combination of fused work.
//!
//! ```no_run
//! use foveate_engine::Device;
//!
//! let gpu = foveate_cuda::Cuda::open()?;
//! println!("{}", gpu.info().name);
//! # Ok::<(), foveate_engine::Error>(())
//! ```

#![allow(unsafe_code, reason = "NVIDIA's libraries have C interfaces")]

mod bindings;
mod card;
mod cudnn;
mod cudnn_check;
mod device;
mod driver;
mod gpu;
mod libraries;
#[cfg(all(test, target_os = "linux"))]
mod loading_tests;
mod memory;
mod nccl;
mod nvrtc;
mod plan;
mod replay;
#[cfg(test)]
mod tests;

pub use card::Card;
pub use device::Cuda;
pub use gpu::{SystemProbe, card, probe_system, select_gpu};
pub use libraries::{Library, set_python_path};
pub use nccl::Nccl;
