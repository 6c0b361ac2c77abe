//! Detections, and the thresholds that select them.

use std::cmp::Ordering;

use foveate_data::draw::{Mark, annotate};
use foveate_data::{BoundingBox, Picture};

/// An object that a detector found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Detection {
    /// An index into the model's classes.
    pub class: usize,
    /// How sure the model is, from 0 to 1.
    pub score: f32,
    /// Where it is.
    pub bounds: BoundingBox,
}

impl Detection {
    /// Best first. Equal scores go by class and then by position, so the order never depends on the input's.
    pub fn rank(&self, other: &Self) -> Ordering {
        other.score.total_cmp(&self.score).then(self.class.cmp(&other.class)).then_with(|| {
            self.bounds.to_array().partial_cmp(&other.bounds.to_array()).unwrap_or(Ordering::Equal)
        })
    }
}

/// The confidence threshold, for a model that stores no thresholds.
pub const DEFAULT_CONFIDENCE: f32 = 0.3;

/// Which boxes a [`Detector`](crate::Detector) reports.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Thresholds {
    /// The confidence threshold; by default the model's own for each class, or else [`DEFAULT_CONFIDENCE`].
    pub confidence: Option<f32>,
    /// The NMS IoU threshold; by default the model's own.
    pub iou_threshold: Option<f32>,
}

/// What was found in one image.
#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    /// The width and height of the upright image.
    pub size: [u32; 2],
    /// Best first, with boxes in the image's pixels.
    pub detections: Vec<Detection>,
}

impl Found {
    /// Draws the boxes on their image, with the model's names for its `classes`.
    pub fn draw(&self, image: Picture, classes: &[String]) -> Picture {
        let mark = |&Detection { class, score, bounds }| Mark {
            bounds,
            class,
            name: &classes[class],
            score: Some(score),
        };
        annotate(image, &self.detections.iter().map(mark).collect::<Vec<_>>())
    }
}
