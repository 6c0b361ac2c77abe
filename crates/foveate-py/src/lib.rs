//! `foveate._native`, which the package in `python/foveate` wraps and `_native.pyi` describes.
//!
//! Settings arrive as JSON, and become the library's own types. All work is a [`job::Job`].

#![cfg(feature = "python")]

mod commands;
mod detector;
mod error;
mod job;
mod picture;
mod video;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::commands::{check, evaluate, export, quantize, save_labels, train};
    #[pymodule_export]
    use crate::detector::{Model, Session, load_model, open_session, parse_model};
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::picture::{draw, list_pictures, write};
    #[pymodule_export]
    use crate::video::detect_video;

    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let directories = module.py().import("sys")?.getattr("path")?.try_iter()?;
        foveate_cuda::set_python_path(
            directories.filter_map(|directory| directory.ok()?.extract::<PathBuf>().ok()).collect(),
        );
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    /// Runs the `foveate` command, and returns its exit code.
    #[pyfunction]
    fn run_command(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| foveate_cli::run_hosted(launcher, arguments))
    }
}
