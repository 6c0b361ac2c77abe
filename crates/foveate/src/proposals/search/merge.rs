//! Greedy merging of the most similar neighbours, up to the whole image.

use std::collections::BinaryHeap;

use super::describe::{Part, Parts, enclose};

/// The terms of a similarity.
#[derive(Debug, Clone, Copy)]
pub(super) enum Similarity {
    ColourTextureSizeFill,
    TextureSizeFill,
    Fill,
    Size,
}

impl Similarity {
    /// From 0 to 1 for each term, in an image of `area` pixels.
    fn between(self, a: &Part, b: &Part, area: f32) -> f32 {
        let [left, top, right, bottom] = enclose(a.edges, b.edges).map(f32::from);
        let size = 1.0 - (a.size + b.size) / area;
        let fill = 1.0 - ((right - left) * (bottom - top) - a.size - b.size) / area;
        match self {
            Self::ColourTextureSizeFill => {
                shared(&a.colour, &b.colour) + shared(&a.texture, &b.texture) + size + fill
            }
            Self::TextureSizeFill => shared(&a.texture, &b.texture) + size + fill,
            Self::Fill => fill,
            Self::Size => size,
        }
    }
}

/// The intersection of two histograms.
fn shared(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0f32; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|lane| sums[lane] += if a[lane] < b[lane] { a[lane] } else { b[lane] });
    }
    sums.iter().sum()
}

fn union(a: &Part, b: &Part) -> Part {
    let size = a.size + b.size;
    let (fraction, rest) = (a.size / size, b.size / size);
    Part {
        edges: enclose(a.edges, b.edges),
        size,
        colour: std::array::from_fn(|bin| fraction * a.colour[bin] + rest * b.colour[bin]),
        texture: std::array::from_fn(|bin| fraction * a.texture[bin] + rest * b.texture[bin]),
    }
}

/// The box of every part, and then of every merger in its order.
pub(super) fn hierarchy(first: &Parts, similarity: Similarity) -> Vec<[u16; 4]> {
    let (mut parts, mut neighbours) = (Vec::with_capacity(2 * first.parts.len()), first.neighbours.clone());
    parts.extend_from_slice(&first.parts);
    let area = parts.iter().map(|part| part.size).sum();
    // Floats that are not negative rise with their bits.
    let entry = |parts: &[Part], a: u32, b: u32| {
        (similarity.between(&parts[a as usize], &parts[b as usize], area).max(0.0).to_bits(), a, b)
    };
    let pairs =
        (0..).zip(&neighbours).flat_map(|(a, own)| own.iter().filter(move |&&b| a < b).map(move |&b| (a, b)));
    let mut waiting: BinaryHeap<_> = pairs.map(|(a, b)| entry(&parts, a, b)).collect();
    let mut is_merged = vec![false; 2 * parts.len()];
    while let Some((_, a, b)) = waiting.pop().filter(|_| parts.len() + 1 < is_merged.len()) {
        let (a, b, new) = (a as usize, b as usize, parts.len() as u32);
        if is_merged[a] || is_merged[b] {
            continue;
        }
        (is_merged[a], is_merged[b]) = (true, true);
        parts.push(union(&parts[a], &parts[b]));
        let mut around = std::mem::take(&mut neighbours[a]);
        around.append(&mut neighbours[b]);
        around.retain(|&other| {
            let is_new = !is_merged[other as usize] && neighbours[other as usize].last() != Some(&new);
            if is_new {
                neighbours[other as usize].push(new);
                waiting.push(entry(&parts, other, new));
            }
            is_new
        });
        neighbours.push(around);
    }
    parts.iter().map(|part| part.edges).collect()
}
