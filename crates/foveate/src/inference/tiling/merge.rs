//! One box for each object, from what overlapping windows of an image found.
//!
//! An edge of a box that lies on a seam says only that the object reaches at least that far. So two boxes are
//! compared on the side of their seams that both could see, and each edge comes from the windows that saw it.

use std::collections::{BTreeMap, HashMap};

use foveate_data::BoundingBox;
use foveate_data::tiles::Window;

use crate::detection::Detection;

/// An edge within this fraction of a window's side from a seam is cut by it.
const SEAM: f32 = 0.015;
/// What is left of the score of a cut box, which had less to go by.
const TRUNCATED_SCORE_FACTOR: f32 = 0.9;
/// A box completes a cut one only if it has this fraction of its score.
const COMPLETES: f32 = 0.2;
/// The weight, as evidence, of the second-best window that found an object.
const AGREEMENT: f32 = 0.4;
/// What is left of the score of a box that is probably a part of an object: one that is still cut, or the lesser
/// of two rivals.
const PARTIAL_SCORE_FACTOR: f32 = 0.4;
/// Two boxes may be rivals if their IoU is over this...
const CLOSE: f32 = 0.3;
/// ...or if this fraction of one lies in the other...
const NESTED: f32 = 0.7;
/// ...and their IoU is over this, so that a window which sees one could see both.
const COMPARABLE: f32 = 0.1;
/// They are separate objects if one window gave both this fraction of their scores.
const CLEAR: f32 = 0.85;

/// The way out of a box at its left, top, right and bottom.
const OUTWARDS: [f32; 4] = [-1.0, -1.0, 1.0, 1.0];

/// What one or more windows saw of an object.
struct TileDetection {
    score: f32,
    edges: [f32; 4],
    is_cut: [bool; 4],
    /// The sum of the weights of the votes for each edge.
    weights: [f32; 4],
    /// The number of each window that saw it, and its score there. The first is the best.
    views: Vec<(usize, f32)>,
}

impl TileDetection {
    fn bounds(&self) -> BoundingBox {
        self.edges.into()
    }

    fn is_partial(&self) -> bool {
        self.is_cut.contains(&true)
    }

    /// Its box, as far as the seams that cut `other`.
    fn up_to_seams_of(&self, other: &Self) -> BoundingBox {
        let is_beyond = |side: usize| (self.edges[side] - other.edges[side]) * OUTWARDS[side] > 0.0;
        let edge = |side: usize| if other.is_cut[side] && is_beyond(side) { other } else { self }.edges[side];
        std::array::from_fn::<_, 4, _>(edge).into()
    }

    fn similarity(&self, other: &Self) -> f32 {
        self.up_to_seams_of(other).iou(&other.up_to_seams_of(self))
    }

    /// Takes in a lesser detection of the same object.
    fn absorb(&mut self, mut other: Self) {
        other.views.retain(|(view, _)| self.views.iter().all(|(own, _)| own != view));
        for (side, outwards) in OUTWARDS.into_iter().enumerate() {
            let (shift, weight) = (other.edges[side] - self.edges[side], other.weights[side]);
            if self.is_cut[side] {
                if other.score >= COMPLETES * self.score && (shift * outwards > 0.0 || !other.is_cut[side]) {
                    (self.edges[side], self.is_cut[side]) = (other.edges[side], other.is_cut[side]);
                    self.weights[side] = weight;
                }
            } else if !other.is_cut[side] && !other.views.is_empty() && weight > 0.0 {
                self.weights[side] += weight;
                self.edges[side] += shift * weight / self.weights[side];
            }
        }
        self.views.append(&mut other.views);
    }

    fn merged_score(&self) -> f32 {
        let second = self.views[1..].iter().map(|&(_, score)| score).fold(0.0, f32::max);
        let score = self.score + (1.0 - self.score) * AGREEMENT * second;
        if self.is_partial() { score * PARTIAL_SCORE_FACTOR } else { score }
    }

    fn clear_views(&self) -> impl Iterator<Item = usize> {
        self.views.iter().filter(|(_, score)| *score >= CLEAR * self.views[0].1).map(|&(view, _)| view)
    }

    /// Whether the two are different windows' readings of one object, such as a rider with and without her legs.
    fn is_rival_of(&self, other: &Self) -> bool {
        let (own, others) = (self.bounds(), other.bounds());
        let is_nested = own.fraction_inside(&others).max(others.fraction_inside(&own)) > NESTED;
        own.iou(&others) > if is_nested { COMPARABLE } else { CLOSE }
            && !self.clear_views().any(|view| other.clear_views().any(|same| same == view))
    }
}

/// Gathers what the windows of one image found.
pub(super) struct Merger {
    image_bounds: BoundingBox,
    tile: [u32; 2],
    views: usize,
    by_class: BTreeMap<usize, Vec<TileDetection>>,
}

impl Merger {
    /// For an image whose smallest tiles have the size `tile`.
    pub fn new(image: Window, tile: [u32; 2]) -> Self {
        Self { image_bounds: image.bounds(), tile, views: 0, by_class: BTreeMap::new() }
    }

    /// Takes what was found in a window, in that window's pixels.
    pub fn add(&mut self, window: Window, found: Vec<Detection>) {
        let (seams, borders) = (window.bounds().to_array(), self.image_bounds.to_array());
        for Detection { class, score, bounds } in found {
            let edges = bounds.translate(seams[0], seams[1]).to_array();
            let is_cut = std::array::from_fn(|side| {
                let reach = SEAM * window.size[side % 2] as f32;
                seams[side] != borders[side] && (edges[side] - seams[side]).abs() < reach
            });
            let score = if is_cut.contains(&true) { score * TRUNCATED_SCORE_FACTOR } else { score };
            let (weights, views) = ([score * score; 4], vec![(self.views, score)]);
            self.by_class.entry(class).or_default().push(TileDetection {
                score,
                edges,
                is_cut,
                weights,
                views,
            });
        }
        self.views += 1;
    }

    /// The objects, best first. Boxes of a class whose IoU is over `iou_threshold` are one object.
    pub fn finish(self, iou_threshold: f32) -> Vec<Detection> {
        let mut found = Vec::new();
        for (class, mut detections) in self.by_class {
            detections.sort_by(|a, b| b.score.total_cmp(&a.score));
            // The two ends of a long object meet only once its middle has joined one of them.
            let mut before = usize::MAX;
            while detections.len() < before {
                before = detections.len();
                detections = join(detections, self.tile, iou_threshold);
            }
            let detection = |one: TileDetection| Detection { class, score: one.score, bounds: one.bounds() };
            found.extend(settle(detections, self.tile).into_iter().map(detection));
        }
        found.retain(|found| !found.bounds.is_empty());
        found.sort_unstable_by(Detection::rank);
        found
    }
}

/// Lets each detection, best first, join the better one that is most like it.
fn join(detections: Vec<TileDetection>, tile: [u32; 2], iou_threshold: f32) -> Vec<TileDetection> {
    let mut kept = SpatialIndex::new(tile);
    for detection in detections {
        let alike = kept.near(&detection).map(|(index, better)| (index, better.similarity(&detection)));
        match alike.filter(|&(_, similarity)| similarity > iou_threshold).max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((index, _)) => {
                kept.all[index].absorb(detection);
                kept.list(index);
            }
            None => kept.push(detection),
        }
    }
    kept.all
}

/// Assigns each object its final score.
fn settle(mut objects: Vec<TileDetection>, tile: [u32; 2]) -> Vec<TileDetection> {
    objects.iter_mut().for_each(|object| object.score = object.merged_score());
    objects.sort_by(|a, b| b.score.total_cmp(&a.score));
    let mut kept = SpatialIndex::new(tile);
    for mut object in objects {
        let is_doubted =
            kept.near(&object).any(|(_, other)| other.score >= object.score && other.is_rival_of(&object));
        object.score *= if is_doubted { PARTIAL_SCORE_FACTOR } else { 1.0 };
        kept.push(object);
    }
    kept.all
}

/// Detections, listed by the tile-sized cells that they touch, so that the work grows only with the image's area.
struct SpatialIndex {
    all: Vec<TileDetection>,
    cell: [u32; 2],
    lists: HashMap<[u32; 2], Vec<usize>>,
}

impl SpatialIndex {
    fn new(cell: [u32; 2]) -> Self {
        Self { all: Vec::new(), cell, lists: HashMap::new() }
    }

    fn cells(&self, detection: &TileDetection) -> impl Iterator<Item = [u32; 2]> + use<> {
        let [left, top, right, bottom] =
            std::array::from_fn(|side| detection.edges[side] as u32 / self.cell[side % 2]);
        (top..=bottom).flat_map(move |row| (left..=right).map(move |column| [column, row]))
    }

    fn push(&mut self, detection: TileDetection) {
        self.all.push(detection);
        self.list(self.all.len() - 1);
    }

    fn list(&mut self, index: usize) {
        for cell in self.cells(&self.all[index]) {
            let list = self.lists.entry(cell).or_default();
            if !list.contains(&index) {
                list.push(index);
            }
        }
    }

    /// Those that share a cell with `detection`, some more than once.
    fn near(&self, detection: &TileDetection) -> impl Iterator<Item = (usize, &TileDetection)> {
        let lists = self.cells(detection).filter_map(|cell| self.lists.get(&cell));
        lists.flatten().map(|&index| (index, &self.all[index]))
    }
}

#[cfg(test)]
mod tests {
    use foveate_data::tiles::Grid;
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// The confident boxes from a detector that finds whatever shows, if it is not too small for the window.
    fn merged(objects: &[BoundingBox], overlap: f64) -> Vec<BoundingBox> {
        let windows = Grid { tile: [100, 100], overlap }.windows([700, 500]);
        let (mut merger, rng) = (Merger::new(windows[0], [100, 100]), &mut ChaCha8Rng::seed_from_u64(0));
        for window in windows {
            let area = window.bounds();
            let parts =
                objects.iter().map(|all| all.translate(-area.x1, -area.y1).clip(area.width(), area.height()));
            let seen = parts.filter(|part| part.width().min(part.height()) > 0.06 * area.width());
            let found = seen.map(|bounds| Detection { class: 0, score: rng.random_range(0.5..0.7), bounds });
            merger.add(window, found.collect());
        }
        merger.finish(0.5).iter().filter(|found| found.score >= 0.3).map(|found| found.bounds).collect()
    }

    #[track_caller]
    fn assert_each_is_found_once(objects: &[BoundingBox]) {
        for overlap in [0.2, 0.4] {
            let found = merged(objects, overlap);
            assert_eq!(found.len(), objects.len(), "{objects:?} gave {found:?}");
            for object in objects {
                assert!(found.iter().any(|own| own.iou(object) > 0.9), "{object:?} in {found:?}");
            }
        }
    }

    #[test]
    fn objects_of_any_size_give_one_box_wherever_the_seams_are() {
        let rng = &mut ChaCha8Rng::seed_from_u64(1);
        for max in [30.0, 90.0, 400.0].repeat(10) {
            let mut objects: Vec<BoundingBox> = Vec::new();
            for _ in 0..60 {
                let [width, height] = [(); 2].map(|()| rng.random_range(15.0..max));
                let [x, y] = [700.0 - width, 500.0 - height].map(|room| rng.random_range(0.0..room));
                let object = BoundingBox::from_corner(x, y, width, height);
                if objects.iter().all(|other| other.intersection(&object) == 0.0) {
                    objects.push(object);
                }
            }
            assert_each_is_found_once(&objects);
        }
    }

    #[test]
    fn a_pole_that_no_window_sees_whole_is_joined() {
        assert_each_is_found_once(&[BoundingBox::new(20.0, 240.0, 680.0, 248.0)]);
    }

    #[test]
    fn neighbours_stay_apart() {
        for step in [45.0, 35.0] {
            let row =
                (0..14).map(|place| BoundingBox::from_corner(9.0 + place as f32 * step, 70.0, 45.0, 50.0));
            assert_each_is_found_once(&Vec::from_iter(row));
        }
        let (parent, child) = ([200.0, 100.0, 380.0, 400.0], [250.0, 300.0, 280.0, 350.0]);
        assert_each_is_found_once(&[parent.into(), child.into()]);
    }
}
