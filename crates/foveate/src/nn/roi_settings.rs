//! The settings of the detectors that classify regions. A model stores them.

use foveate_engine::{Pooling, RegionGrid};
use serde::{Deserialize, Serialize};

use super::attention::AttentionStart;
use super::backbones::Backbone;
use crate::error::{Error, Result, check_range};
use crate::named_enum::named_enum;
use crate::proposals::search::SearchMode;

/// Declares some settings, and a twin in which each is optional.
macro_rules! with_changes {
    ($(#[$meta:meta])* $type:ident / $changes:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $type {
            $($(#[$doc])* pub $field: $kind,)+
        }

        #[doc = concat!("Changes to [`", stringify!($type), "`]. What is unset stays as it is.")]
        #[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $changes {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$kind>,)+
        }

        impl $changes {
            /// Whether nothing is set.
            pub fn is_empty(&self) -> bool {
                *self == Self::default()
            }

            /// `base` with these changes.
            pub fn apply(&self, base: $type) -> $type {
                $type { $($field: self.$field.unwrap_or(base.$field),)+ }
            }
        }

        impl From<$type> for $changes {
            fn from(all: $type) -> Self {
                Self { $($field: Some(all.$field),)+ }
            }
        }
    };
}

with_changes! {
    /// Fast R-CNN's settings, which AOD has too.
    Regions / RegionChanges {
        /// How selective search looks for proposals.
        search: SearchMode,
        /// How many of the best proposals are used.
        proposals: usize,
        /// How a region's bins are computed.
        pooling: Pooling,
        /// A region's bins down, and across.
        side: usize,
        /// The channels of a map that merges the backbone's strides 16 and 32. With 0, regions are pooled from
        /// stride 16 itself.
        channels: usize,
        /// The units of fc6, and of fc7.
        hidden: usize,
        /// The fraction of those that training drops.
        dropout: f64,
        /// The regions that training draws from an image's objects, with an IoU of at least a half.
        foreground: usize,
        /// The regions that it draws from the rest.
        background: usize,
        /// The minimum IoU of those with an object, where the image has any such.
        background_overlap: f64,
    }
}

named_enum! {
    /// What places the glimpses.
    Policy {
        /// A layer for each step, trained by REINFORCE.
        Learned = "learned",
        /// A control: normal noise around the proposal, in training and detection alike.
        Random = "random",
        /// A control: by turns twice and half the proposal's size, around its centre.
        Fixed = "fixed",
    }
}

named_enum! {
    /// What an episode earns.
    Reward {
        /// The true class's probability times the IoU of its box.
        Continuous = "continuous",
        /// 1 for the right class with an IoU of at least a half, and otherwise 0.
        Discrete = "discrete",
    }
}

named_enum! {
    /// What a return is compared with.
    Baseline {
        /// The returns of a region's episodes are brought to mean 0 and variance 1.
        Normalised = "normalised",
        /// A moving average of all returns is subtracted.
        MovingAverage = "moving-average",
    }
}

with_changes! {
    /// AOD's settings. The tables are those of Hara et al.
    Glimpses / GlimpseChanges {
        /// `T`: the proposal, and then the glimpses (Table I).
        steps: usize,
        /// What places them.
        policy: Policy,
        /// The episodes of each region in training (Table II).
        episodes: usize,
        /// Whether fc6 is recurrent, as fc7 always is (Table III).
        stacked: bool,
        /// Whether the outputs read the greatest of all steps' states, or else the last (Table III).
        maximum: bool,
        /// What a return is compared with (Table IV).
        baseline: Baseline,
        /// What an episode earns (Table V).
        reward: Reward,
        /// Whether background regions teach the policy too (Table VI).
        background: bool,
        /// Whether a glimpse may change size, or else only shifts (Table VII).
        scales: bool,
        /// The deviation of the noise that explores in training.
        noise: f64,
        /// The deviation of the random policy.
        spread: f64,
        /// The factor on returns, which balances them against the supervised loss.
        weight: f64,
        /// With `identity`, an AOD made from a Fast R-CNN starts by detecting the same. With `plain`, its
        /// recurrent and output layers start at random, as in the paper.
        start: AttentionStart,
    }
}

impl Regions {
    /// Girshick's form on VGG16 and CaffeNet, and the light form on any other backbone.
    pub fn for_backbone(backbone: Backbone) -> Self {
        let light = Self {
            search: SearchMode::Fast,
            proposals: 500,
            pooling: Pooling::Align,
            side: 4,
            channels: 64,
            hidden: 256,
            dropout: 0.0,
            foreground: 16,
            background: 48,
            background_overlap: 0.0,
        };
        let published = |side| Self {
            proposals: 2000,
            pooling: Pooling::Max,
            side,
            channels: 0,
            hidden: 4096,
            dropout: 0.5,
            background_overlap: 0.1,
            ..light
        };
        match backbone {
            Backbone::Vgg16 => published(7),
            Backbone::CaffeNet => published(6),
            _ => light,
        }
    }

    /// Whether fc6 and fc7 are too small to be those of a classifier trained on ImageNet.
    pub(crate) fn is_light(&self) -> bool {
        self.hidden < 4096
    }

    pub(crate) fn grid(&self, stride: usize) -> RegionGrid {
        RegionGrid { side: self.side, stride, pooling: self.pooling }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_range("regions.proposals", Some(self.proposals), 1..=1_000_000)?;
        check_range("regions.side", Some(self.side), 1..=14)?;
        check_range("regions.channels", Some(self.channels), 0..=512)?;
        check_range("regions.hidden", Some(self.hidden), 1..=4096)?;
        check_range("regions.dropout", Some(self.dropout), 0.0..=0.9)?;
        check_range("regions.foreground", Some(self.foreground), 1..=1024)?;
        check_range("regions.background", Some(self.background), 1..=4096)?;
        check_range("regions.background_overlap", Some(self.background_overlap), 0.0..=0.49)
    }
}

impl Default for Glimpses {
    fn default() -> Self {
        Self {
            steps: 3,
            policy: Policy::Learned,
            episodes: 8,
            stacked: true,
            maximum: true,
            baseline: Baseline::Normalised,
            reward: Reward::Continuous,
            background: false,
            scales: true,
            noise: 0.2,
            spread: 0.5,
            weight: 0.1,
            start: AttentionStart::Identity,
        }
    }
}

impl Glimpses {
    /// The values of one glimpse.
    pub(crate) fn size(&self) -> usize {
        if self.scales { 4 } else { 2 }
    }

    /// The values of all of a region's glimpses.
    pub(crate) fn values(&self) -> usize {
        self.size() * (self.steps - 1)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_range("glimpses.steps", Some(self.steps), 2..=8)?;
        let min = if self.policy == Policy::Learned && self.baseline == Baseline::Normalised { 2 } else { 1 };
        check_range("glimpses.episodes", Some(self.episodes), min..=64)?;
        check_range("glimpses.noise", Some(self.noise), 0.001..=10.0)?;
        check_range("glimpses.spread", Some(self.spread), 0.0..=10.0)?;
        check_range("glimpses.weight", Some(self.weight), 0.0..=1000.0)?;
        if self.policy == Policy::Fixed && !self.scales {
            return Err(Error::invalid("fixed glimpses only change size, so they need glimpses.scales"));
        }
        Ok(())
    }
}
