//! The names of the label formats.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::quoted;

/// A way of storing labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// PASCAL VOC: an XML file per image.
    Voc,
    /// COCO: a JSON file per split.
    Coco,
    /// YOLO and Darknet: a text file per image, in fractions of its size.
    Yolo,
    /// KITTI: a text file per image, with fifteen fields a line.
    Kitti,
    /// LabelMe: a JSON file per image.
    LabelMe,
    /// CVAT: one XML file for many images or a video.
    Cvat,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 6] = [Self::Voc, Self::Coco, Self::Yolo, Self::Kitti, Self::LabelMe, Self::Cvat];

    /// The format's name on the command line and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Voc => "voc",
            Self::Coco => "coco",
            Self::Yolo => "yolo",
            Self::Kitti => "kitti",
            Self::LabelMe => "labelme",
            Self::Cvat => "cvat",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("unknown format {}; use one of {names}", quoted(name)))
        })
    }
}
