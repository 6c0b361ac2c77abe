//! Selective search (Uijlings et al. 2013).

mod colour;
mod describe;
mod merge;
mod segment;

use std::collections::HashSet;

use foveate_data::resize::{Filter, resize};
use foveate_data::{BoundingBox, Picture};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use self::colour::{Planes, Space};
use self::describe::Bins;
use self::merge::{Similarity, hierarchy};
use self::segment::Edges;
use crate::error::Result;
use crate::named_enum::named_enum;

/// An image is searched with a longer side of at most this, for which the paper chose its scales.
const MAX_SIDE: u32 = 500;
/// A box with a shorter side than this, in the searched image, is no proposal.
const MIN_SIDE: u16 = 12;

named_enum! {
    /// How many hierarchies selective search builds.
    SearchMode {
        /// Eight: HSV and Lab, two scales and two similarities. At most 2,500 boxes.
        Fast = "fast",
        /// Eighty: five colour spaces, four scales and four similarities.
        Quality = "quality",
    }
}

/// The settings of selective search.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Search {
    /// How thorough it is.
    pub mode: SearchMode,
    /// Decides the order of the boxes.
    pub seed: u64,
}

impl Default for Search {
    fn default() -> Self {
        Self { mode: SearchMode::Fast, seed: 0 }
    }
}

/// What a search found, in whole pixels of the image as it was searched.
#[derive(Debug, Clone, PartialEq)]
pub struct Proposals {
    /// The whole of that image, and then the boxes, best first.
    pub(super) boxes: Vec<[u16; 4]>,
}

impl Proposals {
    /// The best `count` boxes, in an image of this width and height.
    pub fn scaled_to(&self, size: [u32; 2], count: usize) -> Vec<BoundingBox> {
        let whole = self.boxes[0];
        let scale = |edges: &[u16; 4]| {
            let edge = |i: usize| f64::from(edges[i]) * f64::from(size[i % 2]) / f64::from(whole[2 + i % 2]);
            BoundingBox::from(std::array::from_fn(|i| edge(i) as f32))
        };
        self.boxes.iter().take(count).map(scale).collect()
    }
}

impl Search {
    /// The boxes that may hold an object, best first. The first is the whole image.
    pub fn propose(&self, image: &Picture) -> Result<Vec<BoundingBox>> {
        Ok(self.rank(image)?.scaled_to([image.width(), image.height()], usize::MAX))
    }

    pub(super) fn rank(&self, image: &Picture) -> Result<Proposals> {
        use Similarity::*;
        let longer = image.width().max(image.height());
        if longer > MAX_SIDE {
            let shrink = |side| (u64::from(side) * u64::from(MAX_SIDE)).div_ceil(longer.into()) as u32;
            return self.rank(&resize(image, shrink(image.width()), shrink(image.height()), Filter::Smooth)?);
        }
        let (spaces, variants, max) = match self.mode {
            SearchMode::Fast => (2, 2, 2500),
            SearchMode::Quality => (5, 4, usize::MAX),
        };
        let spaces = &[Space::Hsv, Space::Lab, Space::Rgi, Space::Hue, Space::Intensity][..spaces];
        let scales = &[50, 100, 150, 300][..variants];
        let similarities = &[ColourTextureSizeFill, TextureSizeFill, Fill, Size][..variants];
        let hierarchies: Vec<_> = spaces
            .par_iter()
            .flat_map_iter(|&space| hierarchies(image, space, scales, similarities))
            .collect();

        // The last merger has level 1. A random factor keeps large boxes from filling the first places.
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let mut ranked = Vec::new();
        for (level, &edges) in hierarchies.iter().flat_map(|boxes| (1u32..).zip(boxes.iter().rev())) {
            if (edges[2] - edges[0]).min(edges[3] - edges[1]) >= MIN_SIDE {
                ranked.push(((level as f32 * random.random::<f32>()).to_bits(), edges));
            }
        }
        ranked.sort_unstable();
        let (whole, mut seen) = ([0, 0, image.width() as u16, image.height() as u16], HashSet::new());
        let boxes = [whole].into_iter().chain(ranked.into_iter().map(|(_, edges)| edges));
        Ok(Proposals { boxes: boxes.filter(|&edges| seen.insert(similarity(edges))).take(max).collect() })
    }
}

/// What boxes share that differ by less than an eighth of their sides, or so. Only the best of them is kept.
fn similarity(edges: [u16; 4]) -> ([u32; 2], [u16; 4]) {
    let shifts = [0, 1].map(|axis| ((edges[axis + 2] - edges[axis]) / 8).max(1).ilog2());
    (shifts, std::array::from_fn(|edge| edges[edge] >> shifts[edge % 2]))
}

/// A hierarchy for each scale and similarity.
fn hierarchies(
    image: &Picture,
    space: Space,
    scales: &[u32],
    similarities: &[Similarity],
) -> Vec<Vec<[u16; 4]>> {
    let planes = Planes::new(image, space);
    let smooth = planes.smoothed();
    let (edges, bins) = (Edges::new(&smooth), Bins::new(&planes, &smooth));
    let at_scale = |&k| {
        let parts = bins.describe(&edges.segment(k));
        similarities.iter().map(move |&similarity| hierarchy(&parts, similarity))
    };
    scales.iter().flat_map(at_scale).collect()
}
