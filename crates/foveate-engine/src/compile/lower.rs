//! The forward half: each node as unfused instructions.

use super::layout::Layout;
use crate::error::Result;
use crate::graph::{Act, Axes, Graph, Op, Param, ParamId, Reduction};
use crate::program::{
    Epilogue, Filter, Instruction, Kernel, Location, NormStats, ProgramData, Prologue, QuantizationParams,
    Sums, Tensor, TensorId,
};
use crate::regions::Pooling;
use crate::shape::{DType, Precision, Shape};

/// What a node's forward instructions leave for its backward ones.
#[derive(Debug, Clone, Copy)]
pub(super) enum Saved {
    Nothing,
    /// Where each maximum was found.
    Index(TensorId),
    /// A batch norm, and its input as normalised and activated.
    Norm(NormStats, Prologue),
    /// An activation that the batch norm before it has applied.
    Absorbed,
}

pub(super) struct Lowering<'a> {
    pub graph: &'a Graph,
    pub request: &'a Request<'a>,
    pub layout: Layout,
    pub shapes: Vec<Shape>,
    /// Whether each node depends on a trained parameter.
    pub has_gradient: Vec<bool>,
    /// The result of each node so far.
    pub values: Vec<TensorId>,
    pub saved: Vec<Saved>,
    pub program: ProgramData,
    pub code: Vec<Instruction>,
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a Graph, request: &'a Request<'a>, precision: Precision) -> Result<Self> {
        let input_shapes: Vec<_> = request.inputs.iter().map(|input| input.0).collect();
        let shapes = graph.shapes(&input_shapes)?;
        let layout = Layout::of(graph);
        // Parameter `i` is tensor `i`.
        let param = |(param, &offset): (&Param, &usize)| Tensor {
            shape: Shape::vector(param.count()),
            dtype: DType::F32,
            location: Location::Weights(offset),
        };
        let program = ProgramData {
            precision,
            tensors: graph.params.iter().zip(&layout.offsets).map(param).collect(),
            forward: Vec::new(),
            joined: Vec::new(),
            backward: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            output_gradients: Vec::new(),
            arena_bytes: 0,
        };
        let saved = vec![Saved::Nothing; shapes.len()];
        let (has_gradient, values, code) = (Vec::new(), Vec::new(), Vec::new());
        Ok(Self { graph, request, layout, shapes, has_gradient, values, saved, program, code })
    }

    pub fn is_trained(&self, id: ParamId) -> bool {
        self.request.trained.is_some_and(|trained| trained.get(id.0) == Some(&true))
    }

    pub fn tensor(&mut self, shape: Shape, dtype: DType, location: Location) -> TensorId {
        self.program.tensors.push(Tensor { shape, dtype, location });
        TensorId(self.program.tensors.len() - 1)
    }

    pub fn vector(&mut self, count: usize) -> TensorId {
        self.tensor(Shape::vector(count), DType::F32, Location::Arena(0))
    }

    /// Emits an instruction whose epilogue stores a new activation.
    pub fn emit_into(
        &mut self,
        kernel: Kernel,
        inputs: Vec<Prologue>,
        shape: Shape,
        epilogue: Epilogue,
    ) -> TensorId {
        let tensor = self.tensor(shape, self.program.precision.dtype(), Location::Arena(0));
        let epilogue = Some(Epilogue { tensor: Some(tensor), ..epilogue });
        self.code.push(Instruction { kernel, inputs, shape, epilogue });
        tensor
    }

    pub fn emit(&mut self, kernel: Kernel, inputs: &[TensorId], shape: Shape) -> TensorId {
        self.emit_into(kernel, inputs.iter().map(|&input| input.into()).collect(), shape, Epilogue::default())
    }

    /// Emits element-wise work that makes a new activation.
    pub fn map(&mut self, prologue: impl Into<Prologue>, epilogue: Epilogue) -> TensorId {
        let prologue = prologue.into();
        self.emit_into(Kernel::Map, vec![prologue], self.program[prologue.tensor].shape, epilogue)
    }

    /// Emits element-wise work into an epilogue as it is.
    pub fn drain(&mut self, tensor: TensorId, epilogue: Epilogue) {
        let (inputs, shape) = (vec![tensor.into()], self.program[tensor].shape);
        self.code.push(Instruction { kernel: Kernel::Map, inputs, shape, epilogue: Some(epilogue) });
    }

    /// The sum of each channel, over all pixels of all samples.
    pub fn channel_sums(&mut self, tensor: TensorId) -> TensorId {
        let total = self.vector(self.program[tensor].shape.c);
        self.drain(
            tensor,
            Epilogue { sums: Some(Sums { total, product: None, with: None }), ..Epilogue::default() },
        );
        total
    }

    pub fn scaled(&mut self, tensor: TensorId, factor: f32) -> TensorId {
        self.map(tensor, Epilogue { scale: Some(factor), ..Epilogue::default() })
    }

    pub fn forward(&mut self) -> Vec<Instruction> {
        let (graph, uses) = (self.graph, self.graph.use_counts());
        // A batch norm takes over the activation that alone reads it, so that neither result is stored.
        let mut absorbed = vec![Act::Identity; graph.nodes.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            if let (&Op::Act(act), &[x]) = (&node.op, node.inputs.as_slice())
                && matches!(graph.nodes[x.0].op, Op::BatchNorm { .. })
                && uses[x.0] == 1
            {
                absorbed[x.0] = act;
                self.saved[index] = Saved::Absorbed;
            }
        }

        for (index, node) in graph.nodes.iter().enumerate() {
            let operands = match node.op {
                Op::Input | Op::Detach | Op::Quantise { .. } => &[],
                Op::ResizeLike | Op::PoolRegions(_) => &node.inputs[..1],
                Op::Normalise { .. }
                | Op::Conv { .. }
                | Op::BatchNorm { .. }
                | Op::Act(_)
                | Op::Scale(_)
                | Op::Add
                | Op::Mul
                | Op::MaxPool(_)
                | Op::Reduce { .. }
                | Op::Upsample(_)
                | Op::Concat
                | Op::Slice { .. } => &node.inputs[..],
            };
            let has_gradient = operands.iter().any(|input| self.has_gradient[input.0])
                || node.op.params().into_iter().any(|id| self.is_trained(id));
            self.has_gradient.push(has_gradient);
            let value = self.node(index, absorbed[index]);
            self.values.push(value);
        }

        for (number, output) in graph.outputs.iter().enumerate() {
            let tensor = self.tensor(self.shapes[output.0], DType::F32, Location::Output(number));
            self.program.outputs.push(tensor);
            self.drain(self.values[output.0], tensor.into());
        }
        std::mem::take(&mut self.code)
    }

    fn node(&mut self, index: usize, absorbed: Act) -> TensorId {
        let (node, shape) = (&self.graph.nodes[index], self.shapes[index]);
        let inputs: Vec<_> = node.inputs.iter().map(|input| self.values[input.0]).collect();
        let Some(&x) = inputs.first() else { return self.input() };
        match node.op {
            Op::Input | Op::Detach | Op::Quantise { .. } => x,
            Op::Normalise { scale, shift } => {
                let prologue = Prologue { scale: Some(param(scale)), shift: Some(param(shift)), ..x.into() };
                self.map(prologue, Epilogue::default())
            }
            Op::Conv { window, depthwise, weight, bias } => {
                let bytes = match self.graph.nodes[node.inputs[0].0].op {
                    Op::Quantise { scale, zero_point, mean }
                        if self.request.precision == Precision::Int8 && !depthwise =>
                    {
                        Some(QuantizationParams {
                            scale: param(scale),
                            zero_point: param(zero_point),
                            mean: param(mean),
                        })
                    }
                    _ => None,
                };
                let filter = Filter { window, depthwise, weight: param(weight), bytes };
                let y = self.emit(Kernel::Conv(filter), &[x], shape);
                bias.map_or(y, |bias| {
                    self.map(y, Epilogue { bias: Some(param(bias)), ..Epilogue::default() })
                })
            }
            Op::BatchNorm { gamma, beta, mean, variance, epsilon } => {
                let stats = self.norm_stats(x, [gamma, beta, mean, variance], epsilon);
                let prologue = Prologue {
                    scale: Some(stats.scale),
                    shift: Some(stats.shift),
                    act: absorbed,
                    ..x.into()
                };
                self.saved[index] = Saved::Norm(stats, prologue);
                self.map(prologue, Epilogue::default())
            }
            Op::Act(_) if matches!(self.saved[index], Saved::Absorbed) => x,
            Op::Act(act) => self.map(Prologue { act, ..x.into() }, Epilogue::default()),
            Op::Scale(factor) => self.scaled(x, factor),
            Op::Add => self.sum(x, inputs[1]),
            Op::Mul => {
                self.emit(Kernel::Mul(gate_axes(shape, self.program[inputs[1]].shape)), &inputs, shape)
            }
            Op::MaxPool(window) => {
                let index = self.index_tensor(index, DType::U8);
                self.emit(Kernel::MaxPool { window, index }, &[x], shape)
            }
            Op::Reduce { reduction: Reduction::Max, axes } => {
                let index = self.index_tensor(index, DType::F32);
                self.emit(Kernel::Max { axes, index }, &[x], shape)
            }
            Op::Reduce { reduction: Reduction::Mean, axes } => {
                let fraction = shape.count() as f32 / self.program[x].shape.count() as f32;
                // The sums of a single sample are an epilogue's, which can fuse into their producer.
                let sum = match (axes, shape.n) {
                    (Axes::Space, 1) => self.channel_sums(x),
                    _ => self.emit(Kernel::Sum(axes), &[x], shape),
                };
                self.scaled(sum, fraction)
            }
            Op::ResizeLike | Op::Upsample(_) => self.emit(Kernel::Resize, &[x], shape),
            Op::PoolRegions(grid) => {
                let inputs = self.with_regions(x, index);
                let index =
                    (grid.pooling == Pooling::Max).then(|| self.index_tensor(index, DType::F32)).flatten();
                self.emit(Kernel::PoolRegions { grid, index }, &inputs, shape)
            }
            Op::Concat => self.emit(Kernel::Concat, &inputs, shape),
            Op::Slice { start } => self.emit(Kernel::Channels { offset: start as isize }, &[x], shape),
        }
    }

    /// `first`, and the other operands of a node that pools regions. Those are read as the caller gave them, since
    /// 16 bits are too few for a box's coordinates.
    pub fn with_regions(&self, first: TensorId, node: usize) -> Vec<TensorId> {
        let inputs = &self.graph.nodes[node].inputs;
        let number = self.graph.nodes[..inputs[1].0].iter().filter(|node| node.op == Op::Input).count();
        let moves = inputs.get(2).map(|moves| self.values[moves.0]);
        [first, self.program.inputs[number]].into_iter().chain(moves).collect()
    }

    fn input(&mut self) -> TensorId {
        let number = self.program.inputs.len();
        let (shape, dtype) = self.request.inputs[number];
        let given = self.tensor(shape, dtype, Location::Input(number));
        self.program.inputs.push(given);
        self.map(given, Epilogue::default())
    }

    /// Adds two tensors, such that the sum can fuse into the producer of the later one.
    pub fn sum(&mut self, a: TensorId, b: TensorId) -> TensorId {
        let (earlier, later) = if a.0 < b.0 { (a, b) } else { (b, a) };
        let Tensor { shape, dtype, .. } = self.program[later];
        let tensor = self.tensor(shape, dtype, Location::Arena(0));
        self.drain(later, Epilogue { add: Some(earlier), ..tensor.into() });
        tensor
    }

    fn index_tensor(&mut self, node: usize, dtype: DType) -> Option<TensorId> {
        let index =
            self.has_gradient[node].then(|| self.tensor(self.shapes[node], dtype, Location::Arena(0)))?;
        self.saved[node] = Saved::Index(index);
        Some(index)
    }

    fn norm_stats(&mut self, x: TensorId, params: [ParamId; 4], epsilon: f32) -> NormStats {
        let shape = self.program[x].shape;
        let batch = self.is_trained(params[0]).then(|| {
            let [total, squares] = [(); 2].map(|()| self.vector(shape.c));
            let sums = Some(Sums { total, product: Some(squares), with: None });
            self.drain(x, Epilogue { sums, ..Epilogue::default() });
            [total, squares]
        });
        let [gamma, beta, running @ ..] = params.map(param);
        let [mean, inverse_deviation, scale, shift] = [(); 4].map(|()| self.vector(shape.c));
        let count = shape.rows();
        let stats =
            NormStats { batch, count, gamma, beta, running, epsilon, mean, inverse_deviation, scale, shift };
        self.emit_vectors(Kernel::NormStats(stats), shape.c);
        stats
    }

    /// Emits a kernel that names all of its own tensors.
    pub fn emit_vectors(&mut self, kernel: Kernel, channels: usize) {
        self.code.push(Instruction {
            kernel,
            inputs: Vec::new(),
            shape: Shape::vector(channels),
            epilogue: None,
        });
    }
}

pub(super) fn param(id: ParamId) -> TensorId {
    TensorId(id.0)
}

/// The axes along which a gate is repeated to cover `shape`.
pub(super) fn gate_axes(shape: Shape, gate: Shape) -> Option<Axes> {
    (gate != shape).then_some(if gate.c == shape.c { Axes::Space } else { Axes::Channels })
}

/// What to compile a graph for.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    /// The shape and type of each input.
    pub inputs: &'a [(Shape, DType)],
    /// The format of activations.
    pub precision: Precision,
    /// For training, whether each parameter is trained; `None` for inference.
    pub trained: Option<&'a [bool]>,
}
