//! The attention units of Li et al. 2020, and their nearest rival, CBAM (Woo et al. 2018).
//!
//! A detector only marks the places where units may go, so they can be added to a stored model too.
//! The paper's two-way softmax is written as the sigmoid of one value, which is the same function.

use foveate_engine::{Act, Axes, Builder, Conv, Init, Node, Reduction, Value};
use serde::{Deserialize, Serialize};

use super::backbones::Block;
use crate::named_enum::named_enum;

/// The least width of a unit's hidden layer.
const MIN_HIDDEN: usize = 4;

/// Tags a unit's result: the product of its input, which is the first operand, and its gate.
pub(crate) const UNIT_TAG: &str = "attention:unit";
/// Tags a spatial gate, whose one channel runs from 0 to 1.
pub(crate) const MAP_TAG: &str = "attention:map";
/// Tags the weight, from 0 to 1, that an ACA gives its maximum branch.
pub(crate) const BALANCE_TAG: &str = "attention:balance";

named_enum! {
    /// Which units a detector has.
    Attention {
        /// No units.
        None = "none",
        /// Squeeze and excitation on each channel's maximum.
        SeMax = "se-max",
        /// Squeeze and excitation on each channel's mean.
        SeAvg = "se-avg",
        /// Both, weighted a half each.
        SeBoth = "se-both",
        /// Adaptive channel-wise attention: both, weighted anew for each image.
        Aca = "aca",
        /// ACA, and adaptive spatial attention.
        AcaAsa = "aca-asa",
        /// The convolutional block attention module.
        Cbam = "cbam",
    }
}

named_enum! {
    /// How new units start.
    AttentionStart {
        /// The gate is doubled and its last layer is zero, so that a new unit changes nothing.
        Identity = "identity",
        /// As in the paper: a random gate, which about halves its input.
        Plain = "plain",
    }
}

impl AttentionStart {
    /// What a gate's sigmoid is multiplied by.
    pub(crate) fn gain(self) -> f32 {
        if self == Self::Identity { 2.0 } else { 1.0 }
    }
}

/// The settings of a detector's attention units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AttentionSpec {
    /// Which units.
    pub kind: Attention,
    /// The channels to each hidden value of squeeze and excitation.
    pub r: usize,
    /// The same, for the domain attention that weighs ACA's branches.
    pub s: usize,
    /// The same, for ASA.
    pub t: usize,
    /// How they start.
    pub start: AttentionStart,
}

impl Default for AttentionSpec {
    fn default() -> Self {
        Attention::None.into()
    }
}

impl From<Attention> for AttentionSpec {
    fn from(kind: Attention) -> Self {
        Self { kind, r: 16, s: 16, t: 32, start: AttentionStart::Identity }
    }
}

/// A place where a unit may go.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Site {
    Channel,
    Spatial,
}

impl Site {
    fn tag(self) -> &'static str {
        match self {
            Self::Channel => "site:channel",
            Self::Spatial => "site:spatial",
        }
    }

    pub fn of(node: &Node) -> Option<Self> {
        [Self::Channel, Self::Spatial].into_iter().find(|site| node.tags.iter().any(|tag| tag == site.tag()))
    }

    /// Makes `value` such a place, and returns it.
    pub fn mark(self, b: &mut Builder, value: Value) -> Value {
        b.tag(value, self.tag())
    }
}

/// From stride 8 on, marks each stage's first residual block for ASA, and its others for ACA.
pub(crate) fn mark_stages(b: &mut Builder, blocks: &[Block]) {
    let mut stride = 0;
    for block in blocks.iter().filter(|block| block.is_residual && block.stride >= 8) {
        let site = if block.stride == stride { Site::Channel } else { Site::Spatial };
        site.mark(b, block.value);
        stride = block.stride;
    }
}

impl AttentionSpec {
    /// The unit at a site, in a form that is equal for equal units.
    pub(crate) fn unit(&self, site: Site) -> Option<Self> {
        let kind = match (self.kind, site) {
            (Attention::None, _) => return None,
            (Attention::AcaAsa, Site::Channel) => Attention::Aca,
            (Attention::AcaAsa | Attention::Cbam, _) | (_, Site::Channel) => self.kind,
            (_, Site::Spatial) => return None,
        };
        Some(Self { kind, ..*self })
    }

    pub(crate) fn build(&self, b: &mut Builder, x: Value, site: Site) -> Value {
        let gate = match (self.kind, site) {
            (Attention::Cbam, _) => return self.cbam(b, x),
            (_, Site::Spatial) => self.asa(b, x),
            (Attention::SeMax, _) => self.excitation(b, x, Reduction::Max),
            (Attention::SeAvg, _) => self.excitation(b, x, Reduction::Mean),
            (Attention::SeBoth, _) => {
                let [max, mean] = self.both_excitations(b, x);
                let sum = b.add(max, mean);
                b.scale(sum, 0.5)
            }
            _ => self.aca(b, x),
        };
        self.apply(b, x, gate)
    }

    fn apply(&self, b: &mut Builder, x: Value, gate: Value) -> Value {
        let gate = if self.start.gain() == 1.0 { gate } else { b.scale(gate, self.start.gain()) };
        let gated = b.mul(x, gate);
        b.tag(gated, UNIT_TAG)
    }

    /// A gate's last layer, and its sigmoid.
    fn gate(&self, b: &mut Builder, name: &str, x: Value, conv: Conv) -> Value {
        let init = if self.start == AttentionStart::Identity { Init::Zero } else { Init::FanIn };
        let x = b.conv(name, x, conv.bias(0.0).init(init));
        b.act(x, Act::Sigmoid)
    }

    fn excitation(&self, b: &mut Builder, x: Value, pooling: Reduction) -> Value {
        let channels = b.channels(x);
        b.scope(if pooling == Reduction::Max { "max" } else { "avg" }, |b| {
            let pooled = b.reduce(x, pooling, Axes::Space);
            let hidden = hidden_layer(b, pooled, channels / self.r);
            self.gate(b, "gate", hidden, Conv::new(channels, 1))
        })
    }

    fn both_excitations(&self, b: &mut Builder, x: Value) -> [Value; 2] {
        [Reduction::Max, Reduction::Mean].map(|pooling| self.excitation(b, x, pooling))
    }

    fn aca(&self, b: &mut Builder, x: Value) -> Value {
        let [max, mean] = self.both_excitations(b, x);
        let balance = b.scope("domain", |b| {
            let both = b.concat(&[max, mean]);
            let hidden = hidden_layer(b, both, b.channels(x) / self.s);
            self.gate(b, "gate", hidden, Conv::new(1, 1))
        });
        b.tag(balance, BALANCE_TAG);
        // balance * max + (1 - balance) * mean
        let negated = b.scale(mean, -1.0);
        let gap = b.add(max, negated);
        let shift = b.mul(gap, balance);
        b.add(mean, shift)
    }

    fn asa(&self, b: &mut Builder, x: Value) -> Value {
        let hidden = hidden_layer(b, x, b.channels(x) / self.t);
        let map = self.gate(b, "map", hidden, Conv::new(1, 3));
        b.tag(map, MAP_TAG)
    }

    fn cbam(&self, b: &mut Builder, x: Value) -> Value {
        let channels = b.channels(x);
        let [max, mean] = [Reduction::Max, Reduction::Mean].map(|pooling| b.reduce(x, pooling, Axes::Space));
        // Both poolings pass the same two layers; the second is linear, so it is applied once, to the sum.
        let of_max = hidden_layer(b, max, channels / self.r);
        let first_layer = b.node(b.node(of_max).inputs[0]).clone();
        let of_mean = b.push(Node { inputs: vec![mean], ..first_layer });
        let of_mean = b.act(of_mean, Act::Relu);
        let hidden = b.add(of_max, of_mean);
        let gate = self.gate(b, "gate", hidden, Conv::new(channels, 1));
        let x = self.apply(b, x, gate);

        let pooled = [Reduction::Max, Reduction::Mean].map(|pooling| b.reduce(x, pooling, Axes::Channels));
        let pooled = b.concat(&pooled);
        let map = self.gate(b, "map", pooled, Conv::new(1, 7));
        b.tag(map, MAP_TAG);
        self.apply(b, x, map)
    }
}

fn hidden_layer(b: &mut Builder, x: Value, width: usize) -> Value {
    let x = b.conv("hidden", x, Conv::new(width.max(MIN_HIDDEN), 1).bias(0.0));
    b.act(x, Act::Relu)
}
