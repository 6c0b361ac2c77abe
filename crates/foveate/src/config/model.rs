//! Which model a command works on: a file, the embedded one, or a new one.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::classes::numbered_classes;
use crate::nn::attention::{Attention, AttentionSpec, AttentionStart};
use crate::nn::backbones::Backbone;
use crate::nn::heads::roi::RegionHead;
use crate::nn::roi_settings::{GlimpseChanges, RegionChanges};
use crate::nn::spec::{Arch, ModelSpec};
use crate::preprocess::Resize;
use crate::preprocess::size::Size;
use crate::preprocess::tiling::Tiling;

/// A model and the changes to make to it. What is unset stays as the stored model, or [`ModelSpec`], has it.
///
/// With `from` it is that file. Otherwise `arch`, `backbone` or a setting of the neck asks for a new model,
/// and with none of these it is the embedded one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    /// A model file, or a run's directory.
    pub from: Option<PathBuf>,
    /// See [`ModelSpec::arch`].
    pub arch: Option<Arch>,
    /// See [`ModelSpec::backbone`].
    pub backbone: Option<Backbone>,
    /// The size of the input.
    pub size: Option<Size>,
    /// What becomes of an image of another shape.
    pub resize: Option<Resize>,
    /// Whether large images are cut into tiles. By default they are if the model does so, or if the size or
    /// overlap of tiles is named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tile: Option<bool>,
    /// See [`Tiling::size`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tile_size: Option<u32>,
    /// See [`Tiling::overlap`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tile_overlap: Option<f64>,
    /// The attention units.
    pub attention: Option<Attention>,
    /// See [`AttentionSpec::r`].
    pub attention_r: Option<usize>,
    /// See [`AttentionSpec::s`].
    pub attention_s: Option<usize>,
    /// See [`AttentionSpec::t`].
    pub attention_t: Option<usize>,
    /// How new attention units start.
    pub attention_start: Option<AttentionStart>,
    /// See [`ModelSpec::neck_width`].
    pub neck_width: Option<usize>,
    /// See [`ModelSpec::neck_depth`].
    pub neck_depth: Option<usize>,
    /// See [`ModelSpec::neck_dense`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub neck_dense: Option<bool>,
    /// Whether training gives a new model's backbone ImageNet weights, as it does by default.
    pub pretrained: Option<bool>,
    /// A file of those weights, in place of a download.
    pub weights: Option<PathBuf>,
    /// Whether an anchor-free detector has a [refinement head](crate::RefinementHead); one that is added is untrained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refine: Option<bool>,
    /// The settings of Fast R-CNN, AOD and a refinement head.
    #[serde(skip_serializing_if = "RegionChanges::is_empty")]
    pub regions: RegionChanges,
    /// The settings of AOD and a refinement head.
    #[serde(skip_serializing_if = "GlimpseChanges::is_empty")]
    pub glimpses: GlimpseChanges,
}

impl ModelSettings {
    /// Whether they ask for a new model.
    pub fn is_new(&self) -> bool {
        self.from.is_none() && (self.arch.is_some() || self.backbone.is_some() || self.shapes_new_model())
    }

    fn shapes_new_model(&self) -> bool {
        let shapes_neck = self.neck_width.or(self.neck_depth).is_some() || self.neck_dense.is_some();
        shapes_neck || self.weights.is_some() || self.pretrained.is_some()
    }

    /// The model, for `classes` if they are given. New layers get random weights from `seed`, and a new model
    /// without classes gets twenty.
    pub fn build(&self, classes: Option<&[String]>, seed: u64) -> Result<Model> {
        let mut model = if self.is_new() {
            Model::build(&self.spec(), classes.unwrap_or(&numbered_classes(20)), seed)?
        } else {
            self.stored(seed)?
        };
        if let Some(classes) = classes {
            model = model.with_classes(classes, seed)?;
        }
        let own = model.origin.attention;
        let attention = AttentionSpec {
            kind: self.attention.unwrap_or(own.kind),
            r: self.attention_r.unwrap_or(own.r),
            s: self.attention_s.unwrap_or(own.s),
            t: self.attention_t.unwrap_or(own.t),
            start: self.attention_start.unwrap_or(own.start),
        };
        if attention != own {
            model = model.with_attention(&attention, seed)?;
        }
        model = match self.refine {
            Some(true) => model.refined(&self.regions, &self.glimpses, seed)?,
            Some(false) => model.without_refinement_head(),
            None => model,
        };
        model.preprocess.resize = match (self.resize, self.size, model.preprocess.resize) {
            (Some(named), ..) => named,
            (None, Some(Size::Exact(_)), Resize::Follow) => Resize::Stretch,
            (None, _, own) => own,
        };
        model.check_resize()?;
        model.preprocess.tile = self.tiling(model.preprocess.tile)?;
        let [width, height] = model.preprocess.size.map(f64::from);
        match self.size {
            Some(size) => model.with_size(size.with_aspect(width / height)),
            None => Ok(model),
        }
    }

    /// The tiling of a model that has `own`.
    pub(crate) fn tiling(&self, own: Option<Tiling>) -> Result<Option<Tiling>> {
        let default = own.unwrap_or_default();
        let tiling = Tiling {
            size: self.tile_size.or(default.size),
            overlap: self.tile_overlap.unwrap_or(default.overlap),
        };
        tiling.validate()?;
        let is_implied = own.is_some() || self.tile_size.is_some() || self.tile_overlap.is_some();
        Ok(self.tile.unwrap_or(is_implied).then_some(tiling))
    }

    pub(crate) fn spec(&self) -> ModelSpec {
        let default = self.arch.map_or_else(ModelSpec::default, ModelSpec::new);
        let (regions, glimpses) = self.changes_to(default.arch);
        ModelSpec {
            backbone: self.backbone,
            neck_width: self.neck_width,
            neck_depth: self.neck_depth.unwrap_or(default.neck_depth),
            neck_dense: self.neck_dense.unwrap_or(default.neck_dense),
            regions,
            glimpses,
            ..default
        }
    }

    /// `regions` and `glimpses`, unless they are meant for a refinement head.
    fn changes_to(&self, arch: Arch) -> (RegionChanges, GlimpseChanges) {
        let is_own = arch != Arch::AnchorFree || self.refine.is_none();
        if is_own { (self.regions, self.glimpses) } else { Default::default() }
    }

    fn stored(&self, seed: u64) -> Result<Model> {
        let mut model = self.from.as_ref().map_or_else(Model::embedded, Model::open)?;
        match (model.region_head(), self.arch.unwrap_or(model.arch())) {
            (Some(head), arch) if arch.has_regions() => {
                let head = head.changed(arch, &self.regions, &self.glimpses)?;
                model = model.with_region_head(head, seed)?;
            }
            (_, arch) => {
                let (regions, glimpses) = self.changes_to(arch);
                RegionHead::check_changes(arch, &regions, &glimpses)?;
            }
        }
        let Some(path) = &self.from else { return Ok(model) };
        let differs = self.arch.is_some_and(|arch| arch != model.arch())
            || self.backbone.is_some_and(|backbone| Some(backbone) != model.origin.backbone);
        if differs || self.shapes_new_model() {
            let cause =
                "a stored model keeps its own arch, backbone, neck and weights; name it or them, not both";
            return Err(Error::file(path, cause));
        }
        Ok(model)
    }
}
