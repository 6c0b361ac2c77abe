//! `foveate bench`

use std::time::Duration;

use foveate::train::MAX_BATCH;
use foveate::{Bench, Timing};

use crate::options::{AnyModel, count_parser, usage_error};
use crate::output::{self, print_stdout};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// The network alone
    Infer,
    /// Forward, loss, backward and optimiser, with no layer frozen
    Train,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(long, value_enum, default_value_t = Mode::Infer)]
    mode: Mode,
    /// Batch size [default: 1 for infer, 8 for train]
    #[arg(long, value_name = "N", value_parser = count_parser(MAX_BATCH))]
    batch: Option<usize>,
    /// The minimum number of timings
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count_parser(1_000_000))]
    runs: usize,
    /// The minimum time to spend on them
    #[arg(long, value_name = "S", default_value_t = 2.0)]
    seconds: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: AnyModel,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let time = Duration::try_from_secs_f64(self.seconds)
            .map_err(|cause| usage_error(format!("--seconds: {cause}")))?;
        let (model, settings) = self.model.build()?;
        let bench = |default| Bench {
            batch: self.batch.or(settings.batch).unwrap_or(default),
            runs: self.runs,
            time,
        };
        let timing = match self.mode {
            Mode::Infer => bench(1).infer(model, &settings.compute)?,
            Mode::Train => bench(8).train(&model, &settings.compute)?,
        };
        if self.json {
            return output::json(&timing);
        }
        let Timing {
            median_ms,
            min_ms,
            device,
            device_name,
            precision,
            threads,
            batch,
            size: [width, height],
            runs,
        } = timing;
        let rate = batch as f64 * 1e3 / median_ms;
        print_stdout(format_args!(
            "{median_ms:.2} ms for {batch} at {width}x{height}: {rate:.0} images a second"
        ))?;
        Ok(print_stdout(format_args!(
            "The median of {runs} (least {min_ms:.2} ms) on {device} ({device_name}), {threads} threads, {precision}"
        ))?)
    }
}
