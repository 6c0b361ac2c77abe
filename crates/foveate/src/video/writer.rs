//! Frames into an MP4 file.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::{io, thread};

use foveate_data::files::temporary_beside;
use tempfile::TempPath;

use super::ffmpeg::Build;
use super::process::Process;
use super::reader::Reader;
use super::source::Source;
use super::{Frame, ffmpeg, matroska, process};
use crate::error::{Error, Result};

/// 24, 25, 29.97, 30, 50, 59.94 and 60 frames a second are whole numbers of these, and MPEG-4 takes no more.
const TICKS: u32 = 60_000;
const TICK_MICROSECONDS: u64 = 1_000_000_u64.div_ceil(TICKS as u64);
/// Players need 4:2:0 colour, which needs even sides.
const FOR_PLAYERS: &str = "pad='ceil(iw/2)*2':'ceil(ih/2)*2',scale=out_color_matrix=bt709,format=yuv420p";
const COLOUR_TAGS: [&str; 6] = ["-colorspace", "bt709", "-color_primaries", "bt709", "-color_trc", "bt709"];
/// With reordered frames, ffmpeg states too short a length for a video whose rate varies.
const X264: &[&str] = &["-c:v", "libx264", "-preset", "veryfast", "-crf", "21", "-bf", "0"];
const MPEG4: &[&str] = &["-c:v", "mpeg4", "-q:v", "3"];
const DEFAULT_DURATION: f64 = 1.0 / 30.0;

/// Encodes a reader's frames, each at its own time, with the sound of the reader's file.
///
/// The file appears in [`finish`](Self::finish), and never replaces another.
pub struct Writer {
    path: PathBuf,
    /// The source and its sound's codec, if it has sound.
    sound: Option<(Source, String)>,
    // Dropped in this order, so that ffmpeg has ended when its file is removed.
    frames: SyncSender<Frame>,
    feeder: JoinHandle<io::Result<()>>,
    process: Process,
    silent: TempPath,
    /// The times at which the first frame starts and the last one ends.
    span: Option<[f64; 2]>,
}

impl Writer {
    /// Starts the file. Missing directories are made.
    pub fn create(path: &Path, reader: &Reader) -> Result<Self> {
        Self::start(path, reader).map_err(|cause| cannot_write(path, cause))
    }

    fn start(path: &Path, reader: &Reader) -> Result<Self, String> {
        if path.symlink_metadata().is_ok() {
            return Err("it already exists".into());
        }
        let (build, silent) = (Build::installed()?, temporary(path)?);
        let mut command = ffmpeg::command("ffmpeg");
        command.stdin(std::process::Stdio::piped()).args([
            "-f",
            "matroska",
            "-i",
            "pipe:0",
            "-vf",
            FOR_PLAYERS,
        ]);
        command.args(if build.has_x264 { X264 } else { MPEG4 }).args(COLOUR_TAGS).args(ffmpeg::threads());
        command.args(build.keep_times(TICKS)).args(into_mp4(&silent));
        let mut process = Process::start(&mut command, None)?;
        let pipe = process.child.stdin.take().ok_or("ffmpeg takes no input")?;
        let (frames, waiting) = sync_channel(2);
        Ok(Self {
            path: path.to_owned(),
            sound: reader.facts.sound.clone().map(|codec| (reader.source.clone(), codec)),
            frames,
            feeder: thread::spawn(move || feed(pipe, waiting)),
            process,
            silent,
            span: None,
        })
    }

    /// Adds a frame of the same size as those before it.
    pub fn write(&mut self, frame: Frame) -> Result<()> {
        self.span = Some([self.span.map_or(frame.time, |[start, _]| start), frame.time + frame.duration]);
        self.frames.send(frame).map_err(|_| cannot_write(&self.path, self.process.wait().1.cause()))
    }

    /// Ends the file, and puts it in place. Unless the source was read to its end (`is_whole`), the sound is
    /// cut where the frames end. Returns a warning if the sound had to be left out.
    pub fn finish(self, is_whole: bool) -> Result<Option<String>> {
        let Self { path, sound, frames, feeder, mut process, silent, span } = self;
        drop(frames);
        let fed = feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match (process.wait(), fed) {
            ((false, log), _) => return Err(cannot_write(&path, format_args!("ffmpeg: {}", log.cause()))),
            (_, Err(cause)) => return Err(cannot_write(&path, cause)),
            _ => {}
        }
        let joined = sound.zip(span).map(|((source, codec), [start, end])| {
            with_sound(&silent, &source, &codec, start, (!is_whole).then_some(end))
        });
        let (file, warning) = match joined {
            Some(Ok(joined)) => (joined, None),
            Some(Err(cause)) => (silent, Some(format!("the sound is left out ({cause})"))),
            None => (silent, None),
        };
        file.persist_noclobber(&path).map_err(|failure| {
            // It may have taken hours.
            let kept = failure.path.keep().map(|kept| format!("; the video is in {}", kept.display()));
            cannot_write(&path, format_args!("{}{}", failure.error, kept.unwrap_or_default()))
        })?;
        Ok(warning)
    }
}

/// Sends the frames to ffmpeg, with times from zero that always rise.
fn feed(mut pipe: impl Write, frames: Receiver<Frame>) -> io::Result<()> {
    let (mut first, mut earliest) = (None, 0);
    for Frame { time, duration, picture, .. } in frames {
        let size = [picture.width(), picture.height()];
        let duration = ((if duration >= 1e-3 { duration } else { DEFAULT_DURATION }) * 1e6).round() as u64;
        if first.is_none() {
            pipe.write_all(&matroska::header(size, duration))?;
        }
        let (start, first_size) = *first.get_or_insert((time, size));
        if size != first_size {
            return Err(io::Error::other("the frames differ in size"));
        }
        let microseconds = (((time - start) * 1e6).round() as u64).max(earliest);
        earliest = microseconds + TICK_MICROSECONDS;
        pipe.write_all(&matroska::before_frame(microseconds, duration, picture.pixels().len()))?;
        pipe.write_all(picture.pixels())?;
    }
    Ok(())
}

/// A copy of `silent` that starts at `start` in the source's sound. Joining them afterwards costs a copy of
/// the file, and means that a bad sound track cannot cost the frames.
fn with_sound(
    silent: &Path,
    source: &Source,
    codec: &str,
    start: f64,
    end: Option<f64>,
) -> Result<TempPath, String> {
    let joined = temporary(silent)?;
    let mut command = ffmpeg::command("ffmpeg");
    command.args(["-nostdin", "-itsoffset", &format!("{start:.6}"), "-i"]).arg(ffmpeg::file(silent));
    source.add_to(&mut command)?;
    command.args(["-map", "0:v", "-map", "1:a:0", "-c:v", "copy", "-c:a"]);
    command.arg(if ["aac", "mp3"].contains(&codec) { "copy" } else { "aac" });
    command.args(end.iter().flat_map(|end| ["-t".into(), format!("{end:.6}")])).args(into_mp4(&joined));
    process::run(&mut command, source)?.map(|_| joined)
}

/// The index goes first, so that a browser can play the file as it arrives.
fn into_mp4(temporary: &Path) -> impl Iterator<Item = std::ffi::OsString> {
    ["-movflags", "+faststart", "-f", "mp4", "-y"]
        .into_iter()
        .map(Into::into)
        .chain([ffmpeg::file(temporary)])
}

fn temporary(path: &Path) -> Result<TempPath, String> {
    temporary_beside(path).map(|file| file.into_temp_path()).map_err(|cause| cause.to_string())
}

fn cannot_write(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::file(path, format_args!("cannot write: {cause}"))
}
