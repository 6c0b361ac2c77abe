//! Images that were deleted or damaged after a run began.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};
use crate::problem::{Problem, ProblemKind};
use crate::sample::{ImageSource, Sample};

/// More unreadable images than this mean that the storage is gone, and the run must stop.
const MAX_SKIPPED: usize = 100;

/// Tracks the images of a set that can no longer be read, so that work continues without them.
#[derive(Debug)]
pub struct SkippedImages {
    image_count: usize,
    log: Mutex<Log>,
}

#[derive(Debug, Default)]
struct Log {
    images: HashSet<ImageSource>,
    unreported: Vec<Problem>,
}

impl SkippedImages {
    /// For a set of `image_count` images.
    pub fn new(image_count: usize) -> Self {
        Self { image_count, log: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that reading `sample` failed with `error`. Fails once over half of the images, or over 100, have.
    pub fn record(&self, sample: &Sample, error: Error) -> Result<()> {
        let (mut log, path) = (self.lock(), sample.picture.path());
        let kind = if path.exists() { ProblemKind::BadPicture } else { ProblemKind::MissingPicture };
        let problem = error.into_problem(kind, path);
        if log.images.insert(sample.picture.clone()) {
            let message = format!("{}; the run continues without this image", problem.message);
            log.unreported.push(Problem { message, ..problem.clone() });
        }
        let count = log.images.len();
        if count > self.image_count.div_ceil(2).min(MAX_SKIPPED) {
            let total = self.image_count;
            return Err(Error::Invalid(format!(
                "{count} of {total} images can no longer be read; the last: {problem}"
            )));
        }
        Ok(())
    }

    /// Loads the image at `index`, or else the next one that can be read, and gives its index too.
    pub fn load_or_substitute<'a, T>(
        &self,
        index: usize,
        get_sample: impl Fn(usize) -> &'a Sample,
        load: impl Fn(usize) -> Result<T>,
    ) -> Result<(usize, T)> {
        for index in (index..self.image_count).chain(0..index) {
            match load(index) {
                Ok(loaded) => return Ok((index, loaded)),
                Err(error) => self.record(get_sample(index), error)?,
            }
        }
        Err(Error::file(
            get_sample(index).picture.path(),
            "neither this nor any other image can still be read",
        ))
    }

    /// A problem for each image that was first skipped since the last call.
    pub fn take_problems(&self) -> Vec<Problem> {
        std::mem::take(&mut self.lock().unreported)
    }
}
