//! The detectors that classify proposed regions: Fast R-CNN (Girshick 2015), and AOD (Hara et al. 2017), which
//! takes further glimpses around each.

pub(crate) mod loss;
pub(crate) mod network;
pub(crate) mod refinement;
pub(crate) mod refinement_sampler;
pub(crate) mod sampler;
#[cfg(test)]
mod tests;

use foveate_data::BoundingBox;
use foveate_engine::{Region, Shape};
use rand::RngExt;
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

use super::OutputLayout;
use crate::detection::Detection;
use crate::error::{Error, Result};
use crate::nn::roi_settings::{GlimpseChanges, Glimpses, Policy, RegionChanges, Regions};
use crate::nn::spec::Arch;
use crate::ops::math::softmax;

/// The typical magnitude of each of a box's four targets, which brings them near 1.
pub(crate) const TARGET_SCALES: [f32; 4] = [0.1, 0.1, 0.2, 0.2];

/// The settings of Fast R-CNN or AOD.
///
/// For each region, the first output scores the background and then each class. The second has four runs of a
/// value for each class: the shifts of its box across and down, and the logarithms of its width and height.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegionHead {
    /// Which regions it reads, and how.
    pub regions: Regions,
    /// What makes it AOD.
    pub glimpses: Option<Glimpses>,
}

impl RegionHead {
    pub(crate) fn arch(&self) -> Arch {
        if self.glimpses.is_some() { Arch::Aod } else { Arch::FastRcnn }
    }

    /// Refuses settings that an `arch` does not have.
    pub(crate) fn check_changes(
        arch: Arch,
        regions: &RegionChanges,
        glimpses: &GlimpseChanges,
    ) -> Result<()> {
        if !arch.has_regions() && !regions.is_empty() {
            return Err(Error::invalid(format!(
                "regions are settings of fast-rcnn, aod and --refine, not of {arch}"
            )));
        } else if arch != Arch::Aod && !glimpses.is_empty() {
            return Err(Error::invalid(format!("glimpses are settings of aod and --refine, not of {arch}")));
        }
        Ok(())
    }

    /// The head of an `arch` with these changes.
    pub(crate) fn changed(
        &self,
        arch: Arch,
        regions: &RegionChanges,
        glimpses: &GlimpseChanges,
    ) -> Result<Self> {
        Self::check_changes(arch, regions, glimpses)?;
        let glimpses = (arch == Arch::Aod).then(|| glimpses.apply(self.glimpses.unwrap_or_default()));
        let head = Self { regions: regions.apply(self.regions), glimpses };
        head.validate().map(|()| head)
    }

    pub(crate) fn layouts(&self) -> Vec<OutputLayout> {
        [(1, 1), (4, 0)]
            .map(|(anchors, leading)| OutputLayout { anchors, leading, class_bias: Some(0.0) })
            .into()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.regions.validate()?;
        self.glimpses.as_ref().map_or(Ok(()), Glimpses::validate)
    }

    /// The shapes of the inputs that follow the image in detection.
    pub(crate) fn input_shapes(&self, regions: usize) -> Vec<Shape> {
        let widths = [Region::CHANNELS].into_iter().chain(self.glimpses.map(|glimpses| glimpses.values()));
        widths.map(|width| Shape::new(regions, 1, 1, width)).collect()
    }

    /// The names of what training watches beside its loss.
    pub(crate) fn metric_names(&self) -> Vec<String> {
        let Some(glimpses) = self.glimpses else { return Vec::new() };
        let sizes = (1..glimpses.steps).map(|step| format!("glimpse_{step}_size"));
        ["return".into()].into_iter().chain(sizes).collect()
    }
}

impl Glimpses {
    /// What is added to each of the glimpses of `rows` regions or episodes.
    pub(crate) fn offsets(&self, rows: usize, is_training: bool, random: &mut impl RngExt) -> Vec<f32> {
        let deviation = match self.policy {
            Policy::Learned if is_training => self.noise as f32,
            Policy::Learned => return vec![0.0; rows * self.values()],
            Policy::Random => self.spread as f32,
            Policy::Fixed => {
                let growths = [2f32.ln(), -2f32.ln()].into_iter().cycle().take(self.steps - 1);
                return growths
                    .flat_map(|growth| [0.0, 0.0, growth, growth])
                    .collect::<Vec<_>>()
                    .repeat(rows);
            }
        };
        (0..rows * self.values()).map(|_| deviation * random.sample::<f32, _>(StandardNormal)).collect()
    }
}

/// The [move](Region::window) that a row of the second output gives to a class.
fn class_change(boxes: &[f32], class: usize) -> [f32; 4] {
    std::array::from_fn(|part| boxes[part * boxes.len() / 4 + class] * TARGET_SCALES[part])
}

/// The box that a region's row of the second output gives to a class.
fn class_box(region: &Region, boxes: &[f32], class: usize) -> BoundingBox {
    region.window(&class_change(boxes, class)).into()
}

/// The values for which [`class_box`] gives `ground_truth`.
fn box_targets(region: &Region, ground_truth: &BoundingBox) -> [f32; 4] {
    let from = BoundingBox::from(region.edges);
    let ((x, y), (from_x, from_y)) = (ground_truth.centre(), from.centre());
    let (width, height) = (from.width(), from.height());
    let change = [
        (x - from_x) / width,
        (y - from_y) / height,
        (ground_truth.width() / width).ln(),
        (ground_truth.height() / height).ln(),
    ];
    std::array::from_fn(|part| change[part] / TARGET_SCALES[part])
}

/// Each class that scores at least `threshold` in a region's rows of the outputs. `odds` is room for its scores.
pub(crate) fn decode<'a>(
    region: &'a Region,
    [scores, boxes]: [&'a [f32]; 2],
    threshold: f32,
    odds: &'a mut [f32],
) -> impl Iterator<Item = Detection> + 'a {
    softmax(scores, odds);
    let likely = odds[1..].iter().enumerate().filter(move |(_, score)| **score >= threshold);
    likely.map(move |(class, &score)| Detection { class, score, bounds: class_box(region, boxes, class) })
}
