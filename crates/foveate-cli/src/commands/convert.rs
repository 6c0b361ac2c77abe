//! `foveate convert`

use std::path::PathBuf;

use foveate_data::{Dataset, Format};
use serde_json::json;

use super::class_args::ClassArgs;
use crate::output::{self, display_path, note, print_stdout, report_problems};

#[derive(clap::Args)]
pub struct Args {
    /// A dataset's directory, or its data.yaml or annotation file
    data: PathBuf,
    /// A new or empty directory, for the labels and copies of the images
    out: PathBuf,
    /// voc, coco, yolo, kitti, labelme or cvat
    #[arg(long, value_name = "FORMAT")]
    to: Format,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    classes: ClassArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let mut data = Dataset::open_labels(&self.data)?;
        data.apply_class_rules(&self.classes.rules())?;
        report_problems(&data.problems);
        // Training keeps the boxes of dropped classes for KITTI's protocol; a copy must not have them.
        for sample in data.splits.iter_mut().flat_map(|split| &mut split.samples) {
            sample.regions.retain(|region| region.is_dont_care());
        }
        let losses = data.write(&self.out, self.to)?;
        losses.iter().for_each(|loss| note(format_args!("warning: in {}, {loss}", self.to)));
        if self.json {
            let splits = data.summary().splits;
            return output::json(
                &json!({"format": self.to, "classes": data.classes, "splits": splits, "losses": losses}),
            );
        }
        let splits: Vec<_> =
            data.splits.iter().map(|split| format!("{} {}", split.name, split.samples.len())).collect();
        Ok(print_stdout(format_args!(
            "Wrote {} labels to {} (images: {})",
            self.to,
            display_path(&self.out),
            splits.join(", ")
        ))?)
    }
}
