//! Finding small objects in large images, tile by tile.

pub(crate) mod merge;

use foveate_data::Picture;
use rayon::prelude::*;

use self::merge::Merger;
use super::detector::{Detector, Selection};
use crate::detection::{Detection, Thresholds};
use crate::error::Result;
use crate::preprocess::input::PreprocessedImage;

/// Boxes down to this score take part in merging, since a low-scoring one can complete or confirm another.
const MIN_MERGE_SCORE: f32 = 0.05;
/// The tiles that are prepared at once, which fill a GPU's batch.
const TILE_BATCH_SIZE: usize = 32;

impl Detector {
    /// The objects in each input, and in its tiles if it has any.
    pub(super) fn run_with_tiles(
        &mut self,
        inputs: &[&PreprocessedImage],
        thresholds: Thresholds,
    ) -> Result<Vec<Vec<Detection>>> {
        let plain: Vec<_> = inputs.iter().copied().filter(|input| input.to_tile.is_none()).collect();
        let mut plain = self.run(&plain, thresholds)?.into_iter();
        let one = |input: &&PreprocessedImage| match &input.to_tile {
            None => Ok(plain.next().unwrap_or_default()),
            Some(image) => self.run_tiles(input, image, thresholds),
        };
        inputs.iter().map(one).collect()
    }

    fn run_tiles(
        &mut self,
        whole: &PreprocessedImage,
        image: &Picture,
        thresholds: Thresholds,
    ) -> Result<Vec<Detection>> {
        let selection = Selection::new(self.model(), thresholds);
        let lowered =
            Thresholds { confidence: Some(selection.min_confidence.min(MIN_MERGE_SCORE)), ..thresholds };
        let (windows, loader) = (self.model().preprocess.windows(whole.size), self.loader().without_tiles());
        let mut merger = Merger::new(windows[0], windows[windows.len() - 1].size);
        merger.add(windows[0], self.run(&[whole], lowered)?.swap_remove(0));
        for group in windows[1..].chunks(TILE_BATCH_SIZE) {
            let tiles: Vec<_> =
                group.par_iter().map(|window| loader.picture(&window.crop(image)?)).collect::<Result<_>>()?;
            let found = self.run(&Vec::from_iter(&tiles), lowered)?;
            group.iter().zip(found).for_each(|(&window, found)| merger.add(window, found));
        }
        let mut found = merger.finish(selection.iou_threshold);
        found.retain(|found| found.score >= selection.confidences[found.class]);
        Ok(found)
    }
}
