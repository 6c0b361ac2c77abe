//! The geometry of pooling from regions of a map, which the reference device and the back ends share.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::shape::Shape;

/// A move changes a side's logarithm by at most this.
pub const MAX_LOG_GROWTH: f32 = 4.0;

/// How the cells of a bin become one value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// The maximum, with the region rounded to whole cells (Girshick 2015). An empty bin gives zero.
    Max,
    /// The mean of bilinear samples, about one a cell (He et al. 2017, with half-pixel centres).
    Align,
}

/// A grid of bins that is laid over each region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionGrid {
    /// The bins down, and across.
    pub side: usize,
    /// The pixels to a side of the map's cells.
    pub stride: usize,
    /// What a bin computes.
    pub pooling: Pooling,
}

/// A row of a network's input of regions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Region {
    /// The sample of the map that it lies in. A number beyond the last means the last.
    pub sample: usize,
    /// Left, top, right and bottom, in pixels.
    pub edges: [f32; 4],
    /// The width and height of the part of the map that it must stay in, in pixels.
    pub limits: [f32; 2],
}

impl Region {
    /// The values in a row.
    pub const CHANNELS: usize = 7;

    /// The region that stands for one row, in [`Builder::gather`](crate::Builder::gather).
    pub fn row(row: usize) -> Self {
        Self { sample: row, edges: [0.0, 0.0, 1.0, 1.0], limits: [1.0; 2] }
    }

    /// As a row of the input.
    pub fn to_row(self) -> [f32; Self::CHANNELS] {
        let (sample, [x1, y1, x2, y2], [width, height]) = (self.sample as f32, self.edges, self.limits);
        [sample, x1, y1, x2, y2, width, height]
    }

    /// From a row of the input, for a map of this shape. Whatever the row holds, the result lies in the map.
    pub fn from_row(row: &[f32], map: Shape, stride: usize) -> Self {
        let limit = |limit: f32, cells: usize| limit.max(1.0).min((cells * stride) as f32);
        Self {
            sample: (row[0] as usize).min(map.n - 1),
            edges: [row[1], row[2], row[3], row[4]],
            limits: [limit(row[5], map.w), limit(row[6], map.h)],
        }
    }

    /// Its edges after a move, clipped to the limits and at least a pixel apart.
    ///
    /// A move is empty; or shifts the centre by fractions of the width and height; or also gives the logarithms of
    /// factors on those.
    pub fn window(&self, change: &[f32]) -> [f32; 4] {
        let [(x1, x2), (y1, y2)] = [0, 1].map(|axis| {
            let (mut start, mut end, limit) = (self.edges[axis], self.edges[axis + 2], self.limits[axis]);
            if let Some(shift) = change.get(axis) {
                let growth =
                    change.get(axis + 2).map_or(0.0, |log| log.clamp(-MAX_LOG_GROWTH, MAX_LOG_GROWTH));
                let (centre, half) =
                    (start + (0.5 + shift) * (end - start), 0.5 * (end - start) * growth.exp());
                (start, end) = (centre - half, centre + half);
            }
            // These calls also replace what is not a number.
            let start = start.min(limit - 1.0).max(0.0);
            (start, end.min(limit).max(start + 1.0))
        });
        [x1, y1, x2, y2]
    }
}

impl RegionGrid {
    /// For [`Pooling::Max`]: the cells of a bin, on an axis of `cells` where the window has these `edges`.
    #[inline]
    pub fn cells(&self, edges: [f32; 2], bin: usize, cells: usize) -> Range<usize> {
        let [first, last] = edges.map(|edge| (edge / self.stride as f32).round() as usize);
        let length = (last - first + 1) as f32 / self.side as f32;
        let end = ((bin + 1) as f32 * length).ceil() as usize;
        (first + (bin as f32 * length) as usize).min(cells)..(first + end).min(cells)
    }

    /// For [`Pooling::Align`]: where a bin's samples lie on such an axis, with cell `i` at `i`.
    #[inline]
    pub fn samples(&self, edges: [f32; 2], bin: usize, cells: usize) -> impl ExactSizeIterator<Item = f32> {
        let length = (edges[1] - edges[0]) / (self.stride * self.side) as f32;
        let (start, count) =
            (edges[0] / self.stride as f32 - 0.5 + bin as f32 * length, length.ceil().max(1.0));
        let position = move |i| (start + (i as f32 + 0.5) * length / count).clamp(0.0, (cells - 1) as f32);
        (0..count as u32).map(position)
    }
}
