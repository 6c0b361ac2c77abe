//! Starting a backbone from weights trained on ImageNet.

use std::path::Path;

use foveate_data::files;
use foveate_engine::{Network, Param};
use safetensors::SafeTensors;

use super::{darknet, hub};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::tensors::{MAX_FILE_BYTES, floats, from_planar, planar_dims, transpose_each};
use crate::nn::backbones::Backbone;
use crate::nn::roi_settings::Regions;

impl Model {
    /// Initializes the backbone from `file`, or without a file from Hugging Face. The file is timm's
    /// safetensors, or for Darknet-53 Darknet's `.weights`. A download
    /// honours `huggingface_hub`'s environment variables, and uses its cache.
    pub fn load_imagenet_weights(&mut self, file: Option<&Path>) -> Result<()> {
        let (path, source) = match file {
            Some(file) => (file.to_owned(), file.file_name().unwrap_or_default().to_string_lossy()),
            None => {
                let repository = self.origin.backbone.and_then(|backbone| backbone.repository());
                let repository = repository.ok_or_else(|| {
                    Error::invalid("Hugging Face has no weights for this backbone: name a file of them")
                })?;
                (hub::fetch(repository)?, repository.into())
            }
        };
        let bytes = files::read(&path, MAX_FILE_BYTES)?;
        let mut loaded = self.clone();
        let fill = match self.origin.backbone {
            Some(Backbone::Darknet53) => darknet::weights::fill_backbone,
            _ => fill_from_safetensors,
        };
        fill(&mut loaded.network, &bytes)
            .and_then(|()| fill_classifier(&mut loaded, &bytes))
            .and_then(|()| loaded.validate())
            .map_err(|cause| Error::file(&path, cause))?;
        loaded.origin.notes.insert("backbone weights".into(), source.into_owned());
        *self = loaded;
        Ok(())
    }
}

/// Loads the classifier's fc6 and fc7 into a two-stage detector in its published form.
fn fill_classifier(model: &mut Model, bytes: &[u8]) -> Result<()> {
    let Some((head, backbone)) = model.region_head().zip(model.origin.backbone) else { return Ok(()) };
    let (own, default) = (head.regions, Regions::for_backbone(backbone));
    if default.is_light()
        || (own.side, own.channels, own.hidden) != (default.side, default.channels, default.hidden)
    {
        return Ok(());
    }
    let tensors = SafeTensors::deserialize(bytes).map_err(Error::invalid)?;
    // timm's names, and torchvision's.
    let first = usize::from(backbone == Backbone::CaffeNet);
    let names = [("fc6", 1, first, own.side * own.side), ("fc7", 2, first + 3, 1)];
    for (param, values) in model.network.graph.params.iter().zip(&mut model.network.weights) {
        for (layer, timm, torchvision, bins) in names {
            let Some(part) = param.name.strip_prefix(&format!("head.{layer}.")) else { continue };
            let name = format!("classifier.{torchvision}.{part}");
            let tensor =
                tensors.tensor(&format!("pre_logits.fc{timm}.{part}")).or_else(|_| tensors.tensor(&name));
            let found = tensor.ok().filter(|tensor| tensor.shape().iter().product::<usize>() == values.len());
            let fault = || {
                Error::invalid(format!("not this backbone's weights: {name} is missing or of another size"))
            };
            let found = floats(&found.ok_or_else(fault)?)?;
            *values = if part == "weight" {
                transpose_each(&found, values.len() / own.hidden / bins, bins)
            } else {
                found
            };
        }
    }
    Ok(())
}

fn fill_from_safetensors(network: &mut Network, bytes: &[u8]) -> Result<()> {
    let tensors = SafeTensors::deserialize(bytes)
        .map_err(|cause| Error::invalid(format!("not a whole safetensors file ({cause})")))?;
    let read = |param: &Param, name: &str| {
        let foreign = |fault| Error::invalid(format!("not this backbone's weights: {name} {fault}"));
        let tensor = tensors.tensor(name).map_err(|_| foreign("is missing".into()))?;
        let (found, requested) = (tensor.shape(), planar_dims(param));
        if found != requested {
            return Err(foreign(format!("is {found:?}, not {requested:?}")));
        }
        Ok(from_planar(param, &floats(&tensor)?))
    };
    for (param, values) in network.graph.params.iter().zip(&mut network.weights) {
        if let Some(name) = param.name.strip_prefix("backbone.") {
            *values = read(param, name)?;
        }
    }
    Ok(())
}
