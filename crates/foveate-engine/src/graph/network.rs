//! Nodes, parameters and weights.

use serde::{Deserialize, Serialize};

use super::op::{Op, ParamId};
use crate::error::Result;

/// The result of a node: an index into [`Graph::nodes`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Value(pub usize);

/// What a parameter is to an optimiser.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A convolution's kernel: learned, with weight decay.
    Kernel,
    /// A bias, or a batch norm's scale or shift: learned, without decay.
    Offset,
    /// A batch norm's running mean or variance.
    Statistic,
    /// Never changes.
    Constant,
}

impl Role {
    /// Whether gradient descent changes it.
    pub fn is_learned(self) -> bool {
        matches!(self, Self::Kernel | Self::Offset)
    }
}

/// A named array of weights.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Param {
    /// Unique in its graph, such as `backbone.conv_stem.weight`.
    pub name: String,
    /// `[out, height, width, in]` for a dense kernel, `[height, width, channels]` for a depth-wise one, and
    /// `[channels]` for the rest.
    pub dims: Vec<usize>,
    /// How it is trained.
    pub role: Role,
}

impl Param {
    /// The number of values.
    pub fn count(&self) -> usize {
        self.dims.iter().fold(1, |count, &dim| count.saturating_mul(dim))
    }
}

/// An operation applied to earlier nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Value>,
    /// The channels of its result.
    pub channels: usize,
    /// Marks by which a model's owner finds the node again. The engine only keeps them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
}

/// A network without its weights.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// Each node follows its inputs. The [`Op::Input`] nodes, in order, are the graph's inputs.
    pub nodes: Vec<Node>,
    /// The parameters that the nodes refer to.
    pub params: Vec<Param>,
    /// The results.
    pub outputs: Vec<Value>,
}

impl Graph {
    /// The parameter with this name.
    pub fn find(&self, name: &str) -> Option<ParamId> {
        self.params.iter().position(|param| param.name == name).map(ParamId)
    }

    /// For each node, how many nodes and outputs read it.
    pub(crate) fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for value in self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs) {
            counts[value.0] += 1;
        }
        counts
    }
}

/// A graph with its weights.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Network {
    /// The operations.
    pub graph: Graph,
    /// The values of each of `graph.params`, in row-major order.
    pub weights: Vec<Vec<f32>>,
}

impl Network {
    /// Checks that the graph is sound and the weights fit it. Any network that passes is safe to compile.
    pub fn validate(&self) -> Result<()> {
        self.graph.validate()?;
        self.graph.check_weights(&self.weights)
    }

    /// Drops the nodes and parameters that no output depends on. Inputs stay.
    pub(super) fn prune(self) -> Result<Self> {
        let Self { graph, mut weights } = self;
        graph.check_references()?;
        let mut live: Vec<bool> = graph.nodes.iter().map(|node| node.op == Op::Input).collect();
        graph.outputs.iter().for_each(|output| live[output.0] = true);
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            if live[index] {
                node.inputs.iter().for_each(|input| live[input.0] = true);
            }
        }

        let mut pruned = Self::default();
        let mut new_value = vec![Value(0); graph.nodes.len()];
        let mut new_param = vec![None; graph.params.len()];
        for (index, mut node) in graph.nodes.into_iter().enumerate().filter(|(index, _)| live[*index]) {
            node.inputs.iter_mut().for_each(|input| *input = new_value[input.0]);
            for id in node.op.params_mut() {
                let old = id.0;
                *id = *new_param[old].get_or_insert_with(|| {
                    pruned.graph.params.push(graph.params[old].clone());
                    pruned.weights.push(std::mem::take(&mut weights[old]));
                    ParamId(pruned.weights.len() - 1)
                });
            }
            new_value[index] = Value(pruned.graph.nodes.len());
            pruned.graph.nodes.push(node);
        }
        pruned.graph.outputs = graph.outputs.iter().map(|output| new_value[output.0]).collect();
        Ok(pruned)
    }
}
