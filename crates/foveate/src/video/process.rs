//! A running ffmpeg, and what its log says of a failure.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, thread};

use super::ffmpeg::{not_started, output};
use super::source::Source;

/// Words in the warnings of a reader or decoder that has met missing or damaged data.
const CORRUPTION_MESSAGES: &[&str] = &[
    "corrupt",
    "partial file",
    "ended prematurely",
    "error while decoding",
    "decoding error",
    "packet to decoder",
];

/// Runs a command on `source` to its end, and returns what it printed. The inner error is its own failure.
pub(super) fn run(command: &mut Command, source: &Source) -> Result<Result<Vec<u8>, String>, String> {
    let Output { status, stdout, stderr } = output(command)?;
    Ok(if status.success() { Ok(stdout) } else { Err(Log::read(&stderr[..], Some(source)).cause()) })
}

/// What matters among ffmpeg's messages, of which a damaged video may bring millions.
#[derive(Default)]
pub(super) struct Log {
    first_error: Option<String>,
    /// The first sign of missing or damaged data.
    pub damage: Option<String>,
}

impl Log {
    fn read(messages: impl BufRead, source: Option<&Source>) -> Self {
        let mut log = Self::default();
        for line in messages.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            let line = source.map_or_else(|| line.to_string(), |source| source.strip_from(&line));
            let after = |level: &str| Some(line.split_once(level)?.1.trim().to_owned());
            let error = after("[error] ").or_else(|| after("[fatal] "));
            let is_damage =
                |text: &String| CORRUPTION_MESSAGES.iter().any(|sign| text.to_lowercase().contains(sign));
            log.damage =
                log.damage.or_else(|| error.clone().or_else(|| after("[warning] ")).filter(is_damage));
            log.first_error = log.first_error.or(error);
        }
        log
    }

    /// Why the program failed.
    pub fn cause(self) -> String {
        self.first_error.unwrap_or_else(|| "it stopped without a message".into())
    }
}

/// A running ffmpeg, which is killed if it is dropped.
pub(super) struct Process {
    pub child: Child,
    log: Option<JoinHandle<Log>>,
}

impl Process {
    pub fn start(command: &mut Command, source: Option<Source>) -> Result<Self, String> {
        let mut child = command.spawn().map_err(|cause| not_started(command, &cause))?;
        let read = |messages| thread::spawn(move || Log::read(BufReader::new(messages), source.as_ref()));
        Ok(Self { log: child.stderr.take().map(read), child })
    }

    /// All that it prints, unless that takes longer than `timeout`.
    pub fn read_stdout(mut self, timeout: Duration) -> Option<String> {
        let (stdout, (sender, receiver)) = (self.child.stdout.take()?, mpsc::channel());
        thread::spawn(move || sender.send(io::read_to_string(stdout)).ok());
        receiver.recv_timeout(timeout).ok()?.ok()
    }

    /// Waits for its end, and tells whether that was a success.
    pub fn wait(&mut self) -> (bool, Log) {
        let is_success = self.child.wait().is_ok_and(|status| status.success());
        (is_success, self.log.take().and_then(|log| log.join().ok()).unwrap_or_default())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Neither can fail, but on a process that has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
