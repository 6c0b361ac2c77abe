//! Importing YOLOv3 and its kin from Darknet's `.cfg` and `.weights` files.

mod cfg;
mod layers;
pub(super) mod weights;

use std::path::Path;

use foveate_data::{files, limits, text};

use self::layers::Layers;
use self::weights::Weights;
use crate::error::{Error, Result};
use crate::model::tensors::MAX_FILE_BYTES;
use crate::model::{Model, Origin, check_classes};
use crate::nn::heads::Head;
use crate::nn::heads::yolo::YoloHead;
use crate::preprocess::{Preprocess, Resize};

/// The files of a Darknet model.
#[derive(Debug, Clone, Copy)]
pub struct Darknet<'a> {
    /// Its layers.
    pub cfg: &'a Path,
    /// Its weights, or those of its backbone alone.
    pub weights: &'a Path,
    /// Its classes, one to a line.
    pub names: &'a Path,
    /// How it was trained to see an image. By default it stretches, unless the `.cfg` has `letter_box=1`.
    pub resize: Option<Resize>,
}

/// A model from Darknet.
#[derive(Debug, Clone)]
pub struct Imported {
    /// The model.
    pub model: Model,
    /// If the file held only a backbone, the first layer with fresh weights: the model then needs training.
    pub untrained_from: Option<usize>,
}

impl Darknet<'_> {
    /// Reads the model.
    pub fn import(&self) -> Result<Imported> {
        let names = text::read(self.names, limits::LABEL_BYTES)?;
        let classes: Vec<_> = text::lines(&names).map(|(_, name)| name.to_owned()).collect();
        check_classes(&classes).map_err(|cause| Error::file(self.names, cause))?;

        let description = text::read(self.cfg, limits::LABEL_BYTES)?;
        let sections = cfg::parse(self.cfg, &description)?;
        let (net, sections) = (sections
            .split_first()
            .filter(|(net, _)| ["net", "network"].contains(&net.kind)))
        .ok_or_else(|| Error::file(self.cfg, "not a Darknet description: it does not start with [net]"))?;
        let preprocess = self.preprocess(net)?;
        let mut layers = Layers::build(sections, classes.len())?;
        if layers.outputs.is_empty() {
            return Err(Error::file(self.cfg, "there is no [yolo] layer"));
        }

        let bytes = files::read(self.weights, MAX_FILE_BYTES)?;
        let untrained_from = fill(&mut layers, &bytes).map_err(|cause| Error::file(self.weights, cause))?;
        let (outputs, levels): (Vec<_>, _) =
            layers.outputs.into_iter().map(|output| (output.1, output.2)).unzip();
        let network = layers.builder.finish(&outputs).map_err(|cause| Error::file(self.cfg, cause))?;
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let source = format!("Darknet, {} and {}", name(self.cfg), name(self.weights));
        let origin = Origin { notes: [("imported from".into(), source)].into(), ..Origin::default() };
        let head = Head::Yolo(YoloHead { levels });
        let model = Model {
            network,
            classes,
            head,
            preprocess,
            thresholds: None,
            origin,
            refinement_head: None,
            quantisation: None,
        };
        model.check_weights().map_err(|cause| Error::file(self.weights, cause))?;
        model.validate().map_err(|cause| Error::file(self.cfg, cause))?;
        Ok(Imported { model, untrained_from })
    }

    fn preprocess(&self, net: &cfg::Section) -> Result<Preprocess> {
        net.refuse(&[("channels", "3")])?;
        let side = |key| net.number(key, None, 1..=u32::MAX);
        let asked = if net.flag("letter_box")? { Resize::Letterbox } else { Resize::Stretch };
        let resize = self.resize.unwrap_or(asked);
        Ok(Preprocess {
            resize,
            fill: 128,
            antialias: false,
            ..Preprocess::new([side("width")?, side("height")?])
        })
    }
}

/// Reads the weights. A file may stop between two layers before the first output, and the later one is given.
fn fill(layers: &mut Layers, bytes: &[u8]) -> Result<Option<usize>> {
    let (b, mut weights) = (&mut layers.builder, Weights::new(bytes)?);
    let params = layers.stored.iter().flat_map(|(_, params)| params);
    let floats: usize = params.map(|&id| b.param(id).count()).sum();
    let (found, requested) = (bytes.len(), bytes.len() - weights.bytes_left() + floats * size_of::<f32>());
    let wrong =
        |fault| Error::invalid(format!("has {found} bytes, where the .cfg needs {requested}: {fault}"));
    for (index, (number, params)) in layers.stored.iter().enumerate() {
        if weights.bytes_left() == 0 && index > 0 && *number <= layers.outputs[0].0 {
            return Ok(Some(*number));
        }
        for &id in params {
            let values =
                weights.read(b.param(id)).ok_or_else(|| wrong(format!("it ends at layer {number}")))?;
            b.weights_mut(id).copy_from_slice(&values);
        }
    }
    if found > requested { Err(wrong("it belongs to another network".into())) } else { Ok(None) }
}
