//! `foveate detect` on videos, cameras and streams.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::Result;
use foveate::Detector;
use foveate::json::Detections;
use foveate::video::{FoundInFrame, Options, Outcome, Reader, Source};
use foveate_data::terminal_safe;

use super::{Args, format_count};
use crate::commands::train::{catch_interrupts, is_interrupted};
use crate::output::{self, display_path, fail, find_unused_path, note, print_stdout, progress_bar, table};

impl Args {
    /// Does each video in turn. One that cannot be read is reported, and the others are done.
    pub(super) fn detect_videos(
        &self,
        detector: &mut Detector,
        videos: &[Source],
        out: Option<&Path>,
    ) -> Result<()> {
        for source in videos {
            catch_interrupts();
            if is_interrupted() {
                fail(format_args!("{}: stopped before it began", name(source)));
            } else if let Ok(reader) = Reader::open(source).map_err(fail) {
                let requested = out.map(|out| out.join(format!("{}.mp4", source.stem())));
                let drawing = requested.map(|requested| find_unused_path(&requested, &mut HashSet::new()));
                self.detect_video(detector, source, reader, drawing.as_deref())?;
            }
        }
        Ok(())
    }

    fn detect_video(
        &self,
        detector: &mut Detector,
        source: &Source,
        reader: Reader,
        drawing: Option<&Path>,
    ) -> Result<()> {
        let (classes, image, mut tally) =
            (detector.model().classes.clone(), source.to_string(), Tally::default());
        let bar = match reader.seconds() {
            Some(seconds) => progress_bar((seconds * 1e3) as u64),
            None => indicatif::ProgressBar::hidden(),
        };
        if source.is_live() {
            note(format_args!("Reading {}; Ctrl-C ends it", name(source)));
        }
        let options = Options { track: self.track, drawing, should_stop: Some(&is_interrupted) };
        let outcome = detector.detect_video(reader, options, |frame| {
            bar.set_position((frame.time * 1e3) as u64);
            tally.add(frame);
            if !self.json {
                return Ok(());
            }
            let line = Detections::new(&image, &frame.found, &frame.tracks, &classes);
            bar.suspend(|| {
                output::json(&Detections { frame: Some(frame.index), time: Some(frame.time), ..line })
            })
        });
        drop(bar);

        let Outcome { frames, dropped, was_stopped, failure, warning } = outcome?;
        if frames > 0 && !self.json {
            let [width, height] = tally.size;
            let heading = format!("{} ({width}x{height}, {})", name(source), format_count(frames, "frame"));
            print_stdout(format_args!("{heading}{}", tally.describe(&classes, self.track)))?;
        }
        if dropped > 0 {
            note(format_args!("Dropped {} to keep up", format_count(dropped, "frame")));
        }
        if let Some(drawing) = drawing.filter(|_| frames > 0) {
            warning.into_iter().for_each(|warning| {
                note(format_args!("warning: in {}, {}", display_path(drawing), terminal_safe(&warning)));
            });
            self.print_summary(format!(
                "Drew {} in {}",
                format_count(frames, "frame"),
                display_path(drawing)
            ))?;
        }
        failure.into_iter().for_each(fail);
        // A live source has no other end.
        if was_stopped && !source.is_live() {
            fail(format_args!("{}: stopped after {}", name(source), format_count(frames, "frame")));
        }
        Ok(())
    }
}

fn name(source: &Source) -> String {
    terminal_safe(&source.to_string()).into_owned()
}

/// What a video held.
#[derive(Default)]
struct Tally {
    size: [u32; 2],
    classes: BTreeMap<usize, Counts>,
    last_track: u64,
    /// The track IDs that began in the previous frame.
    unconfirmed_tracks: HashSet<u64>,
}

#[derive(Default)]
struct Counts {
    frames: u64,
    most_at_once: u64,
    tracks: u64,
}

impl Tally {
    fn add(&mut self, frame: &FoundInFrame) {
        self.size = frame.found.size;
        let mut boxes = BTreeMap::<_, u64>::new();
        frame.found.detections.iter().for_each(|found| *boxes.entry(found.class).or_default() += 1);
        for (class, count) in boxes {
            let counts = self.classes.entry(class).or_default();
            (counts.frames, counts.most_at_once) = (counts.frames + 1, counts.most_at_once.max(count));
        }
        // A track is confirmed by its second frame. The tracker deletes it if that is not the next one.
        for (found, track) in frame.found.detections.iter().zip(&frame.tracks) {
            self.classes.entry(found.class).or_default().tracks +=
                u64::from(self.unconfirmed_tracks.contains(track));
        }
        // Track IDs only rise, so the new ones are those above all before.
        self.unconfirmed_tracks =
            frame.tracks.iter().copied().filter(|&track| track > self.last_track).collect();
        self.last_track = frame.tracks.iter().copied().fold(self.last_track, u64::max);
    }

    fn describe(&self, classes: &[String], has_tracks: bool) -> String {
        if self.classes.is_empty() {
            return ": nothing found".into();
        }
        let mut rows = vec![["  class", "frames", "most at once", "tracks"].map(String::from).to_vec()];
        rows.extend(self.classes.iter().map(|(&class, counts)| {
            let numbers = [counts.frames, counts.most_at_once, counts.tracks].map(|count| count.to_string());
            [format!("  {}", classes[class])].into_iter().chain(numbers).collect()
        }));
        rows.iter_mut().for_each(|row| row.truncate(if has_tracks { 4 } else { 3 }));
        format!("\n{}", table(&rows, 1))
    }
}

#[cfg(test)]
mod tests {
    use foveate::track::Tracker;
    use foveate::{BoundingBox, Detection, Found};

    use super::*;

    #[test]
    fn only_confirmed_tracks_are_counted() {
        let detect_at = |x: f32, y: f32| Detection {
            class: 0,
            score: 0.9,
            bounds: BoundingBox::from_centre(x, y, 40.0, 40.0),
        };
        let (mut tracker, mut tally) = (Tracker::new(vec![0.5]), Tally::default());
        for index in 0..40_u64 {
            // A car enters in every fifth frame, and a false positive flickers in every fourth.
            let cars = (0..=index / 5).map(|car| detect_at(index as f32, 100.0 * car as f32));
            let detections: Vec<_> =
                cars.chain(index.is_multiple_of(4).then(|| detect_at(900.0, 0.0))).collect();
            let time = index as f64 / 30.0;
            let tracks = tracker.update(time, &detections).into_iter().flatten().collect();
            tally.add(&FoundInFrame { index, time, found: Found { size: [1000; 2], detections }, tracks });
        }
        assert_eq!((tally.last_track, tally.classes[&0].tracks), (18, 8));
    }
}
