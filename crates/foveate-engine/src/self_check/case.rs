//! One test network with its input.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::device::Input;
use crate::graph::{Act, Builder, Conv, Network, Role, Value, Window};
use crate::regions::Region;
use crate::shape::{DType, Shape};

/// A network to test a device with.
#[derive(Debug, Clone)]
pub struct Case {
    /// What it tests.
    pub name: String,
    /// The network. Parameters whose names start with `frozen` are not trained.
    pub network: Network,
    /// The shape of its input.
    pub input: Shape,
    /// The type of its input.
    pub dtype: DType,
    /// The rows of its second input, of regions, if it has one.
    pub regions: Vec<f32>,
}

impl Case {
    /// A case whose outputs `build` makes from the input, with random biases and statistics.
    ///
    /// # Panics
    /// If the network is not valid.
    pub fn new(name: &str, input: Shape, build: impl FnOnce(&mut Builder, Value) -> Vec<Value>) -> Self {
        let mut builder = Builder::new(1);
        let x = builder.input(input.c);
        let outputs = build(&mut builder, x);
        let mut network = builder.finish(&outputs).expect("a case is a valid network");
        let mut random = ChaCha8Rng::seed_from_u64(2);
        for (param, values) in network.graph.params.iter().zip(&mut network.weights) {
            match param.role {
                Role::Offset | Role::Statistic => {
                    values.iter_mut().for_each(|value| *value += random.random_range(-0.4..0.4));
                }
                Role::Kernel => values.iter_mut().for_each(|value| *value *= 2.0),
                Role::Constant => {}
            }
        }
        Self { name: name.into(), network, input, dtype: DType::F32, regions: Vec::new() }
    }

    /// A convolution between two layers with batch norm, so that work is fused into it on both sides.
    pub fn conv(input: Shape, conv: Conv) -> Self {
        let Window { size, stride, pad: [pad, _] } = conv.window;
        let kind = conv.channels.map_or("depth-wise".into(), |channels| format!("to {channels}"));
        let name = format!("{size}x{size} convolution {kind}, stride {stride}, padding {pad}, on {input}");
        Self::new(&name, Shape { c: 4, ..input }, |b, x| {
            let x = unit(b, "before", x, Conv::new(input.c, 1), Act::Relu6);
            vec![unit(b, "tested", x, conv, Act::Leaky(0.1))]
        })
    }

    /// An operation on the result of a trained layer, so that its gradient shows.
    pub(super) fn after_layer(
        name: &str,
        input: Shape,
        build: impl FnOnce(&mut Builder, Value) -> Value,
    ) -> Self {
        Self::new(&format!("{name} on {input}"), Shape { c: 4, ..input }, |b, x| {
            let x = b.conv("before", x, Conv::new(input.c, 1).bias(0.0));
            vec![build(b, x)]
        })
    }

    fn region_input(&self) -> Option<Input<'_>> {
        let shape = Shape::new(self.regions.len() / Region::CHANNELS, 1, 1, Region::CHANNELS);
        (shape.n > 0).then(|| Input::f32(shape, &self.regions))
    }

    /// All its inputs, given the first.
    pub fn inputs<'a>(&'a self, first: Input<'a>) -> Vec<Input<'a>> {
        [first].into_iter().chain(self.region_input()).collect()
    }

    /// The shape and type of each input.
    pub fn signature(&self) -> Vec<(Shape, DType)> {
        let regions = self.region_input().map(|input| (input.shape, input.dtype()));
        [(self.input, self.dtype)].into_iter().chain(regions).collect()
    }

    /// Whether each parameter is trained.
    pub fn trained(&self) -> Vec<bool> {
        let params = self.network.graph.params.iter();
        params.map(|param| param.role.is_learned() && !param.name.starts_with("frozen")).collect()
    }
}

pub(super) fn unit(b: &mut Builder, name: &str, x: Value, conv: Conv, act: Act) -> Value {
    b.scope(name, |b| {
        let x = b.conv("conv", x, conv);
        let x = b.batch_norm("norm", x, 1e-5);
        b.act(x, act)
    })
}
