//! `foveate info`

use foveate::RefinementHead;
use foveate_data::tiles::Grid;
use serde_json::json;

use crate::options::AnyModel;
use crate::output::{self, print_stdout, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: AnyModel,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let (model, _) = self.model.build()?;
        let (origin, [width, height], gflops) = (&model.origin, model.preprocess.size, model.gflops()?);
        let grid = model.preprocess.grid();
        if self.json {
            return output::json(&json!({
                "arch": model.arch(),
                "classes": model.classes,
                "parameters": model.parameters(),
                "bytes_f32": model.bytes_f32(),
                "gflops": gflops,
                "backbone": origin.backbone,
                "attention": origin.attention.kind,
                "refine": model.refinement_head.is_some(),
                "size": model.preprocess.size,
                "resize": model.preprocess.resize,
                "tile": grid.map(|grid| json!({"size": grid.tile, "overlap": grid.overlap})),
                "thresholds": model.thresholds,
                "origin": origin.notes,
            }));
        }
        let class = |(index, name): (usize, &String)| match &model.thresholds {
            Some(thresholds) => format!("{name} (from {:.2})", thresholds[index]),
            None => name.clone(),
        };
        let classes: Vec<_> = model.classes.iter().enumerate().map(class).collect();
        let tiles = grid.map(|Grid { tile: [width, height], overlap }| {
            format!("; in tiles from {width}x{height}, which overlap by {overlap}")
        });
        let facts = [
            ("arch", model.arch().to_string()),
            ("backbone", origin.backbone.map_or("imported", |backbone| backbone.name()).into()),
            ("attention", origin.attention.kind.to_string()),
            ("second look", model.refinement_head.as_ref().map_or("none".into(), describe_refinement_head)),
            ("input", format!("{width}x{height}, {}{}", model.preprocess.resize, tiles.unwrap_or_default())),
            ("parameters", format!("{:.2} M", model.parameters() as f64 / 1e6)),
            ("size as f32", format!("{:.1} MB", model.bytes_f32() as f64 / 1e6)),
            ("cost", format!("{gflops:.2} GFLOPs an image")),
            ("classes", format!("{}: {}", classes.len(), classes.join(", "))),
        ];
        let notes = origin.notes.iter().map(|(key, value)| (key.as_str(), value.clone()));
        let rows: Vec<_> =
            facts.into_iter().chain(notes).map(|(key, value)| vec![key.into(), value]).collect();
        Ok(print_stdout(table(&rows, 2))?)
    }
}

fn describe_refinement_head(RefinementHead { head, uncertain: [min, max], .. }: &RefinementHead) -> String {
    let (glimpses, boxes) = (head.glimpses.map_or(0, |own| own.steps - 1), head.regions.proposals);
    format!("{glimpses} glimpses at each of up to {boxes} boxes that score from {min} to {max}")
}
