//! Stateless operations on boxes and vectors.

pub(crate) mod iou;
pub(crate) mod math;
pub(crate) mod nms;
