//! The backward half: reverse-mode differentiation, with one rule per operation.

use super::lower::{Lowering, Saved, gate_axes, param};
use crate::graph::{Act, Op, ParamId, Reduction, Value};
use crate::program::{
    Blend, Epilogue, Filter, Instruction, Kernel, Location, NormGrad, Prologue, Sums, TensorId,
};
use crate::shape::DType;

/// The gradients gathered so far.
struct Gradients {
    nodes: Vec<Option<TensorId>>,
    params: Vec<Option<TensorId>>,
}

impl Lowering<'_> {
    pub(super) fn backward(&mut self) -> Vec<Instruction> {
        let graph = self.graph;
        let mut gradients =
            Gradients { nodes: vec![None; graph.nodes.len()], params: vec![None; graph.params.len()] };
        for (number, &output) in graph.outputs.iter().enumerate() {
            let given = self.tensor(self.shapes[output.0], DType::F32, Location::OutputGradient(number));
            self.program.output_gradients.push(given);
            self.add_gradient(&mut gradients, output, |this| this.map(given, Epilogue::default()));
        }
        for index in (0..graph.nodes.len()).rev() {
            if let Some(dy) = gradients.nodes[index] {
                self.differentiate(index, dy, &mut gradients);
            }
        }
        for (gradient, &offset) in gradients.params.iter().zip(&self.layout.offsets) {
            if let Some(gradient) = gradient {
                self.program.tensors[gradient.0].location = Location::Gradients(offset);
            }
        }
        std::mem::take(&mut self.code)
    }

    /// Adds to a value's gradient, unless no trained parameter lies behind it.
    fn add_gradient(
        &mut self,
        gradients: &mut Gradients,
        to: Value,
        make: impl FnOnce(&mut Self) -> TensorId,
    ) {
        if self.has_gradient[to.0] {
            let part = make(self);
            self.accumulate(&mut gradients.nodes[to.0], part);
        }
    }

    fn accumulate(&mut self, slot: &mut Option<TensorId>, part: TensorId) {
        *slot = Some(slot.map_or(part, |known| self.sum(known, part)));
    }

    fn add_param_gradient(&mut self, gradients: &mut Gradients, to: ParamId, part: TensorId) {
        if self.is_trained(to) {
            self.accumulate(&mut gradients.params[to.0], part);
        }
    }

    fn differentiate(&mut self, index: usize, dy: TensorId, gradients: &mut Gradients) {
        let (node, saved) = (&self.graph.nodes[index], self.saved[index]);
        let Some(&input) = node.inputs.first() else { return };
        let (x, shape) = (self.values[input.0], self.shapes[input.0]);
        let simple = |kernel| move |this: &mut Self| this.emit(kernel, &[dy], shape);
        match (&node.op, saved) {
            (_, Saved::Absorbed) => self.add_gradient(gradients, input, |_| dy),
            (&Op::Normalise { scale, .. }, _) => self.add_gradient(gradients, input, |this| {
                this.map(Prologue { scale: Some(param(scale)), ..dy.into() }, Epilogue::default())
            }),
            (&Op::Conv { window, depthwise, weight, bias }, _) => {
                if let Some(bias) = bias.filter(|&bias| self.is_trained(bias)) {
                    let total = self.channel_sums(dy);
                    self.add_param_gradient(gradients, bias, total);
                }
                self.conv(
                    Filter { window, depthwise, weight: param(weight), bytes: None },
                    input,
                    dy,
                    gradients,
                );
            }
            (&Op::BatchNorm { gamma, beta, .. }, Saved::Norm(stats, normalised)) => {
                let masked = normalised.act != Act::Identity;
                let g = if masked {
                    self.map(dy, Epilogue { mask: Some(normalised), ..Epilogue::default() })
                } else {
                    dy
                };
                let mut dx = Prologue { scale: Some(stats.scale), ..g.into() };
                if self.is_trained(gamma) || self.is_trained(beta) {
                    let [total, product, gamma_gradient, beta_gradient, blend, shift] =
                        [(); 6].map(|()| self.vector(shape.c));
                    let sums = Some(Sums { total, product: Some(product), with: Some(x) });
                    self.drain(g, Epilogue { sums, ..Epilogue::default() });
                    let sums = [total, product];
                    let norm = NormGrad { stats, sums, gamma_gradient, beta_gradient, blend, shift };
                    self.emit_vectors(Kernel::NormGrad(norm), shape.c);
                    self.add_param_gradient(gradients, gamma, gamma_gradient);
                    self.add_param_gradient(gradients, beta, beta_gradient);
                    if stats.batch.is_some() {
                        dx = Prologue {
                            blend: Some(Blend { tensor: x, scale: blend }),
                            shift: Some(shift),
                            ..dx
                        };
                    }
                }
                self.add_gradient(gradients, input, |this| this.map(dx, Epilogue::default()));
            }
            (&Op::Act(act), _) => self.add_gradient(gradients, input, |this| {
                this.map(dy, Epilogue { mask: Some(Prologue { act, ..x.into() }), ..Epilogue::default() })
            }),
            (&Op::Scale(factor), _) => self.add_gradient(gradients, input, |this| this.scaled(dy, factor)),
            (Op::Add, _) => node.inputs.iter().for_each(|&input| self.add_gradient(gradients, input, |_| dy)),
            (Op::Mul, _) => {
                let gate = self.values[node.inputs[1].0];
                let gate_shape = self.program[gate].shape;
                let axes = gate_axes(shape, gate_shape);
                self.add_gradient(gradients, node.inputs[1], |this| {
                    this.emit(axes.map_or(Kernel::Mul(None), Kernel::Sum), &[dy, x], gate_shape)
                });
                self.add_gradient(gradients, input, |this| this.emit(Kernel::Mul(axes), &[dy, gate], shape));
            }
            (&Op::MaxPool(window), Saved::Index(index)) => {
                self.add_gradient(gradients, input, simple(Kernel::MaxPoolGrad { window, index }));
            }
            (&Op::Reduce { reduction: Reduction::Max, axes }, Saved::Index(index)) => {
                self.add_gradient(gradients, input, simple(Kernel::Broadcast { axes, index: Some(index) }));
            }
            (&Op::Reduce { reduction: Reduction::Mean, axes }, _) => {
                self.add_gradient(gradients, input, |this| {
                    let broadcast = this.emit(Kernel::Broadcast { axes, index: None }, &[dy], shape);
                    this.scaled(broadcast, axes.collapse(shape).count() as f32 / shape.count() as f32)
                })
            }
            (Op::ResizeLike | Op::Upsample(_), _) => {
                self.add_gradient(gradients, input, simple(Kernel::ResizeGrad))
            }
            (Op::Concat, _) => {
                let mut offset = 0;
                for &part in &node.inputs {
                    let shape = self.shapes[part.0];
                    self.add_gradient(gradients, part, |this| {
                        this.emit(Kernel::Channels { offset }, &[dy], shape)
                    });
                    offset += shape.c as isize;
                }
            }
            (&Op::Slice { start }, _) => {
                self.add_gradient(gradients, input, simple(Kernel::Channels { offset: -(start as isize) }));
            }
            (&Op::PoolRegions(grid), saved) => self.add_gradient(gradients, input, |this| {
                let inputs = this.with_regions(dy, index);
                let index = if let Saved::Index(index) = saved { Some(index) } else { None };
                this.emit(Kernel::PoolRegionsGrad { grid, index }, &inputs, shape)
            }),
            (Op::Input | Op::Detach | Op::Quantise { .. }, _) => unreachable!("these pass no gradient"),
            (Op::BatchNorm { .. } | Op::MaxPool(_) | Op::Reduce { .. }, _) => {
                unreachable!("lowering saves what each node with a gradient needs")
            }
        }
    }

    fn conv(&mut self, filter: Filter, input: Value, dy: TensorId, gradients: &mut Gradients) {
        let (weight, shape) = (ParamId(filter.weight.0), self.shapes[input.0]);
        let weight_gradient =
            self.is_trained(weight).then(|| self.vector(self.graph.params[weight.0].count()));
        let kernel = Kernel::ConvGrad { filter, weight_gradient };
        let mut inputs = vec![dy.into()];
        inputs.extend(weight_gradient.map(|_| Prologue::from(self.values[input.0])));
        if self.has_gradient[input.0] {
            self.add_gradient(gradients, input, |this| {
                this.emit_into(kernel, inputs, shape, Epilogue::default())
            });
        } else if weight_gradient.is_some() {
            self.code.push(Instruction { kernel, inputs, shape, epilogue: None });
        }
        if let Some(part) = weight_gradient {
            self.add_param_gradient(gradients, weight, part);
        }
    }
}
