//! `foveate propose`

use std::path::{Path, PathBuf};

use anyhow::Result;
use foveate::proposals::{Cache, Search, SearchMode};
use foveate::{BoundingBox, Compute, Detector, Model, Picture, SCORING_CONFIDENCE, Thresholds};
use foveate_data::{Band, files, limits, list_pictures};
use rayon::prelude::*;
use serde::Serialize;

use crate::options::{count_parser, enum_parser, limit_threads};
use crate::output::{self, display_path, fail, print_stdout, progress_bar};

/// A detector's boxes are thinned less than usual, since the second stage chooses among them.
const IOU_THRESHOLD: f32 = 0.7;

#[derive(clap::Args)]
pub struct Args {
    /// Images, and directories to search for them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// How thorough selective search is
    #[arg(long, default_value = "fast", value_parser = enum_parser::<SearchMode>(SearchMode::NAMES))]
    mode: SearchMode,
    /// Decides the order of the boxes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Keep only the best boxes
    #[arg(long, value_name = "N", value_parser = count_parser(u32::MAX as usize))]
    top: Option<usize>,
    /// Use and fill the cache that training and scoring use
    #[arg(long)]
    cache: bool,
    /// Take this detector's boxes in place of selective search
    #[arg(long, value_name = "M", conflicts_with_all = ["mode", "seed", "cache"])]
    model: Option<PathBuf>,
    /// CPU threads [default: every core]
    #[arg(long, value_name = "N", value_parser = count_parser(1024))]
    threads: Option<usize>,
    /// Print a line of JSON for each image, which --proposals reads
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    image: &'a str,
    boxes: &'a [BoundingBox],
}

impl Args {
    pub fn run(self) -> Result<()> {
        let compute = limit_threads(Compute { threads: self.threads, ..Compute::default() });
        let images: Vec<_> =
            list_pictures(&self.inputs).into_iter().filter_map(|found| found.map_err(fail).ok()).collect();
        if images.is_empty() && !output::has_failed() {
            let inputs: Vec<_> = self.inputs.iter().map(|path| display_path(path)).collect();
            anyhow::bail!("no image in {}", inputs.join(", "));
        }
        let bar = progress_bar(images.len() as u64);
        let print = |images: &[PathBuf], results: Vec<foveate::Result<Vec<BoundingBox>>>| {
            bar.inc(images.len() as u64);
            let mut results = images.iter().zip(results);
            bar.suspend(|| {
                results.try_for_each(|(path, boxes)| {
                    boxes.map_err(fail).map_or(Ok(()), |boxes| self.print(path, &boxes))
                })
            })
        };
        let Some(model) = &self.model else {
            let mut chunks = images.chunks(16 * rayon::current_num_threads());
            return chunks.try_for_each(|chunk| {
                print(chunk, chunk.par_iter().map(|path| self.search(path)).collect())
            });
        };
        let mut detector = Detector::new(Model::open(model)?, &compute)?;
        detector.thresholds =
            Thresholds { confidence: Some(SCORING_CONFIDENCE), iou_threshold: Some(IOU_THRESHOLD) };
        let boxes = |found: foveate::Found| found.detections.iter().map(|found| found.bounds).collect();
        detector.detect_files(&images, |chunk, found| {
            print(chunk, found.into_iter().map(|found| found.map(boxes)).collect())
        })
    }

    fn search(&self, path: &Path) -> foveate::Result<Vec<BoundingBox>> {
        let search = Search { mode: self.mode, seed: self.seed };
        if !self.cache {
            return search.propose(&Picture::open(path)?);
        }
        let (file, size) = (files::read(path, limits::IMAGE_BYTES)?, Picture::size_of(path)?);
        let found = search.propose_cached(Cache::default_location().as_ref(), &file, Band::FULL, || {
            Ok(Picture::open(path)?)
        })?;
        Ok(found.scaled_to(size.into(), usize::MAX))
    }

    fn print(&self, path: &Path, boxes: &[BoundingBox]) -> Result<()> {
        let boxes = &boxes[..boxes.len().min(self.top.unwrap_or(usize::MAX))];
        if self.json {
            return output::json(&Line { image: &path.to_string_lossy(), boxes });
        }
        Ok(print_stdout(format_args!("{}: {} boxes", display_path(path), boxes.len()))?)
    }
}
