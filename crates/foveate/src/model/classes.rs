//! Giving a trained model other classes.

use foveate_data::class_names::match_names;
use foveate_engine::{Builder, Conv, Op, Value};

use super::{Model, check_classes};
use crate::error::Result;
use crate::nn::heads::OutputLayout;
use crate::nn::layers::OUTPUT_INIT;

impl Model {
    /// The same model for other classes. Only the class outputs change, and a class that the model knows by
    /// a [matching name](match_names) keeps its weights. A refinement head starts afresh.
    pub fn with_classes(self, classes: &[String], seed: u64) -> Result<Self> {
        check_classes(classes)?;
        self.validate()?;
        if self.classes == classes {
            return Ok(self);
        }
        let known = match_names(classes, &self.classes);
        let (graph, layouts) = (&self.network.graph, self.head.layouts());
        let mut originals = (0..).map(Value);
        let network = self.network.rewrite(seed, |b, value| {
            let original = originals.next();
            match graph.outputs.iter().zip(&layouts).find(|(output, _)| Some(**output) == original) {
                Some((_, layout)) if layout.class_bias.is_some() => replace_output(b, value, layout, &known),
                _ => value,
            }
        })?;
        let refinement = self.refinement_head.as_ref().map(|refinement| refinement.head);
        let model =
            Self { network, classes: classes.to_vec(), thresholds: None, refinement_head: None, ..self };
        match refinement {
            Some(head) => model.with_refinement_head(head, seed),
            None => Ok(model),
        }
    }
}

/// A copy of the convolution `old`, in which class `i` has the filters of class `known[i]`, or fresh ones.
fn replace_output(b: &mut Builder, old: Value, layout: &OutputLayout, known: &[Option<usize>]) -> Value {
    let node = b.node(old).clone();
    let Op::Conv { window, weight, bias: Some(bias), .. } = node.op else { return old };
    let name = b.param(weight).name.trim_end_matches(".weight").to_owned();
    let conv = Conv { window, ..Conv::new(layout.channels(known.len()), 1) };
    let new = b.conv(&name, node.inputs[0], conv.bias(layout.class_bias.unwrap_or(0.0)).init(OUTPUT_INIT));
    b.node_mut(new).tags = node.tags;

    let per_anchor = (0..layout.leading).map(Some).chain(known.iter().map(|c| c.map(|c| layout.leading + c)));
    let old_width = node.channels / layout.anchors;
    let sources: Vec<_> = (0..layout.anchors)
        .flat_map(|anchor| per_anchor.clone().map(move |row| row.map(|row| anchor * old_width + row)))
        .collect();
    for (from, to) in [weight, bias].into_iter().zip(b.node(new).op.params()) {
        let values = b.weights(from).to_vec();
        let length = values.len() / node.channels;
        for (row, source) in b.weights_mut(to).chunks_mut(length).zip(&sources) {
            if let Some(source) = source {
                row.copy_from_slice(&values[source * length..][..length]);
            }
        }
    }
    new
}

/// Names for classes that have none.
pub fn numbered_classes(count: usize) -> Vec<String> {
    (0..count).map(|class| format!("class{class}")).collect()
}
