//! What every operation needs of the running program: tensor addresses, kernels and threads.

use std::ops::Range;

use foveate_engine::program::{Location, Program, Prologue, TensorId};
use foveate_engine::{DType, Precision, Shape};

use super::tiling::partition;
use crate::kernels::Kernels;
use crate::kernels::rows::{Block, Raw, Reader, Tile, Tiles};
use crate::memory::Buffer;
use crate::thread_pool::ThreadPool;

/// Below about this many values, handing work to another thread costs more than it saves.
const TASK: usize = 8192;

/// Where each kind of tensor starts.
pub struct Addresses {
    pub arena: *mut u8,
    pub weights: *mut f32,
    pub gradients: *mut f32,
    pub inputs: Vec<*mut u8>,
    pub outputs: Vec<*mut f32>,
    pub output_gradients: Vec<*mut f32>,
}

/// An input of an instruction.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub reader: Reader,
    pub shape: Shape,
    pub is_plain: bool,
    /// For a point-wise convolution, factors per channel with a row per sample. Else null.
    pub gate: Tile,
}

/// A program being run.
pub struct Context<'a> {
    pub program: &'a Program,
    pub addresses: Addresses,
    pub kernels: &'a Kernels,
    pub thread_pool: &'a ThreadPool,
}

impl Context<'_> {
    pub(super) fn raw(&self, id: TensorId) -> Raw {
        let (tensor, at) = (&self.program[id], &self.addresses);
        let data = match tensor.location {
            Location::Arena(offset) => at.arena.wrapping_add(offset),
            Location::Weights(offset) => at.weights.wrapping_add(offset).cast(),
            Location::Gradients(offset) => at.gradients.wrapping_add(offset).cast(),
            Location::Input(number) => at.inputs[number],
            Location::Output(number) => at.outputs[number].cast(),
            Location::OutputGradient(number) => at.output_gradients[number].cast(),
        };
        Raw { data, dtype: tensor.dtype }
    }

    pub(super) fn optional(&self, id: Option<TensorId>) -> Raw {
        id.map_or(Raw::NONE, |id| self.raw(id))
    }

    pub(super) fn floats(&self, id: TensorId) -> *mut f32 {
        self.raw(id).data.cast()
    }

    pub(super) fn operand(&self, prologue: &Prologue) -> Operand {
        let reader = Reader {
            values: self.raw(prologue.tensor),
            scale: self.optional(prologue.scale).data.cast(),
            blend: self.optional(prologue.blend.map(|blend| blend.tensor)),
            blend_scale: self.optional(prologue.blend.map(|blend| blend.scale)).data.cast(),
            shift: self.optional(prologue.shift).data.cast(),
            act: prologue.act,
        };
        Operand {
            reader,
            shape: self.program[prologue.tensor].shape,
            is_plain: prologue.is_plain(),
            gate: Tile::NONE,
        }
    }

    pub(super) fn is_inference(&self) -> bool {
        self.program.output_gradients.is_empty()
    }

    /// Those of dense products, unless their filter has bytes.
    pub(super) fn operands(&self) -> DType {
        self.program.precision.dtype()
    }

    pub(super) fn is_bf16(&self) -> bool {
        self.program.precision == Precision::Bf16
    }

    /// Training keeps to exact functions, whose derivatives it computes.
    pub(super) fn is_approximate(&self) -> bool {
        self.is_bf16() && self.is_inference()
    }

    /// `count` rounded up to whole registers.
    pub(super) fn padded(&self, count: usize) -> usize {
        count.next_multiple_of(self.kernels.lanes)
    }

    /// The maximum number of tasks that an instruction is split into. A few per thread even out their speeds.
    pub(super) fn max_tasks(&self) -> usize {
        if self.thread_pool.size() == 1 { 1 } else { 4 * self.thread_pool.size() }
    }

    /// How many tasks to make of `items` that cost about as much as moving `values` values in all.
    pub(super) fn tasks(&self, items: usize, values: usize) -> usize {
        self.whole_rounds((values / TASK).min(items).clamp(1, self.max_tasks()))
    }

    /// At most `tasks`, and if that is more than one per thread, as many for each.
    pub(super) fn whole_rounds(&self, tasks: usize) -> usize {
        if tasks > self.thread_pool.size() { tasks - tasks % self.thread_pool.size() } else { tasks }
    }

    /// Splits `items` evenly into `tasks`, and runs `job` on each task's number and items.
    ///
    /// # Safety
    /// As for [`ThreadPool::run`].
    pub(super) unsafe fn split(
        &self,
        tasks: usize,
        items: usize,
        job: impl Fn(usize, Range<usize>, &mut Buffer),
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.thread_pool.run(tasks, &|task, scratch| job(task, partition(items, task, tasks), scratch))
        }
    }

    /// Loads whole rows of an operand.
    ///
    /// # Safety
    /// The rows must exist, and the tile must have room for them.
    pub(super) unsafe fn load(&self, x: &Operand, rows: Range<usize>, to: impl Into<Tiles>) {
        // SAFETY: passed on to the caller.
        unsafe { (self.kernels.load)(&x.reader, Block::rows(rows.start, rows.len(), x.shape.c), &to.into()) }
    }
}
