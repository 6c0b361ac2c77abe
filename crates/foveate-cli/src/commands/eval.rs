//! `foveate eval`

use std::path::PathBuf;

use anyhow::Result;
use foveate::text::format_scores;
use foveate::{Protocol, Scoring, ScoringEvent};

use super::class_args::ClassArgs;
use crate::options::StoredModel;
use crate::output::{self, fail, note, print_stdout, progress_bar, report_problems};

#[derive(clap::Args)]
pub struct Args {
    /// A dataset's directory, or its data.yaml or annotation file
    data: PathBuf,
    /// Score these results in place of a model: COCO JSON, VOC, KITTI or YOLO files, or `detect --json`
    #[arg(long, value_name = "PATH", conflicts_with_all = ["model", "size", "tile", "tile_size", "tile_overlap"])]
    detections: Option<PathBuf>,
    /// The split to score [default: test, else val, else all; if the model trained on that, the images its run held out]
    #[arg(long, value_name = "S")]
    split: Option<String>,
    /// voc07, voc12, coco or kitti [default: the data's]
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Also write the detections, as the protocol's benchmark takes them, to a new or empty directory
    #[arg(long, value_name = "DIR")]
    submission: Option<PathBuf>,
    /// Make the submission for this directory of unlabelled images, in place of a split
    #[arg(long, value_name = "DIR", requires = "submission", conflicts_with = "split")]
    unlabelled: Option<PathBuf>,
    /// Name VOC's submission comp4, for a model that learnt from other data too
    #[arg(long, requires = "submission")]
    outside_data: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: StoredModel,
    #[command(flatten)]
    classes: ClassArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let scoring = Scoring {
            detections: self.detections,
            model_path: self.model.model.clone(),
            split: self.split,
            protocol: self.protocol,
            submission: self.submission,
            unlabelled: self.unlabelled,
            outside_data: self.outside_data,
            classes: self.classes.rules(),
        };
        match scoring.run(&self.data, || self.model.detector(), print_events())? {
            (_, Some(scores)) if self.json => output::json(&scores),
            (_, Some(scores)) => Ok(print_stdout(format_scores(&scores))?),
            (protocol, None) if self.json => output::json(
                &serde_json::json!({"protocol": protocol, "map": null, "metrics": {}, "classes": {}}),
            ),
            (_, None) => Ok(()),
        }
    }
}

/// What prints notes and problems, and shows a progress bar.
pub fn print_events() -> impl FnMut(ScoringEvent) + Send {
    let mut bar = None;
    move |event: ScoringEvent| match event {
        ScoringEvent::Problems(problems) => report_problems(problems),
        ScoringEvent::Note(text) => note(text),
        ScoringEvent::Progress { done, total } if done == total => drop(bar.take()),
        ScoringEvent::Progress { done, total } => {
            bar.get_or_insert_with(|| progress_bar(total as u64)).set_position(done as u64)
        }
        ScoringEvent::Failure(error) => fail(error),
    }
}
