//! Models of several branches, each of which finds some of the classes and is silent on the others.
//!
//! A branch is some of the head's levels, with the layers that only they read. So such a model is a plain
//! graph, which detects, exports and trains as any other.

use std::collections::{BTreeSet, HashMap};

use foveate_data::class_names::match_names;
use foveate_engine::{Graph, Network, Node, Op, Param, ParamId, Value};

use super::Model;
use crate::error::{Error, Result};
use crate::nn::heads::Head;

/// With a number, tags the outputs of each branch but the first.
const BRANCH_TAG: &str = "branch:";
/// The logit of a class in a branch that is silent on it. Training hardly moves it.
const MASKED_LOGIT: f32 = -40.0;
/// No class that a branch finds has a bias this low.
const MIN_UNMASKED_BIAS: f32 = -30.0;

impl Model {
    /// Of its branches, the one that finds most of `classes`, as a model for those.
    pub(crate) fn branch_for(&self, classes: &[String], seed: u64) -> Result<Self> {
        let mut branches = Vec::new();
        for number in self.branch_numbers() {
            let branch = self.with_branches(|own| own == number)?;
            let found = branch.list_unmasked_classes();
            branches.push(branch.with_classes(&found, seed)?);
        }
        let best = branches
            .into_iter()
            .rev()
            .max_by_key(|own| match_names(classes, &own.classes).iter().flatten().count());
        best.expect("a sound model has an output").with_classes(classes, seed)
    }

    /// A model that finds the classes of `other` as `other` does, and the rest of its own as before. Layers that
    /// are equal in both are computed once. All but the network, the head and the classes is `other`'s.
    pub(crate) fn merge(&self, other: &Self) -> Result<Self> {
        let added = other.classes.iter().filter(|name| !self.classes.contains(name));
        let classes: Vec<_> = self.classes.iter().chain(added).cloned().collect();
        let mut old = self.clone().with_classes(&classes, 0)?;
        let mut new = other.clone().with_classes(&classes, 0)?;
        old.mask_classes(|name| other.classes.contains(name));
        new.mask_classes(|name| !other.classes.contains(name));

        let number = self.branch_numbers().last().map_or(1, |last| last + 1);
        merge_graph(&mut old.network, &new.network, number);
        old.head.append(new.head)?;
        let whole = Self { network: old.network, head: old.head, thresholds: None, ..new };
        let mut active = BTreeSet::new();
        for number in whole.branch_numbers() {
            let is_active = !whole.with_branches(|own| own == number)?.list_unmasked_classes().is_empty();
            active.extend(is_active.then_some(number));
        }
        whole.with_branches(|own| active.contains(&own))
    }

    fn branch_of(&self, output: Value) -> u32 {
        let tags = &self.network.graph.nodes[output.0].tags;
        tags.iter().find_map(|tag| tag.strip_prefix(BRANCH_TAG)?.parse::<u16>().ok()).map_or(0, u32::from)
    }

    fn branch_numbers(&self) -> BTreeSet<u32> {
        self.network.graph.outputs.iter().map(|&output| self.branch_of(output)).collect()
    }

    fn with_branches(&self, is_kept: impl Fn(u32) -> bool) -> Result<Self> {
        let graph = &self.network.graph;
        let is_kept = |output: &Value| is_kept(self.branch_of(*output));
        let outputs = graph.outputs.iter().copied().filter(is_kept).collect();
        let network = self.network.with_graph(Graph { outputs, ..graph.clone() })?;
        // Each level has one output that scores classes.
        let scores =
            graph.outputs.iter().zip(self.head.layouts()).filter(|(_, own)| own.class_bias.is_some());
        let mut head = self.head.clone();
        head.retain_levels(scores.map(|(output, _)| is_kept(output)));
        let model = Self { network, head, ..self.clone() };
        model.validate().map(|()| model)
    }

    /// The kernel, the bias and the row in them of every output channel that scores a class.
    fn class_rows(&self, class: usize) -> Vec<(ParamId, ParamId, usize)> {
        let (graph, mut rows) = (&self.network.graph, Vec::new());
        for (output, layout) in graph.outputs.iter().zip(self.head.layouts()) {
            let node = &graph.nodes[output.0];
            if let (&Op::Conv { weight, bias: Some(bias), .. }, Some(_)) = (&node.op, layout.class_bias) {
                let own = (layout.leading + class..node.channels).step_by(node.channels / layout.anchors);
                rows.extend(own.map(|row| (weight, bias, row)));
            }
        }
        rows
    }

    fn list_unmasked_classes(&self) -> Vec<String> {
        let is_found = |class: &usize| {
            self.class_rows(*class)
                .iter()
                .any(|&(_, bias, row)| self.network.weights[bias.0][row] > MIN_UNMASKED_BIAS)
        };
        (0..self.classes.len()).filter(is_found).map(|class| self.classes[class].clone()).collect()
    }

    fn mask_classes(&mut self, is_masked: impl Fn(&String) -> bool) {
        let classes = (0..self.classes.len()).filter(|&class| is_masked(&self.classes[class]));
        let rows: Vec<_> = classes.flat_map(|class| self.class_rows(class)).collect();
        let weights = &mut self.network.weights;
        for (kernel, bias, row) in rows {
            let length = weights[kernel.0].len() / weights[bias.0].len();
            weights[kernel.0][row * length..][..length].fill(0.0);
            weights[bias.0][row] = MASKED_LOGIT;
        }
    }
}

/// Adds the outputs of `branch` to `base`, with each of its nodes that `base` does not compute already.
fn merge_graph(base: &mut Network, branch: &Network, number: u32) {
    let (own_nodes, mut indices, mut copies) = (base.graph.nodes.len(), Vec::<Value>::new(), HashMap::new());
    for (index, node) in branch.graph.nodes.iter().enumerate() {
        let mut node =
            Node { inputs: node.inputs.iter().map(|input| indices[input.0]).collect(), ..node.clone() };
        let is_same = |own: &Node| {
            let (ids, others) = (own.op.params(), node.op.params());
            (&own.inputs, own.channels) == (&node.inputs, node.channels)
                && remap_params(&own.op, |_| ParamId(0)) == remap_params(&node.op, |_| ParamId(0))
                && ids.iter().zip(&others).all(|(id, other)| base.weights[id.0] == branch.weights[other.0])
        };
        if branch.graph.outputs.contains(&Value(index)) {
            node.tags.retain(|tag| !tag.starts_with(BRANCH_TAG));
            node.tags.push(format!("{BRANCH_TAG}{number}"));
        } else if let Some(same) = base.graph.nodes[..own_nodes].iter().position(is_same) {
            indices.push(Value(same));
            continue;
        }
        node.op = remap_params(&node.op, |id| {
            *copies.entry(id).or_insert_with(|| {
                let param = &branch.graph.params[id.0];
                // The first word says which part of the network it is in.
                let (part, rest) = param.name.split_once('.').unwrap_or(("head", &param.name));
                base.graph
                    .params
                    .push(Param { name: format!("{part}.added{number}.{rest}"), ..param.clone() });
                base.weights.push(branch.weights[id.0].clone());
                ParamId(base.weights.len() - 1)
            })
        });
        indices.push(Value(base.graph.nodes.len()));
        base.graph.nodes.push(node);
    }
    base.graph.outputs.extend(branch.graph.outputs.iter().map(|output| indices[output.0]));
}

/// The same operation on other parameters.
fn remap_params(op: &Op, mut new: impl FnMut(ParamId) -> ParamId) -> Op {
    match *op {
        Op::Normalise { scale, shift } => Op::Normalise { scale: new(scale), shift: new(shift) },
        Op::Conv { window, depthwise, weight, bias } => {
            Op::Conv { window, depthwise, weight: new(weight), bias: bias.map(new) }
        }
        Op::BatchNorm { gamma, beta, mean, variance, epsilon } => {
            let [gamma, beta, mean, variance] = [gamma, beta, mean, variance].map(new);
            Op::BatchNorm { gamma, beta, mean, variance, epsilon }
        }
        _ => op.clone(),
    }
}

impl Head {
    fn append(&mut self, other: Self) -> Result<()> {
        match (self, other) {
            (Self::AnchorFree(own), Self::AnchorFree(other)) => own.strides.extend(other.strides),
            (Self::Ssd(own), Self::Ssd(other)) => own.priors.extend(other.priors),
            (Self::Yolo(own), Self::Yolo(other)) => own.levels.extend(other.levels),
            (own, other) => {
                return Err(Error::invalid(format!("{} cannot be a branch of {}", other.arch(), own.arch())));
            }
        }
        Ok(())
    }

    fn retain_levels(&mut self, mut is_kept: impl Iterator<Item = bool>) {
        let mut next = || is_kept.next() == Some(true);
        match self {
            Self::AnchorFree(head) => head.strides.retain(|_| next()),
            Self::Ssd(head) => head.priors.retain(|_| next()),
            Self::Yolo(head) => head.levels.retain(|_| next()),
            Self::Region(_) => {}
        }
    }
}
