//! The anchor-free detector's refinement head: AOD's layers, with the detector's own uncertain boxes as proposals and
//! its neck's finest map as features. They give a change to a box and to its score, so zeros change nothing.

use foveate_data::BoundingBox;
use foveate_engine::{MAX_LOG_GROWTH, Network};
use serde::{Deserialize, Serialize};

use super::{RegionHead, class_change};
use crate::detection::Detection;
use crate::nn::backbones::Backbone;
use crate::nn::roi_settings::{Glimpses, Regions};

/// It changes a score's logit by at most this, which keeps the odds finite.
const MAX_LOGIT_CHANGE: f32 = 20.0;

/// Layers that take glimpses around a detector's uncertain boxes, and then rescore and move them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RefinementHead {
    /// Takes the map, the boxes, and what is added to their glimpses. Its outputs are those of a [`RegionHead`].
    #[serde(skip)]
    pub network: Network,
    /// Its layers and its training. It looks at the best `regions.proposals` of an image's uncertain boxes.
    pub head: RegionHead,
    /// A box is uncertain from the first of these scores up to the second.
    pub uncertain: [f32; 2],
    /// The [`Model::thresholds`](crate::Model::thresholds) of the detector alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_thresholds: Option<Vec<f32>>,
}

impl RefinementHead {
    /// The settings of a new one.
    pub fn default_head() -> RegionHead {
        let light = Regions::for_backbone(Backbone::MobileNetV2);
        RegionHead {
            regions: Regions { proposals: 64, channels: 0, hidden: 128, background: 32, ..light },
            glimpses: Some(Glimpses { episodes: 4, ..Glimpses::default() }),
        }
    }

    /// The places of the boxes to look at, among `found`, which come best first.
    pub(crate) fn select_uncertain(&self, found: &[Detection]) -> std::ops::Range<usize> {
        let [end, start] = self.uncertain.map(|min| found.partition_point(|own| own.score >= min));
        start..end.min(start + self.head.regions.proposals)
    }

    /// A box after its rows of the two outputs. Rows of zeros change no bit of it.
    pub(crate) fn refine(found: &Detection, [scores, boxes]: [&[f32]; 2]) -> Detection {
        let factor = logit_change(scores, found.class).clamp(-MAX_LOGIT_CHANGE, MAX_LOGIT_CHANGE).exp();
        let score = (found.score * factor / (1.0 + found.score * (factor - 1.0))).min(1.0);
        let (change, sides) =
            (class_change(boxes, found.class), [found.bounds.width(), found.bounds.height()]);
        let edges: [f32; 4] = std::array::from_fn(|edge| {
            let (axis, outwards) = (edge % 2, if edge < 2 { -0.5 } else { 0.5 });
            let growth = change[axis + 2].clamp(-MAX_LOG_GROWTH, MAX_LOG_GROWTH).exp_m1();
            found.bounds.to_array()[edge] + sides[axis] * (change[axis] + outwards * growth)
        });
        Detection { class: found.class, score, bounds: BoundingBox::from(edges) }
    }
}

/// What a row of the first output adds to the logit of a box of this class.
pub(crate) fn logit_change(scores: &[f32], class: usize) -> f32 {
    scores[class + 1] - scores[0]
}
