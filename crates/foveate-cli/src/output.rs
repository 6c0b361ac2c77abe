//! Results go to standard output; progress, notes and errors to standard error.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub use foveate::text::{display_path, table};
use foveate_data::{Problem, Severity};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// A variable of the environment that hides bars, as for processes that share a terminal.
pub const NO_BARS: &str = "FOVEATE_NO_BARS";

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Prints a result.
pub fn print_stdout(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{text}")
}

/// Prints a result as one line of JSON.
pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(print_stdout(serde_json::to_string(value)?)?)
}

/// Tells the user something that is not a result.
pub fn note(text: impl Display) {
    // One write keeps the lines of several processes apart. Work goes on without its commentary.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Says why the CPU does the work, on a machine that has a GPU.
pub fn note_unused_gpu(compute: &foveate::Compute) {
    compute.unused_gpu().into_iter().for_each(|why| note(format_args!("warning: {why}")));
}

/// Reports a failure. Work may go on, and the exit code remembers.
pub fn fail(error: impl Display) {
    HAS_FAILED.store(true, Ordering::Relaxed);
    note(format_args!("error: {error}"));
}

/// Whether [`fail`] was called.
pub fn has_failed() -> bool {
    HAS_FAILED.load(Ordering::Relaxed)
}

/// Reports each error in the data, and counts each kind of warning, with its first case.
pub fn report_problems(problems: &[Problem]) {
    for (severity, line) in foveate::text::format_problems(problems) {
        match severity {
            Severity::Error => fail(line),
            Severity::Warning => note(format_args!("warning: {line}")),
        }
    }
}

/// A bar with the time left, which shows only on a terminal.
pub fn progress_bar(length: u64) -> ProgressBar {
    if std::env::var_os(NO_BARS).is_some() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {eta} left  {msg}");
    let bar = ProgressBar::new(length).with_finish(indicatif::ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// `requested`, with a number added if a file has that path or it is among those `taken`.
pub fn find_unused_path(requested: &Path, taken: &mut HashSet<String>) -> PathBuf {
    let numbered = |number: usize| {
        let mut name = requested.file_stem().unwrap_or_default().to_owned();
        name.push(if number == 1 { ".".into() } else { format!("-{number}.") });
        name.push(requested.extension().unwrap_or_default());
        requested.with_file_name(name)
    };
    // Some file systems ignore case.
    let is_free = |path: &PathBuf| {
        path.symlink_metadata().is_err() && taken.insert(path.to_string_lossy().to_lowercase())
    };
    (1..).map(numbered).find(is_free).unwrap_or_default()
}

/// Refuses a path that a file has, unless the user asked to replace it.
pub fn check_unused(path: &Path, force: bool) -> anyhow::Result<()> {
    anyhow::ensure!(
        force || path.symlink_metadata().is_err(),
        "{}: already exists; --force replaces it",
        display_path(path)
    );
    Ok(())
}
