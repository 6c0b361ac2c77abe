//! Byte ranges of device and pinned host memory, and the range of each tensor.

use foveate_engine::program::{Tensor, TensorId};
use foveate_engine::{DType, ParameterBuffer};

/// One allocation of a device, which all its programs share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Space {
    /// The program's arena, followed by what planning adds.
    Arena,
    ParameterBuffer(ParameterBuffer),
    /// The weights in the programs' precision, at the offsets that they have in their buffer.
    Rounded,
    /// cuDNN's scratch. Weight gradients have their own, so that they can run beside the other products.
    Workspace {
        background: bool,
    },
    /// Pinned host memory for the inputs.
    HostInputs,
    /// Pinned host memory for the outputs and their gradients.
    HostOutputs,
    /// Where the next inputs arrive while the last backward half still reads its own.
    Staging,
    /// The optimiser's table of parameters.
    Pieces,
    /// The gradient's norm.
    Norm,
}

/// Some bytes of a [`Space`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub space: Space,
    pub start: usize,
    pub bytes: usize,
}

impl Span {
    pub fn end(&self) -> usize {
        self.start + self.bytes
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end() && other.start < self.end() && self.space == other.space
    }
}

/// Where each tensor is.
pub struct TensorSpans<'a> {
    pub tensors: &'a [Tensor],
    pub spans: Vec<Span>,
    /// The format of activations.
    pub dtype: DType,
}

impl TensorSpans<'_> {
    pub(super) fn span(&self, tensor: Option<TensorId>) -> Option<Span> {
        tensor.map(|tensor| self.spans[tensor.0])
    }

    pub(super) fn dtype(&self, tensor: Option<TensorId>) -> Option<DType> {
        tensor.map(|tensor| self.tensors[tensor.0].dtype)
    }

    /// The activations in an access of 16 bytes.
    pub(super) fn max_vector_width(&self) -> usize {
        16 / self.dtype.size()
    }

    /// A dense convolution's weights, in the format of activations.
    pub(super) fn rounded(&self, weight: TensorId) -> Span {
        let Span { space, start, bytes } = self.spans[weight.0];
        let (space, shrink) = if self.dtype == DType::F32 { (space, 1) } else { (Space::Rounded, 2) };
        Span { space, start: start / shrink, bytes: bytes / shrink }
    }
}
