//! Finding copies and near-copies among images, in time that grows about as their number does.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;

use image::DynamicImage;
use image::metadata::Orientation;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::boxes::BoundingBox;
use crate::picture::Header;

const SIDE: usize = 16;
const CELLS: usize = SIDE * SIDE;
/// The side of the grid that is softened down to [`SIDE`].
const FINE: usize = 2 * SIDE;
/// The length of a pattern as a vector, chosen so that its cells fit a byte.
const LENGTH: f32 = 400.0;

/// How well two patterns must correlate for their images to be near-copies.
#[derive(Clone, Copy)]
pub(crate) struct CorrelationThreshold {
    detailed: f32,
    /// For a few objects on a plain ground, which match others by chance far more often.
    plain: f32,
}

/// A shift or crop of 2% gives about 0.9; unrelated photographs reach 0.55 in a few pairs of a million.
pub(crate) const ANY_PAIR: CorrelationThreshold = CorrelationThreshold { detailed: 0.78, plain: 0.98 };
/// For two images whose names follow each other, as frames of a video do.
pub(crate) const ADJACENT_PAIR: CorrelationThreshold = CorrelationThreshold { detailed: 0.58, plain: 0.9 };

/// How many times the images are sorted by a random key that near-copies are likely to share.
const SORTINGS: u64 = 24;
/// How many comparisons each sorting may make, though never under [`MIN_WINDOW`] for each image.
const COMPARISONS: usize = 200_000;
const MIN_WINDOW: usize = 6;

/// Local contrast on a coarse grid. It survives resizing, compression and changes of light.
#[derive(Clone)]
struct Pattern([i8; CELLS]);

/// What an image looks like.
#[derive(Clone)]
pub(crate) struct PerceptualHash {
    as_stored: Pattern,
    /// The same for all eight mirrored and turned versions of the image.
    levelled: Pattern,
    is_plain: bool,
}

impl PerceptualHash {
    pub fn of(image: &DynamicImage) -> Self {
        let fine = brightness(image);
        let (contrast, is_plain) = (local_contrast(&soften(&fine)), is_plain(fine));
        Self { as_stored: Pattern::new(&contrast), levelled: Pattern::new(&level(&contrast)), is_plain }
    }

    /// The correlation of the two patterns, whichever way up they are.
    pub fn measure_similarity(&self, other: &Self) -> f32 {
        self.as_stored.correlation(&other.as_stored).max(self.levelled.correlation(&other.levelled))
    }

    /// The flip or rotation that makes `other` most like this image.
    pub fn find_orientation(&self, other: &Self) -> Orientation {
        let correlate = |orientation| {
            let (grid, mut turned) =
                (Header { stored_size: (SIDE as u32, SIDE as u32), orientation }, Pattern([0; CELLS]));
            for (cell, &value) in other.as_stored.0.iter().enumerate() {
                let bounds = grid.turn_upright(&BoundingBox::from_corner(
                    (cell % SIDE) as f64,
                    (cell / SIDE) as f64,
                    1.0,
                    1.0,
                ));
                turned.0[bounds.y1 as usize * SIDE + bounds.x1 as usize] = value;
            }
            (self.as_stored.correlation(&turned), orientation)
        };
        // In reverse, so that a tie gives the identity.
        let best = (1..=8)
            .rev()
            .filter_map(Orientation::from_exif)
            .map(correlate)
            .max_by(|a, b| a.0.total_cmp(&b.0));
        best.map_or(Orientation::NoTransforms, |(_, orientation)| orientation)
    }

    pub fn resembles(&self, other: &Self, threshold: CorrelationThreshold) -> bool {
        let min_correlation = |threshold: CorrelationThreshold| {
            if self.is_plain || other.is_plain { threshold.plain } else { threshold.detailed }
        };
        self.as_stored.correlation(&other.as_stored) >= min_correlation(threshold)
            || self.levelled.correlation(&other.levelled) >= min_correlation(ANY_PAIR)
    }
}

impl Pattern {
    fn new(cells: &[f32; CELLS]) -> Self {
        let length = cells.iter().map(|cell| cell * cell).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        Self(cells.map(|cell| (cell / length * LENGTH).round() as i8))
    }

    fn correlation(&self, other: &Self) -> f32 {
        let products = self.0.iter().zip(&other.0).map(|(&a, &b)| i32::from(a).wrapping_mul(b.into()));
        products.fold(0, i32::wrapping_add) as f32 / (LENGTH * LENGTH)
    }
}

/// The mean brightness of each cell of the fine grid.
fn brightness(image: &DynamicImage) -> Vec<f32> {
    let (width, height) = (image.width() as usize, image.height() as usize);
    match image.as_rgb8() {
        Some(colour) => cell_means(colour, width, height),
        None => cell_means(&image.to_luma16(), width, height),
    }
}

fn cell_means<T: Copy + Into<u32>>(levels: &[T], width: usize, height: usize) -> Vec<f32> {
    let channels = levels.len() / (width * height);
    let span = |cell: usize, size: usize| {
        let start = ((cell * size + FINE / 2) / FINE).min(size - 1);
        start..(((cell + 1) * size + FINE / 2) / FINE).max(start + 1)
    };
    let mean = |cell: usize| {
        let (rows, columns) = (span(cell / FINE, height), span(cell % FINE, width));
        let run =
            |row: usize| &levels[(row * width + columns.start) * channels..][..columns.len() * channels];
        let sum = |run: &[T]| run.iter().fold(0_u64, |sum, &level| sum.wrapping_add(level.into().into()));
        rows.clone().map(run).map(sum).sum::<u64>() as f32 / (rows.len() * columns.len() * channels) as f32
    };
    (0..FINE * FINE).map(mean).collect()
}

/// Whether most of the fine grid is a ground that is flat, or that shades along the axes.
fn is_plain(mut fine: Vec<f32>) -> bool {
    for (line_step, cell_step) in [(FINE, 1), (1, FINE)] {
        for line in 0..FINE {
            let cells: [usize; FINE] = std::array::from_fn(|index| line * line_step + index * cell_step);
            let median = *cells.map(|cell| fine[cell]).select_nth_unstable_by(FINE / 2, f32::total_cmp).1;
            cells.into_iter().for_each(|cell| fine[cell] -= median);
        }
    }
    let strongest = fine.iter().fold(0.0, |strongest, cell| cell.abs().max(strongest));
    fine.iter().filter(|cell| cell.abs() > 0.1 * strongest).count() < fine.len() / 4
}

/// The weighted mean of a square grid's cells from `row` and `column` on; the border repeats outwards.
fn filter(grid: &[f32], side: usize, row: isize, column: isize, weights: &[f32]) -> f32 {
    let taps = |start: isize| (start..).map(|index| index.clamp(0, side as isize - 1) as usize).zip(weights);
    let along =
        |row: usize| taps(column).map(|(column, weight)| grid[row * side + column] * weight).sum::<f32>();
    taps(row).map(|(row, weight)| along(row) * weight).sum()
}

/// Halves the grid with overlapping cells, so that a small shift changes little, and scales its range to 1.
fn soften(fine: &[f32]) -> [f32; CELLS] {
    let start = |index: usize| 2 * index as isize - 1;
    let weights = [0.125, 0.375, 0.375, 0.125];
    let grid =
        std::array::from_fn(|cell| filter(fine, FINE, start(cell / SIDE), start(cell % SIDE), &weights));
    let (low, high) =
        grid.iter().fold((f32::MAX, f32::MIN), |(low, high), &cell| (low.min(cell), high.max(cell)));
    // What varies by less than this is rounding, and not a pattern.
    grid.map(|cell| if high - low > high * 1e-3 { (cell - low) / (high - low) } else { 0.0 })
}

/// How each cell differs from those around it. Bars and frames vary along one axis only, and are taken out
/// so that unrelated images which share them still differ.
fn local_contrast(grid: &[f32; CELLS]) -> [f32; CELLS] {
    let around =
        |cell: usize| filter(grid, SIDE, (cell / SIDE) as isize - 2, (cell % SIDE) as isize - 2, &[0.2; 5]);
    let contrast: [f32; CELLS] = std::array::from_fn(|cell| grid[cell] - around(cell));
    let mean = |start: usize, step: usize| {
        contrast[start..].iter().step_by(step).take(SIDE).sum::<f32>() / SIDE as f32
    };
    let rows: [f32; SIDE] = std::array::from_fn(|row| mean(row * SIDE, 1));
    let columns: [f32; SIDE] = std::array::from_fn(|column| mean(column, SIDE));
    let overall = rows.iter().sum::<f32>() / SIDE as f32;
    std::array::from_fn(|cell| {
        let rest = contrast[cell] - rows[cell / SIDE] - columns[cell % SIDE] + overall;
        // Compressed, so that a few hard edges do not outweigh all the rest.
        if rest.abs() < 0.002 { 0.0 } else { rest / (rest.abs() + 0.05) }
    })
}

/// The cells mirrored and transposed so that their weight lies towards one fixed half of one quadrant.
fn level(cells: &[f32; CELLS]) -> [f32; CELLS] {
    let offset = |index: usize| index as f32 - (SIDE - 1) as f32 / 2.0;
    let moment = |index: fn(usize) -> usize| {
        (0..CELLS).map(|cell| cells[cell].abs() * offset(index(cell))).sum::<f32>()
    };
    let (rightward, downward) = (moment(|cell| cell % SIDE), moment(|cell| cell / SIDE));
    let towards = |index: usize, moment: f32| if moment < 0.0 { SIDE - 1 - index } else { index };
    std::array::from_fn(|cell| {
        let (row, column) = (cell / SIDE, cell % SIDE);
        let (row, column) = if downward.abs() > rightward.abs() { (column, row) } else { (row, column) };
        cells[towards(row, downward) * SIDE + towards(column, rightward)]
    })
}

/// Images joined into groups, each known by its first member.
pub(crate) struct Groups(Vec<usize>);

impl Groups {
    /// Groups the images that have the same bytes.
    pub fn of_copies(digests: impl ExactSizeIterator<Item = impl Hash + Eq>) -> Self {
        let mut groups = Self((0..digests.len()).collect());
        groups.join_equal(digests.map(Some));
        groups
    }

    /// Also joins near-copies: augmented versions, and neighbouring frames.
    pub fn join_near_copies(&mut self, images: &[(&Path, &PerceptualHash)]) {
        self.join_equal(images.iter().map(|(path, _)| roboflow_original(path)));
        let mut by_name: Vec<_> = (0..images.len()).collect();
        by_name.sort_by_cached_key(|&index| name_order(images[index].0));
        let alike_in = |order: &[usize], window: usize, threshold: CorrelationThreshold| {
            let pairs = order
                .iter()
                .enumerate()
                .flat_map(|(rank, &a)| order[rank + 1..].iter().take(window).map(move |&b| (a, b)));
            pairs.filter(|&(a, b)| images[a].1.resembles(images[b].1, threshold)).collect::<Vec<_>>()
        };
        let window = (COMPARISONS / images.len().max(1)).max(MIN_WINDOW);
        let sortings = if window >= images.len() { 1 } else { SORTINGS };
        let found: Vec<_> = (0..sortings)
            .into_par_iter()
            .map(|seed| alike_in(&random_order(images, seed), window, ANY_PAIR))
            .collect();
        for (a, b) in found.into_iter().flatten().chain(alike_in(&by_name, 2, ADJACENT_PAIR)) {
            self.join(a, b);
        }
    }

    /// The first member of an image's group.
    pub fn find(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }

    fn join_equal(&mut self, keys: impl Iterator<Item = Option<impl Hash + Eq>>) {
        let mut first_with = HashMap::new();
        for (index, key) in keys.enumerate() {
            if let Some(key) = key {
                self.join(*first_with.entry(key).or_insert(index), index);
            }
        }
    }
}

/// `a_jpg` for `a_jpg.rf.3f9c.jpg`, the name of each augmented version of `a.jpg`.
pub(crate) fn roboflow_original(path: &Path) -> Option<&str> {
    Some(path.file_name()?.to_str()?.rsplit_once(".rf.")?.0)
}

/// A key that puts `frame_9` just before `frame_10`, whichever split's directory each is in.
pub(crate) fn name_order(path: &Path) -> (String, usize, String) {
    let stem = roboflow_original(path).map_or_else(|| crate::files::stem(path), str::to_owned);
    (stem.replace(|c: char| c.is_ascii_digit(), ""), stem.len(), stem)
}

/// The images sorted by which side of 32 random planes they lie on.
fn random_order(images: &[(&Path, &PerceptualHash)], seed: u64) -> Vec<usize> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let planes: Vec<_> = (0..32).map(|_| Pattern(std::array::from_fn(|_| random.random()))).collect();
    let mut order: Vec<_> = (0..images.len()).collect();
    order.sort_by_cached_key(|&index| {
        let PerceptualHash { as_stored, levelled, .. } = images[index].1;
        let pattern = if seed.is_multiple_of(2) { levelled } else { as_stored };
        planes.iter().fold(0_u32, |key, plane| key << 1 | u32::from(plane.correlation(pattern) > 0.0))
    });
    order
}
