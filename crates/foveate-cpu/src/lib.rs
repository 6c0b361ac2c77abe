//! Foveate's CPU back end: a [`Device`] with kernels for AVX-512, AVX2 and NEON, chosen at run time.
//!
//! Every operation works in tiles that stay in the cache: it loads rows through their prologue, computes, and
//! stores rows through the epilogue. Work is split by shape and thread count alone, and sums are gathered in a fixed
//! order, so a run repeats bit for bit on the same instruction set and number of threads.

#![allow(unsafe_code, reason = "kernels use vector intrinsics, and threads write parts of shared tensors")]

mod float_mode;
mod isa;
mod kernels;
mod memory;
mod ops;
mod simd;
mod thread_pool;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use foveate_engine::program::{Instruction, Kernel, Program, Tensor, TensorId};
use foveate_engine::{
    Data, Device, DeviceInfo, Error, Input, Output, ParameterBuffer, PlanId, Precision, Result, Segment, Step,
};

pub use isa::Isa;
use kernels::Kernels;
use memory::Buffer;
use ops::{Addresses, Context, Workspace};
use thread_pool::ThreadPoolOwner;

/// The processor, as a device.
pub struct Cpu {
    isa: Isa,
    kernels: Kernels,
    threads: ThreadPoolOwner,
    /// Its workers share them.
    buffers: Arc<[Vec<f32>; 5]>,
    programs: HashMap<PlanId, Arc<Program>>,
    /// The program whose activations the arena holds.
    current: Option<PlanId>,
    arena: Buffer,
    /// Copies, since the backward half reads them too.
    inputs: Vec<Buffer>,
    outputs: Vec<Vec<f32>>,
    output_gradients: Vec<Vec<f32>>,
    workspace: Workspace,
    gradient_norm: f32,
}

impl Cpu {
    /// The processor with its [preferred](Isa::preferred) instruction set. Zero threads means one per core.
    pub fn new(threads: usize) -> Result<Self> {
        Self::with_isa(threads, Isa::preferred()?)
    }

    /// The processor with one of its [available](Isa::available) instruction sets.
    pub fn with_isa(threads: usize, isa: Isa) -> Result<Self> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            isa,
            kernels: Kernels::of(isa).ok_or_else(|| Error::Device(format!("this processor has no {isa}")))?,
            threads: ThreadPoolOwner::new(if threads == 0 { cores() } else { threads })?,
            buffers: Default::default(),
            programs: HashMap::new(),
            current: None,
            arena: Buffer::default(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            output_gradients: Vec::new(),
            workspace: Workspace::default(),
            gradient_norm: 0.0,
        })
    }

    /// The program that ran last, which must be this one.
    fn current(&self, id: PlanId) -> Result<Arc<Program>> {
        let program = self.programs.get(&id).filter(|_| self.current == Some(id));
        program.cloned().ok_or_else(|| Error::Device(format!("{id:?} is not the program that ran last")))
    }

    fn run(&mut self, program: &Program, code: &[Instruction], joined: &[Range<usize>]) -> Result<()> {
        let pointers = |arrays: &mut [Vec<f32>]| arrays.iter_mut().map(|array| array.as_mut_ptr()).collect();
        // Inference writes no buffer.
        let [weights, gradients, ..] = match program.output_gradients.is_empty() {
            true => self.buffers.each_ref().map(|buffer| buffer.as_ptr().cast_mut()),
            false => Arc::make_mut(&mut self.buffers).each_mut().map(|buffer| buffer.as_mut_ptr()),
        };
        let addresses = Addresses {
            arena: self.arena.reserve(program.arena_bytes)?,
            weights,
            gradients,
            inputs: self.inputs.iter_mut().map(|input| input.reserve(0)).collect::<Result<_>>()?,
            outputs: pointers(&mut self.outputs),
            output_gradients: pointers(&mut self.output_gradients),
        };
        let (kernels, workspace) = (&self.kernels, &mut self.workspace);
        self.threads.scope(|thread_pool| {
            ops::run(&Context { program, addresses, kernels, thread_pool }, workspace, code, joined)
        });
        Ok(())
    }
}

impl Device for Cpu {
    fn info(&self) -> DeviceInfo {
        let bf16 = (self.isa == Isa::Avx512Bf16).then_some(Precision::Bf16);
        let int8 = self.kernels.has_byte_product().then_some(Precision::Int8);
        let precisions = [bf16, Some(Precision::F32), int8].into_iter().flatten().collect();
        let (name, threads) = (self.isa.to_string(), self.threads.count());
        DeviceInfo { kind: "cpu", name, threads, precisions, memory: None }
    }

    fn fuses(&self, instruction: &Instruction, _: &[Tensor]) -> bool {
        ops::accepts(instruction)
    }

    fn joins(&self, chain: &[Instruction], tensors: &[Tensor]) -> usize {
        ops::joins(chain, tensors)
    }

    fn folds_gates(&self) -> bool {
        true
    }

    fn worker(&self) -> Option<Box<dyn Device>> {
        let (buffers, workspace) = (self.buffers.clone(), self.workspace.sharing_weights());
        Some(Box::new(Self { buffers, workspace, ..Self::with_isa(1, self.isa).ok()? }))
    }

    fn write(&mut self, buffer: ParameterBuffer, values: Vec<f32>) -> Result<()> {
        let slot = &mut Arc::make_mut(&mut self.buffers)[buffer as usize];
        if !slot.is_empty() && slot.len() != values.len() {
            return Err(Error::Device(format!("{buffer:?} cannot change its length")));
        }
        *slot = values;
        self.workspace.clear_weight_cache();
        Ok(())
    }

    fn read(&mut self, buffer: ParameterBuffer) -> Result<Vec<f32>> {
        Ok(self.buffers[buffer as usize].clone())
    }

    fn load(&mut self, id: PlanId, program: Arc<Program>) -> Result<()> {
        let [weights, gradients, ..] = &*self.buffers;
        let has_bytes =
            |step: &Instruction| matches!(step.kernel, Kernel::Conv(filter) if filter.bytes.is_some());
        // `compile` guarantees the memory layout, but fuses and joins whatever the device that it was given accepts.
        let is_joinable =
            |span: &Range<usize>| ops::joins(&program.forward[span.clone()], &program.tensors) == span.len();
        if program.precision == Precision::Int8
            || !program.forward.iter().chain(&program.backward).all(ops::accepts)
            || !program.joined.iter().all(is_joinable)
            || !self.info().precisions.contains(&program.precision)
            || (!self.kernels.has_byte_product() && program.forward.iter().any(has_bytes))
            || !program.fits(weights.len(), gradients.len())
        {
            return Err(Error::Device("the program was compiled for another device or network".into()));
        }
        self.programs.insert(id, program);
        self.current = None;
        Ok(())
    }

    fn unload(&mut self, id: PlanId) {
        self.programs.remove(&id);
    }

    fn forward(&mut self, id: PlanId, inputs: &[Input]) -> Result<()> {
        self.current = Some(id);
        let program = self.current(id)?;
        self.current = None;
        let expected =
            program.inputs.iter().map(|&input| (program[input].shape.count(), program[input].dtype));
        if !expected.eq(inputs.iter().map(|input| (input.count(), input.dtype()))) {
            return Err(Error::Shape("the inputs are not those that the program was compiled for".into()));
        }
        self.inputs.resize_with(inputs.len(), Buffer::default);
        for (copy, input) in self.inputs.iter_mut().zip(inputs) {
            let bytes: &[u8] = match input.data {
                Data::U8(bytes) => bytes,
                Data::F32(values) => bytemuck::cast_slice(values),
            };
            // SAFETY: the buffer has just made room for these bytes.
            unsafe { copy.reserve(bytes.len())?.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        let resize = |arrays: &mut Vec<Vec<f32>>, tensors: &[TensorId]| {
            arrays.resize(program.outputs.len(), Vec::new());
            for (number, array) in arrays.iter_mut().enumerate() {
                array.resize(tensors.get(number).map_or(0, |&tensor| program[tensor].shape.count()), 0.0);
            }
        };
        resize(&mut self.outputs, &program.outputs);
        resize(&mut self.output_gradients, &program.output_gradients);
        self.run(&program, &program.forward, &program.joined)?;
        self.current = Some(id);
        Ok(())
    }

    fn outputs(&mut self, id: PlanId) -> Result<Vec<Output<'_>>> {
        let program = self.current(id)?;
        let arrays = self.outputs.iter().zip(&mut self.output_gradients);
        let shapes = program.outputs.iter().map(|&tensor| program[tensor].shape);
        Ok(shapes.zip(arrays).map(|(shape, (values, gradient))| Output { shape, values, gradient }).collect())
    }

    fn backward(&mut self, id: PlanId) -> Result<()> {
        let program = self.current(id)?;
        self.run(&program, &program.backward, &[])
    }

    fn update(&mut self, step: &Step, segments: &[Segment], gradient_scale: f32) -> Result<()> {
        let end =
            segments.iter().map(|segment| segment.offset.saturating_add(segment.count)).max().unwrap_or(0);
        if !self.buffers.iter().all(|buffer| buffer.len() >= end)
            || !segments.is_sorted_by(|a, b| a.offset + a.count <= b.offset)
        {
            return Err(Error::Device("the segments do not fit the banks".into()));
        }
        self.workspace.clear_weight_cache();
        let Self { threads, kernels, buffers, gradient_norm, .. } = self;
        threads.scope(|thread_pool| {
            *gradient_norm =
                ops::update(thread_pool, kernels, Arc::make_mut(buffers), step, segments, gradient_scale)
        });
        Ok(())
    }

    fn gradient_norm(&mut self) -> Result<f32> {
        Ok(self.gradient_norm)
    }
}
