//! Validation, shape inference and cost. Back ends rely on these checks for memory safety.

use std::collections::HashSet;

use super::network::{Graph, Node, Role};
use super::op::{Act, Axes, Op, ParamId, Window};
use crate::error::{Error, Result};
use crate::regions::Region;
use crate::shape::Shape;

const MAX_CHANNELS: usize = 1 << 20;
/// A pooling window's cells are numbered in a byte.
const MAX_WINDOW: usize = 15;
/// Back ends index a tensor with 32-bit integers.
const MAX_TENSOR: usize = i32::MAX as usize;

impl Graph {
    /// Checks all that does not depend on the input's size.
    pub fn validate(&self) -> Result<()> {
        self.check_references()?;
        let mut names = HashSet::new();
        if let Some(param) = self.params.iter().find(|param| !names.insert(&param.name)) {
            return invalid(format!("two parameters are named {:?}", param.name));
        }
        match self.nodes.iter().position(|node| !self.is_valid_node(node)) {
            Some(index) => {
                let node = &self.nodes[index];
                let given: Vec<_> = node.inputs.iter().map(|input| self.nodes[input.0].channels).collect();
                invalid(format!(
                    "node {index} ({:?}) cannot make {} channels from inputs of {given:?}",
                    node.op, node.channels
                ))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_weights(&self, weights: &[Vec<f32>]) -> Result<()> {
        if weights.len() != self.params.len() {
            return invalid(format!("{} arrays for {} parameters", weights.len(), self.params.len()));
        }
        match self.params.iter().zip(weights).find(|(param, values)| param.count() != values.len()) {
            Some((param, values)) => {
                invalid(format!("{:?} has {} values, not {:?}", param.name, values.len(), param.dims))
            }
            None => Ok(()),
        }
    }

    pub(super) fn check_references(&self) -> Result<()> {
        for (index, node) in self.nodes.iter().enumerate() {
            if node.inputs.iter().any(|input| input.0 >= index) {
                return invalid(format!("node {index} reads a node that does not precede it"));
            }
            if node.op.params().iter().any(|id| id.0 >= self.params.len()) {
                return invalid(format!("node {index} reads a parameter that does not exist"));
            }
        }
        if self.outputs.is_empty() || self.outputs.iter().any(|output| output.0 >= self.nodes.len()) {
            return invalid("an output is missing".into());
        }
        Ok(())
    }

    fn is_valid_node(&self, node: &Node) -> bool {
        let c = node.channels;
        let given: Vec<_> = node.inputs.iter().map(|input| self.nodes[input.0].channels).collect();
        let is = |id: ParamId, dims: &[usize], role| {
            self.params[id.0].dims == dims && self.params[id.0].role == role
        };
        let fits = |window: Window| {
            (1..=MAX_WINDOW).contains(&window.size)
                && (1..=MAX_WINDOW).contains(&window.stride)
                && window.pad.iter().all(|&pad| pad < window.size)
        };
        let is_valid = match (&node.op, given.as_slice()) {
            (Op::Input, []) => true,
            (&Op::Normalise { scale, shift }, &[x]) => {
                x == c && is(scale, &[c], Role::Constant) && is(shift, &[c], Role::Constant)
            }
            (&Op::Quantise { scale, zero_point, mean }, &[x]) => {
                x == c && [scale, zero_point, mean].iter().all(|&id| is(id, &[c], Role::Constant))
            }
            (&Op::Conv { window, depthwise, weight, bias }, &[x]) => {
                let k = window.size;
                let kernel = match depthwise {
                    true => x == c && is(weight, &[k, k, c], Role::Kernel),
                    false => is(weight, &[c, k, k, x], Role::Kernel),
                };
                fits(window) && kernel && bias.is_none_or(|bias| is(bias, &[c], Role::Offset))
            }
            (&Op::BatchNorm { gamma, beta, mean, variance, epsilon }, &[x]) => {
                x == c
                    && epsilon > 0.0
                    && [gamma, beta].iter().all(|&id| is(id, &[c], Role::Offset))
                    && [mean, variance].iter().all(|&id| is(id, &[c], Role::Statistic))
            }
            (&Op::Act(Act::Leaky(slope)), &[x]) => x == c && (0.0..=1.0).contains(&slope),
            (Op::Act(_) | Op::Scale(_) | Op::Detach | Op::Reduce { axes: Axes::Space, .. }, &[x]) => x == c,
            (Op::Reduce { axes: Axes::Channels, .. }, [_]) => c == 1,
            (Op::Add, &[a, b]) => a == c && b == c,
            (Op::Mul, &[a, b]) => a == c && (b == c || b == 1),
            (&Op::MaxPool(window), &[x]) => x == c && fits(window),
            (Op::ResizeLike, &[x, _]) => x == c,
            (Op::Upsample(factor), &[x]) => x == c && (1..=MAX_WINDOW).contains(factor),
            (Op::Concat, parts) => parts.iter().sum::<usize>() == c,
            (&Op::Slice { start }, &[x]) => start.saturating_add(c) <= x,
            (Op::PoolRegions(grid), &[x, Region::CHANNELS] | &[x, Region::CHANNELS, 2 | 4]) => {
                self.nodes[node.inputs[1].0].op == Op::Input
                    && (1..=MAX_WINDOW).contains(&grid.side)
                    && (1..=1024).contains(&grid.stride)
                    && c == grid.side * grid.side * x
            }
            _ => false,
        };
        is_valid && (1..=MAX_CHANNELS).contains(&c)
    }

    /// The shape of every node's result, for inputs of these shapes.
    pub fn shapes(&self, inputs: &[Shape]) -> Result<Vec<Shape>> {
        self.validate()?;
        let expected = self.nodes.iter().filter(|node| node.op == Op::Input).count();
        if expected != inputs.len() {
            return Err(Error::Shape(format!("the network takes {expected} inputs, not {}", inputs.len())));
        }
        let mut inputs = inputs.iter();
        let mut shapes: Vec<Shape> = Vec::with_capacity(self.nodes.len());
        for (index, node) in self.nodes.iter().enumerate() {
            let given: Vec<Shape> = match node.op {
                Op::Input => inputs.next().into_iter().copied().collect(),
                _ => node.inputs.iter().map(|input| shapes[input.0]).collect(),
            };
            let Some(shape) = result_shape(node, &given) else {
                let given: Vec<_> = given.iter().map(Shape::to_string).collect();
                return Err(Error::Shape(format!(
                    "the input's size does not suit the network: node {index} ({:?}) gets {}",
                    node.op,
                    given.join(" and ")
                )));
            };
            let count = shape.dims().into_iter().try_fold(1, usize::checked_mul);
            if !count.is_some_and(|count| (1..=MAX_TENSOR).contains(&count)) {
                return Err(Error::Shape(format!(
                    "a tensor of {shape} is empty or has over {MAX_TENSOR} values: lower --batch or --size"
                )));
            }
            shapes.push(shape);
        }
        Ok(shapes)
    }

    /// The operations of the convolutions in one forward pass; a multiply-add counts as two.
    pub fn flops(&self, inputs: &[Shape]) -> Result<f64> {
        let shapes = self.shapes(inputs)?;
        let cost = |(node, shape): (&Node, Shape)| match node.op {
            Op::Conv { weight, .. } => 2.0 * shape.rows() as f64 * self.params[weight.0].count() as f64,
            Op::Input
            | Op::Normalise { .. }
            | Op::BatchNorm { .. }
            | Op::Act(_)
            | Op::Scale(_)
            | Op::Add
            | Op::Mul
            | Op::MaxPool(_)
            | Op::Reduce { .. }
            | Op::ResizeLike
            | Op::Upsample(_)
            | Op::Concat
            | Op::Slice { .. }
            | Op::PoolRegions(_)
            | Op::Detach
            | Op::Quantise { .. } => 0.0,
        };
        Ok(self.nodes.iter().zip(shapes).map(cost).sum())
    }
}

fn result_shape(node: &Node, given: &[Shape]) -> Option<Shape> {
    let (x, c) = (given[0], node.channels);
    match node.op {
        Op::Input => (x.c == c).then_some(x),
        Op::Conv { window, .. } | Op::MaxPool(window) => {
            Some(Shape::new(x.n, window.output(x.h)?, window.output(x.w)?, c))
        }
        Op::Normalise { .. } | Op::BatchNorm { .. } | Op::Act(_) | Op::Scale(_) | Op::Slice { .. } => {
            Some(Shape { c, ..x })
        }
        Op::Detach | Op::Quantise { .. } => Some(x),
        Op::PoolRegions(grid) => {
            let rows = Shape::new(given[1].n, 1, 1, c);
            // Pixels and coordinates are counted in `f32`.
            let is_exact = (x.h * x.w).max(x.h.max(x.w) * grid.stride).max(x.n) < 1 << 24;
            (is_exact && given[1..].iter().all(|&part| Shape { c, ..part } == rows)).then_some(rows)
        }
        Op::Add => (given[1] == x).then_some(x),
        Op::Mul => [x, Axes::Space.collapse(x), Axes::Channels.collapse(x)].contains(&given[1]).then_some(x),
        Op::Reduce { axes, .. } => Some(axes.collapse(x)),
        Op::ResizeLike => Some(Shape { h: given[1].h, w: given[1].w, ..x }),
        Op::Upsample(factor) => Some(Shape { h: x.h * factor, w: x.w * factor, ..x }),
        Op::Concat => {
            let joined = Shape { c, ..x };
            given.iter().all(|&part| Shape { c, ..part } == joined).then_some(joined)
        }
    }
}

impl Axes {
    /// What is left of `shape` after a reduction over these axes.
    pub fn collapse(self, shape: Shape) -> Shape {
        match self {
            Self::Space => Shape { h: 1, w: 1, ..shape },
            Self::Channels => Shape { c: 1, ..shape },
        }
    }
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::Graph(message))
}
