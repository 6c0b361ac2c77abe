//! Every operation that a graph can hold.

use serde::{Deserialize, Serialize};

use crate::regions::RegionGrid;

/// An element-wise activation function.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
    /// `x`
    #[default]
    Identity,
    /// `max(x, 0)`
    Relu,
    /// `min(max(x, 0), 6)`
    Relu6,
    /// `x` above zero, `slope * x` below. The slope is from 0 to 1.
    Leaky(f32),
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `x * sigmoid(x)`
    Silu,
}

/// A square window that slides over a map.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// Its side.
    pub size: usize,
    /// Its step.
    pub stride: usize,
    /// Padding before (top, left) and after (bottom, right).
    pub pad: [usize; 2],
}

impl Window {
    /// A window padded by half its side, which keeps the map's size at stride 1 if the side is odd.
    pub const fn same(size: usize, stride: usize) -> Self {
        Self { size, stride, pad: [size / 2; 2] }
    }

    /// How many positions the window takes along a side of `input` cells, if it fits.
    pub fn output(self, input: usize) -> Option<usize> {
        Some((input + self.pad[0] + self.pad[1]).checked_sub(self.size)? / self.stride + 1)
    }

    /// The input cell under `tap` of the window at position `at`, unless that is padding.
    pub fn source(self, at: usize, tap: usize, input: usize) -> Option<usize> {
        (at * self.stride + tap).checked_sub(self.pad[0]).filter(|&cell| cell < input)
    }

    /// Whether every output cell reads just the input cell at the same position.
    pub fn is_pointwise(self) -> bool {
        self == Self::same(1, 1)
    }
}

/// The axes that a reduction collapses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Axes {
    /// Height and width, giving `[n, 1, 1, c]`.
    Space,
    /// Channels, giving `[n, h, w, 1]`.
    Channels,
}

/// How a reduction combines values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    /// The mean.
    Mean,
    /// The maximum. Its gradient goes to the first of equals.
    Max,
}

/// What a node computes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Op {
    /// Given by the caller.
    Input,
    /// `x * scale + shift` with constants per channel.
    Normalise { scale: ParamId, shift: ParamId },
    /// A convolution, dense or with one kernel per channel. A linear layer is a 1x1 one on a vector.
    Conv { window: Window, depthwise: bool, weight: ParamId, bias: Option<ParamId> },
    /// Batch normalisation. It uses the batch's statistics only while `gamma` is being trained.
    BatchNorm { gamma: ParamId, beta: ParamId, mean: ParamId, variance: ParamId, epsilon: f32 },
    /// An activation function.
    Act(Act),
    /// The input times a constant.
    Scale(f32),
    /// The sum of two inputs of one shape.
    Add,
    /// The product of two inputs. The second may be a gate of shape `[n, 1, 1, c]` or `[n, h, w, 1]`.
    Mul,
    /// The maximum under a window; padding never wins, and the first of equals does.
    MaxPool(Window),
    /// Global pooling.
    Reduce { reduction: Reduction, axes: Axes },
    /// The first input at the height and width of the second: cell `y` reads `y * old / new`, rounded down.
    ResizeLike,
    /// Each cell repeated this many times down and across.
    Upsample(usize),
    /// The inputs' channels, in order.
    Concat,
    /// The input's channels from `start` on, as many as the node has.
    Slice { start: usize },
    /// From a map, an input of [`Region`](crate::Region)s, and perhaps a [move](crate::Region::window) for each:
    /// a row for each region, with the channels of each bin in turn. Only the map gets a gradient.
    PoolRegions(RegionGrid),
    /// The input itself, which gets no gradient this way.
    Detach,
    /// The input itself. In int8, a dense convolution reads it as bytes: see [`crate::program::QuantizationParams`]. No
    /// stored graph has this.
    #[serde(skip)]
    Quantise { scale: ParamId, zero_point: ParamId, mean: ParamId },
}

impl Op {
    /// The parameters that it reads.
    pub fn params(&self) -> Vec<ParamId> {
        self.clone().params_mut().into_iter().map(|id| *id).collect()
    }

    pub(super) fn params_mut(&mut self) -> Vec<&mut ParamId> {
        match self {
            Self::Normalise { scale, shift } => vec![scale, shift],
            Self::Quantise { scale, zero_point, mean } => vec![scale, zero_point, mean],
            Self::Conv { weight, bias, .. } => [weight].into_iter().chain(bias).collect(),
            Self::BatchNorm { gamma, beta, mean, variance, .. } => vec![gamma, beta, mean, variance],
            Self::Input
            | Self::Act(_)
            | Self::Scale(_)
            | Self::Add
            | Self::Mul
            | Self::MaxPool(_)
            | Self::Reduce { .. }
            | Self::ResizeLike
            | Self::Upsample(_)
            | Self::Concat
            | Self::Slice { .. }
            | Self::PoolRegions(_)
            | Self::Detach => Vec::new(),
        }
    }
}

/// An index into [`Graph::params`](crate::Graph::params) and [`Network::weights`](crate::Network::weights).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ParamId(pub usize);
