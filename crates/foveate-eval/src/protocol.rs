//! The rules to score by.

use std::fmt;
use std::str::FromStr;

use foveate_data::text::quoted;
use foveate_data::{Dataset, Error, Format};
use serde::{Deserialize, Serialize};

/// A benchmark's way of matching detections and averaging precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// IoU of 0.5, and the mean precision at 11 recalls.
    Voc07,
    /// IoU of 0.5, and the area under the whole curve.
    Voc12,
    /// The mean over IoUs from 0.5 to 0.95, at 101 recalls.
    Coco,
    /// Cars, pedestrians and cyclists at three levels of difficulty, at 40 recalls.
    Kitti,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 4] = [Self::Voc07, Self::Voc12, Self::Coco, Self::Kitti];

    /// The protocol that goes with a set when none is named.
    pub fn for_dataset(data: &Dataset) -> Self {
        match data.format {
            Format::Coco | Format::Yolo => Self::Coco,
            Format::Kitti => Self::Kitti,
            _ if data.is_voc2007 => Self::Voc07,
            _ => Self::Voc12,
        }
    }

    /// The metric that the protocol's mAP is the mean of, over classes.
    pub fn metric_name(self) -> &'static str {
        match self {
            Self::Voc07 => "AP50, 11-point",
            Self::Voc12 => "AP50",
            Self::Coco => "AP50-95",
            Self::Kitti => "AP40, moderate",
        }
    }

    /// The protocol's name on the command line and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Voc07 => "voc07",
            Self::Voc12 => "voc12",
            Self::Coco => "coco",
            Self::Kitti => "kitti",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Protocol {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("unknown protocol {}; use one of {names}", quoted(name)))
        })
    }
}
