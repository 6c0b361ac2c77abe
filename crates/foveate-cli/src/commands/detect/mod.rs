//! `foveate detect`

mod images;
mod videos;

use std::path::{Path, PathBuf};

use anyhow::Result;
use foveate::Thresholds;
use foveate::train::{RUNS_DIRECTORY, create_numbered_directory};
use foveate::video::Source;
use foveate_data::Format;

use crate::options::{StoredModel, parse_fraction, usage_error};
use crate::output::{note, print_stdout};

#[derive(clap::Args)]
pub struct Args {
    /// Images, directories to search for images, videos, cameras (camera:0) and streams (rtsp://…)
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Confidence threshold [default: the model's own for each class, or 0.3]
    #[arg(long, value_name = "X", value_parser = parse_fraction)]
    conf: Option<f32>,
    /// NMS IoU threshold [default: the model's]
    #[arg(long, value_name = "X", value_parser = parse_fraction)]
    iou: Option<f32>,
    /// Where to draw, or to save labels [default: a new directory under runs; with --json, nothing is drawn]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// In place of drawings, write a model-labelled dataset to correct: voc, coco, yolo, kitti, labelme or cvat
    #[arg(long, value_name = "FORMAT", conflicts_with = "track")]
    save_labels: Option<Format>,
    /// Give each object in a video an identity that it keeps from frame to frame
    #[arg(long)]
    track: bool,
    /// Print a line of JSON for each image or frame
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: StoredModel,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (mut stills, mut videos) = (Vec::new(), Vec::new());
        for input in &self.inputs {
            match Source::recognise(input) {
                Some(video) => videos.push(video),
                None => stills.push(input.as_path()),
            }
        }
        if self.track && videos.is_empty() && stills.iter().all(|input| input.exists()) {
            return Err(usage_error("--track needs a video, a camera or a stream among the inputs"));
        }
        if self.save_labels.is_some() && !videos.is_empty() {
            return Err(usage_error(
                "--save-labels takes images; get them from a video with `ffmpeg -i VIDEO -vf fps=1 %05d.png`",
            ));
        }

        let mut detector = self.model.detector()?;
        detector.thresholds = Thresholds { confidence: self.conf, iou_threshold: self.iou };
        if let Some(format) = self.save_labels {
            return self.with_output_directory("labels", |out| {
                self.draft_labels(&mut detector, &stills, out, format)
            });
        }
        let mut detect_all = |out: Option<&Path>| {
            self.detect_images(&mut detector, &stills, out)?;
            self.detect_videos(&mut detector, &videos, out)
        };
        match self.json && self.out.is_none() {
            true => detect_all(None),
            false => self.with_output_directory("detect", |out| detect_all(Some(out))),
        }
    }

    /// Calls `write` with `--out`, or else with a new directory after `name`, which is removed if it stays empty.
    fn with_output_directory(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if let Some(directory) = &self.out {
            return write(directory);
        }
        let directory = create_numbered_directory(RUNS_DIRECTORY.as_ref(), name)?;
        let outcome = write(&directory);
        // `remove_dir` fails on a directory with content.
        std::fs::remove_dir(&directory).and_then(|()| std::fs::remove_dir(RUNS_DIRECTORY)).ok();
        outcome
    }

    /// Says what was written, which is no part of the JSON.
    fn print_summary(&self, summary: String) -> Result<()> {
        if self.json {
            note(summary);
            return Ok(());
        }
        Ok(print_stdout(summary)?)
    }
}

/// Such as `1 image` and `2 boxes`.
fn format_count(count: u64, noun: &str) -> String {
    let plural = if noun.ends_with('x') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { plural })
}
