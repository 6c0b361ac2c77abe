//! The one boundary between the engine and the hardware.

use std::sync::Arc;

use crate::error::Result;
use crate::program::{Instruction, Program, Tensor};
use crate::shape::{DType, Precision, Shape};
use crate::update::{Segment, Step};

/// An array with one `f32` per weight, which a device keeps between steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ParameterBuffer {
    /// The weights, with the batch norms' running statistics.
    Weights,
    /// What the last backward half computed.
    Gradients,
    /// The optimiser's `m`.
    FirstMoment,
    /// The optimiser's `v`.
    SecondMoment,
    /// The running average of the weights.
    Average,
}

impl ParameterBuffer {
    /// Every buffer, in the order of their discriminants.
    pub const ALL: [Self; 5] =
        [Self::Weights, Self::Gradients, Self::FirstMoment, Self::SecondMoment, Self::Average];
}

/// The values of an input.
#[derive(Debug, Clone, Copy)]
pub enum Data<'a> {
    /// Bytes, read as the numbers 0 to 255.
    U8(&'a [u8]),
    /// Floats.
    F32(&'a [f32]),
}

/// A channels-last input of a network.
#[derive(Debug, Clone, Copy)]
pub struct Input<'a> {
    /// Its sizes.
    pub shape: Shape,
    /// Its values.
    pub data: Data<'a>,
}

impl<'a> Input<'a> {
    /// An input of bytes, such as pixels.
    pub fn u8(shape: Shape, values: &'a [u8]) -> Self {
        Self { shape, data: Data::U8(values) }
    }

    /// An input of floats.
    pub fn f32(shape: Shape, values: &'a [f32]) -> Self {
        Self { shape, data: Data::F32(values) }
    }

    /// Its number format.
    pub fn dtype(&self) -> DType {
        match self.data {
            Data::U8(_) => DType::U8,
            Data::F32(_) => DType::F32,
        }
    }

    /// The number of values given.
    pub fn count(&self) -> usize {
        match self.data {
            Data::U8(values) => values.len(),
            Data::F32(values) => values.len(),
        }
    }
}

/// A channels-last output of a network, in host memory.
#[derive(Debug)]
pub struct Output<'a> {
    /// Its sizes.
    pub shape: Shape,
    /// Its values.
    pub values: &'a [f32],
    /// In training, the loss must write every element of this with its gradient. Empty in inference.
    pub gradient: &'a mut [f32],
}

/// What a device is, and can do.
#[derive(Debug, Clone, PartialEq)]
pub struct DeviceInfo {
    /// `cpu` or `cuda`.
    pub kind: &'static str,
    /// For people: the instruction set or the card.
    pub name: String,
    /// The host threads that it computes on.
    pub threads: usize,
    /// The precisions that it supports, the best for training first.
    pub precisions: Vec<Precision>,
    /// Its own memory in bytes, if it has any.
    pub memory: Option<usize>,
}

/// The name of a loaded program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PlanId(pub u64);

/// Something that runs [`Program`]s for one network.
///
/// Calls take effect in order. `backward` and `update` may return before they are done, and a later call then
/// reports their errors. Programs come from [`crate::compile`], after the buffers were written.
pub trait Device: Send {
    /// What it is.
    fn info(&self) -> DeviceInfo;

    /// Whether it wants this result of fusion. It is not asked about what lowering emits, which is any `Map`,
    /// and other kernels with plain prologues and plain epilogues, all in the program's precision.
    fn fuses(&self, instruction: &Instruction, tensors: &[Tensor]) -> bool;

    /// For how many instructions after a tensor's last use its memory stays unused. A device that runs
    /// instructions side by side wants some, since reuse makes one wait for another.
    fn reuse_delay(&self) -> usize {
        0
    }

    /// How many of the first instructions of `chain` it runs as one, tile by tile. In a chain, each
    /// instruction's result is read only once, as the first input of the next.
    fn joins(&self, _chain: &[Instruction], _tensors: &[Tensor]) -> usize {
        1
    }

    /// Whether, in inference on one sample, its epilogues take `maxima` and `add_scale`, and store `f32` anywhere.
    fn folds_gates(&self) -> bool {
        false
    }

    /// For inference: a device of one thread that shares this one's weights, as they are now, and what it has
    /// made of them. None if it would gain nothing from running samples side by side.
    fn worker(&self) -> Option<Box<dyn Device>> {
        None
    }

    /// Replaces a buffer. A buffer's length never changes after its first write.
    fn write(&mut self, buffer: ParameterBuffer, values: Vec<f32>) -> Result<()>;

    /// A copy of a buffer.
    fn read(&mut self, buffer: ParameterBuffer) -> Result<Vec<f32>>;

    /// Prepares to run a program. The buffers stay as they are.
    fn load(&mut self, id: PlanId, program: Arc<Program>) -> Result<()>;

    /// Frees what `load` took.
    fn unload(&mut self, id: PlanId);

    /// Runs the forward half on inputs of the program's shapes and types, and waits for its outputs.
    fn forward(&mut self, id: PlanId, inputs: &[Input]) -> Result<()>;

    /// The outputs of the last `forward`, which ran this program.
    fn outputs(&mut self, id: PlanId) -> Result<Vec<Output<'_>>>;

    /// Runs the backward half of the last `forward`, from the gradients written into its outputs.
    fn backward(&mut self, id: PlanId) -> Result<()>;

    /// Applies the optimiser to the gradients buffer times `gradient_scale`.
    fn update(&mut self, step: &Step, segments: &[Segment], gradient_scale: f32) -> Result<()>;

    /// Waits for all work, and gives the last update's gradient norm: scaled, but not clipped.
    fn gradient_norm(&mut self) -> Result<f32>;
}
