//! What is known of each segment: its place, its neighbours, and histograms of its colour and texture.

use super::colour::Planes;
use super::segment::Segments;

const COLOUR_BINS: usize = 25;
/// Ten for each of a direction's two senses.
const GRADIENT_BINS: usize = 20;
const DIRECTIONS: usize = 4;
/// Three channels' bins, in whole vector registers.
const COLOUR: usize = 80;
const TEXTURE: usize = 3 * DIRECTIONS * GRADIENT_BINS;
/// Histograms count every second pixel of every second row, which the smoothing makes nearly as good as all.
const SPACING: usize = 2;

/// A connected part of the image.
#[derive(Clone)]
pub(super) struct Part {
    /// Left, top, right and bottom; the last two are just outside.
    pub edges: [u16; 4],
    /// In pixels.
    pub size: f32,
    /// Each histogram sums to 1.
    pub colour: [f32; COLOUR],
    pub texture: [f32; TEXTURE],
}

/// The first parts of a hierarchy.
pub(super) struct Parts {
    pub parts: Vec<Part>,
    /// For each part, those that touch it, in rising order.
    pub neighbours: Vec<Vec<u32>>,
}

/// For each counted pixel, its bin in each histogram.
pub(super) struct Bins {
    width: usize,
    /// A plane for each channel.
    colour: Vec<Vec<u8>>,
    /// A plane for each channel and direction.
    texture: Vec<Vec<u8>>,
}

impl Bins {
    pub fn new(planes: &Planes, smooth: &Planes) -> Self {
        let Planes { width, height, .. } = *planes;
        let counted = width.div_ceil(SPACING) * height.div_ceil(SPACING);
        // Slopes are mostly slight, so their bins widen with the root.
        let slope_bins: [u8; 512] = std::array::from_fn(|index| {
            let gradient = index as f32 - 255.5;
            (10.0 + gradient.signum() * gradient.abs().sqrt().min(9.5)) as u8
        });
        let (mut colour, mut texture) = (Vec::new(), Vec::new());
        for (channel, (plane, smooth)) in planes.channels.iter().zip(&smooth.channels).enumerate() {
            let mut bins = Vec::with_capacity(counted);
            let bin =
                |level: &f32| (channel * COLOUR_BINS) as u8 + (level * (COLOUR_BINS as f32 / 256.0)) as u8;
            for row in plane.chunks_exact(width).step_by(SPACING) {
                bins.extend(row.iter().step_by(SPACING).map(bin));
            }
            colour.push(bins);
            for offset in [1, width + 1, width, width - 1] {
                let first = (texture.len() * GRADIENT_BINS) as u8;
                let bin = |pixel: usize| {
                    // The sides wrap around, which misjudges one pixel a row.
                    let gradient =
                        smooth[(pixel + offset).min(smooth.len() - 1)] - smooth[pixel.saturating_sub(offset)];
                    first + slope_bins[(gradient + 256.0) as i32 as usize % 512]
                };
                let mut bins = Vec::with_capacity(counted);
                for start in (0..height * width).step_by(SPACING * width) {
                    bins.extend((0..width.div_ceil(SPACING)).map(|x| bin(start + x * SPACING)));
                }
                texture.push(bins);
            }
        }
        Self { width, colour, texture }
    }

    pub fn describe(&self, segments: &Segments) -> Parts {
        let empty = Part {
            edges: [u16::MAX, u16::MAX, 0, 0],
            size: 0.0,
            colour: [0.0; COLOUR],
            texture: [0.0; TEXTURE],
        };
        let mut parts = vec![empty; segments.count];
        let mut neighbours = vec![Vec::new(); segments.count];
        let mut touch = |a: u32, b: u32| {
            if a != b && !neighbours[a as usize].iter().rev().any(|&known| known == b) {
                neighbours[a as usize].push(b);
                neighbours[b as usize].push(a);
            }
        };
        let mut above = &segments.labels[..self.width];
        for (y, row) in (0..).zip(segments.labels.chunks_exact(self.width)) {
            let mut x = 0;
            for run in row.chunk_by(u32::eq) {
                let (label, end) = (run[0], x + run.len());
                let part = &mut parts[label as usize];
                part.edges = enclose(part.edges, [x as u16, y, end as u16, y + 1]);
                part.size += run.len() as f32;
                // Two parts that touch down the image also meet at an end of one's run, or side by side.
                [row[x.saturating_sub(1)], above[x], above[end - 1]]
                    .into_iter()
                    .for_each(|other| touch(label, other));
                x = end;
            }
            let mut x = 0;
            for run in above.chunk_by(u32::eq) {
                touch(run[0], row[x]);
                x += run.len();
            }
            above = row;
        }
        neighbours.iter_mut().for_each(|own| own.sort_unstable());

        let rows = segments.labels.chunks_exact(self.width).step_by(SPACING);
        let counted: Vec<u32> = rows.flat_map(|row| row.iter().copied().step_by(SPACING)).collect();
        for (part, counts) in parts.iter_mut().zip(count(&counted, &self.colour, segments.count)) {
            normalise(&mut part.colour, &counts);
        }
        for (part, counts) in parts.iter_mut().zip(count(&counted, &self.texture, segments.count)) {
            normalise(&mut part.texture, &counts);
        }
        Parts { parts, neighbours }
    }
}

/// For each label, how often each bin occurs.
fn count(labels: &[u32], planes: &[Vec<u8>], segments: usize) -> Vec<[u32; 256]> {
    let mut counts = vec![[0; 256]; segments];
    for (pixel, &label) in labels.iter().enumerate() {
        let own = &mut counts[label as usize];
        planes.iter().for_each(|plane| own[usize::from(plane[pixel])] += 1);
    }
    counts
}

fn normalise(histogram: &mut [f32], counts: &[u32]) {
    let fraction = (counts.iter().sum::<u32>().max(1) as f32).recip();
    histogram.iter_mut().zip(counts).for_each(|(bin, &count)| *bin = count as f32 * fraction);
}

/// The smallest box around two.
pub(super) fn enclose(a: [u16; 4], b: [u16; 4]) -> [u16; 4] {
    [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])]
}
