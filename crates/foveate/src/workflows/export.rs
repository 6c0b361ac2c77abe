//! Writing a model as ONNX or as a Foveate model file.

use std::path::Path;

use foveate_data::files::has_extension;
use foveate_data::tiles::Grid;

use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::formats::onnx::OnnxForm;
use crate::model::Model;
use crate::model::file::Storage;

/// The kind of file to export.
#[derive(Debug, Clone, Copy)]
pub enum ExportFormat {
    /// A Foveate model file.
    Safetensors,
    /// An ONNX file, with its confidence threshold unless that is the model's own.
    Onnx(OnnxForm, Option<f32>),
}

impl ExportFormat {
    /// The format that the extension of `path` names. `is_raw` omits decoding and NMS from an ONNX file.
    pub fn choose(path: &Path, is_raw: bool, confidence: Option<f32>) -> Result<Self> {
        if !has_extension(path, "safetensors") {
            Ok(Self::Onnx(if is_raw { OnnxForm::Raw } else { OnnxForm::Detector }, confidence))
        } else if is_raw || confidence.is_some() {
            Err(Error::invalid("raw and conf are for ONNX files"))
        } else {
            Ok(Self::Safetensors)
        }
    }

    /// Writes `model` to `path`. Returns a warning if the file does less than the model.
    pub fn write(self, model: &Model, settings: &Settings, path: &Path) -> Result<Option<String>> {
        let Self::Onnx(form, confidence) = self else {
            return model.save(path, settings.storage.unwrap_or(Storage::F32)).map(|()| None);
        };
        model.export_onnx(path, form, confidence, &settings.compute)?;
        Ok(model.preprocess.grid().map(|Grid { tile: [width, height], .. }| {
            format!(
                "the model is made for tiles of {width}x{height}. The file takes one tile as an image, \
                 so cutting and merging are left to your program"
            )
        }))
    }
}
