//! Videos, cameras and streams, through the `ffmpeg` program, in memory that does not grow with their length.
//!
//! [`Detector::detect_video`] does the whole job. [`Reader`] and [`Writer`] are its two ends.

mod ffmpeg;
mod matroska;
mod probe;
mod process;
mod queue;
mod reader;
mod source;
mod writer;

use std::path::Path;

use foveate_data::Picture;
use foveate_data::draw::{Mark, annotate_in, class_colour};

pub use self::reader::Reader;
pub use self::source::{Source, has_video_extension};
pub use self::writer::Writer;
use crate::detection::{Detection, Found, Thresholds};
use crate::error::{Error, Result};
use crate::inference::detector::Detector;
use crate::track::Tracker;

/// One image of a video, as a player shows it: upright, with square pixels.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    /// Its place, from 0. The dropped frames of a live source leave gaps.
    pub index: u64,
    /// When it is shown, in seconds from the start.
    pub time: f64,
    /// The seconds for which ffmpeg expects it to be shown, or 0. The next frame's time has the last word.
    pub duration: f64,
    /// Its pixels.
    pub picture: Picture,
}

/// What was found in one frame.
#[derive(Debug, Clone, PartialEq)]
pub struct FoundInFrame {
    /// The frame's place, from 0.
    pub index: u64,
    /// Its time, in seconds from the start.
    pub time: f64,
    /// Its size and its objects.
    pub found: Found,
    /// When tracking, each detection's identity; otherwise empty.
    pub tracks: Vec<u64>,
}

/// What to do besides detecting.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Assigns track IDs, with a [`Tracker`]. A box under the threshold is then reported if it
    /// continues a known object.
    pub track: bool,
    /// A new MP4 file for the frames with their boxes drawn.
    pub drawing: Option<&'a Path>,
    /// Asked several times a second. Once it is true the work ends, and the drawing holds the frames so far.
    pub should_stop: Option<&'a dyn Fn() -> bool>,
}

/// How the work on a video went.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The frames that were looked at. If there were none, no drawing was made.
    pub frames: u64,
    /// The frames of a live source that came while the detector was busy.
    pub dropped: u64,
    /// Whether [`Options::should_stop`] ended it.
    pub was_stopped: bool,
    /// Why the source could not be read to its end. The frames before that were done.
    pub failure: Option<Error>,
    /// What the drawing lacks.
    pub warning: Option<String>,
}

impl Detector {
    /// Detects in each of the reader's frames, and hands the results to `each` in order.
    /// Decoding and encoding go on meanwhile.
    ///
    /// An error from `each` ends the work. Whatever ends it, the frames so far make a playable drawing.
    pub fn detect_video<E: From<Error>>(
        &mut self,
        reader: Reader,
        options: Options,
        each: impl FnMut(&FoundInFrame) -> Result<(), E>,
    ) -> Result<Outcome, E> {
        let tracker = options.track.then(|| Tracker::new(self.thresholds.resolve_confidences(self.model())));
        let confidence = tracker.as_ref().map(Tracker::min_confidence).or(self.thresholds.confidence);
        let mut job = Job { reader, options, tracker, writer: None, outcome: Outcome::default() };
        let ended = job.run(self, Thresholds { confidence, ..self.thresholds }, each);

        let Job { reader, writer, mut outcome, .. } = job;
        // This frees a camera while the file is finished.
        drop(reader);
        let is_whole = ended.is_ok() && !outcome.was_stopped && outcome.failure.is_none();
        let finished = writer.map_or(Ok(None), |writer| writer.finish(is_whole));
        ended?;
        outcome.warning = finished?;
        Ok(outcome)
    }
}

struct Job<'a> {
    reader: Reader,
    options: Options<'a>,
    tracker: Option<Tracker>,
    /// Started by the first frame, so that a source with none leaves no file.
    writer: Option<Writer>,
    outcome: Outcome,
}

impl Job<'_> {
    fn run<E: From<Error>>(
        &mut self,
        detector: &mut Detector,
        thresholds: Thresholds,
        mut each: impl FnMut(&FoundInFrame) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(frames) = self.next_frames() {
            let (times, images): (Vec<_>, Vec<_>) = frames
                .into_iter()
                .map(|frame| ((frame.index, frame.time, frame.duration), frame.picture))
                .unzip();
            let detections = detector.detect_batch_with(&images, thresholds)?;
            for (((index, time, duration), picture), detections) in
                times.into_iter().zip(images).zip(detections)
            {
                let frame = Frame { index, time, duration, picture };
                let found = self.identify(&frame, detections);
                self.draw(frame, &found, &detector.model().classes)?;
                self.outcome.frames += 1;
                self.outcome.dropped = index + 1 - self.outcome.frames;
                each(&found)?;
            }
        }
        Ok(())
    }

    fn next_frames(&mut self) -> Option<Vec<Frame>> {
        self.outcome.was_stopped = self.options.should_stop.is_some_and(|should_stop| should_stop());
        if self.outcome.was_stopped {
            return None;
        }
        self.reader.read().map_err(|failure| self.outcome.failure = Some(failure)).ok().flatten()
    }

    fn identify(&mut self, frame: &Frame, detections: Vec<Detection>) -> FoundInFrame {
        let (detections, tracks) = match &mut self.tracker {
            None => (detections, Vec::new()),
            Some(tracker) => {
                let ids = tracker.update(frame.time, &detections);
                detections.into_iter().zip(ids).filter_map(|(found, id)| Some((found, id?))).unzip()
            }
        };
        let found = Found { size: [frame.picture.width(), frame.picture.height()], detections };
        FoundInFrame { index: frame.index, time: frame.time, found, tracks }
    }

    fn draw(&mut self, frame: Frame, found: &FoundInFrame, classes: &[String]) -> Result<()> {
        let Some(path) = self.options.drawing else { return Ok(()) };
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(Writer::create(path, &self.reader)?),
        };
        writer.write(Frame { picture: found.draw(frame.picture, classes), ..frame })
    }
}

impl FoundInFrame {
    /// Draws the boxes. A tracked object has a colour of its own, and its identity in place of its score.
    pub fn draw(&self, image: Picture, classes: &[String]) -> Picture {
        if self.tracks.is_empty() {
            return self.found.draw(image, classes);
        }
        let detections = &self.found.detections;
        let name = |(found, id): (&Detection, &u64)| format!("{} #{id}", classes[found.class]);
        let names: Vec<_> = detections.iter().zip(&self.tracks).map(name).collect();
        let marks: Vec<_> = (detections.iter().zip(&names))
            .map(|(found, name)| Mark { bounds: found.bounds, class: found.class, name, score: None })
            .collect();
        annotate_in(image, &marks, |index| class_colour(self.tracks[index] as usize))
    }
}
