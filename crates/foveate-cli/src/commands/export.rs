//! `foveate export`

use std::path::PathBuf;

use foveate::{ExportFormat, Preprocess, Resize};

use crate::options::{AnyModel, parse_fraction, usage_error};
use crate::output::{check_unused, display_path, note, print_stdout};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write: .onnx, or .safetensors for a Foveate model
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Write the network alone, without decoding and NMS
    #[arg(long)]
    raw: bool,
    /// Confidence threshold that the file applies [default: as for detect]
    #[arg(long, value_name = "X", value_parser = parse_fraction, conflicts_with = "raw")]
    conf: Option<f32>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    model: AnyModel,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        check_unused(&self.out, self.force)?;
        let (model, settings) = self.model.build()?;
        let format = ExportFormat::choose(&self.out, self.raw, self.conf).map_err(usage_error)?;
        if let Some(warning) = format.write(&model, &settings, &self.out)? {
            note(format_args!("warning: {warning}"));
        }
        let ExportFormat::Onnx(form, _) = format else {
            return Ok(print_stdout(format_args!("Wrote {}.", display_path(&self.out)))?);
        };
        if model.arch().has_regions() {
            let inputs = "one image as `images`, its `proposals`, and its `size`";
            return Ok(print_stdout(format_args!(
                "Wrote {}, unchecked. It takes {inputs}.",
                display_path(&self.out)
            ))?);
        }
        let Preprocess { size: [width, height], resize, .. } = form.preprocess(&model);
        if model.current_quantisation().is_some() {
            note("The file computes in f32, so its boxes are those of `detect --precision f32`");
        }
        let (sides, rule) = match resize {
            Resize::Follow => (
                "height, width".into(),
                format!("follow: multiples of 32, with about the pixels of {width}x{height}"),
            ),
            _ => (format!("{height}, {width}"), resize.to_string()),
        };
        Ok(print_stdout(format_args!(
            "Wrote and checked {}. It takes [batch, 3, {sides}] floats of RGB from 0 to 255 ({rule}).",
            display_path(&self.out)
        ))?)
    }
}
