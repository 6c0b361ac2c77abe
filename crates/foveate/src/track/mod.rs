//! Stable identities for the objects in a video, by ByteTrack's method (Zhang et al. 2022).
//!
//! A Kalman filter says where each object should be. Confident boxes are matched to those places first, and
//! the objects left over then take low-scoring boxes, which is how a half-hidden object keeps its identity.
//!
//! Unlike in the paper, motion is reckoned in seconds, so frames may be dropped or unevenly spaced; and an
//! object in sight has the better claim to a box than a lost one.

mod assign;
mod motion;
#[cfg(test)]
mod tests;

use self::motion::Motion;
use crate::detection::Detection;

/// The minimum IoU with an object's expected place, for a confident box and for a low-scoring one.
const HIGH_SCORE_IOU: f32 = 0.2;
const LOW_SCORE_IOU: f32 = 0.5;
/// What a lost object's overlap counts for, so that it does not take the box of one that is hiding it.
const LOST_WEIGHT: f64 = 0.75;
/// The paper's minimum score for a low-scoring box.
const MIN_SCORE: f32 = 0.1;
/// An object is forgotten once it has been unseen for both this many frames and this many seconds.
const MAX_LOST_FRAMES: u32 = 30;
const MAX_LOST_SECONDS: f64 = 1.0;

/// Follows objects from frame to frame. An object keeps its class.
#[derive(Debug, Clone)]
pub struct Tracker {
    confident: Vec<f32>,
    tracks: Vec<Track>,
    last_id: u64,
    time: f64,
}

#[derive(Debug, Clone)]
struct Track {
    id: u64,
    class: usize,
    motion: Motion,
    /// Whether it has been seen in two frames running.
    is_confirmed: bool,
    /// The frames since it was last seen, and the time of that.
    missed: u32,
    seen_at: f64,
}

impl Tracker {
    /// A tracker to which a box is confident from its class's score in `confident`.
    pub fn new(confident: Vec<f32>) -> Self {
        Self { confident, tracks: Vec::new(), last_id: 0, time: 0.0 }
    }

    /// The confidence threshold worth passing to [`update`](Self::update).
    pub fn min_confidence(&self) -> f32 {
        self.confident.iter().map(|score| score / 2.0).fold(MIN_SCORE, f32::min)
    }

    /// Takes the next frame's boxes and its time in seconds, and returns each box's identity, counted from 1.
    ///
    /// Every confident box has one. A low-scoring box has one only if it continues a known object.
    pub fn update(&mut self, time: f64, detections: &[Detection]) -> Vec<Option<u64>> {
        let elapsed = (time - std::mem::replace(&mut self.time, time)).max(0.0);
        for track in &mut self.tracks {
            track.motion.predict(elapsed, track.missed > 0);
            track.missed += 1;
        }
        let is_confident =
            |found: &Detection| self.confident.get(found.class).is_none_or(|&min| found.score >= min);
        let (confident, faint): (Vec<_>, Vec<_>) =
            (0..detections.len()).partition(|&index| is_confident(&detections[index]));

        let mut frame = Round { detections, ids: vec![None; detections.len()], time };
        let tracks = &mut self.tracks;
        frame.pair(tracks, |track| track.is_confirmed, &confident, HIGH_SCORE_IOU);
        frame.pair(tracks, |track| track.is_confirmed, &faint, LOW_SCORE_IOU);
        // A box seen once may be a false one, so it never takes a known object's match.
        frame.pair(tracks, |track| !track.is_confirmed, &confident, HIGH_SCORE_IOU);

        tracks.retain(|track| {
            let is_recent = track.missed <= MAX_LOST_FRAMES || time - track.seen_at <= MAX_LOST_SECONDS;
            track.is_confirmed && is_recent
        });
        for index in confident {
            frame.ids[index].get_or_insert_with(|| self.start(&detections[index]));
        }
        frame.ids
    }

    fn start(&mut self, found: &Detection) -> u64 {
        self.last_id += 1;
        self.tracks.push(Track {
            id: self.last_id,
            class: found.class,
            motion: Motion::new(&found.bounds),
            is_confirmed: false,
            missed: 0,
            seen_at: self.time,
        });
        self.last_id
    }
}

/// One frame's boxes, and the identities that they have so far.
struct Round<'a> {
    detections: &'a [Detection],
    ids: Vec<Option<u64>>,
    time: f64,
}

impl Round<'_> {
    /// Matches the unmatched among some tracks and some boxes, for the greatest sum of overlaps.
    fn pair(&mut self, tracks: &mut [Track], takes_part: impl Fn(&Track) -> bool, boxes: &[usize], min: f32) {
        let mut tracks: Vec<_> =
            tracks.iter_mut().filter(|track| track.missed > 0 && takes_part(track)).collect();
        let boxes: Vec<_> = boxes.iter().copied().filter(|&index| self.ids[index].is_none()).collect();
        let expected: Vec<_> = tracks.iter().map(|track| (track.class, track.motion.bounds())).collect();
        let gain = |track: usize, column: usize| {
            let ((class, bounds), found) = (&expected[track], &self.detections[boxes[column]]);
            let overlap = if *class == found.class { bounds.iou(&found.bounds) } else { 0.0 };
            let weight = if tracks[track].missed > 1 { LOST_WEIGHT } else { 1.0 };
            if overlap >= min { weight * f64::from(overlap) } else { 0.0 }
        };
        for (track, column) in assign::best_pairs(tracks.len(), boxes.len(), gain) {
            let (track, index) = (&mut *tracks[track], boxes[column]);
            track.motion.correct(&self.detections[index].bounds);
            (track.is_confirmed, track.missed, track.seen_at) = (true, 0, self.time);
            self.ids[index] = Some(track.id);
        }
    }
}
