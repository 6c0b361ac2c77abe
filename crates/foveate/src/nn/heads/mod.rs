//! What a network's outputs mean: how they become boxes, and a loss.

pub(crate) mod anchor_free;
pub(crate) mod loss;
pub(crate) mod roi;
pub(crate) mod ssd;
#[cfg(test)]
mod tests;
pub(crate) mod yolo;

use foveate_data::{BoundingBox, TrainingLabels};
use foveate_engine::{Graph, Op, Output, Shape};
use serde::{Deserialize, Serialize};

use self::anchor_free::AnchorFreeHead;
use self::loss::{Loss, LossTerms};
use self::roi::RegionHead;
use self::ssd::SsdHead;
use self::yolo::{YoloHead, YoloLevel};
use super::spec::Arch;
use crate::detection::Detection;
use crate::error::{Error, Result};
use crate::ops::nms::{batched_nms, select_top_k};

/// The settings of a detector's decoder. Its methods take the outputs of its own model's network.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Head {
    /// See [`Arch::AnchorFree`].
    AnchorFree(AnchorFreeHead),
    /// See [`Arch::Ssd`].
    Ssd(SsdHead),
    /// See [`Arch::Yolov3`].
    Yolo(YoloHead),
    /// See [`Arch::FastRcnn`] and [`Arch::Aod`]. Its outputs mean nothing without their regions, so only a
    /// [`Detector`](crate::Detector) decodes them, and only a [`Run`](crate::train::Run) has their loss.
    Region(RegionHead),
}

/// An output's channels: for each anchor, some leading values and then perhaps a score for each class.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OutputLayout {
    pub anchors: usize,
    pub leading: usize,
    /// If it scores classes, the bias that a new class starts with.
    pub class_bias: Option<f32>,
}

impl OutputLayout {
    pub fn channels(&self, classes: usize) -> usize {
        self.anchors * (self.leading + self.class_bias.map_or(0, |_| classes))
    }
}

/// One image's part of an output.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FeatureMap<'a> {
    pub width: usize,
    pub height: usize,
    pub channels: usize,
    pub values: &'a [f32],
}

impl<'a> FeatureMap<'a> {
    pub fn of(output: &Output<'a>, image: usize) -> Self {
        let Shape { h, w, c, .. } = output.shape;
        Self { width: w, height: h, channels: c, values: &output.values[image * h * w * c..][..h * w * c] }
    }

    pub fn cells(&self) -> usize {
        self.width * self.height
    }

    /// The column and row of a cell.
    pub fn coordinates(&self, cell: usize) -> [f32; 2] {
        [(cell % self.width) as f32, (cell / self.width) as f32]
    }

    /// The centre of a cell in pixels, when the map covers an input of `size`.
    pub fn cell_centre(&self, cell: usize, size: [f32; 2]) -> (f32, f32) {
        let ([column, row], [stride_x, stride_y]) = (self.coordinates(cell), self.strides(size));
        ((column + 0.5) * stride_x, (row + 0.5) * stride_y)
    }

    /// The cell that holds a point given in cells, or else the nearest one.
    pub fn cell_at(&self, (x, y): (f32, f32)) -> usize {
        (y as usize).min(self.height - 1) * self.width + (x as usize).min(self.width - 1)
    }

    /// The width and height of a cell, when the map covers an input of `size`.
    pub fn strides(&self, size: [f32; 2]) -> [f32; 2] {
        [size[0] / self.width as f32, size[1] / self.height as f32]
    }

    /// A box in an input of `size`, measured in cells.
    pub fn in_cells(&self, bounds: &BoundingBox, size: [f32; 2]) -> BoundingBox {
        bounds.scale(self.width as f32 / size[0], self.height as f32 / size[1])
    }

    /// The values from `start` on.
    pub fn array<const N: usize>(&self, start: usize) -> [f32; N] {
        std::array::from_fn(|offset| self.values[start + offset])
    }
}

impl Head {
    /// The kind of detector.
    pub fn arch(&self) -> Arch {
        match self {
            Self::AnchorFree(_) => Arch::AnchorFree,
            Self::Ssd(_) => Arch::Ssd,
            Self::Yolo(_) => Arch::Yolov3,
            Self::Region(head) => head.arch(),
        }
    }

    /// The NMS IoU threshold that this kind of detector was published with.
    pub fn default_iou_threshold(&self) -> f32 {
        match self {
            Self::AnchorFree(_) => 0.5,
            Self::Ssd(_) | Self::Yolo(_) => 0.45,
            Self::Region(_) => 0.3,
        }
    }

    /// The names of the parts of its loss, in the order of [`Loss::parts`].
    pub fn loss_names(&self) -> &'static [&'static str] {
        match self {
            Self::AnchorFree(_) | Self::Ssd(_) | Self::Region(_) => &["box", "class"],
            Self::Yolo(_) => &["box", "objectness", "class"],
        }
    }

    /// The names of what training watches beside the loss, in the order of [`Loss::metrics`].
    pub fn metric_names(&self) -> Vec<String> {
        if let Self::Region(head) = self { head.metric_names() } else { Vec::new() }
    }

    /// The loss of a batch, whose gradient it writes into every element of the outputs' `gradient`.
    ///
    /// `targets` has each image's labels in pixels of the input, whose width and height are `size`.
    /// Images are shared among the threads of the current `rayon` pool, whose number changes no bit.
    pub fn loss(&self, outputs: &mut [Output], targets: &[TrainingLabels], size: [u32; 2]) -> Result<Loss> {
        self.check_batch(outputs, targets)?;
        let size = size.map(|side| side as f32);
        let (LossTerms { box_loss, object_loss, class_loss }, divisor) = match self {
            Self::AnchorFree(head) => loss::compute_batch_loss(head, outputs, targets, size),
            Self::Ssd(head) => loss::compute_batch_loss(head, outputs, targets, size),
            Self::Yolo(head) => loss::compute_batch_loss(head, outputs, targets, size),
            Self::Region(_) => return Err(Error::invalid("the loss of regions needs the regions")),
        };
        let mut parts = vec![("box", box_loss), ("objectness", object_loss), ("class", class_loss)];
        parts.retain(|(name, _)| self.loss_names().contains(name));
        Ok(Loss { parts, metrics: Vec::new(), divisor })
    }

    fn check_batch(&self, outputs: &[Output], targets: &[TrainingLabels]) -> Result<()> {
        let layouts = self.layouts();
        let fits = |output: &Output| {
            output.shape.n == targets.len() && output.gradient.len() == output.shape.count()
        };
        if outputs.len() != layouts.len() || !outputs.iter().all(fits) {
            return Err(Error::invalid("a loss needs a training step's outputs, and each image's labels"));
        }
        let classes = outputs[0].shape.c / layouts[0].anchors - layouts[0].leading;
        match targets.iter().flat_map(|labels| &labels.objects).find(|object| object.class >= classes) {
            Some(object) => Err(Error::invalid(format!("the model has no class number {}", object.class))),
            None => Ok(()),
        }
    }

    /// Every box and class of one image of a batch that scores at least `threshold`, before NMS.
    /// Boxes are in pixels of the input, whose width and height are `size`, and may reach outside it.
    pub fn decode(&self, outputs: &[Output], image: usize, size: [u32; 2], threshold: f32) -> Vec<Detection> {
        let maps: Vec<_> = outputs.iter().map(|output| FeatureMap::of(output, image)).collect();
        let size = size.map(|side| side as f32);
        match self {
            Self::AnchorFree(head) => head.decode(&maps, threshold),
            Self::Ssd(head) => head.decode(&maps, size, threshold),
            Self::Yolo(head) => head.decode(&maps, size, threshold),
            Self::Region(_) => Vec::new(),
        }
    }

    /// [`decode`](Self::decode), then [`batched_nms`] at an IoU of `iou_threshold`. Beyond the best 3,000 candidates,
    /// only those that score at least 0.1 take part.
    pub fn detect(
        &self,
        outputs: &[Output],
        image: usize,
        size: [u32; 2],
        threshold: f32,
        iou_threshold: f32,
    ) -> Vec<Detection> {
        let mut candidates = self.decode(outputs, image, size, threshold);
        select_top_k(&mut candidates);
        batched_nms(candidates, iou_threshold)
    }

    /// The layout of each output. The first one scores classes.
    pub(crate) fn layouts(&self) -> Vec<OutputLayout> {
        match self {
            Self::AnchorFree(head) => head.layouts(),
            Self::Ssd(head) => head.layouts(),
            Self::Yolo(head) => head.levels.iter().map(YoloLevel::layout).collect(),
            Self::Region(head) => head.layouts(),
        }
    }

    /// Checks the settings, and that a sound graph has the outputs that they describe.
    pub(crate) fn validate(&self, graph: &Graph, classes: usize) -> Result<()> {
        let is_valid = match self {
            Self::AnchorFree(head) => head.is_valid(),
            Self::Ssd(head) => head.is_valid(),
            Self::Yolo(head) => head.is_valid(),
            Self::Region(head) => head.validate().map(|()| true)?,
        };
        let layouts = self.layouts();
        let fits = |(output, layout): (&foveate_engine::Value, &OutputLayout)| {
            let node = &graph.nodes[output.0];
            let is_linear = matches!(node.op, Op::Conv { depthwise: false, bias: Some(_), .. });
            is_linear && node.channels == layout.channels(classes)
        };
        if !is_valid {
            Err(Error::invalid("the decoder's settings are out of range"))
        } else if graph.outputs.len() != layouts.len() || !graph.outputs.iter().zip(&layouts).all(fits) {
            Err(Error::invalid(format!(
                "the outputs are not those of {} with {classes} classes",
                self.arch()
            )))
        } else {
            Ok(())
        }
    }

    /// Checks that each output of boxes lies on the grid of the scores before it.
    pub(crate) fn check_shapes(&self, shapes: &[Shape]) -> Result<()> {
        let differ = |(pair, layout): (&[Shape], &OutputLayout)| {
            layout.class_bias.is_none() && (pair[0].h, pair[0].w) != (pair[1].h, pair[1].w)
        };
        match shapes.windows(2).zip(self.layouts().iter().skip(1)).any(differ) {
            true => Err(Error::invalid("the network's boxes and scores lie on different grids")),
            false => Ok(()),
        }
    }
}

/// Whether these are the widths and heights of some anchors.
pub(crate) fn are_valid_anchor_sizes(sizes: &[[f32; 2]]) -> bool {
    !sizes.is_empty() && sizes.as_flattened().iter().all(|side| (0.01..=1e5).contains(side))
}
