//! A detector as it is stored: its network, classes, decoder and preprocessing.

pub(crate) mod builder;
pub(crate) mod classes;
pub(crate) mod data_record;
pub(crate) mod extension;
pub(crate) mod file;
pub(crate) mod merge;
pub(crate) mod precision;
pub(crate) mod refinement;
pub(crate) mod tensors;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use foveate_data::limits;
use foveate_engine::{Network, Op, Shape, Value};
use serde::{Deserialize, Serialize};

use self::data_record::DataRecord;
use self::precision::Quantisation;
use crate::error::{Error, Result};
use crate::nn::attention::AttentionSpec;
use crate::nn::backbones::{Backbone, BackboneLayout};
use crate::nn::heads::Head;
use crate::nn::heads::roi::RegionHead;
use crate::nn::heads::roi::network::find_roi_input;
use crate::nn::heads::roi::refinement::RefinementHead;
use crate::nn::spec::Arch;
use crate::preprocess::tiling::Tiling;
use crate::preprocess::{Preprocess, Resize};

/// The longest side of a network's input.
const MAX_SIDE: u32 = 16_384;

/// Where a model comes from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// Its backbone, unless it was imported.
    pub backbone: Option<Backbone>,
    /// Its attention units.
    pub attention: AttentionSpec,
    /// Facts for people, such as the weights that it started from and the data that it was trained on.
    pub notes: BTreeMap<String, String>,
    /// The images that its run trained on and held out. Release 0.1.0 stored none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<DataRecord>,
}

/// The part of a network that a parameter belongs to, by which training freezes it or sets its rate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// The backbone through stride 8; for VGG16 stride 2, and for CaffeNet stride 4.
    EarlyBackbone,
    /// The rest of the backbone.
    LateBackbone,
    /// An attention unit, which trains even while the backbone is frozen.
    Attention,
    /// The neck and the head.
    Head,
}

/// A detector with its weights.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    /// Takes a batch of RGB images, and returns the outputs that `head` reads.
    pub network: Network,
    /// The name of each class.
    pub classes: Vec<String>,
    /// Turns the outputs into boxes, or into a loss.
    pub head: Head,
    /// How an image becomes an input.
    pub preprocess: Preprocess,
    /// For each class, the confidence threshold when the caller names none.
    pub thresholds: Option<Vec<f32>>,
    /// Where it comes from.
    pub origin: Origin,
    /// For an anchor-free detector, layers that revise its uncertain boxes.
    pub refinement_head: Option<RefinementHead>,
    /// Its calibration for int8, and its scores in lower precisions: see [`Self::current_quantisation`].
    pub quantisation: Option<Quantisation>,
}

impl Model {
    /// Checks that all the parts fit each other. A model that passes is safe to run, train and save.
    pub fn validate(&self) -> Result<()> {
        check_classes(&self.classes)?;
        self.network.validate()?;
        self.head.validate(&self.network.graph, self.classes.len())?;
        self.check_resize()?;
        self.preprocess.tile.as_ref().map_or(Ok(()), Tiling::validate)?;
        self.check_size(self.preprocess.size)?;
        if let Some(thresholds) = &self.thresholds
            && (thresholds.len() != self.classes.len() || !thresholds.iter().all(|t| (0.0..=1.0).contains(t)))
        {
            return Err(Error::invalid("the thresholds are not one number from 0 to 1 for each class"));
        }
        self.refinement_head.iter().try_for_each(|refinement| refinement.validate(self))?;
        self.check_weights()
    }

    /// Checks that the weights of sound networks can give finite results.
    pub(crate) fn check_weights(&self) -> Result<()> {
        self.networks().try_for_each(Self::check_network_weights)
    }

    fn check_network_weights(Network { graph, weights }: &Network) -> Result<()> {
        for node in &graph.nodes {
            if let Op::BatchNorm { variance, epsilon, .. } = node.op
                && weights[variance.0].iter().any(|variance| variance + epsilon <= 0.0)
            {
                return Err(Error::invalid(format!(
                    "the variances {:?} are negative",
                    graph.params[variance.0].name
                )));
            }
        }
        let mut arrays = graph.params.iter().zip(weights);
        match arrays.find(|(_, values)| !values.iter().fold(true, |all, value| all & value.is_finite())) {
            Some((param, _)) => Err(Error::invalid(format!("the weights {:?} are not finite", param.name))),
            None => Ok(()),
        }
    }

    /// Checks that the way of resizing suits the detector.
    pub(crate) fn check_resize(&self) -> Result<()> {
        match (self.arch(), self.preprocess.resize) {
            (Arch::Ssd, Resize::Follow) => {
                Err(Error::invalid("resize cannot be follow for ssd, whose priors are made for one shape"))
            }
            (arch, resize) if arch.has_regions() != (resize == Resize::Fit) => {
                Err(Error::invalid("resize is fit for fast-rcnn and aod, and for no other detector"))
            }
            _ => Ok(()),
        }
    }

    fn check_size(&self, size: [u32; 2]) -> Result<()> {
        let [width, height] = size;
        if !size.iter().all(|side| (32..=MAX_SIDE).contains(side)) {
            let cause = format!("an input of {width}x{height} px: each side must be from 32 to {MAX_SIDE}");
            return Err(Error::invalid(cause));
        }
        let (graph, divisor) = (&self.network.graph, self.backbone_layout().size_divisor());
        let shapes = graph.shapes(&self.input_shapes(Preprocess::new(size).shape(1), 2)).map_err(
            |cause| match size.iter().all(|side| side.is_multiple_of(divisor)) {
                true => cause.into(),
                false => Error::invalid(format!(
                    "this model takes multiples of {divisor} px, not {width}x{height}"
                )),
            },
        )?;
        let is_per_region = |value: &Value| shapes[value.0] == Shape::new(2, 1, 1, shapes[value.0].c);
        if self.arch().has_regions() && !graph.outputs.iter().all(is_per_region) {
            return Err(Error::invalid("the network's outputs are not a row for each region"));
        }
        self.head.check_shapes(&graph.outputs.iter().map(|output| shapes[output.0]).collect::<Vec<_>>())
    }

    /// The shapes of the network's inputs, for these images and, if it takes any, this many regions.
    pub(crate) fn input_shapes(&self, images: Shape, regions: usize) -> Vec<Shape> {
        [images]
            .into_iter()
            .chain(self.region_head().iter().flat_map(|head| head.input_shapes(regions)))
            .collect()
    }

    /// The same model on inputs of this width and height. Every model takes multiples of 32.
    pub fn with_size(mut self, size: [u32; 2]) -> Result<Self> {
        self.check_size(size)?;
        self.preprocess.size = size;
        Ok(self)
    }

    fn backbone_layout(&self) -> BackboneLayout {
        self.origin.backbone.map_or(BackboneLayout::DEFAULT, Backbone::layout)
    }

    /// The kind of detector.
    pub fn arch(&self) -> Arch {
        self.head.arch()
    }

    /// The settings of its second stage, if it has one.
    pub fn region_head(&self) -> Option<&RegionHead> {
        if let Head::Region(head) = &self.head { Some(head) } else { None }
    }

    /// The number of learned values.
    pub fn parameters(&self) -> usize {
        let params = self.networks().flat_map(|network| &network.graph.params);
        params.filter(|param| param.role.is_learned()).map(|param| param.count()).sum()
    }

    /// The size of the weights as `f32`, with the batch norms' statistics.
    pub fn bytes_f32(&self) -> usize {
        self.networks()
            .flat_map(|network| &network.weights)
            .map(|values| size_of_val(values.as_slice()))
            .sum()
    }

    /// The cost of the convolutions for one image and all its proposals, or a refinement head's; a multiply-add counts as two
    /// operations.
    pub fn gflops(&self) -> Result<f64> {
        let [one, two] = [1, 2]
            .map(|regions| self.network.graph.flops(&self.input_shapes(self.preprocess.shape(1), regions)));
        let (one, regions) = (one?, self.region_head().map_or(1, |head| head.regions.proposals));
        let refinement =
            self.refinement_head.as_ref().map_or(Ok(0.0), |refinement| refinement.flops(self))?;
        Ok((one + (two? - one) * (regions - 1) as f64 + refinement) / 1e9)
    }

    /// The part that each parameter belongs to, by its name.
    pub fn parts(&self) -> Result<HashMap<String, Part>> {
        let (graph, input) = (&self.network.graph, self.preprocess.shape(1));
        let shapes = graph.shapes(&self.input_shapes(input, 1))?;
        let early = input.h / self.backbone_layout().early_stride;
        let in_backbone = |node: &usize| {
            graph.nodes[*node].op.params().iter().any(|id| graph.params[id.0].name.starts_with("backbone."))
        };
        let last_early = (0..shapes.len()).filter(in_backbone).rfind(|&node| shapes[node].h >= early);
        let mut parts = HashMap::new();
        for (index, node) in graph.nodes.iter().enumerate() {
            for name in node.op.params().iter().map(|id| &graph.params[id.0].name) {
                let part = match name.split('.').next() {
                    Some("backbone") if Some(index) <= last_early => Part::EarlyBackbone,
                    Some("backbone") => Part::LateBackbone,
                    Some("attention") => Part::Attention,
                    _ => Part::Head,
                };
                parts.insert(name.clone(), part);
            }
        }
        Ok(parts)
    }
}

/// Refuses a list of classes that no model can have.
pub(crate) fn check_classes(classes: &[String]) -> Result<()> {
    if !(1..=limits::CLASSES).contains(&classes.len()) {
        let cause = format!("a model has from 1 to {} classes, not {}", limits::CLASSES, classes.len());
        return Err(Error::invalid(cause));
    }
    let mut seen = HashSet::new();
    match classes.iter().find(|name| !seen.insert(name.as_str())) {
        Some(name) => Err(Error::invalid(format!("two classes are named {name:?}"))),
        None => Ok(()),
    }
}

/// The layers that take the image.
pub(crate) fn first_stage(model: &Model) -> Result<Cow<'_, Network>> {
    Ok(if model.arch().has_regions() {
        Cow::Owned(model.network.before_node(find_roi_input(&model.network.graph)?)?)
    } else if model.refinement_head.is_some() {
        Cow::Owned(model.network_with_feature_map()?)
    } else {
        Cow::Borrowed(&model.network)
    })
}
