//! The layers from a map to each region's classes and boxes: Fast R-CNN's, and AOD's recurrence over them.
//!
//! The inputs are the image and the regions; for AOD, what is added to its glimpses; and in training, for AOD
//! each episode's row among the regions and that region itself, and then a dropout mask for each layer and step.

use foveate_engine::{Act, Builder, Conv, Graph, Init, Op, Region, RegionGrid, Value};

use super::RegionHead;
use crate::error::{Error, Result};
use crate::nn::attention::{AttentionStart, mark_stages};
use crate::nn::backbones::Features;
use crate::nn::roi_settings::{Glimpses, Policy};

/// The units of the layer that reads a glimpse's own four numbers.
const GLIMPSE_UNITS: usize = 32;

/// The outputs of a new model.
pub(crate) fn build(b: &mut Builder, features: &Features, head: &RegionHead, classes: usize) -> Vec<Value> {
    mark_stages(b, &features.blocks);
    let [_, fine, coarse] = features.levels();
    let regions = b.input(Region::CHANNELS);
    let map = match head.regions.channels {
        0 => fine,
        channels => {
            let fine = b.conv("head.stride16", fine, Conv::new(channels, 1).bias(0.0));
            let coarse = b.conv("head.stride32", coarse, Conv::new(channels, 1));
            let coarse = b.resize_like(coarse, fine);
            b.add(fine, coarse)
        }
    };
    Wiring::new(b, head, features.strides[1]).outputs([map, regions], classes)
}

/// The outputs of new layers that pool from one given map.
pub(crate) fn build_on_map(
    b: &mut Builder,
    map: Value,
    stride: usize,
    head: &RegionHead,
    classes: usize,
) -> Vec<Value> {
    let regions = b.input(Region::CHANNELS);
    let map = match head.regions.channels {
        0 => map,
        channels => b.conv("head.map", map, Conv::new(channels, 1).bias(0.0)),
    };
    Wiring::new(b, head, stride).outputs([map, regions], classes)
}

/// The input of regions. All that comes before it runs once for an image.
pub(crate) fn find_roi_input(graph: &Graph) -> Result<Value> {
    let mut inputs = graph.nodes.iter().enumerate().filter(|(_, node)| node.op == Op::Input);
    inputs.nth(1).map(|(index, _)| Value(index)).ok_or_else(|| Error::invalid("the network takes no regions"))
}

/// The glimpses that the network takes, in order.
pub(crate) fn glimpse_values(graph: &Graph) -> Vec<Value> {
    let pools = graph.nodes.iter().filter(|node| matches!(node.op, Op::PoolRegions(_)));
    pools.filter_map(|node| node.inputs.get(2).copied()).collect()
}

impl RegionHead {
    /// A model's graph as it trains, on the same parameters: with dropout, and with a row for each episode from
    /// the second step on. A learned policy's means follow the two outputs.
    pub(crate) fn training_graph(&self, graph: &Graph, classes: usize) -> Result<Graph> {
        let foreign =
            || Error::invalid("the network is not the one that its settings describe, so it cannot train");
        let mut pools = graph.nodes.iter().enumerate().filter_map(|(index, node)| match node.op {
            Op::PoolRegions(grid) => Some((index, grid.stride)),
            _ => None,
        });
        let (pool, stride) = pools.next().ok_or_else(foreign)?;
        let (inputs, mut b) = (&graph.nodes[pool].inputs, Builder::continuing(graph, Value(pool)));
        let wiring = Wiring { is_training: true, ..Wiring::new(&mut b, self, stride) };
        let outputs = wiring.outputs([inputs[0], inputs[1]], classes);
        Some(b.into_graph(&outputs)).filter(|new| new.params == graph.params).ok_or_else(foreign)
    }
}

/// What a step hands to the next: fc6, fc7, and the glimpse's own units.
type Memory = [Option<Value>; 3];

struct Wiring<'a> {
    b: &'a mut Builder,
    head: &'a RegionHead,
    grid: RegionGrid,
    is_training: bool,
    /// Once rows are episodes, each one's row among the regions.
    episodes: Option<Value>,
}

impl<'a> Wiring<'a> {
    /// For detection, on a map of this stride.
    fn new(b: &'a mut Builder, head: &'a RegionHead, stride: usize) -> Self {
        Self { b, head, grid: head.regions.grid(stride), is_training: false, episodes: None }
    }

    fn outputs(mut self, [map, regions]: [Value; 2], classes: usize) -> Vec<Value> {
        let pooled = self.b.pool_regions(map, regions, None, self.grid);
        let (state, means) = match self.head.glimpses {
            None => (self.visual(pooled, [None; 2])[1], Vec::new()),
            Some(glimpses) => self.attend(&glimpses, [map, regions], pooled),
        };
        let output = |channels, deviation| Conv::new(channels, 1).bias(0.0).init(Init::Normal(deviation));
        let scores = self.b.shared_conv("head.classes", state, output(classes + 1, 0.01));
        let boxes = self.b.shared_conv("head.boxes", state, output(4 * classes, 0.001));
        let means = means.into_iter().filter(|_| self.is_training);
        [self.b.tag(scores, "classes"), self.b.tag(boxes, "classes")].into_iter().chain(means).collect()
    }

    /// The state that the outputs read, and each step's mean glimpse.
    fn attend(
        &mut self,
        glimpses: &Glimpses,
        [map, regions]: [Value; 2],
        pooled: Value,
    ) -> (Value, Vec<Value>) {
        let (size, offsets) = (glimpses.size(), self.b.input(glimpses.values()));
        let episodes = self.is_training.then(|| [(); 2].map(|()| self.b.input(Region::CHANNELS)));
        let any = self.b.slice(regions, 0, size);
        let zero = self.b.scale(any, 0.0);
        let mut memory = self.step(pooled, zero, [None; 3]);

        // A region's episodes differ only from here on.
        self.episodes = episodes.map(|[rows, _]| rows);
        let regions = episodes.map_or(regions, |[_, regions]| regions);
        memory = memory.map(|value| value.map(|value| self.for_episodes(value)));
        let mut state = self.state(memory);
        let (mut greatest, mut means) = (state, Vec::new());
        for step in 1..glimpses.steps {
            let mut glimpse = self.b.slice(offsets, (step - 1) * size, size);
            if glimpses.policy == Policy::Learned {
                let layer = Conv::new(size, 1).init(Init::Normal(1e-4));
                let mean = self.b.shared_conv(&format!("head.glimpse.{step}"), state, layer);
                means.push(mean);
                // The supervised loss must not reach the policy.
                let mean = self.b.detach(mean);
                glimpse = self.b.add(mean, glimpse);
            }
            let pooled = self.b.pool_regions(map, regions, Some(glimpse), self.grid);
            memory = self.step(pooled, glimpse, memory);
            state = self.state(memory);
            greatest = if glimpses.maximum { self.b.maximum(greatest, state) } else { state };
        }
        (greatest, means)
    }

    fn step(&mut self, pooled: Value, glimpse: Value, [fc6, fc7, own]: Memory) -> Memory {
        let [fc6, fc7] = self.visual(pooled, [fc6, fc7]);
        let is_stacked = self.head.glimpses.is_some_and(|glimpses| glimpses.stacked);
        [is_stacked.then_some(fc6), Some(fc7), Some(self.layer("where", glimpse, GLIMPSE_UNITS, own))]
    }

    fn state(&mut self, [_, visual @ ..]: Memory) -> Value {
        self.b.concat(&visual.into_iter().flatten().collect::<Vec<_>>())
    }

    /// fc6 and fc7.
    fn visual(&mut self, pooled: Value, before: [Option<Value>; 2]) -> [Value; 2] {
        let mut x = pooled;
        [("fc6", before[0]), ("fc7", before[1])].map(|(name, before)| {
            x = self.layer(name, x, self.head.regions.hidden, before);
            x = self.dropout(x);
            x
        })
    }

    /// A linear layer and a ReLU, which is recurrent if it has a result from `before`.
    fn layer(&mut self, name: &str, x: Value, units: usize, before: Option<Value>) -> Value {
        let mut y = self.b.shared_conv(&format!("head.{name}"), x, Conv::new(units, 1).bias(0.0));
        if let Some(before) = before {
            let is_plain = self.head.glimpses.is_some_and(|glimpses| glimpses.start == AttentionStart::Plain);
            let init = if is_plain { Init::Normal(0.01) } else { Init::Zero };
            let carried =
                self.b.shared_conv(&format!("head.{name}_recurrent"), before, Conv::new(units, 1).init(init));
            y = self.b.add(y, carried);
        }
        self.b.act(y, Act::Relu)
    }

    /// A region's episodes share their masks, so that their returns differ by the glimpses alone.
    fn dropout(&mut self, x: Value) -> Value {
        let fraction = self.head.regions.dropout as f32;
        if !self.is_training || fraction == 0.0 {
            return x;
        }
        let mask = self.b.input(self.b.channels(x));
        let mask = self.for_episodes(mask);
        let kept = self.b.mul(x, mask);
        self.b.scale(kept, (1.0 - fraction).recip())
    }

    fn for_episodes(&mut self, x: Value) -> Value {
        self.episodes.map_or(x, |rows| self.b.gather(x, rows))
    }
}
