//! What a device runs: a graph lowered, for one input shape, to instructions over planned tensors.
//!
//! An instruction reads [`Prologue`]s, applies a [`Kernel`], and hands the result to a [`Epilogue`]. Prologues and
//! epilogues carry the element-wise work, which is how it is fused into its neighbours. Arithmetic is `f32`,
//! but for the operands of dense convolutions, which are rounded to the program's precision. Every tensor
//! is written by one instruction, and never shares memory with another that this instruction touches.

use crate::graph::{Act, Axes, Window};
use crate::regions::RegionGrid;
use crate::shape::{DType, Precision, Shape};

/// The alignment of each tensor in the arena, in bytes.
pub const ALIGNMENT: usize = 256;

/// How far a batch norm's running statistics move towards each batch's.
pub const NORM_MOMENTUM: f32 = 0.1;

/// An index into [`ProgramData::tensors`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorId(pub usize);

/// Where a tensor lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Location {
    /// At this byte of the arena, which holds nothing between steps and which programs may share.
    Arena(usize),
    /// At this `f32` of the weights buffer.
    Weights(usize),
    /// At this `f32` of the gradients buffer.
    Gradients(usize),
    /// The caller's input of this number. The backward half may read it too.
    Input(usize),
    /// The `f32` output of this number, which no instruction reads.
    Output(usize),
    /// The caller's `f32` gradient for the output of this number.
    OutputGradient(usize),
}

/// A dense, channels-last array. Parameters and values per channel are `f32` vectors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tensor {
    /// Its sizes.
    pub shape: Shape,
    /// Its number format.
    pub dtype: DType,
    /// Its location in memory.
    pub location: Location,
}

impl Tensor {
    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.shape.count() * self.dtype.size()
    }
}

/// A tensor as an instruction sees it: `act(tensor * scale + blend.tensor * blend.scale + shift)`.
///
/// Absent terms are left out. Padding is zero after this transform, not before it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Prologue {
    /// The values.
    pub tensor: TensorId,
    /// A factor per channel.
    pub scale: Option<TensorId>,
    /// A second tensor of the same shape and type.
    pub blend: Option<Blend>,
    /// A term per channel.
    pub shift: Option<TensorId>,
    /// Applied last.
    pub act: Act,
}

/// The second tensor of a [`Prologue`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Blend {
    /// The values.
    pub tensor: TensorId,
    /// A factor per channel.
    pub scale: TensorId,
}

impl From<TensorId> for Prologue {
    fn from(tensor: TensorId) -> Self {
        Self { tensor, scale: None, blend: None, shift: None, act: Act::Identity }
    }
}

impl Prologue {
    /// Whether it is just its tensor.
    pub fn is_plain(&self) -> bool {
        *self == self.tensor.into()
    }

    /// Every tensor that it reads.
    pub fn reads(&self) -> impl Iterator<Item = TensorId> + use<> {
        let blend = self.blend.into_iter().flat_map(|blend| [blend.tensor, blend.scale]);
        [self.tensor].into_iter().chain(self.scale).chain(self.shift).chain(blend)
    }
}

/// What happens to each value that a kernel computes, in the order of the fields.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Epilogue {
    /// It is multiplied by this,
    pub scale: Option<f32>,
    /// gains this term per channel,
    pub bias: Option<TensorId>,
    /// passes this function,
    pub act: Act,
    /// gains the value at the same index in this tensor,
    pub add: Option<TensorId>,
    /// which is first multiplied by this factor per channel,
    pub add_scale: Option<TensorId>,
    /// passes this function,
    pub then: Act,
    /// is multiplied by the derivative of this prologue's `act`, at the value that the prologue gives to it,
    pub mask: Option<Prologue>,
    /// counts towards these sums,
    pub sums: Option<Sums>,
    /// and towards this maximum per channel, over all pixels of all samples,
    pub maxima: Option<TensorId>,
    /// and is stored here.
    pub tensor: Option<TensorId>,
}

/// Sums per channel, over all pixels of all samples. They overwrite their tensors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sums {
    /// Gets the sum of the values.
    pub total: TensorId,
    /// Gets the sum of each value times its partner in `with`.
    pub product: Option<TensorId>,
    /// The partners. Without it, each value is its own.
    pub with: Option<TensorId>,
}

impl From<TensorId> for Epilogue {
    fn from(tensor: TensorId) -> Self {
        Self { tensor: Some(tensor), ..Self::default() }
    }
}

impl Epilogue {
    /// Whether it only stores.
    pub fn is_plain(&self) -> bool {
        *self == Self { tensor: self.tensor, ..Self::default() }
    }

    /// Every tensor that it reads.
    pub fn reads(&self) -> impl Iterator<Item = TensorId> + use<> {
        let mask = self.mask.into_iter().flat_map(|mask| mask.reads());
        [self.bias, self.add, self.add_scale, self.sums.and_then(|sums| sums.with)]
            .into_iter()
            .flatten()
            .chain(mask)
    }
}

/// A convolution's geometry and kernel, which is laid out as [`crate::Param::dims`] says.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Filter {
    /// Size, stride and padding.
    pub window: Window,
    /// Whether each channel has its own kernel.
    pub depthwise: bool,
    /// The `f32` kernel, in the weights buffer.
    pub weight: TensorId,
    /// If its operands are bytes.
    pub bytes: Option<QuantizationParams>,
}

/// How a dense convolution's operands become bytes. Each tensor has an `f32` per input channel.
///
/// An input becomes `x / scale + zero_point`, rounded and kept from 0 to 255. Each filter is multiplied by the scales,
/// scaled until its largest weight is 127 or -127, and rounded. What that rounding would add to the result, for
/// inputs at their `mean`, is taken off again.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the text above covers them")]
pub struct QuantizationParams {
    pub scale: TensorId,
    pub zero_point: TensorId,
    pub mean: TensorId,
}

/// Turns a batch norm's statistics into a scale and a shift. All tensors are vectors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NormStats {
    /// The batch's sums of values and of squares. With them, the running statistics move by
    /// [`NORM_MOMENTUM`] towards the batch's mean and unbiased variance; without, they are used instead.
    pub batch: Option<[TensorId; 2]>,
    /// The number of values in each sum.
    pub count: usize,
    /// The learned scale.
    pub gamma: TensorId,
    /// The learned shift.
    pub beta: TensorId,
    /// The running mean and variance.
    pub running: [TensorId; 2],
    /// Added to the variance.
    pub epsilon: f32,
    /// Gets the mean that was used.
    pub mean: TensorId,
    /// Gets `1 / sqrt(variance + epsilon)`.
    pub inverse_deviation: TensorId,
    /// Gets `gamma * inverse_deviation`.
    pub scale: TensorId,
    /// Gets `beta - mean * scale`.
    pub shift: TensorId,
}

/// A batch norm's gradients. With `g` the gradient of its output, that of its input `x` is
/// `g * scale + x * blend + shift`. All tensors are vectors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NormGrad {
    /// The forward half's instruction, for its `count`, `mean`, `inverse_deviation` and `scale`.
    pub stats: NormStats,
    /// The sums of `g` and of `g * x`.
    pub sums: [TensorId; 2],
    /// Gets `(sums[1] - mean * sums[0]) * inverse_deviation`.
    pub gamma_gradient: TensorId,
    /// Gets `sums[0]`.
    pub beta_gradient: TensorId,
    /// Gets `-scale * gamma_gradient * inverse_deviation / count`.
    pub blend: TensorId,
    /// Gets `-scale * sums[0] / count - mean * blend`.
    pub shift: TensorId,
}

/// The core of an instruction. `[a, b]` are its inputs.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Kernel {
    /// `[x]`: `x` itself.
    Map,
    /// `[x]`: the convolution of `x`.
    Conv(Filter),
    /// `[dy, x]`: with an epilogue, the gradient of a convolution's input. With `weight_gradient`, that is
    /// overwritten too; without, `x` is not given.
    ConvGrad { filter: Filter, weight_gradient: Option<TensorId> },
    /// No inputs and no epilogue.
    NormStats(NormStats),
    /// No inputs and no epilogue.
    NormGrad(NormGrad),
    /// `[x, gate]`: their product. The gate has the shape of `x`, or is collapsed over the given axes.
    Mul(Option<Axes>),
    /// `[x]` or `[x, y]`: the sum over the axes of `x`, or of `x * y`.
    Sum(Axes),
    /// `[x]`: the maximum over the axes. `index` gets, as `f32`, the pixel of the sample or the channel at
    /// which it first occurs.
    Max { axes: Axes, index: Option<TensorId> },
    /// `[x]`: `x` repeated along the axes; with the `index` of a `Max`, zero at every other position.
    Broadcast { axes: Axes, index: Option<TensorId> },
    /// `[x]`: the maximum under a window. `index` gets the first winner's `row * size + column`, as `u8`.
    MaxPool { window: Window, index: Option<TensorId> },
    /// `[dy]`: for each input cell of a `MaxPool`, the sum of `dy` over the windows that it won.
    MaxPoolGrad { window: Window, index: TensorId },
    /// `[x]`: cell `y` of the result is cell `y * x.h / result.h` of `x`, rounded down; likewise across.
    Resize,
    /// `[dy]`: for each input cell of a `Resize`, the sum of `dy` over its copies.
    ResizeGrad,
    /// `[a, b, …]`: their channels in order.
    Concat,
    /// `[x]`: channel `c` of the result is channel `c + offset` of `x`, or zero where `x` has none.
    Channels { offset: isize },
    /// `[map, regions]` or `[map, regions, moves]`: see [`crate::Op::PoolRegions`]. `index` gets, as `f32`, the
    /// first pixel of its sample at which each maximum occurs, or -1 for an empty bin.
    PoolRegions { grid: RegionGrid, index: Option<TensorId> },
    /// The same inputs with `dy` in place of the map: the map's gradient. For maxima there is an `index`.
    PoolRegionsGrad { grid: RegionGrid, index: Option<TensorId> },
}

/// One unit of work.
#[derive(Debug, Clone, PartialEq)]
pub struct Instruction {
    /// What it computes.
    pub kernel: Kernel,
    /// From what.
    pub inputs: Vec<Prologue>,
    /// The shape of the values that reach the epilogue; for `ConvGrad`, always that of the convolution's input.
    pub shape: Shape,
    /// Where they go.
    pub epilogue: Option<Epilogue>,
}

impl Instruction {
    /// Every tensor that it reads.
    pub fn reads(&self) -> Vec<TensorId> {
        let mut reads: Vec<_> = self.inputs.iter().flat_map(Prologue::reads).collect();
        reads.extend(self.epilogue.iter().flat_map(Epilogue::reads));
        match self.kernel {
            Kernel::Conv(filter) | Kernel::ConvGrad { filter, .. } => reads.push(filter.weight),
            Kernel::NormStats(norm) => {
                reads.extend(norm.batch.into_iter().flatten().chain([norm.gamma, norm.beta]));
                reads.extend(norm.running);
            }
            Kernel::NormGrad(NormGrad { stats, sums, .. }) => {
                reads.extend(sums.into_iter().chain([stats.mean, stats.inverse_deviation, stats.scale]));
            }
            Kernel::Broadcast { index, .. } | Kernel::PoolRegionsGrad { index, .. } => reads.extend(index),
            Kernel::MaxPoolGrad { index, .. } => reads.push(index),
            Kernel::Map
            | Kernel::Mul(_)
            | Kernel::Sum(_)
            | Kernel::Max { .. }
            | Kernel::MaxPool { .. }
            | Kernel::Resize
            | Kernel::ResizeGrad
            | Kernel::Concat
            | Kernel::Channels { .. }
            | Kernel::PoolRegions { .. } => {}
        }
        reads
    }

    /// Every tensor that it writes.
    pub fn writes(&self) -> Vec<TensorId> {
        let epilogue = self.epilogue.unwrap_or_default();
        let mut writes: Vec<_> = epilogue.tensor.into_iter().chain(epilogue.maxima).collect();
        writes.extend(epilogue.sums.iter().flat_map(|sums| [Some(sums.total), sums.product]).flatten());
        match self.kernel {
            Kernel::ConvGrad { weight_gradient: extra, .. }
            | Kernel::Max { index: extra, .. }
            | Kernel::PoolRegions { index: extra, .. }
            | Kernel::MaxPool { index: extra, .. } => writes.extend(extra),
            Kernel::NormStats(norm) => {
                writes.extend([norm.mean, norm.inverse_deviation, norm.scale, norm.shift]);
                writes.extend(norm.batch.iter().flat_map(|_| norm.running));
            }
            Kernel::NormGrad(norm) => {
                writes.extend([norm.gamma_gradient, norm.beta_gradient, norm.blend, norm.shift]);
            }
            Kernel::Map
            | Kernel::Conv(_)
            | Kernel::Mul(_)
            | Kernel::Sum(_)
            | Kernel::Broadcast { .. }
            | Kernel::MaxPoolGrad { .. }
            | Kernel::Resize
            | Kernel::ResizeGrad
            | Kernel::Concat
            | Kernel::Channels { .. }
            | Kernel::PoolRegionsGrad { .. } => {}
        }
        writes
    }
}

/// A compiled network. Only [`compile`](crate::compile) creates one, and it is immutable, so a device can rely on
/// its tensors' sizes and offsets for memory safety.
///
/// ```
/// fn get_arena_size(program: foveate_engine::program::Program) -> usize {
///     program.arena_bytes
/// }
/// ```
///
/// ```compile_fail,E0594
/// fn shrink_arena(mut program: foveate_engine::program::Program) {
///     program.arena_bytes = 0;
/// }
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Program(pub(crate) ProgramData);

impl std::ops::Deref for Program {
    type Target = ProgramData;

    fn deref(&self) -> &ProgramData {
        &self.0
    }
}

/// The contents of a [`Program`].
#[derive(Debug, Clone, PartialEq)]
pub struct ProgramData {
    /// The format of its activations.
    pub precision: Precision,
    /// What instructions refer to. One that fusion left unused has no memory behind it.
    pub tensors: Vec<Tensor>,
    /// The forward half, in order.
    pub forward: Vec<Instruction>,
    /// Runs of `forward` that the device [joins](crate::Device::joins), in order. The results that pass between
    /// their instructions have no memory behind them.
    pub joined: Vec<std::ops::Range<usize>>,
    /// The backward half, empty for inference. It overwrites the gradient of every trained parameter.
    pub backward: Vec<Instruction>,
    /// The tensors at [`Location::Input`], in order.
    pub inputs: Vec<TensorId>,
    /// The tensors at [`Location::Output`], in order.
    pub outputs: Vec<TensorId>,
    /// The tensors at [`Location::OutputGradient`], in order; none for inference.
    pub output_gradients: Vec<TensorId>,
    /// The size of the arena.
    pub arena_bytes: usize,
}

impl std::ops::Index<TensorId> for ProgramData {
    type Output = Tensor;

    fn index(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0]
    }
}

impl ProgramData {
    /// Whether its parameters and their gradients lie within buffers of these lengths.
    pub fn fits(&self, weights: usize, gradients: usize) -> bool {
        self.tensors.iter().all(|tensor| match tensor.location {
            Location::Weights(offset) => offset + tensor.shape.count() <= weights,
            Location::Gradients(offset) => offset + tensor.shape.count() <= gradients,
            _ => true,
        })
    }
}
