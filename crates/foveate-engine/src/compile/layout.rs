//! The offsets of a graph's parameters in a flat buffer.

use crate::graph::Graph;

/// Parameters start on multiples of this many `f32`s.
const PARAM_ALIGNMENT: usize = 64;

/// Where each parameter lies in a buffer. The gaps between them hold zeros.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    /// The first `f32` of each parameter.
    pub offsets: Vec<usize>,
    /// The length of a buffer.
    pub total: usize,
}

impl Layout {
    /// The layout of a graph's parameters.
    pub fn of(graph: &Graph) -> Self {
        let mut layout = Self { offsets: Vec::new(), total: 0 };
        for param in &graph.params {
            layout.offsets.push(layout.total);
            layout.total += param.count().next_multiple_of(PARAM_ALIGNMENT);
        }
        layout
    }

    /// A buffer from one array per parameter.
    pub fn join(&self, arrays: &[Vec<f32>]) -> Vec<f32> {
        let mut buffer = vec![0.0; self.total];
        for (&offset, array) in self.offsets.iter().zip(arrays) {
            buffer[offset..][..array.len()].copy_from_slice(array);
        }
        buffer
    }

    /// One array per parameter from a buffer.
    pub fn split(&self, graph: &Graph, buffer: &[f32]) -> Vec<Vec<f32>> {
        let params = graph.params.iter().zip(&self.offsets);
        params.map(|(param, &offset)| buffer[offset..][..param.count()].to_vec()).collect()
    }
}
