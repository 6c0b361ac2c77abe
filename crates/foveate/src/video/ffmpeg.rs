//! Running the `ffmpeg` and `ffprobe` programs. Errors here are causes, to which the caller adds a name.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;

/// What differs between builds of ffmpeg.
#[derive(Clone, Copy)]
pub(super) struct Build {
    pub has_x264: bool,
    /// `-fps_mode` replaced `-vsync`. Both work in the release before the one with this libavformat, 60.
    has_fps_mode: bool,
}

impl Build {
    pub fn installed() -> Result<Self, String> {
        static BUILD: OnceLock<Build> = OnceLock::new();
        if let Some(build) = BUILD.get() {
            return Ok(*build);
        }
        let text = String::from_utf8_lossy(&output(command("ffmpeg").arg("-version"))?.stdout).into_owned();
        let major =
            |line: &str| line.strip_prefix("libavformat")?.split('.').next()?.trim().parse::<u32>().ok();
        Ok(*BUILD.get_or_init(|| Self {
            has_x264: text.contains("--enable-libx264"),
            has_fps_mode: text.lines().find_map(major).is_none_or(|major| major >= 60),
        }))
    }

    /// The options by which each frame passes once with its own time, counted in ticks of this many a second.
    pub fn keep_times(self, ticks: u32) -> [String; 4] {
        let mode = if self.has_fps_mode { "-fps_mode" } else { "-vsync" };
        [mode.into(), "passthrough".into(), "-enc_time_base".into(), format!("1:{ticks}")]
    }
}

/// A call of `program` that reads nothing, and that Ctrl-C does not reach: its caller ends it in good order.
pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["-hide_banner", "-v", "level+warning"]).env("AV_LOG_FORCE_NOCOLOR", "1");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    #[cfg(windows)]
    {
        const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
        std::os::windows::process::CommandExt::creation_flags(&mut command, CREATE_NEW_PROCESS_GROUP);
    }
    command
}

/// The option that keeps a codec to the caller's number of threads.
pub(super) fn threads() -> [String; 2] {
    // ffmpeg warns of more.
    ["-threads".into(), rayon::current_num_threads().min(16).to_string()]
}

/// A path as an argument that cannot be an option or another protocol.
pub(super) fn file(path: &Path) -> OsString {
    let mut argument = OsString::from("file:");
    argument.push(path);
    argument
}

/// Runs a command to its end.
pub(super) fn output(command: &mut Command) -> Result<Output, String> {
    command.output().map_err(|cause| not_started(command, &cause))
}

pub(super) fn not_started(command: &Command, cause: &io::Error) -> String {
    let program = command.get_program().display();
    match cause.kind() {
        ErrorKind::NotFound => format!(
            "video needs the {program} program, which is not on the PATH; install ffmpeg, as with \
             `apt install ffmpeg`, `brew install ffmpeg` or `winget install ffmpeg`"
        ),
        _ => format!("cannot start {program}: {cause}"),
    }
}
