//! `foveate ablate`

use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::Duration;

use anyhow::{Result, bail};
use foveate::Protocol;
use foveate::ablate::{Ablation, Design, RESULT_FILES, Trial, Variant};
use foveate::train::default_cache_bytes;
use foveate_data::files::safe_name;
use foveate_data::terminal_safe;

use super::train::{TrainingArgs, catch_interrupts, data_name, is_interrupted, train};
use crate::options::{count_parser, limit_threads, parse_key_value, resolve_settings, usage_error};
use crate::output::{self, display_path, note, print_stdout, report_problems, table};

/// With more classes, their columns are left to the files.
const PRINTED_CLASSES: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// A setting and its values, the baseline's first; when repeated, every combination is trained
    #[arg(long, value_name = "KEY=A,B", value_parser = parse_key_value, required_unless_present = "trial")]
    vary: Vec<(String, String)>,
    /// Trainings of each variant
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count_parser(1000))]
    seeds: usize,
    /// voc07, voc12, coco or kitti [default: the data's]
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Trainings to run at once, as on a GPU that one does not fill
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count_parser(64))]
    jobs: usize,
    /// The ablation's directory; the same command takes it up where it stopped [default: under runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Do this one trial of the ablation that the parent process has opened
    #[arg(long, hide = true, requires = "out")]
    trial: Option<usize>,
    #[command(flatten)]
    training: TrainingArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if let Some((index, directory)) = self.trial.zip(self.out.as_ref()) {
            let trials = Ablation::join(directory)?.trials();
            let trial = trials.get(index).ok_or_else(|| usage_error("no such trial"))?;
            limit_threads(trial.settings.compute);
            return run_trial(trial, index);
        }
        let (design, directory) = self.design()?;
        let ablation = Ablation::open(design, &directory)?;
        let trials = ablation.trials();
        let mut pending = Vec::new();
        for (index, trial) in trials.iter().enumerate() {
            pending.extend((!trial.is_done()?).then_some(index));
        }
        note(format_args!(
            "{} of {} trainings to do, in {}",
            pending.len(),
            trials.len(),
            display_path(&directory)
        ));
        match self.jobs {
            1 => pending.into_iter().try_for_each(|index| run_trial(&trials[index], index))?,
            jobs => run_in_processes(&directory, pending, jobs)?,
        }

        let comparison = ablation.conclude()?;
        if self.json {
            return output::json(&comparison);
        }
        print_stdout(table(&comparison.table(comparison.variants[0].classes.len() <= PRINTED_CLASSES), 1))?;
        comparison.notes().iter().try_for_each(|text| print_stdout(terminal_safe(text)))?;
        Ok(print_stdout(format_args!("Wrote {} in {}", RESULT_FILES.join(", "), display_path(&directory)))?)
    }

    fn design(&self) -> Result<(Design, PathBuf)> {
        let mut base = resolve_settings(&self.training.overrides()?)?;
        if self.jobs > 1 {
            // The processes share the cores and the memory.
            base.compute.threads = Some((rayon::current_num_threads() / self.jobs).max(1));
            base.cache_mb = Some(base.cache_mb.unwrap_or(default_cache_bytes() >> 20) / self.jobs);
        }
        let axes: Vec<_> =
            self.vary.iter().map(|(key, values)| (key.clone(), split_values(values))).collect();
        let variants = Variant::grid(&base, &axes).map_err(usage_error)?;
        let keys: Vec<_> = axes.iter().map(|(key, _)| key.as_str()).collect();
        let name =
            safe_name(&format!("{}-ablate-{}", data_name(&variants[0].settings.data)?, keys.join("-")));
        let directory = self.out.clone().unwrap_or_else(|| Path::new("runs").join(name));
        Ok((Design { variants, seeds: self.seeds as u64, protocol: self.protocol }, directory))
    }
}

/// Splits at the commas that no bracket encloses.
fn split_values(text: &str) -> Vec<String> {
    let mut depth = 0;
    let is_separator = |letter: char| {
        depth += i32::from("[{".contains(letter)) - i32::from("]}".contains(letter));
        letter == ',' && depth == 0
    };
    text.split(is_separator).map(|value| value.trim().into()).collect()
}

fn stopped<T>() -> Result<T> {
    bail!("stopped, and saved; the same command goes on from here")
}

fn run_trial(trial: &Trial, index: usize) -> Result<()> {
    let prefix = format!("[{}] ", terminal_safe(&trial.name));
    let is_done = !is_interrupted()
        && trial.run(|run| {
            // The trials share their data, and so its problems.
            report_problems(if index == 0 { &run.plan().problems } else { &[] });
            train(run, &trial.directory, &prefix)
        })?;
    if is_done { Ok(()) } else { stopped() }
}

/// Each trial gets a process, and so a context on the GPU, of its own. After a failure no other starts.
fn run_in_processes(directory: &Path, pending: Vec<usize>, jobs: usize) -> Result<()> {
    catch_interrupts();
    let trials = Ablation::join(directory)?.trials();
    let (mut pending, mut running, mut failed) = (pending.into_iter(), Vec::<(usize, Child)>::new(), None);
    loop {
        while running.len() < jobs && failed.is_none() && !is_interrupted() {
            let Some(index) = pending.next() else { break };
            let mut command = crate::create_own_command()?;
            command
                .args(["ablate", "--trial", &index.to_string(), "--out"])
                .arg(Path::new(".").join(directory));
            running.push((index, command.env(output::NO_BARS, "1").spawn()?));
        }
        if running.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
        running.retain_mut(|(index, child)| {
            let is_running = matches!(child.try_wait(), Ok(None));
            if !is_running && !trials[*index].is_done().unwrap_or(false) {
                failed.get_or_insert(*index);
            }
            is_running
        });
    }
    match failed {
        _ if is_interrupted() => stopped(),
        Some(index) => {
            bail!("{} failed; the same command tries it again", terminal_safe(&trials[index].name))
        }
        None => Ok(()),
    }
}
