//! `foveate import`

use std::path::PathBuf;

use foveate::{Darknet, Imported, Resize, Storage};

use crate::options::enum_parser;
use crate::output::{check_unused, display_path, note, print_stdout};

#[derive(clap::Args)]
pub struct Args {
    /// The .cfg file
    cfg: PathBuf,
    /// The .weights file, whole or of the backbone alone
    weights: PathBuf,
    /// The classes, one to a line
    #[arg(long, value_name = "FILE")]
    names: PathBuf,
    /// The model file to write
    #[arg(long, value_name = "M")]
    out: PathBuf,
    /// How the model was trained to see an image [default: stretch, unless the .cfg has letter_box=1]
    #[arg(long, value_parser = enum_parser::<Resize>(Resize::NAMES))]
    resize: Option<Resize>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        check_unused(&self.out, self.force)?;
        let files =
            Darknet { cfg: &self.cfg, weights: &self.weights, names: &self.names, resize: self.resize };
        let Imported { model, untrained_from } = files.import()?;
        model.save(&self.out, Storage::F32)?;
        if let Some(layer) = untrained_from {
            note(format_args!(
                "warning: {} holds only a backbone, and ends before layer {layer}; \
                 the model finds nothing until it is trained with `foveate train --from`",
                display_path(&self.weights)
            ));
        }
        let ([width, height], resize) = (model.preprocess.size, model.preprocess.resize);
        Ok(print_stdout(format_args!(
            "Wrote {}: {} classes, {:.2} M parameters, {width}x{height} ({resize})",
            display_path(&self.out),
            model.classes.len(),
            model.parameters() as f64 / 1e6
        ))?)
    }
}
