//! Frames out of ffmpeg.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foveate_data::{Picture, limits};

use super::ffmpeg::Build;
use super::probe::Facts;
use super::process::Process;
use super::queue::Queue;
use super::source::Source;
use super::{Frame, ffmpeg};
use crate::error::Result;

const TICKS: u32 = 1_000_000;
/// Stretches one side, so that pixels are square as in a player. ffmpeg has already turned the frame upright.
const SQUARE_PIXELS: &str = "scale='round(iw*max(sar,1))':'round(ih/min(sar,1))'";
/// Raw frames carry no size or time. These two writers take turns on one pipe, so the first's header and its
/// line for each frame come just before the second's pixels.
const LINES_AND_PIXELS: &str = "[f=framecrc:flush_packets=1]pipe:1|[f=rawvideo:flush_packets=1]pipe:1";
/// How often a wait for frames returns, so that the caller can stop.
const POLL: Duration = Duration::from_millis(100);
/// How long a live source may send nothing.
const SILENCE: Duration = Duration::from_secs(30);
/// A file may end this much before its header says.
const SLACK_SECONDS: f64 = 0.5;

/// Decodes a video, a camera or a stream, a little ahead of its caller.
pub struct Reader {
    pub(super) source: Source,
    pub(super) facts: Facts,
    queue: Arc<Queue>,
    process: Process,
    pump: Option<JoinHandle<Result<(), String>>>,
    last_arrival: Instant,
    /// The frames so far, and the time at which the last of them ends.
    count: u64,
    end: f64,
}

impl Reader {
    /// Starts to decode.
    pub fn open(source: &Source) -> Result<Self> {
        Self::start(source).map_err(|cause| source.error(cause))
    }

    fn start(source: &Source) -> Result<Self, String> {
        let (build, facts) = rayon::join(Build::installed, || Facts::of(source));
        let (build, facts) = (build?, facts?);
        let mut command = ffmpeg::command("ffmpeg");
        command.arg("-nostdin").args(ffmpeg::threads()).args(source.is_recording().then_some("-re"));
        source.add_to(&mut command)?;
        let matrix = if facts.is_untagged_hd { "bt709" } else { "auto" };
        let filters = format!("{SQUARE_PIXELS}:in_color_matrix={matrix},setsar=1");
        // A capital V passes over cover art.
        command.args(["-map", "0:V:0", "-vf", &filters, "-pix_fmt", "rgb24", "-c:v", "rawvideo"]);
        // More threads would hold frames back, for what is only a copy.
        command.args(["-threads", "1"]).args(build.keep_times(TICKS)).args(["-f", "tee", LINES_AND_PIXELS]);
        let mut process = Process::start(&mut command, Some(source.clone()))?;

        let queue = Arc::new(Queue::default());
        let pump = process.child.stdout.take().map(|pipe| {
            let (queue, source) = (Arc::clone(&queue), source.clone());
            thread::spawn(move || {
                let outcome = pump(BufReader::new(pipe), &queue, &source);
                queue.close();
                outcome
            })
        });
        let last_arrival = Instant::now();
        Ok(Self { source: source.clone(), facts, queue, process, pump, last_arrival, count: 0, end: 0.0 })
    }

    /// A file's length in seconds, if it states one.
    pub fn seconds(&self) -> Option<f64> {
        self.facts.seconds
    }

    /// The frames that are ready, in order; or `None` after the last. It waits a tenth of a second at most,
    /// so there may be none. A live source has only its newest.
    ///
    /// A file that is cut short or damaged gives all the frames that it can, and then an error.
    pub fn read(&mut self) -> Result<Option<Vec<Frame>>> {
        let Some(frames) = self.queue.take(POLL) else {
            return self.check_end().map(|()| None).map_err(|cause| self.source.error(cause));
        };
        if let Some(last) = frames.last() {
            (self.count, self.end, self.last_arrival) =
                (last.index + 1, last.time + last.duration, Instant::now());
        } else if self.source.is_live() && self.last_arrival.elapsed() > SILENCE {
            return Err(self.source.error(format_args!("no frame has come for {} s", SILENCE.as_secs())));
        }
        Ok(Some(frames))
    }

    fn check_end(&mut self) -> Result<(), String> {
        let Some(pump) = self.pump.take() else { return Ok(()) };
        pump.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let (is_success, mut log) = self.process.wait();
        let reach = format!("{} frames were read, up to {:.2} s", self.count, self.end);
        let promised = self.facts.promised_seconds.filter(|promised| self.end + SLACK_SECONDS < *promised);
        match (log.damage.take().filter(|_| !self.source.is_live()), promised) {
            (Some(sign), _) => Err(format!("the video is cut short or damaged (ffmpeg: {sign}); {reach}")),
            (_, Some(promised)) => Err(format!("the video is cut short of its {promised:.2} s; {reach}")),
            _ if self.count == 0 => Err(format!("no frame can be read (ffmpeg: {})", log.cause())),
            _ if !is_success => Err(format!("ffmpeg failed ({}); {reach}", log.cause())),
            _ => Ok(()),
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// Moves frames from ffmpeg's pipe to the queue, until either ends.
fn pump(mut pipe: impl BufRead, queue: &Queue, source: &Source) -> Result<(), String> {
    let (mut size, mut index, mut first_arrival) = ([0, 0], 0, None);
    let (lacks_times, mut line) = (source.lacks_times(), String::new());
    loop {
        line.clear();
        if pipe.read_line(&mut line).map_err(|cause| format!("cannot read from ffmpeg: {cause}"))? == 0 {
            return Ok(());
        }
        let unexpected = || format!("ffmpeg sent the unexpected line {line:?}");
        if let Some(sides) = line.strip_prefix("#dimensions 0:") {
            size = parse_size(sides).ok_or_else(unexpected)?;
        }
        if line.starts_with('#') {
            continue;
        }
        let [mut time, duration] = parse_times(&line).ok_or_else(unexpected)?;
        if lacks_times {
            time = first_arrival.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        }
        let picture = read_picture(&mut pipe, size)?;
        if !queue.push(Frame { index, time, duration, picture }, source.is_live()) {
            return Ok(());
        }
        index += 1;
    }
}

fn parse_size(text: &str) -> Option<[u32; 2]> {
    let (width, height) = text.trim().split_once('x')?;
    let size: [u32; 2] = [width.parse().ok()?, height.parse().ok()?];
    (u64::from(size[0]) * u64::from(size[1]) <= limits::IMAGE_PIXELS).then_some(size)
}

/// The third and fourth of: stream, time of decoding, time of showing, duration, bytes, checksum.
fn parse_times(line: &str) -> Option<[f64; 2]> {
    let mut fields = line.split(',').skip(2);
    let mut seconds = || Some(fields.next()?.trim().parse::<i64>().ok()? as f64 / f64::from(TICKS));
    Some([seconds()?, seconds()?])
}

fn read_picture(pipe: &mut impl Read, [width, height]: [u32; 2]) -> Result<Picture, String> {
    let mut pixels = vec![0; width as usize * height as usize * 3];
    pipe.read_exact(&mut pixels).map_err(|_| "ffmpeg stopped in the middle of a frame")?;
    Picture::from_rgb(width, height, pixels).map_err(|cause| cause.to_string())
}
