//! Building a model, and rebuilding its attention units or its RoI head.

use foveate_engine::Builder;

use super::{Model, Origin, check_classes};
use crate::error::{Error, Result};
use crate::nn::attention::{AttentionSpec, AttentionStart, Site, UNIT_TAG};
use crate::nn::heads::roi::RegionHead;
use crate::nn::heads::ssd::SsdHead;
use crate::nn::heads::{Head, anchor_free, roi, ssd, yolo};
use crate::nn::roi_settings::Regions;
use crate::nn::spec::{Arch, ModelSpec};
use crate::preprocess::{Preprocess, Resize};

impl Model {
    /// A model with random weights, which depend only on `seed` and each layer's name.
    pub fn build(spec: &ModelSpec, classes: &[String], seed: u64) -> Result<Self> {
        check_classes(classes)?;
        if !(8..=512).contains(&spec.neck_width()) || !(1..=16).contains(&spec.neck_depth) {
            return Err(Error::invalid("neck_width must be from 8 to 512, and neck_depth from 1 to 16"));
        }
        let regions = RegionHead { regions: Regions::for_backbone(spec.backbone()), glimpses: None };
        let regions = regions.changed(spec.arch, &spec.regions, &spec.glimpses)?;
        let mut b = Builder::new(seed);
        let features = spec.backbone().build(&mut b);
        let (head, outputs) = match spec.arch {
            Arch::AnchorFree => anchor_free::build(&mut b, &features, spec, classes.len()),
            Arch::Ssd => ssd::build(&mut b, &features, spec, classes.len()),
            Arch::Yolov3 => yolo::build(&mut b, &features, spec, classes.len()),
            Arch::FastRcnn | Arch::Aod => {
                (Head::Region(regions), roi::network::build(&mut b, &features, &regions, classes.len()))
            }
        };
        let resize = if spec.arch.has_regions() { Resize::Fit } else { Resize::Stretch };
        let model = Self {
            network: b.finish(&outputs)?,
            classes: classes.to_vec(),
            head,
            preprocess: Preprocess { resize, ..Preprocess::new(spec.size()) },
            thresholds: None,
            refinement_head: None,
            quantisation: None,
            origin: Origin { backbone: Some(spec.backbone()), ..Origin::default() },
        };
        model.validate()?;
        model.with_attention(&spec.attention_spec(), seed)
    }

    /// Fits a new model's anchors to its data: YOLOv3's to `sizes`, the widths and heights of the training boxes
    /// in pixels of the input, and SSD's to the input's size. A trained model has learned its boxes relative to
    /// the anchors that it has, and should keep them.
    pub fn fit_anchors(&mut self, sizes: &[[f32; 2]]) {
        match &mut self.head {
            Head::AnchorFree(_) | Head::Region(_) => {}
            Head::Ssd(head) => *head = SsdHead::for_size(self.preprocess.size),
            Head::Yolo(head) => head.fit_anchors(sizes),
        }
    }

    /// The same model with these attention units. Units that it has already stay as they were trained if
    /// `spec` asks for the same, and otherwise go. With the identity start, new units change no detection.
    pub fn with_attention(mut self, spec: &AttentionSpec, seed: u64) -> Result<Self> {
        if [spec.r, spec.s, spec.t].contains(&0) {
            return Err(Error::invalid("the attention ratios r, s and t must be at least 1"));
        }
        let old = std::mem::replace(&mut self.origin.attention, *spec);
        let changes = |site| old.unit(site) != spec.unit(site);
        if !changes(Site::Channel) && !changes(Site::Spatial) {
            return Ok(self);
        }
        let (mut sites, mut is_replacing) = (0, false);
        self.network = self.network.rewrite(seed, |b, value| {
            let node = b.node(value);
            if is_replacing && node.tags.iter().any(|tag| tag == UNIT_TAG) {
                return node.inputs.first().copied().unwrap_or(value);
            }
            let Some(site) = Site::of(node) else { return value };
            (sites, is_replacing) = (sites + 1, changes(site));
            match spec.unit(site).filter(|_| is_replacing) {
                Some(unit) => b.scope(&format!("attention.{sites}"), |b| unit.build(b, value, site)),
                None => value,
            }
        })?;
        if sites == 0 {
            return Err(Error::invalid("this model has no place for attention units"));
        }
        Ok(self)
    }

    /// A Fast R-CNN or an AOD with other settings, such as the AOD that starts from a Fast R-CNN. The layers that
    /// both have keep their weights, and new ones start from `seed`.
    pub fn with_region_head(self, head: RegionHead, seed: u64) -> Result<Self> {
        let (Some(&old), Some(backbone)) = (self.region_head(), self.origin.backbone) else {
            return Err(Error::invalid(format!("regions and glimpses are no settings of {}", self.arch())));
        };
        let layers = |head: RegionHead| (head.regions.side, head.regions.channels, head.regions.hidden);
        if old == head {
            return Ok(self);
        } else if layers(old) != layers(head) {
            return Err(Error::invalid("a stored model keeps its regions.side, channels and hidden"));
        }
        let spec = ModelSpec {
            backbone: Some(backbone),
            regions: head.regions.into(),
            glimpses: head.glimpses.map(Into::into).unwrap_or_default(),
            ..ModelSpec::new(head.arch())
        };
        let mut network =
            Self::build(&spec, &self.classes, seed)?.with_attention(&self.origin.attention, seed)?.network;
        let starts_afresh =
            old.glimpses.is_none() && head.glimpses.is_some_and(|new| new.start == AttentionStart::Plain);
        for (param, values) in network.graph.params.iter().zip(&mut network.weights) {
            let Some(id) = self.network.graph.find(&param.name) else { continue };
            let (known, dims) = (&self.network.weights[id.0], &self.network.graph.params[id.0].dims);
            let is_output = param.name.starts_with("head.classes.") || param.name.starts_with("head.boxes.");
            if is_output && !starts_afresh && dims[0] == param.dims[0] {
                // AOD's outputs read 32 more values, which start without weight.
                let rows =
                    values.chunks_mut(param.count() / dims[0]).zip(known.chunks(known.len() / dims[0]));
                for (row, known) in rows {
                    row.iter_mut()
                        .enumerate()
                        .for_each(|(at, value)| *value = known.get(at).copied().unwrap_or(0.0));
                }
            } else if !is_output && *dims == param.dims {
                values.clone_from(known);
            }
        }
        Ok(Self { network, head: Head::Region(head), ..self })
    }
}
