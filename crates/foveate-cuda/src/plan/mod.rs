//! From a program to launches and their order. Nothing here touches a GPU.

pub mod call;
mod conv;
mod launch;
pub mod order;
mod regions;
pub mod simple;
mod spans;
pub mod update;

use std::collections::HashMap;

use foveate_engine::program::{
    ALIGNMENT, Epilogue, Instruction, Kernel, Location, Program, Prologue, Tensor, TensorId,
};
use foveate_engine::{DType, Error, ParameterBuffer, Result};

use call::Call;
use conv::Convolution;
use spans::TensorSpans;

pub use conv::{Layer, Product, Target};
pub use launch::{Launch, Problem, Work};
pub use spans::{Space, Span};

/// Whether the kernels take an instruction as fusion has left it.
pub fn fuses(instruction: &Instruction, tensors: &[Tensor]) -> bool {
    let epilogue = instruction.epilogue.unwrap_or_default();
    if Convolution::of(instruction, tensors).is_some_and(|conv| conv.uses_cudnn()) {
        let mut operands = instruction.inputs.iter().map(|input| input.tensor).chain(epilogue.tensor);
        return instruction.inputs.iter().all(Prologue::is_plain)
            && epilogue.is_plain()
            && operands.all(|tensor| matches!(tensors[tensor.0].location, Location::Arena(_)));
    }
    match instruction.kernel {
        Kernel::Concat => epilogue.is_plain(),
        Kernel::Sum(_) | Kernel::Max { .. } | Kernel::PoolRegions { .. } | Kernel::PoolRegionsGrad { .. } => {
            epilogue.sums.is_none()
        }
        Kernel::Map
        | Kernel::Conv(_)
        | Kernel::ConvGrad { .. }
        | Kernel::NormStats(_)
        | Kernel::NormGrad(_)
        | Kernel::Mul(_)
        | Kernel::Broadcast { .. }
        | Kernel::MaxPool { .. }
        | Kernel::MaxPoolGrad { .. }
        | Kernel::Resize
        | Kernel::ResizeGrad
        | Kernel::Channels { .. } => true,
    }
}

/// A program as a GPU runs it.
#[derive(Debug)]
pub struct Plan {
    /// The forward and the backward half.
    pub halves: [Vec<Launch>; 2],
    /// Each input's span on the host, in the staging space, and in the arena.
    pub inputs: Vec<[Span; 3]>,
    /// The outputs and their gradients on the host.
    pub outputs: Vec<Span>,
    pub output_gradients: Vec<Span>,
    /// The bytes that it needs of the spaces whose size depends on it.
    pub sizes: HashMap<Space, usize>,
}

struct Planner<'a> {
    tensor_spans: TensorSpans<'a>,
    target: Target,
    sizes: HashMap<Space, usize>,
    launches: Vec<Launch>,
    /// Where cuDNN leaves a weight gradient in the format of activations.
    narrow_gradient: Span,
}

impl Plan {
    pub fn new(program: &Program, target: Target) -> Result<Self> {
        // Kernels count in 32 bits, and divide in 31.
        if let Some(tensor) = program.tensors.iter().find(|tensor| tensor.shape.count() >= 1 << 31) {
            let shape = tensor.shape;
            return Err(Error::Shape(format!(
                "{shape} values are too many for a GPU: lower --batch or --size"
            )));
        }
        let mut planner = Planner::new(program, target);
        let on_host = |planner: &mut Planner, tensors: &[TensorId]| -> Vec<Span> {
            tensors.iter().map(|&tensor| planner.take(Space::HostOutputs, program[tensor].bytes())).collect()
        };
        let outputs = on_host(&mut planner, &program.outputs);
        let output_gradients = on_host(&mut planner, &program.output_gradients);
        let mut inputs = Vec::new();
        for input in &program.inputs {
            let span = planner.tensor_spans.spans[input.0];
            inputs.push([
                planner.take(Space::HostInputs, span.bytes),
                planner.take(Space::Staging, span.bytes),
                span,
            ]);
        }

        planner.half(&program.forward);
        for (output, &to) in program.outputs.iter().zip(&outputs) {
            planner.push(Work::Copy { from: planner.tensor_spans.spans[output.0], to }, "download", false);
        }
        let forward = planner.finish();
        for (gradient, &from) in program.output_gradients.iter().zip(&output_gradients).rev() {
            planner.push(Work::Copy { from, to: planner.tensor_spans.spans[gradient.0] }, "upload", false);
        }
        planner.half(&program.backward);
        let halves = [forward, planner.finish()];
        Ok(Self { halves, inputs, outputs, output_gradients, sizes: planner.sizes })
    }

    pub fn work_items(&self) -> impl Iterator<Item = &Work> {
        self.halves.iter().flatten().map(|launch| &launch.work)
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.work_items().filter_map(|work| if let Work::Kernel(call) = work { Some(call) } else { None })
    }
}

impl<'a> Planner<'a> {
    fn new(program: &'a Program, target: Target) -> Self {
        let tensor_spans =
            TensorSpans { tensors: &program.tensors, spans: Vec::new(), dtype: program.precision.dtype() };
        let sizes = HashMap::from([(Space::Arena, program.arena_bytes)]);
        let narrow_gradient = Span { space: Space::Arena, start: 0, bytes: 0 };
        let mut planner = Self { tensor_spans, target, sizes, launches: Vec::new(), narrow_gradient };
        for tensor in &program.tensors {
            let bytes = tensor.bytes();
            let in_buffer = |buffer, offset: usize| Span {
                space: Space::ParameterBuffer(buffer),
                start: offset * 4,
                bytes,
            };
            let span = match tensor.location {
                Location::Arena(start) => Span { space: Space::Arena, start, bytes },
                Location::Weights(offset) => in_buffer(ParameterBuffer::Weights, offset),
                Location::Gradients(offset) => in_buffer(ParameterBuffer::Gradients, offset),
                Location::Input(_) | Location::Output(_) | Location::OutputGradient(_) => {
                    planner.take(Space::Arena, bytes)
                }
            };
            planner.tensor_spans.spans.push(span);
        }
        let convolutions = program.backward.iter().filter_map(|step| Convolution::of(step, &program.tensors));
        let gradients = convolutions.filter(Convolution::uses_cudnn).filter_map(|conv| conv.weight_gradient);
        let largest = gradients.map(|gradient| program[gradient].bytes()).max().unwrap_or(0);
        planner.narrow_gradient = planner.take(Space::Arena, largest / 2);
        planner
    }

    fn take(&mut self, space: Space, bytes: usize) -> Span {
        let size = self.sizes.entry(space).or_default();
        let span = Span { space, start: *size, bytes };
        *size += bytes.next_multiple_of(ALIGNMENT);
        span
    }

    fn push(&mut self, work: Work, label: &str, background: bool) {
        self.launches.push(Launch::new(work, label.into(), background));
    }

    fn finish(&mut self) -> Vec<Launch> {
        let mut launches = std::mem::take(&mut self.launches);
        order::link(&mut launches);
        launches
    }

    fn half(&mut self, code: &[Instruction]) {
        self.zero_sums(code);
        for instruction in code {
            if let Some(conv) = Convolution::of(instruction, self.tensor_spans.tensors) {
                self.convolution(&conv);
                continue;
            }
            let kernel = format!("{:?}", instruction.kernel);
            let name: String = kernel.chars().take_while(char::is_ascii_alphabetic).collect();
            for call in simple::calls(&self.tensor_spans, instruction) {
                self.push(Work::Kernel(call), &format!("{name} {}", instruction.shape), false);
            }
        }
    }

    /// Blocks add their parts of a sum atomically, so it must start at zero. Such tensors move out of the
    /// program's arena to lie side by side, where one launch clears them all.
    fn zero_sums(&mut self, code: &[Instruction]) {
        let start = self.sizes[&Space::Arena];
        let mut gradients_end = 0;
        for instruction in code {
            let sums = instruction.epilogue.and_then(|epilogue| epilogue.sums);
            let conv =
                Convolution::of(instruction, self.tensor_spans.tensors).filter(|conv| !conv.uses_cudnn());
            let tensors = [
                sums.map(|sums| sums.total),
                sums.and_then(|sums| sums.product),
                conv.and_then(|conv| conv.weight_gradient),
            ];
            for tensor in tensors.into_iter().flatten() {
                let span = self.tensor_spans.spans[tensor.0];
                if span.space == Space::Arena {
                    self.tensor_spans.spans[tensor.0] = self.take(Space::Arena, span.bytes);
                } else {
                    gradients_end = gradients_end.max(span.end());
                }
            }
        }
        let sums = Span { space: Space::Arena, start, bytes: self.sizes[&Space::Arena] - start };
        let gradients = Span {
            space: Space::ParameterBuffer(ParameterBuffer::Gradients),
            start: 0,
            bytes: gradients_end,
        };
        for span in [sums, gradients].into_iter().filter(|span| span.bytes > 0) {
            self.push(Work::Zero(span), "zero", false);
        }
    }

    fn convolution(&mut self, conv: &Convolution) {
        let Layer { input, output, window } = conv.layer;
        let sizes = format!("{0}x{0}/{1} {input} to {2}", window.size, window.stride, output.c);
        if conv.filter.depthwise {
            let name = if conv.backward { "DepthwiseGradients" } else { "Depthwise" };
            let call = conv.depthwise(&self.tensor_spans, &self.target);
            return self.push(Work::Kernel(call), &format!("{name} {sizes}"), false);
        }
        for product in conv.products() {
            if conv.uses_cudnn() {
                self.cudnn(conv, product, &format!("cuDNN{product:?} {sizes}"));
            } else {
                let call = conv.dense(product, &self.tensor_spans, &self.target);
                self.push(
                    Work::Kernel(call),
                    &format!("{product:?} {sizes}"),
                    product == Product::WeightGradient,
                );
            }
        }
    }

    fn cudnn(&mut self, conv: &Convolution, product: Product, label: &str) {
        let (tensor_spans, dtype) = (&self.tensor_spans, self.tensor_spans.dtype);
        let span = |tensor| tensor_spans.span(tensor).expect("a product has its operands");
        let given = |input: usize| span(conv.inputs[input].map(|prologue| prologue.tensor));
        let made = || span(conv.epilogue.and_then(|epilogue: Epilogue| epilogue.tensor));
        let (problem, weight) =
            (Problem { product, layer: conv.layer, dtype }, tensor_spans.rounded(conv.filter.weight));
        match product {
            Product::Forward => self.push(Work::Cudnn(problem, [given(0), weight, made()]), label, false),
            Product::InputGradient => {
                self.push(Work::Cudnn(problem, [made(), weight, given(0)]), label, false)
            }
            Product::WeightGradient => {
                // cuDNN's fast engines give the gradient in the format of their operands.
                let wide = span(conv.weight_gradient);
                let narrow =
                    (dtype != DType::F32).then_some(Span { bytes: weight.bytes, ..self.narrow_gradient });
                self.push(Work::Cudnn(problem, [given(1), narrow.unwrap_or(wide), given(0)]), label, true);
                if let Some(narrow) = narrow {
                    self.push(
                        Work::Kernel(simple::convert((narrow, dtype), (wide, DType::F32))),
                        "widen",
                        true,
                    );
                }
            }
        }
    }
}
