//! Adding, removing and checking a model's refinement head.

use foveate_engine::{Builder, Graph, Network, Shape, Value};

use super::Model;
use crate::error::{Error, Result};
use crate::nn::attention::AttentionStart;
use crate::nn::heads::Head;
use crate::nn::heads::roi::refinement::RefinementHead;
use crate::nn::heads::roi::{RegionHead, network};
use crate::nn::roi_settings::{GlimpseChanges, RegionChanges};
use crate::nn::spec::Arch;

/// The scores at which a new refinement head finds a box uncertain.
const UNCERTAIN: [f32; 2] = [0.02, 0.8];

impl Model {
    /// The same anchor-free detector with an untrained refinement head, in place of any that it has. With the identity
    /// start, which [`RefinementHead::default_head`] has, that changes no detection.
    pub fn with_refinement_head(self, head: RegionHead, seed: u64) -> Result<Self> {
        let model = self.without_refinement_head();
        model.validate()?;
        head.validate()?;
        let ((map, stride), mut b) = (find_pooled_feature_map(&model)?, Builder::new(seed));
        let map = b.input(model.network.graph.nodes[map.0].channels);
        let outputs = network::build_on_map(&mut b, map, stride, &head, model.classes.len());
        if head.glimpses.is_none_or(|glimpses| glimpses.start == AttentionStart::Identity) {
            for &output in &outputs {
                b.node(output).op.params().into_iter().for_each(|id| b.weights_mut(id).fill(0.0));
            }
        }
        let (network, first_thresholds) = (b.finish(&outputs)?, model.thresholds.clone());
        let refinement_head = Some(RefinementHead { network, head, uncertain: UNCERTAIN, first_thresholds });
        Ok(Self { refinement_head, ..model })
    }

    /// The detector alone, as it was before it got a refinement head.
    pub fn without_refinement_head(mut self) -> Self {
        if let Some(refinement) = self.refinement_head.take() {
            self.thresholds = refinement.first_thresholds;
        }
        self
    }

    /// With a refinement head that has these changes. One that it has stays, unless they change its settings.
    pub(crate) fn refined(
        self,
        regions: &RegionChanges,
        glimpses: &GlimpseChanges,
        seed: u64,
    ) -> Result<Self> {
        let own = self.refinement_head.as_ref().map(|refinement| refinement.head);
        let head = own.unwrap_or_else(RefinementHead::default_head).changed(Arch::Aod, regions, glimpses)?;
        if own == Some(head) { Ok(self) } else { self.with_refinement_head(head, seed) }
    }

    /// Whether [`Detector::trace`](crate::Detector::trace) works: it classifies regions, or has a refinement head.
    pub fn has_traces(&self) -> bool {
        self.arch().has_regions() || self.refinement_head.is_some()
    }

    /// The names of what training watches beside the loss. See [`Head::metric_names`].
    pub fn metric_names(&self) -> Vec<String> {
        self.refinement_head
            .as_ref()
            .map_or_else(|| self.head.metric_names(), |refinement| refinement.head.metric_names())
    }

    /// The detector's network, with the map that a refinement head pools from as its last output.
    pub(crate) fn network_with_feature_map(&self) -> Result<Network> {
        let mut network = self.network.clone();
        network.graph.outputs.push(find_pooled_feature_map(self)?.0);
        Ok(network)
    }

    /// The detector's network, and then a refinement head's.
    pub(crate) fn networks(&self) -> impl Iterator<Item = &Network> {
        [&self.network].into_iter().chain(self.refinement_head.as_ref().map(|refinement| &refinement.network))
    }

    /// The network that training changes. Under a refinement head the detector is frozen.
    pub(crate) fn trainable_network(&self) -> &Network {
        self.refinement_head.as_ref().map_or(&self.network, |refinement| &refinement.network)
    }

    /// See [`learned`](Self::learned).
    pub(crate) fn trainable_network_mut(&mut self) -> &mut Network {
        self.refinement_head.as_mut().map_or(&mut self.network, |refinement| &mut refinement.network)
    }
}

impl RefinementHead {
    /// The shapes of its inputs for this many boxes of one of `model`'s images.
    fn input_shapes(&self, model: &Model, boxes: usize) -> Result<Vec<Shape>> {
        let graph = &model.network.graph;
        let map = graph.shapes(&[model.preprocess.shape(1)])?[find_pooled_feature_map(model)?.0.0];
        Ok([vec![map], self.head.input_shapes(boxes)].concat())
    }

    /// The operations for as many boxes as it ever takes from an image.
    pub(crate) fn flops(&self, model: &Model) -> Result<f64> {
        Ok(self.network.graph.flops(&self.input_shapes(model, self.head.regions.proposals)?)?)
    }

    /// Checks that it fits `model`, which is otherwise sound.
    pub(crate) fn validate(&self, model: &Model) -> Result<()> {
        let (graph, classes, [min, max]) = (&self.network.graph, model.classes.len(), self.uncertain);
        self.network.validate()?;
        Head::Region(self.head).validate(graph, classes)?;
        let shapes = graph.shapes(&self.input_shapes(model, 2)?)?;
        let is_row = |value: &Value| shapes[value.0] == Shape::new(2, 1, 1, shapes[value.0].c);
        let is_range = 0.0 < min && min <= max && max < 1.0;
        if is_range && graph.outputs.iter().all(is_row) {
            Ok(())
        } else {
            Err(Error::invalid("the second look does not fit its detector"))
        }
    }
}

/// The map that a refinement head pools from, and its stride: the last one that both branches of the finest level read.
fn find_pooled_feature_map(model: &Model) -> Result<(Value, usize)> {
    let Head::AnchorFree(head) = &model.head else {
        return Err(Error::invalid(format!(
            "--refine is for the anchor-free detector, not {}",
            model.arch()
        )));
    };
    let graph = &model.network.graph;
    let [scores, sides] = [0, 1].map(|output| ancestors(graph, graph.outputs[output]));
    let shared = (0..graph.nodes.len()).rfind(|&node| scores[node] && sides[node]);
    let shared = shared.ok_or_else(|| Error::invalid("the detector's scores and boxes share no map"))?;
    Ok((Value(shared), head.strides[0] as usize))
}

/// For each node, whether `value` depends on it.
fn ancestors(graph: &Graph, value: Value) -> Vec<bool> {
    let mut is_needed = vec![false; graph.nodes.len()];
    is_needed[value.0] = true;
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if is_needed[index] {
            node.inputs.iter().for_each(|input| is_needed[input.0] = true);
        }
    }
    is_needed
}
