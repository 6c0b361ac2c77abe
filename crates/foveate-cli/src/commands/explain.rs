//! `foveate explain`

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use foveate::{Explainer, Explanation, Picture};
use foveate_data::{files, list_pictures, write_atomic};
use serde_json::json;

use super::glimpses;
use crate::options::StoredModel;
use crate::output::{self, display_path, fail, find_unused_path, note, print_stdout, table};

const JPEG_QUALITY: u8 = 90;
/// The cells in the bar that shows a balance.
const BAR: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Images, and directories to search for them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Where to draw the maps and write the figures
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Print a line of JSON for each image
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: StoredModel,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (model, compute) = self.model.load()?;
        let mut detector = model.has_traces().then(|| self.model.detector()).transpose()?;
        let mut explainer = match Explainer::new(&model, &compute) {
            Err(foveate::Error::Invalid(_)) if detector.is_some() => None,
            explainer => Some(explainer?),
        };
        let images = list_pictures(&self.inputs);
        if images.is_empty() {
            bail!(
                "no image in {}",
                self.inputs.iter().map(|path| display_path(path)).collect::<Vec<_>>().join(", ")
            );
        }
        let mut taken = HashSet::new();
        for path in images.into_iter().filter_map(|found| found.map_err(fail).ok()) {
            let Ok(image) = Picture::open_in_band(&path, model.preprocess.band).map_err(fail) else {
                continue;
            };
            let mut target =
                |ending: &str| find_unused_path(&self.out.join(files::stem(&path) + ending), &mut taken);
            let (mut facts, mut text) = (json!({"image": path.to_string_lossy()}), display_path(&path));
            if let Some(explainer) = &mut explainer {
                let explanation = explainer.explain(&image)?;
                let mut drawings = Vec::new();
                for (number, map) in (1..).zip(&explanation.maps) {
                    let drawing = target(&format!("-map{number}.jpg"));
                    write_atomic(
                        &drawing,
                        foveate_data::tag_drawing(
                            explainer.draw(&image, &explanation.input, map)?.to_jpeg(JPEG_QUALITY)?,
                        ),
                    )?;
                    drawings.push(drawing);
                }
                (facts, text) =
                    (figures(&path, &explanation, &drawings), summary(&path, &explanation, &drawings));
            }
            if let Some(detector) = &mut detector {
                let (traces, table) = glimpses::explain(detector, (&path, &image), &mut target)?;
                (facts["detections"], text) = (traces, format!("{text}\n{table}"));
            }
            write_atomic(target("-attention.json"), format!("{facts:#}\n"))?;
            if self.json { output::json(&facts)? } else { print_stdout(text)? }
        }
        let keys = [
            explainer.map(|_| "; in a map, orange is above the median gain and blue below"),
            detector
                .map(|_| "; the proposal is white, the glimpses blue and then yellow, and the result red"),
        ];
        if !taken.is_empty() {
            note(format_args!(
                "Wrote to {}{}",
                display_path(&self.out),
                keys.into_iter().flatten().collect::<String>()
            ));
        }
        Ok(())
    }
}

fn figures(image: &Path, explanation: &Explanation, drawings: &[PathBuf]) -> serde_json::Value {
    let maps = explanation.maps.iter().zip(drawings).map(|(map, drawing)| {
        json!({"layer": map.layer, "cells": map.cells, "gain": map.range(), "drawing": drawing.to_string_lossy()})
    });
    let balances = (explanation.balances.iter())
        .map(|unit| json!({"layer": unit.layer, "maximum": unit.maximum, "average": 1.0 - unit.maximum}));
    json!({"image": image.to_string_lossy(), "maps": maps.collect::<Vec<_>>(), "balances": balances.collect::<Vec<_>>()})
}

fn summary(image: &Path, explanation: &Explanation, drawings: &[PathBuf]) -> String {
    let maps = explanation.maps.iter().zip(drawings).map(|(map, drawing)| {
        let [min, max] = map.range().map(|gain| format!("{gain:.2}"));
        vec![format!("  {}", map.layer), display_path(drawing), min, max]
    });
    let balances = explanation.balances.iter().map(|unit| {
        let bar = format!("{:-<BAR$}", "#".repeat((unit.maximum * BAR as f32).round() as usize));
        vec![
            format!("  {}", unit.layer),
            bar,
            format!("{:.2}", unit.maximum),
            format!("{:.2}", 1.0 - unit.maximum),
        ]
    });
    let section = |heading: [&str; 4], rows: Vec<_>| match rows.is_empty() {
        true => String::new(),
        false => format!("\n{}", table(&[vec![heading.map(String::from).to_vec()], rows].concat(), 2)),
    };
    let maps = section(["  map after", "drawing", "least gain", "greatest"], maps.collect());
    let balances = section(["  ACA after", "balance", "maximum", "average"], balances.collect());
    format!("{}{maps}{balances}", display_path(image))
}
