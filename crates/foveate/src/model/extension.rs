//! The check that an output file's extension does not claim another format than the one written.

use std::path::Path;

use foveate_data::files::has_extension;

use crate::error::{Error, Result};

/// The extensions of other runtimes' model files.
const FOREIGN_EXTENSIONS: &[&str] = &[
    "ckpt",
    "dlc",
    "engine",
    "gguf",
    "h5",
    "hef",
    "keras",
    "mlmodel",
    "mlpackage",
    "mnn",
    "ncnn",
    "onnx",
    "ort",
    "param",
    "pb",
    "plan",
    "pt",
    "pte",
    "pth",
    "rknn",
    "tflite",
    "torchscript",
    "trt",
    "weights",
    "xml",
];

/// An ONNX file's name ends in `.onnx`, or has no extension.
pub(crate) fn check_onnx_extension(path: &Path) -> Result<()> {
    match path.extension() {
        Some(extension) if !has_extension(path, "onnx") => {
            let cause =
                "the formats are .onnx and .safetensors; other runtimes' converters take the .onnx file";
            Err(Error::file(path, format!("cannot export as .{}: {cause}", extension.display())))
        }
        _ => Ok(()),
    }
}

/// A Foveate model's name has any extension except another runtime's.
pub(crate) fn check_model_extension(path: &Path) -> Result<()> {
    match FOREIGN_EXTENSIONS.iter().find(|extension| has_extension(path, extension)) {
        Some(extension) => {
            let cause = "a Foveate model is a .safetensors file, which `export` converts to .onnx";
            Err(Error::file(path, format!("cannot save as .{extension}: {cause}")))
        }
        None => Ok(()),
    }
}
