//! Graph segmentation (Felzenszwalb and Huttenlocher 2004).

use super::colour::Planes;

/// Weights are rounded to this many steps a level, so that one counting pass sorts them.
const STEPS: f32 = 8.0;
/// Beyond the greatest distance between two colours.
const WEIGHTS: usize = 4096;

/// The edges between each pixel and its right and lower neighbours, lightest first.
pub(super) struct Edges {
    /// Twice the first pixel's index, plus one if the other is below it.
    sorted: Vec<u32>,
    /// Where the edges of each weight end.
    ends: Vec<u32>,
    width: u32,
    pixels: usize,
}

/// The segment of each pixel.
pub(super) struct Segments {
    pub labels: Vec<u32>,
    pub count: usize,
}

impl Edges {
    pub fn new(planes: &Planes) -> Self {
        let (width, pixels) = (planes.width, planes.width * planes.height);
        let [mut across, down] = [1, width].map(|offset| weights(planes, offset));
        across.iter_mut().skip(width - 1).step_by(width).for_each(|weight| *weight = ABSENT);
        let mut ends = vec![0u32; WEIGHTS];
        across.iter().chain(&down).for_each(|&weight| ends[usize::from(weight) % WEIGHTS] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut sorted = vec![0; 2 * pixels];
        for (edge, (across, down)) in (0..).step_by(2).zip(across.into_iter().zip(down)) {
            for (edge, weight) in [(edge, across), (edge + 1, down)] {
                let end = &mut ends[usize::from(weight) % WEIGHTS];
                sorted[*end as usize] = edge;
                *end += 1;
            }
        }
        ends.pop();
        Self { sorted, ends, width: width as u32, pixels }
    }

    /// Segments of at least `k` pixels. A greater `k` favours larger ones.
    pub fn segment(&self, k: u32) -> Segments {
        // Twice the paper's allowance suits four neighbours, where it has eight. It was chosen on VOC07 trainval.
        let allowance = 2.0 * k as f32;
        let mut forest = Forest {
            parents: (0..self.pixels as u32).collect(),
            trees: vec![Tree { size: 1, limit: allowance }; self.pixels],
        };
        let (mut refused, mut start) = (Vec::new(), 0);
        for (step, &end) in self.ends.iter().enumerate() {
            let weight = step as f32 / STEPS;
            for &edge in &self.sorted[start..end as usize] {
                let pixel = edge / 2;
                let pair = [forest.root(pixel), forest.root(pixel + 1 + (edge % 2) * (self.width - 1))];
                if pair[0] == pair[1] {
                    continue;
                }
                let [a, b] = pair.map(|root| forest.trees[root as usize]);
                if (weight <= a.limit) & (weight <= b.limit) {
                    forest.join(pair, weight + allowance / (a.size + b.size) as f32);
                } else if a.size.min(b.size) < k {
                    refused.push(pair);
                }
            }
            start = end as usize;
        }
        for pair in refused {
            let pair = pair.map(|pixel| forest.root(pixel));
            let [a, b] = pair.map(|root| forest.trees[root as usize].size);
            if (pair[0] != pair[1]) & (a.min(b) < k) {
                forest.join(pair, 0.0);
            }
        }
        forest.into_segments()
    }
}

/// The weight of an edge that leaves the image.
const ABSENT: u16 = WEIGHTS as u16 - 1;

/// For each pixel, the rounded distance from its colour to that of the pixel `offset` later.
fn weights(planes: &Planes, offset: usize) -> Vec<u16> {
    /// Adding this rounds to a whole number, and leaves that number in the lowest bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    let pixels = planes.width * planes.height;
    let mut squares = vec![0.0f32; pixels - offset];
    for plane in &planes.channels {
        for (sum, (a, b)) in squares.iter_mut().zip(plane.iter().zip(&plane[offset..])) {
            *sum += (a - b) * (a - b);
        }
    }
    // A single channel counts as a grey image's three.
    let scale = STEPS * (3.0 / planes.channels.len() as f32).sqrt();
    let mut weights = Vec::with_capacity(pixels);
    weights.extend(squares.iter().map(|sum| (sum.sqrt() * scale + ROUNDER).to_bits() as u16));
    weights.resize(pixels, ABSENT);
    weights
}

#[derive(Clone, Copy)]
struct Tree {
    size: u32,
    /// The heaviest edge that it may still grow by.
    limit: f32,
}

/// Disjoint sets of pixels.
struct Forest {
    parents: Vec<u32>,
    trees: Vec<Tree>,
}

impl Forest {
    #[inline(always)]
    fn root(&mut self, pixel: u32) -> u32 {
        let parents = &mut self.parents[..];
        // Nearly every pixel is within two links of its root, and following both saves a doubtful branch.
        let mut root = parents[parents[pixel as usize] as usize];
        while parents[root as usize] != root {
            root = parents[root as usize];
        }
        parents[pixel as usize] = root;
        root
    }

    #[inline(always)]
    fn join(&mut self, pair: [u32; 2], limit: f32) {
        let sizes = pair.map(|root| self.trees[root as usize].size);
        let larger = usize::from(sizes[1] > sizes[0]);
        self.parents[pair[1 - larger] as usize] = pair[larger];
        self.trees[pair[larger] as usize] = Tree { size: sizes[0] + sizes[1], limit };
    }

    fn into_segments(mut self) -> Segments {
        let (mut numbers, mut count) = (vec![u32::MAX; self.parents.len()], 0);
        let label = |pixel| {
            let number = &mut numbers[pixel as usize];
            if *number == u32::MAX {
                (*number, count) = (count, count + 1);
            }
            *number
        };
        let labels = (0..self.parents.len() as u32).map(|pixel| self.root(pixel)).map(label).collect();
        Segments { labels, count: count as usize }
    }
}
