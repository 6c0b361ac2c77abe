//! The `foveate` binary.

fn main() -> std::process::ExitCode {
    foveate_cli::run(std::env::args_os()).into()
}
