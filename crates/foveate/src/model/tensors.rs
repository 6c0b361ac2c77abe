//! Reading other tools' arrays into the engine's layout.

use foveate_engine::Param;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::error::{Error, Result};

/// The largest file of weights.
pub(crate) const MAX_FILE_BYTES: u64 = 8 << 30;

/// The values of a tensor of floats.
pub(crate) fn floats(tensor: &TensorView) -> Result<Vec<f32>> {
    let halves = || tensor.data().as_chunks().0.iter();
    match tensor.dtype() {
        Dtype::F32 => Ok(little_endian_floats(tensor.data())),
        Dtype::F16 => Ok(halves().map(|&bytes| f16::from_le_bytes(bytes)).collect::<Vec<_>>().to_f32_vec()),
        Dtype::BF16 => Ok(halves().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect()),
        other => Err(Error::invalid(format!("weights of type {other}; they must be F32, F16 or BF16"))),
    }
}

pub(crate) fn little_endian_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// A parameter's dimensions in PyTorch, Darknet and ONNX, whose kernels are `[out, in, height, width]`.
pub(crate) fn planar_dims(param: &Param) -> Vec<usize> {
    match *param.dims {
        [outputs, height, width, inputs] => vec![outputs, inputs, height, width],
        [height, width, channels] => vec![channels, 1, height, width],
        _ => param.dims.clone(),
    }
}

/// A parameter's values, from the layout of [`planar_dims`].
pub(crate) fn from_planar(param: &Param, values: &[f32]) -> Vec<f32> {
    match *param.dims {
        [.., height, width, channels] => transpose_each(values, channels, height * width),
        _ => values.to_vec(),
    }
}

/// A parameter's values, in the layout of [`planar_dims`].
pub(crate) fn to_planar(param: &Param, values: &[f32]) -> Vec<f32> {
    match *param.dims {
        [.., height, width, channels] => transpose_each(values, height * width, channels),
        _ => values.to_vec(),
    }
}

/// Transposes each of a run of matrices.
pub(crate) fn transpose_each(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    let mut turned = Vec::with_capacity(values.len());
    for matrix in values.chunks(rows * columns) {
        (0..columns).for_each(|column| turned.extend(matrix[column..].iter().step_by(columns)));
    }
    turned
}
