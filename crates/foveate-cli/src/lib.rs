//! The `foveate` command: it parses arguments, calls the library, and turns the outcome into an exit code.

mod commands;
mod options;
mod output;
mod ranks;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::Command;
use std::sync::OnceLock;

use clap::Parser;

/// Train an object detector on your own images, score it and run it.
#[derive(Parser)]
#[command(name = "foveate", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

/// Every command and flag, for what describes or checks a call without running it.
pub fn parser() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// Runs the command that `arguments` spell, the first being the program's name, and returns its exit code.
///
/// It takes over the process: it may handle Ctrl-C, size `rayon`'s pool, or exit.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    if let Err(error) = Cli::parse_from(arguments).command.run() {
        // A reader such as `head` has all that it wants.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
            output::fail(&error);
        }
        if error.is::<options::UsageError>() {
            return 2;
        }
    }
    // Only a Rust `main` does this by itself.
    let _ = io::stdout().flush();
    output::has_failed().into()
}

/// Like [`run`], inside another program such as Python. `launcher` is the program and the arguments that start
/// the command again in a new process.
pub fn run_hosted(launcher: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    LAUNCHER.get_or_init(|| launcher);
    run(arguments)
}

static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

/// What starts this command in a new process, with no arguments yet.
fn create_own_command() -> io::Result<Command> {
    let Some((program, arguments)) = LAUNCHER.get().and_then(|words| words.split_first()) else {
        return std::env::current_exe().map(Command::new);
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}
