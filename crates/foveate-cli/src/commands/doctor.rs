//! `foveate doctor`

use foveate::doctor::{Machine, Outcome, SelfCheck};
use serde_json::json;

use crate::options::ComputeArgs;
use crate::output::{self, print_stdout, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let (compute, machine) = (self.compute.compute(), Machine::survey());
        if !self.json {
            print_stdout(describe(&machine))?;
        }
        output::note_unused_gpu(&compute);
        let check = SelfCheck::run(&compute);
        if self.json {
            let (version, passed) = (env!("CARGO_PKG_VERSION"), check.as_ref().is_ok_and(SelfCheck::passed));
            let check = check.as_ref().ok();
            output::json(
                &json!({ "version": version, "machine": machine, "self_check": check, "passed": passed }),
            )?;
        }
        let check = check?;
        if !self.json {
            print_stdout(format_args!("\nSelf-check on {} ({})", check.device, check.device_name))?;
            print_stdout(table(&check.precisions.iter().map(row).collect::<Vec<_>>(), 3))?;
        }
        for Outcome { precision, failures, .. } in &check.precisions {
            failures.iter().for_each(|failure| output::fail(format_args!("{precision}, {failure}")));
        }
        Ok(())
    }
}

fn describe(machine: &Machine) -> String {
    let cpu = format!("{} threads; {}", machine.threads, machine.instruction_sets.join(", "));
    let mut rows = vec![("Foveate", env!("CARGO_PKG_VERSION")), ("CPU", &cpu), ("GPU", &machine.gpu.detail)];
    // Without a driver, the libraries would be of no use.
    if machine.driver.found {
        let parts = [("driver", &machine.driver), ("NVRTC", &machine.nvrtc), ("cuDNN", &machine.cudnn)];
        rows.extend(parts.map(|(name, part)| (name, part.detail.as_str())));
    }
    table(&rows.into_iter().map(|(name, detail)| vec![name.into(), detail.into()]).collect::<Vec<_>>(), 2)
}

fn row(Outcome { precision, cases, worst_error, failures }: &Outcome) -> Vec<String> {
    let passed = format!("{} of {cases} passed", cases - failures.len());
    vec![precision.to_string(), passed, format!("largest relative error {worst_error:.1e}")]
}
