//! Other tools' weights and models.

pub(crate) mod darknet;
pub(crate) mod hub;
pub(crate) mod onnx;
pub(crate) mod pretrained;
