//! Running the detectors that classify regions: a feature extractor once for each image, then the regions in chunks.

use foveate_data::BoundingBox;
use foveate_engine::{Inference, Input, Network, Precision, Region};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::features::Features;
use crate::detection::Detection;
use crate::device::Compute;
use crate::error::Result;
use crate::nn::heads::roi;
use crate::nn::heads::roi::RegionHead;
use crate::nn::heads::roi::network::{find_roi_input, glimpse_values};
use crate::ops::nms::{batched_nms, select_top_k};
use crate::preprocess::input::PreprocessedImage;

/// The most regions in one pass, which bounds the memory.
const CHUNK: usize = 512;
/// A pass is padded to a multiple of this many regions, since each shape needs a program of its own.
const CHUNK_STEP: usize = 32;

/// How a two-stage detector or a refinement head came to a detection. All boxes are in the image's pixels.
#[derive(Debug, Clone, PartialEq)]
pub struct Trace {
    /// The result.
    pub detection: Detection,
    /// Where it started.
    pub proposal: BoundingBox,
    /// Where it looked next, in order. Fast R-CNN has none, and nor has a box that got no refinement head.
    pub glimpses: Vec<BoundingBox>,
}

/// The layers from an image's features to its regions' classes and boxes, on a device.
pub(crate) struct SecondStage {
    /// Its outputs are the model's, and then each glimpse.
    inference: Inference,
    head: RegionHead,
}

fn extract_roi_network(network: &Network) -> Result<Network> {
    let mut graph = network.graph.from_node(find_roi_input(&network.graph)?);
    graph.outputs.extend(glimpse_values(&graph));
    Ok(network.with_graph(graph)?)
}

impl SecondStage {
    pub fn new(network: &Network, head: RegionHead, compute: &Compute, precision: Precision) -> Result<Self> {
        Ok(Self {
            inference: Inference::new(&extract_roi_network(network)?, compute.open()?, precision)?,
            head,
        })
    }

    pub fn set_weights(&mut self, network: &Network) -> Result<()> {
        Ok(self.inference.set_weights(&extract_roi_network(network)?)?)
    }

    /// Calls `visit` with each of the image's proposals, in pixels of the input, and its row of every output.
    pub fn classify(
        &mut self,
        input: &PreprocessedImage,
        features: &Features,
        visit: impl FnMut(&Region, &[&[f32]]),
    ) -> Result<()> {
        let limits = [input.image_bounds.width(), input.image_bounds.height()];
        let regions: Vec<_> = input
            .input_proposals()
            .map(|bounds| Region { sample: 0, edges: bounds.to_array(), limits })
            .collect();
        self.classify_regions(&features.inputs().collect::<Vec<_>>(), &regions, visit)
    }

    /// Calls `visit` with each of some regions of one image's `maps`, in order, and its row of every output.
    pub fn classify_regions(
        &mut self,
        maps: &[Input],
        regions: &[Region],
        mut visit: impl FnMut(&Region, &[&[f32]]),
    ) -> Result<()> {
        // Random glimpses, too, are the same each time that an image is seen.
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for chunk in regions.chunks(CHUNK) {
            let count = chunk.len().next_multiple_of(CHUNK_STEP);
            let rows: Vec<_> = chunk.iter().cycle().take(count).flat_map(|region| region.to_row()).collect();
            let offsets =
                self.head.glimpses.map(|own| own.offsets(count, false, &mut random)).unwrap_or_default();
            let given = self.head.input_shapes(count).into_iter().zip([&rows, &offsets]);
            let inputs: Vec<_> =
                maps.iter().copied().chain(given.map(|(shape, values)| Input::f32(shape, values))).collect();
            let (outputs, mut own) = (self.inference.run(&inputs)?, Vec::new());
            for (row, region) in chunk.iter().enumerate() {
                own.clear();
                own.extend(
                    outputs.iter().map(|output| &output.values[row * output.shape.c..][..output.shape.c]),
                );
                visit(region, &own);
            }
        }
        Ok(())
    }

    /// Every detection of at least `threshold` after NMS at `iou_threshold`, in pixels of the input.
    pub fn detect(
        &mut self,
        input: &PreprocessedImage,
        features: &Features,
        threshold: f32,
        iou_threshold: f32,
    ) -> Result<Vec<Detection>> {
        let (mut candidates, mut odds, mut room) = (Vec::new(), Vec::new(), 16 * CHUNK);
        self.classify(input, features, |region, rows| {
            odds.resize(rows[0].len(), 0.0);
            candidates.extend(roi::decode(region, [rows[0], rows[1]], threshold, &mut odds));
            if candidates.len() > room {
                select_top_k(&mut candidates);
                room = room.max(2 * candidates.len());
            }
        })?;
        select_top_k(&mut candidates);
        Ok(batched_nms(candidates, iou_threshold))
    }

    /// The trace of each of `found`, which are this image's detections in its own pixels.
    pub fn trace(
        &mut self,
        input: &PreprocessedImage,
        features: &Features,
        found: &[Detection],
    ) -> Result<Vec<Trace>> {
        let (mut traces, mut odds) = (vec![None; found.len()], Vec::new());
        let min = found.iter().map(|found| found.score).fold(1.0, f32::min);
        self.classify(input, features, |region, rows| {
            odds.resize(rows[0].len(), 0.0);
            for candidate in roi::decode(region, [rows[0], rows[1]], min, &mut odds) {
                let detection = Detection { bounds: input.to_image(&candidate.bounds), ..candidate };
                let Some(index) = found.iter().position(|found| *found == detection) else { continue };
                let window = |change: &[f32]| input.to_image(&region.window(change).into());
                let glimpses = rows[2..].iter().map(|glimpse| window(glimpse)).collect();
                traces[index].get_or_insert(Trace { detection, proposal: window(&[]), glimpses });
            }
        })?;
        Ok(traces.into_iter().flatten().collect())
    }
}
