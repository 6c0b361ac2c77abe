//! Batches for the step loop.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use foveate_data::augment::{Batch, ImageCache, Request};
use foveate_data::{Problem, Sample};

use super::roi_loader::{RegionBatch, RoiLoader};
use crate::error::Result;

/// Beyond this, more threads only take cores from the loss.
const MAX_WORKERS: usize = 12;

/// The inputs and the ground truth of one step.
pub(crate) enum TrainingBatch<'a> {
    Images(&'a Batch),
    Regions(RegionBatch),
}

/// The training images, in the form that a model learns from.
pub(super) enum DataLoader {
    Images(ImageLoader),
    Regions(Box<RoiLoader>),
}

impl DataLoader {
    /// The number of images, which is never 0.
    pub fn len(&self) -> usize {
        match self {
            Self::Images(loader) => loader.pool.len(),
            Self::Regions(loader) => loader.samples.len(),
        }
    }

    /// The images in an epoch, counting repeats.
    pub fn pass_length(&self) -> usize {
        match self {
            Self::Images(loader) => loader.pool.sampler().pass_length(),
            Self::Regions(loader) => loader.deck.pass_length(),
        }
    }

    pub fn sample(&self, index: usize) -> &Sample {
        match self {
            Self::Images(loader) => loader.pool.sample(index),
            Self::Regions(loader) => &loader.samples[index],
        }
    }

    /// A problem for each image that became unreadable since the last call.
    pub fn take_problems(&self) -> Vec<Problem> {
        match self {
            Self::Images(loader) => loader.pool.skipped().take_problems(),
            Self::Regions(loader) => loader.skipped.take_problems(),
        }
    }

    /// The batch of `step`, and the indices of its samples. `request` describes any step's batch.
    pub fn next_batch(
        &mut self,
        step: u64,
        request: impl Fn(u64) -> Request,
    ) -> Result<(TrainingBatch<'_>, Vec<usize>)> {
        match self {
            Self::Images(loader) => {
                loader.next(step, request).map(|batch| (TrainingBatch::Images(batch), batch.sources.clone()))
            }
            Self::Regions(loader) => {
                loader.batch(&request(step)).map(|(batch, indices)| (TrainingBatch::Regions(batch), indices))
            }
        }
    }
}

/// Yields the batches of consecutive steps.
pub(super) struct ImageLoader {
    pool: Arc<ImageCache>,
    batch: Batch,
    prefetcher: Option<Prefetcher>,
}

/// Batches being made on threads of their own, so that they never queue before the loss in rayon's pool.
struct Prefetcher {
    workers: rayon::ThreadPool,
    pending: VecDeque<Receiver<foveate_data::Result<Batch>>>,
}

impl ImageLoader {
    /// On a CPU, whose cores the network needs, each batch is made between two steps. Beside another device,
    /// half of the cores make batches ahead.
    pub fn new(pool: Arc<ImageCache>, prefetches: bool) -> Self {
        let threads = (rayon::current_num_threads() / 2).clamp(1, MAX_WORKERS);
        let workers = prefetches.then(|| rayon::ThreadPoolBuilder::new().num_threads(threads).build().ok());
        let prefetcher = workers.flatten().map(|workers| Prefetcher { workers, pending: VecDeque::new() });
        Self { pool, batch: Batch::default(), prefetcher }
    }

    /// The batch of `step`, which follows the last call's. `request` describes any step's batch.
    pub fn next(&mut self, step: u64, request: impl Fn(u64) -> Request) -> Result<&Batch> {
        let Some(Prefetcher { workers, pending }) = &mut self.prefetcher else {
            self.batch.fill_in_parallel(&self.pool, &request(step))?;
            return Ok(&self.batch);
        };
        while pending.len() <= workers.current_num_threads() {
            let (sender, receiver) = sync_channel(1);
            let (pool, request) = (Arc::clone(&self.pool), request(step + pending.len() as u64));
            let mut batch = std::mem::take(&mut self.batch);
            // Nobody listens once the run has ended.
            workers.spawn_fifo(move || drop(sender.send(batch.fill(&pool, &request).map(|()| batch))));
            pending.push_back(receiver);
        }
        let made = pending.pop_front().and_then(|receiver| receiver.recv().ok());
        self.batch = made.expect("a worker sends its batch, or else aborts the process")?;
        Ok(&self.batch)
    }
}

#[cfg(test)]
mod tests {
    use foveate_data::augment::{Augment, Canvas, Fit, ImageCacheSettings};
    use foveate_data::synthetic::Shapes;
    use foveate_data::{Band, Dataset};

    use super::*;

    #[test]
    fn batches_made_ahead_are_those_made_between_steps() {
        let directory = tempfile::tempdir().unwrap();
        Shapes { images: 5, size: 48, seed: 0 }.write(directory.path()).unwrap();
        let samples = Dataset::open(directory.path()).unwrap().splits.remove(0).samples;
        let canvas = Canvas { width: 32, height: 32, fit: Fit::Stretch };
        let pool = Arc::new(
            ImageCache::load(
                samples,
                ImageCacheSettings { canvas, band: Band::FULL, tiles: None, budget: 0 },
                drop,
            )
            .unwrap(),
        );
        let request = |step| Request { seed: 3, step, size: 3, canvas, augment: Augment::default() };
        let [mut between, mut prefetcher] =
            [false, true].map(|prefetches| ImageLoader::new(Arc::clone(&pool), prefetches));
        for step in 7..40 {
            assert_eq!(prefetcher.next(step, request).unwrap(), between.next(step, request).unwrap());
        }
    }
}
