//! The sample detections of a run's report.

use foveate_data::Sample;
use foveate_data::draw::class_colour;
use foveate_data::tiles::Window;

use super::gallery::{GalleryItem, Outline};
use crate::detection::{Detection, Thresholds};
use crate::evaluation::Evaluation;
use crate::model::Model;

/// How many images a report shows sample detections on.
const PREVIEW_COUNT: usize = 9;

/// What `detect` reports on an image, or on one tile of it.
pub(crate) struct Preview {
    pub sample: Sample,
    pub tile: Option<Window>,
    /// In pixels of the tile, if there is one.
    pub detections: Vec<Detection>,
}

impl Preview {
    /// The indices of the images to show among `image_count`, evenly spaced.
    pub fn select_indices(image_count: usize) -> impl Iterator<Item = usize> {
        let count = image_count.min(PREVIEW_COUNT);
        (0..count).map(move |index| index * image_count / count)
    }

    /// Previews of some of the images on which `model` was evaluated.
    pub fn select_from(evaluation: &Evaluation, model: &Model) -> Vec<Self> {
        let thresholds = Thresholds::default().resolve_confidences(model);
        let preview = |index: usize| {
            let own = evaluation.detections.iter().filter(|found| found.sample == index);
            let detections = own
                .map(|found| Detection {
                    class: found.class,
                    score: found.score as f32,
                    bounds: found.bounds.to_f32(),
                })
                .filter(|found| found.score >= thresholds[found.class]);
            Self { sample: evaluation.samples[index].clone(), tile: None, detections: detections.collect() }
        };
        Self::select_indices(evaluation.samples.len()).map(preview).collect()
    }

    pub(super) fn to_gallery_item(&self) -> GalleryItem<'_> {
        let outline = |&Detection { class, score, bounds }: &Detection| Outline {
            bounds: bounds.to_f64(),
            class,
            score: Some(score.into()),
            colour: class_colour(class),
        };
        let caption = match self.tile {
            Some(_) => format!("{} detected in one tile", self.detections.len()),
            None => format!("{} detected, {} labelled", self.detections.len(), self.sample.objects.len()),
        };
        GalleryItem {
            sample: &self.sample,
            tile: self.tile,
            outlines: self.detections.iter().map(outline).collect(),
            caption,
        }
    }
}
