//! Higher rates for the first steps of a trained anchor-free detector that gets a new class.
//!
//! A class's kernel starts near zero, and finds objects once its weights are about 0.3. Adam moves a weight by at
//! most the rate in a step, so at the default 0.003, under a warm-up and a cosine, that takes hundreds of steps.

use std::collections::HashMap;
use std::time::Duration;

use foveate_data::class_names::match_names;
use foveate_engine::Op;

use super::config::OptimiserConfig;
use super::data::TrainingData;
use crate::config::model::ModelSettings;
use crate::config::training::{OptimiserKind, Settings};
use crate::error::Result;
use crate::model::{Model, Part};
use crate::nn::spec::Arch;

/// The default length. The higher rates gain nothing after this, and add noise to a long run.
const STEPS: u64 = 120;
/// A run of more steps than this learns its classes in time anyway.
const SHORT_RUN: usize = 400;
/// About as many steps on a laptop.
const SHORT_TIME: Duration = Duration::from_secs(120);
/// The first factor on the rate of the outputs that score classes.
const CLASS_OUTPUTS: f32 = 15.0;
/// That on the scales and shifts of the neck's and head's batch norms, which adapt their features to new objects.
const NORMS: f32 = 6.0;
/// The factors fall once in this many steps, since a GPU must be sent each change.
const STAIR: u64 = 20;

/// The first factor on the rate of each parameter that has one, by its name.
pub(super) fn factors(model: &Model, parts: &HashMap<String, Part>) -> HashMap<String, f32> {
    let graph = &model.network.graph;
    let norms =
        graph.nodes.iter().filter(|node| matches!(node.op, Op::BatchNorm { .. })).map(|node| (node, NORMS));
    let scores =
        graph.outputs.iter().zip(model.head.layouts()).filter(|(_, layout)| layout.class_bias.is_some());
    (norms.chain(scores.map(|(output, _)| (&graph.nodes[output.0], CLASS_OUTPUTS))))
        .flat_map(|(node, factor)| {
            node.op.params().into_iter().map(move |id| (&graph.params[id.0].name, factor))
        })
        .filter(|(name, _)| parts.get(*name) == Some(&Part::Head))
        .map(|(name, factor)| (name.clone(), factor))
        .collect()
}

impl OptimiserConfig {
    /// How much of the head start is left after this many steps, from 1 down to 0.
    pub(super) fn head_start_remaining(&self, step: u64) -> f32 {
        let steps = self.head_start_steps;
        if step < steps { 1.0 - (step - step % STAIR) as f32 / steps as f32 } else { 0.0 }
    }
}

impl ModelSettings {
    /// The first of `classes` that the model to start from has not learned.
    pub(super) fn first_new_class<'a>(&self, classes: &'a [String]) -> Result<Option<&'a String>> {
        let known = match &self.from {
            _ if self.is_new() => Vec::new(),
            Some(path) => Model::open(path)?.classes,
            None => Model::embedded()?.classes,
        };
        Ok(match_names(classes, &known).iter().position(Option::is_none).map(|index| &classes[index]))
    }
}

impl Settings {
    /// Gives `model` a head start if it needs one. The factors suit the default optimiser at its default rate, so this
    /// comes before the rate and the epochs are chosen.
    pub(super) fn choose_head_start(
        &mut self,
        model: &Model,
        data: &TrainingData,
        batch_size: usize,
    ) -> Result<()> {
        let steps = self.epochs.map(|epochs| epochs * data.train.len().div_ceil(batch_size));
        let may_be_short =
            self.time.is_some_and(|time| time <= SHORT_TIME) || steps.is_some_and(|steps| steps <= SHORT_RUN);
        let optimiser = &mut self.optimiser;
        let is_default = optimiser.kind == OptimiserKind::AdamW
            && optimiser.rate.is_none()
            && self.stages.iter().all(|stage| stage.rate.is_none());
        // A new neck's features change too fast at first for its class outputs to gain by it.
        let is_trained = model.arch() == Arch::AnchorFree && !self.model.is_new();
        if may_be_short && is_default && is_trained && self.model.first_new_class(&data.classes)?.is_some() {
            optimiser.head_start.get_or_insert(STEPS);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fades_to_nothing() {
        let optimiser = OptimiserConfig { head_start_steps: 80, ..OptimiserConfig::default() };
        let left = [0, 19, 20, 79, 80, 9999].map(|step| optimiser.head_start_remaining(step));
        assert_eq!(left, [1.0, 1.0, 0.75, 0.25, 0.0, 0.0]);
        assert_eq!(OptimiserConfig::default().head_start_remaining(0), 0.0);
    }
}
