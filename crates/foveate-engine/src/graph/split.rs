//! Cutting a network in two, so that the first part can run once for many runs of the second.

use super::network::{Graph, Network, Node, Value};
use super::op::Op;
use crate::error::Result;

impl Graph {
    /// The nodes before `cut` that later ones read, in order.
    pub fn frontier(&self, cut: Value) -> Vec<Value> {
        let reads = self.nodes[cut.0..].iter().flat_map(|node| &node.inputs).chain(&self.outputs);
        let mut frontier: Vec<_> = reads.copied().filter(|&value| value < cut).collect();
        frontier.sort_unstable();
        frontier.dedup();
        frontier
    }

    /// The nodes from `cut` on, with the [`frontier`](Self::frontier) as their first inputs. All parameters stay.
    pub fn from_node(&self, cut: Value) -> Self {
        let frontier = self.frontier(cut);
        let input = |value: &Value| Node { op: Op::Input, inputs: Vec::new(), ..self.nodes[value.0].clone() };
        let moved = |value: &Value| {
            Value(frontier.binary_search(value).unwrap_or_else(|count| count + value.0 - cut.0))
        };
        let copy = |node: &Node| Node { inputs: node.inputs.iter().map(moved).collect(), ..node.clone() };
        Self {
            nodes: frontier.iter().map(input).chain(self.nodes[cut.0..].iter().map(copy)).collect(),
            params: self.params.clone(),
            outputs: self.outputs.iter().map(moved).collect(),
        }
    }
}

impl Network {
    /// The network of the nodes before `cut`, whose outputs are the [`frontier`](Graph::frontier).
    pub fn before_node(&self, cut: Value) -> Result<Self> {
        let nodes = self.graph.nodes[..cut.0].to_vec();
        self.with_graph(Graph { nodes, params: self.graph.params.clone(), outputs: self.graph.frontier(cut) })
    }

    /// Another graph on the same parameters, with only the weights that it uses.
    pub fn with_graph(&self, graph: Graph) -> Result<Self> {
        graph.validate()?;
        let mut weights = vec![Vec::new(); self.weights.len()];
        for id in graph.nodes.iter().flat_map(|node| node.op.params()) {
            weights
                .iter_mut()
                .zip(&self.weights)
                .skip(id.0)
                .take(1)
                .for_each(|(to, from)| to.clone_from(from));
        }
        Self { graph, weights }.prune()
    }
}
