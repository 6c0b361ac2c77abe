//! Writing a network, layer by layer.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::network::{Graph, Network, Node, Param, Role, Value};
use super::op::{Act, Axes, Op, ParamId, Reduction, Window};
use crate::error::Result;
use crate::regions::{Pooling, RegionGrid};

/// How a kernel's weights start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Init {
    /// Uniform within one over the root of the fan-in.
    FanIn,
    /// Normal around zero, with this deviation.
    Normal(f32),
    /// All zero.
    Zero,
}

/// The settings of a convolution.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Conv {
    /// Output channels, or `None` for a depth-wise convolution.
    pub channels: Option<usize>,
    /// Size, stride and padding.
    pub window: Window,
    /// The value that the bias starts at, or `None` for no bias.
    pub bias: Option<f32>,
    /// How the kernel starts.
    pub init: Init,
}

impl Conv {
    /// A dense convolution with stride 1, half its size of padding, and no bias.
    pub const fn new(channels: usize, size: usize) -> Self {
        Self { channels: Some(channels), ..Self::depthwise(size) }
    }

    /// The same, with one kernel per input channel.
    pub const fn depthwise(size: usize) -> Self {
        Self { channels: None, window: Window::same(size, 1), bias: None, init: Init::FanIn }
    }

    /// With this stride.
    pub const fn stride(mut self, stride: usize) -> Self {
        self.window.stride = stride;
        self
    }

    /// With this padding on every side.
    pub const fn pad(mut self, pad: usize) -> Self {
        self.window.pad = [pad; 2];
        self
    }

    /// With a bias that starts at `start`.
    pub const fn bias(self, start: f32) -> Self {
        Self { bias: Some(start), ..self }
    }

    /// With a kernel that starts this way.
    pub const fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }
}

/// Builds a [`Network`]. Mistakes, such as adding tensors of different widths, are reported by [`finish`].
///
/// A parameter's first values depend only on the seed and its name, so two variants of a model start alike
/// in the layers that they share.
///
/// [`finish`]: Self::finish
#[derive(Debug)]
pub struct Builder {
    network: Network,
    seed: u64,
    prefix: String,
}

impl Builder {
    /// An empty network.
    pub fn new(seed: u64) -> Self {
        Self { network: Network::default(), seed, prefix: String::new() }
    }

    pub(super) fn with_params_of(network: &Network, seed: u64) -> Self {
        let mut builder = Self::new(seed);
        builder.network.graph.params = network.graph.params.clone();
        builder.network.weights = network.weights.clone();
        builder
    }

    /// A builder that has the nodes of `graph` before `cut`, and all its parameters but without their values.
    /// It ends with [`into_graph`](Self::into_graph).
    pub fn continuing(graph: &Graph, cut: Value) -> Self {
        let mut builder = Self::new(0);
        builder.network.graph.nodes = graph.nodes[..cut.0].to_vec();
        builder.network.graph.params = graph.params.clone();
        builder.network.weights = vec![Vec::new(); graph.params.len()];
        builder
    }

    /// The graph as it was written, with every node and parameter in its place.
    pub fn into_graph(self, outputs: &[Value]) -> Graph {
        Graph { outputs: outputs.to_vec(), ..self.network.graph }
    }

    /// The network that computes `outputs`, without whatever they do not depend on.
    pub fn finish(mut self, outputs: &[Value]) -> Result<Network> {
        self.network.graph.outputs = outputs.to_vec();
        let network = self.network.prune()?;
        network.validate()?;
        Ok(network)
    }

    /// Runs `build` with `name` and a dot before the names of its parameters.
    pub fn scope<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.prefix.len();
        self.prefix.extend([name, "."]);
        let built = build(self);
        self.prefix.truncate(outer);
        built
    }

    /// The node behind a value.
    pub fn node(&self, value: Value) -> &Node {
        &self.network.graph.nodes[value.0]
    }

    /// The node behind a value, to change.
    pub fn node_mut(&mut self, value: Value) -> &mut Node {
        &mut self.network.graph.nodes[value.0]
    }

    /// A value's channels.
    pub fn channels(&self, value: Value) -> usize {
        self.node(value).channels
    }

    /// Marks a value, and returns it.
    pub fn tag(&mut self, value: Value, tag: &str) -> Value {
        self.node_mut(value).tags.push(tag.into());
        value
    }

    /// A parameter's name, dimensions and role.
    pub fn param(&self, id: ParamId) -> &Param {
        &self.network.graph.params[id.0]
    }

    /// A parameter's values.
    pub fn weights(&self, id: ParamId) -> &[f32] {
        &self.network.weights[id.0]
    }

    /// A parameter's values, to change.
    pub fn weights_mut(&mut self, id: ParamId) -> &mut [f32] {
        &mut self.network.weights[id.0]
    }

    /// Adds a parameter, named within the current scope.
    pub fn add_param(&mut self, name: &str, dims: Vec<usize>, role: Role, values: Vec<f32>) -> ParamId {
        self.network.graph.params.push(Param { name: format!("{}{name}", self.prefix), dims, role });
        self.network.weights.push(values);
        ParamId(self.network.weights.len() - 1)
    }

    /// Adds any node. Two nodes may share a parameter.
    pub fn push(&mut self, node: Node) -> Value {
        self.network.graph.nodes.push(node);
        Value(self.network.graph.nodes.len() - 1)
    }

    fn apply(&mut self, op: Op, inputs: &[Value], channels: usize) -> Value {
        self.push(Node { op, inputs: inputs.to_vec(), channels, tags: Vec::new() })
    }

    fn apply_same(&mut self, op: Op, inputs: &[Value]) -> Value {
        self.apply(op, inputs, self.channels(inputs[0]))
    }

    fn filled(&mut self, name: &str, channels: usize, role: Role, value: f32) -> ParamId {
        self.add_param(name, vec![channels], role, vec![value; channels])
    }

    fn kernel(&mut self, dims: Vec<usize>, fan_in: usize, init: Init) -> ParamId {
        let mut key = [0u8; 32];
        key[..8].copy_from_slice(&self.seed.to_le_bytes());
        for part in self.prefix.as_bytes().chunks(24) {
            key[8..].iter_mut().zip(part).for_each(|(key, byte)| *key = key.rotate_left(3) ^ byte);
        }
        let mut random = ChaCha8Rng::from_seed(key);
        let bound = (fan_in.max(1) as f32).sqrt().recip();
        let draw = |_| match init {
            Init::FanIn => (random.random::<f32>() * 2.0 - 1.0) * bound,
            Init::Normal(deviation) => deviation * random.sample::<f32, _>(StandardNormal),
            Init::Zero => 0.0,
        };
        let values = (0..dims.iter().product()).map(draw).collect();
        self.add_param("weight", dims, Role::Kernel, values)
    }

    /// The next input of the network.
    pub fn input(&mut self, channels: usize) -> Value {
        self.apply(Op::Input, &[], channels)
    }

    /// `x * scale + shift`, with constants per channel: `NAME.scale` and `NAME.shift`.
    pub fn normalise(&mut self, name: &str, x: Value, scale: &[f32], shift: &[f32]) -> Value {
        let [scale, shift] = [("scale", scale), ("shift", shift)].map(|(part, values)| {
            self.add_param(&format!("{name}.{part}"), vec![values.len()], Role::Constant, values.to_vec())
        });
        self.apply_same(Op::Normalise { scale, shift }, &[x])
    }

    /// A convolution with the parameters `NAME.weight` and `NAME.bias`.
    pub fn conv(&mut self, name: &str, x: Value, conv: Conv) -> Value {
        let (given, k) = (self.channels(x), conv.window.size);
        let channels = conv.channels.unwrap_or(given);
        let (dims, fan_in) = match conv.channels {
            Some(_) => (vec![channels, k, k, given], k * k * given),
            None => (vec![k, k, given], k * k),
        };
        let op = self.scope(name, |b| Op::Conv {
            window: conv.window,
            depthwise: conv.channels.is_none(),
            weight: b.kernel(dims, fan_in, conv.init),
            bias: conv.bias.map(|start| b.filled("bias", channels, Role::Offset, start)),
        });
        self.apply(op, &[x], channels)
    }

    /// Like [`conv`](Self::conv), but on the parameters of that name if they exist, as a recurrent layer needs.
    pub fn shared_conv(&mut self, name: &str, x: Value, conv: Conv) -> Value {
        let find = |part: &str| self.network.graph.find(&format!("{}{name}.{part}", self.prefix));
        let Some(weight) = find("weight") else { return self.conv(name, x, conv) };
        let op =
            Op::Conv { window: conv.window, depthwise: conv.channels.is_none(), weight, bias: find("bias") };
        self.apply(op, &[x], conv.channels.unwrap_or(self.channels(x)))
    }

    /// Batch normalisation with `NAME.weight`, `NAME.bias`, `NAME.running_mean` and `NAME.running_var`.
    pub fn batch_norm(&mut self, name: &str, x: Value, epsilon: f32) -> Value {
        let channels = self.channels(x);
        let op = self.scope(name, |b| Op::BatchNorm {
            gamma: b.filled("weight", channels, Role::Offset, 1.0),
            beta: b.filled("bias", channels, Role::Offset, 0.0),
            mean: b.filled("running_mean", channels, Role::Statistic, 0.0),
            variance: b.filled("running_var", channels, Role::Statistic, 1.0),
            epsilon,
        });
        self.apply_same(op, &[x])
    }

    /// An activation function; the identity adds no node.
    pub fn act(&mut self, x: Value, act: Act) -> Value {
        if act == Act::Identity { x } else { self.apply_same(Op::Act(act), &[x]) }
    }

    /// `x * factor`
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.apply_same(Op::Scale(factor), &[x])
    }

    /// `a + b`
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.apply_same(Op::Add, &[a, b])
    }

    /// `x * gate`; the gate may have one value per channel, per pixel, or per both.
    pub fn mul(&mut self, x: Value, gate: Value) -> Value {
        self.apply_same(Op::Mul, &[x, gate])
    }

    /// The maximum under a sliding window.
    pub fn max_pool(&mut self, x: Value, window: Window) -> Value {
        self.apply_same(Op::MaxPool(window), &[x])
    }

    /// Global pooling.
    pub fn reduce(&mut self, x: Value, reduction: Reduction, axes: Axes) -> Value {
        let channels = if axes == Axes::Channels { 1 } else { self.channels(x) };
        self.apply(Op::Reduce { reduction, axes }, &[x], channels)
    }

    /// `x` at the height and width of `like`, by nearest neighbour.
    pub fn resize_like(&mut self, x: Value, like: Value) -> Value {
        self.apply_same(Op::ResizeLike, &[x, like])
    }

    /// `x` enlarged by a whole factor, by nearest neighbour.
    pub fn upsample(&mut self, x: Value, factor: usize) -> Value {
        self.apply_same(Op::Upsample(factor), &[x])
    }

    /// The channels of `parts`, in order.
    pub fn concat(&mut self, parts: &[Value]) -> Value {
        self.apply(Op::Concat, parts, parts.iter().map(|&part| self.channels(part)).sum())
    }

    /// `count` of the channels of `x`, from `start` on.
    pub fn slice(&mut self, x: Value, start: usize, count: usize) -> Value {
        self.apply(Op::Slice { start }, &[x], count)
    }

    /// The greater of `a` and `b`, value by value.
    pub fn maximum(&mut self, a: Value, b: Value) -> Value {
        let negative = self.scale(a, -1.0);
        let lead = self.add(b, negative);
        let lead = self.act(lead, Act::Relu);
        self.add(a, lead)
    }

    /// `x`, which gets no gradient this way.
    pub fn detach(&mut self, x: Value) -> Value {
        self.apply_same(Op::Detach, &[x])
    }

    /// See [`Op::PoolRegions`].
    pub fn pool_regions(
        &mut self,
        map: Value,
        regions: Value,
        moves: Option<Value>,
        grid: RegionGrid,
    ) -> Value {
        let inputs: Vec<_> = [map, regions].into_iter().chain(moves).collect();
        self.apply(Op::PoolRegions(grid), &inputs, grid.side * grid.side * self.channels(map))
    }

    /// The vectors of `x` that `rows` names, which is an input of [`Region::row`](crate::Region::row)s.
    pub fn gather(&mut self, x: Value, rows: Value) -> Value {
        self.pool_regions(x, rows, None, RegionGrid { side: 1, stride: 1, pooling: Pooling::Align })
    }
}

impl Network {
    /// A copy in which `edit` may replace any node's result.
    ///
    /// `edit` gets each node just after it was copied into the builder, and returns the value that later
    /// nodes read in its place: the same one, to change nothing. What is no longer used is dropped.
    pub fn rewrite(&self, seed: u64, mut edit: impl FnMut(&mut Builder, Value) -> Value) -> Result<Self> {
        self.validate()?;
        let mut builder = Builder::with_params_of(self, seed);
        let mut copies: Vec<Value> = Vec::with_capacity(self.graph.nodes.len());
        for node in &self.graph.nodes {
            let inputs = node.inputs.iter().map(|input| copies[input.0]).collect();
            let copy = builder.push(Node { inputs, ..node.clone() });
            copies.push(edit(&mut builder, copy));
        }
        let outputs: Vec<_> = self.graph.outputs.iter().map(|output| copies[output.0]).collect();
        builder.finish(&outputs)
    }
}
