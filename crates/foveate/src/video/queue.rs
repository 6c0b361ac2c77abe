//! The few frames that wait between the decoder and the detector.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Frame;

/// A file's frames wait until there are this many, or this many bytes of them.
const MAX_FRAMES: usize = 32;
const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    frames: Vec<Frame>,
    is_closed: bool,
}

impl Queue {
    /// Adds a frame: a live one in place of any that waits, and another when there is room.
    /// Tells whether more are wanted.
    pub fn push(&self, frame: Frame, is_live: bool) -> bool {
        let room = (MAX_BYTES / frame.picture.pixels().len()).clamp(1, MAX_FRAMES);
        let is_full = |state: &mut State| !is_live && !state.is_closed && state.frames.len() >= room;
        let mut state = self.changed.wait_while(self.lock(), is_full).unwrap_or_else(PoisonError::into_inner);
        if is_live {
            state.frames.clear();
        }
        state.frames.push(frame);
        self.changed.notify_all();
        !state.is_closed
    }

    /// The frames that wait, which are none if `patience` ran out; or `None` at the end.
    pub fn take(&self, patience: Duration) -> Option<Vec<Frame>> {
        let is_idle = |state: &mut State| state.frames.is_empty() && !state.is_closed;
        let (mut state, _) = self
            .changed
            .wait_timeout_while(self.lock(), patience, is_idle)
            .unwrap_or_else(PoisonError::into_inner);
        self.changed.notify_all();
        (!(state.is_closed && state.frames.is_empty())).then(|| std::mem::take(&mut state.frames))
    }

    /// Ends the queue, from either side.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use foveate_data::Picture;

    fn frame(index: u64) -> Frame {
        Frame { index, time: 0.0, duration: 0.0, picture: Picture::from_rgb(1, 1, vec![0; 3]).unwrap() }
    }

    fn batches(queue: &Queue) -> Vec<Vec<u64>> {
        let indices = |frames: Vec<Frame>| frames.iter().map(|frame| frame.index).collect();
        std::iter::from_fn(|| queue.take(Duration::from_secs(1))).map(indices).collect()
    }

    #[test]
    fn only_the_newest_live_frame_waits() {
        let queue = Queue::default();
        assert!((0..100).all(|index| queue.push(frame(index), true)));
        queue.close();
        assert_eq!(batches(&queue), [[99]]);
    }

    #[test]
    fn a_files_frames_all_pass_a_few_at_a_time() {
        let queue = Queue::default();
        let batches = std::thread::scope(|scope| {
            let taken = scope.spawn(|| batches(&queue));
            assert!((0..500).all(|index| queue.push(frame(index), false)));
            queue.close();
            taken.join().unwrap()
        });
        assert!(batches.iter().all(|batch| batch.len() <= MAX_FRAMES));
        assert!(batches.concat().into_iter().eq(0..500));
    }
}
