//! Batches of decoded images, from whatever waits in the queue.

use std::sync::Arc;

use axum::http::StatusCode;
use foveate::data::Band;
use foveate::{Loader, Picture, PreprocessedImage};
use rayon::prelude::*;

use crate::api_error::{ApiError, catch_panic};
use crate::metrics::Metrics;
use crate::queue::{Job, Jobs, Task};
use crate::settings::Limits;

/// The longest side, which is JPEG's. Resizing a longer strip would take far more memory than its pixels.
const MAX_SIDE: u32 = 65_535;
/// A shorter side is stretched to about this, and so takes as much of a batch.
const MIN_SIDE: u32 = 512;

/// A job whose image is ready for the network.
pub struct Loaded {
    pub job: Job,
    pub input: PreprocessedImage,
    /// Kept only for a job that draws on it.
    pub image: Option<Picture>,
}

/// Waits for one job, and never for more: a batch is what arrived while the last one ran.
pub struct Batcher {
    pub jobs: Jobs,
    pub loader: Loader,
    pub band: Band,
    /// The most images in a batch.
    pub max_batch_size: usize,
    pub limits: Limits,
    pub metrics: Arc<Metrics>,
    /// The job that the last batch had no room for.
    pub held: Option<Job>,
}

impl Iterator for Batcher {
    type Item = Vec<Loaded>;

    fn next(&mut self) -> Option<Vec<Loaded>> {
        let jobs = Some(self.gather()).filter(|jobs| !jobs.is_empty())?;
        self.metrics.batches.observe(jobs.len() as f64);
        Some(jobs.into_par_iter().with_max_len(1).filter_map(|job| self.load(job)).collect())
    }
}

impl Batcher {
    /// The next batch, chosen by headers alone. It is empty once the queue is gone.
    fn gather(&mut self) -> Vec<Job> {
        let (mut batch, mut pixels) = (Vec::new(), 0);
        while batch.len() < self.max_batch_size {
            let next =
                || if batch.is_empty() { self.jobs.blocking_recv() } else { self.jobs.try_recv().ok() };
            let Some(job) = self.held.take().or_else(next) else { break };
            let Some(file) = job.file.upgrade() else {
                self.metrics.abandoned.inc();
                continue;
            };
            // Under overload, to start the oldest jobs however late would have them all time out as they ran.
            if job.since.elapsed() > self.limits.timeout / 2 {
                job.answer(Err(ApiError::busy("the image waited too long for its turn")));
                continue;
            }
            match catch_panic(|| self.cost(&file)) {
                Err(api_error) => job.answer(Err(api_error)),
                Ok(cost) if batch.is_empty() || pixels + cost <= self.limits.pixels => {
                    pixels += cost;
                    batch.push(job);
                }
                Ok(_) => {
                    self.held = Some(job);
                    break;
                }
            }
        }
        batch
    }

    /// The pixels that a file will take, if it may be decoded.
    fn cost(&self, file: &[u8]) -> Result<u64, ApiError> {
        if !Picture::is_built_in(file) {
            let cause = "the upload is not a JPEG, PNG, BMP, WebP or TIFF image; convert HEIC and AVIF first";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
        }
        let (width, height) = Picture::stated_size(file).map_err(undecodable)?;
        let area = |min: u32| u64::from(width.max(min)) * u64::from(height.max(min));
        let limit = match () {
            () if area(0) > self.limits.pixels => format!("{} megapixels", self.limits.pixels as f64 / 1e6),
            () if width.max(height) > MAX_SIDE => format!("{MAX_SIDE} px a side"),
            () => return Ok(area(MIN_SIDE)),
        };
        let cause = format!("the image is {width}x{height}, over the limit of {limit}");
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, cause))
    }

    fn load(&self, job: Job) -> Option<Loaded> {
        let file = job.file.upgrade()?;
        let decode = || {
            // The input always comes as a file's does: a large JPEG that is decoded whole rounds differently.
            let input = self.loader.bytes(&file).map_err(undecodable)?;
            let image = (job.task == Task::Explain).then(|| Picture::decode_in_band(&file, self.band));
            Ok((input, image.transpose().map_err(undecodable)?))
        };
        match catch_panic(decode) {
            Ok((input, image)) => Some(Loaded { job, input, image }),
            Err(api_error) => {
                job.answer(Err(api_error));
                None
            }
        }
    }
}

fn undecodable(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, cause)
}
