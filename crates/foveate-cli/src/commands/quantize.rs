//! `foveate quantize`

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use foveate::{Compute, DeviceChoice, Model, Protocol, Quantised, Quantiser};

use super::class_args::ClassArgs;
use super::eval::print_events;
use crate::options::{ComputeArgs, count_parser, usage_error};
use crate::output::{self, check_unused, display_path, print_stdout, table};

#[derive(clap::Args)]
pub struct Args {
    /// A model file, or a run's directory
    #[arg(value_name = "M")]
    model: PathBuf,
    /// A dataset's directory, or its data.yaml or annotation file
    data: PathBuf,
    /// The model file to write
    #[arg(long, value_name = "M2")]
    out: PathBuf,
    /// The split to score on [default: val, else test, else all; if the model trained on that, the images its run held out]
    #[arg(long, value_name = "S")]
    split: Option<String>,
    /// The maximum number of images to calibrate on [default: 200]
    #[arg(long, value_name = "N", value_parser = count_parser(usize::MAX))]
    pictures: Option<usize>,
    /// voc07, voc12, coco or kitti [default: the data's]
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    classes: ClassArgs,
    #[command(flatten)]
    compute: ComputeArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let compute = self.compute.compute();
        if compute.device == DeviceChoice::Cuda {
            return Err(usage_error("int8 is for CPUs; a GPU detects in f16"));
        }
        check_unused(&self.out, self.force)?;
        let quantiser = Quantiser {
            split: self.split.clone(),
            pictures: self.pictures.and_then(NonZero::new),
            protocol: self.protocol,
            precision: Some(compute.precision),
            threads: compute.threads,
            classes: self.classes.rules(),
        };
        let Quantised { model, protocol } =
            quantiser.run(&self.model, &self.data, &self.out, print_events())?;
        self.print(
            &model,
            protocol,
            Compute { device: DeviceChoice::Cpu, threads: Some(1), ..Compute::default() },
        )
    }

    fn print(&self, model: &Model, protocol: Protocol, cpu: Compute) -> Result<()> {
        let auto = model.precision_on(&cpu.open()?.info(), &cpu)?;
        let known = model.quantisation.clone().unwrap_or_default();
        if self.json {
            let (map, images) = (known.map, known.pictures);
            return output::json(
                &serde_json::json!({"protocol": protocol, "pictures": images, "map": map, "auto": auto}),
            );
        }
        let mut rows = vec![["precision", "mAP", "change in points"].map(String::from).to_vec()];
        rows.extend(known.map.iter().map(|(&precision, map)| {
            let change = 0.0 - 100.0 * known.loss(precision).unwrap_or_default();
            vec![precision.to_string(), format!("{map:.4}"), format!("{change:+.2}")]
        }));
        print_stdout(table(&rows, 1))?;
        let out = display_path(&self.out);
        Ok(print_stdout(format_args!(
            "Wrote {out}. This processor runs it in {auto}, unless --precision names another."
        ))?)
    }
}
