//! `foveate check`

use std::path::PathBuf;

use foveate::text::{describe_dataset, summarize_problems};
use foveate::write_label_page;
use foveate_data::{Dataset, Severity};

use super::class_args::ClassArgs;
use crate::output::{self, display_path, fail, note, print_stdout};

#[derive(clap::Args)]
pub struct Args {
    /// A dataset's directory, or its data.yaml or annotation file
    data: PathBuf,
    /// A new or empty directory, for a page of the labels drawn on their images
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How many images the page shows: those with problems, then an even spread
    #[arg(long, value_name = "N", default_value_t = 500, requires = "out")]
    draw: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    classes: ClassArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let mut data = Dataset::inspect(&self.data)?;
        data.apply_class_rules(&self.classes.rules())?;
        let band = data.check_images();
        let (errors, warnings): (Vec<_>, Vec<_>) =
            data.problems.iter().partition(|problem| problem.severity == Severity::Error);
        let printed = if self.json {
            output::json(&data.summary())
        } else {
            let warnings = warnings.iter().map(|problem| format!("warning: {problem}"));
            let mut lines = [describe_dataset(&data)].into_iter().chain(warnings);
            lines
                .try_for_each(print_stdout)
                .and_then(|()| print_stdout(summarize_problems(&data)))
                .map_err(Into::into)
        };
        errors.into_iter().for_each(fail);
        if let Some(directory) = &self.out {
            note(format_args!(
                "The labels are drawn in {}",
                display_path(&write_label_page(directory, &data, band, self.draw)?)
            ));
        }
        printed
    }
}
