//! The codec of each format.

use super::codec::Codec;
use super::{coco, cvat, kitti, labelme, voc, yolo};
use crate::format::Format;

impl Format {
    pub(super) fn codec(self) -> Codec {
        match self {
            Self::Voc => voc::CODEC,
            Self::Coco => coco::CODEC,
            Self::Yolo => yolo::CODEC,
            Self::Kitti => kitti::CODEC,
            Self::LabelMe => labelme::CODEC,
            Self::Cvat => cvat::CODEC,
        }
    }
}
