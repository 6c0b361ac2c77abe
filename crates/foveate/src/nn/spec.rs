//! The settings from which a new model is built.

use serde::{Deserialize, Serialize};

use super::attention::{Attention, AttentionSpec, AttentionStart};
use super::backbones::Backbone;
use super::roi_settings::{GlimpseChanges, RegionChanges, Regions};
use crate::named_enum::named_enum;

named_enum! {
    /// A kind of detector.
    Arch {
        /// A path-aggregation neck and a decoupled head, trained by task-aligned assignment.
        AnchorFree = "anchor-free",
        /// The single-shot multibox detector, as Li et al. build it.
        Ssd = "ssd",
        /// YOLOv3, or another model imported from Darknet.
        Yolov3 = "yolov3",
        /// Fast R-CNN, which classifies proposed regions.
        FastRcnn = "fast-rcnn",
        /// Fast R-CNN that takes further glimpses around each region (Hara et al.).
        Aod = "aod",
    }
}

impl Arch {
    /// Whether it classifies proposed regions.
    pub fn has_regions(self) -> bool {
        matches!(self, Self::FastRcnn | Self::Aod)
    }
}

/// What to build.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSpec {
    /// The kind of detector.
    pub arch: Arch,
    /// The backbone; by default Darknet-53 for YOLOv3, and MobileNetV2 for the others.
    pub backbone: Option<Backbone>,
    /// The input's width and height; by default 300 for SSD, 416 for YOLOv3, and otherwise 320. For the
    /// two-stage detectors, the limits of [`Resize::Fit`](crate::Resize::Fit): 1000 and 600 in their published forms, or else 544 and 320.
    pub size: Option<[u32; 2]>,
    /// The attention units.
    pub attention: Attention,
    /// See [`AttentionSpec::r`].
    pub attention_r: usize,
    /// See [`AttentionSpec::s`].
    pub attention_s: usize,
    /// See [`AttentionSpec::t`].
    pub attention_t: usize,
    /// How the attention units start.
    pub attention_start: AttentionStart,
    /// The channels of the anchor-free neck and head, by default 96; or of YOLOv3's finest branch, by default
    /// 128 on Darknet-53 and ResNet-50, and otherwise 64.
    pub neck_width: Option<usize>,
    /// The convolutions in each fusion block of the anchor-free neck.
    pub neck_depth: usize,
    /// Whether the anchor-free neck and head have dense 3x3 convolutions in place of separable ones. They take
    /// far more operations, of the kind that a GPU's tensor cores do.
    pub neck_dense: bool,
    /// How Fast R-CNN and AOD differ from [`Regions::usual`].
    pub regions: RegionChanges,
    /// How AOD differs from the paper's default.
    pub glimpses: GlimpseChanges,
}

impl Default for ModelSpec {
    fn default() -> Self {
        Self::new(Arch::AnchorFree)
    }
}

impl ModelSpec {
    /// The default form of a detector, without attention.
    pub fn new(arch: Arch) -> Self {
        let AttentionSpec { kind, r, s, t, start } = AttentionSpec::default();
        Self {
            arch,
            backbone: None,
            size: None,
            attention: kind,
            attention_r: r,
            attention_s: s,
            attention_t: t,
            attention_start: start,
            neck_width: None,
            neck_depth: 2,
            neck_dense: false,
            regions: RegionChanges::default(),
            glimpses: GlimpseChanges::default(),
        }
    }

    /// The backbone, named or by default.
    pub fn backbone(&self) -> Backbone {
        self.backbone.unwrap_or(match self.arch {
            Arch::AnchorFree | Arch::Ssd | Arch::FastRcnn | Arch::Aod => Backbone::MobileNetV2,
            Arch::Yolov3 => Backbone::Darknet53,
        })
    }

    /// The input's width and height, named or by default.
    pub fn size(&self) -> [u32; 2] {
        self.size.unwrap_or(match self.arch {
            Arch::AnchorFree => [320; 2],
            Arch::Ssd => [300; 2],
            Arch::Yolov3 => [416; 2],
            _ if Regions::for_backbone(self.backbone()).is_light() => [544, 320],
            Arch::FastRcnn | Arch::Aod => [1000, 600],
        })
    }

    /// The neck's channels, named or by default.
    pub fn neck_width(&self) -> usize {
        self.neck_width.unwrap_or(match (self.arch, self.backbone()) {
            (Arch::Yolov3, Backbone::Darknet53 | Backbone::ResNet50) => 128,
            (Arch::Yolov3, _) => 64,
            _ => 96,
        })
    }

    /// All the settings of the attention units.
    pub fn attention_spec(&self) -> AttentionSpec {
        let (r, s, t) = (self.attention_r, self.attention_s, self.attention_t);
        AttentionSpec { kind: self.attention, r, s, t, start: self.attention_start }
    }
}
