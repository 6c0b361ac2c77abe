//! Running a model on images.

pub(crate) mod detector;
pub(crate) mod explain;
pub(crate) mod features;
pub(crate) mod loader;
mod pipeline;
pub(crate) mod refiner;
pub(crate) mod tiling;
pub(crate) mod two_stage;
pub(crate) mod workers;
