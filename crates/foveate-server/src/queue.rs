//! The bounded way from requests to the worker.

use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::body::Bytes;
use foveate::{Found, Thresholds};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::api_error::ApiError;
use crate::settings::Limits;
use crate::visualizations::Visualizations;

/// What a request wants to know of its image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Detect,
    Explain,
}

/// What the worker made of an image.
pub struct Outcome {
    pub found: Found,
    pub visualizations: Option<Visualizations>,
}

/// An image for the worker.
pub struct Job {
    /// The request owns the file, so that it is freed the moment the caller leaves.
    pub file: Weak<Bytes>,
    pub task: Task,
    pub thresholds: Thresholds,
    /// When it joined the queue.
    pub since: Instant,
    pub reply: oneshot::Sender<Result<Outcome, ApiError>>,
}

impl Job {
    pub fn answer(self, outcome: Result<Outcome, ApiError>) {
        // The caller may have left.
        let _ = self.reply.send(outcome);
    }
}

pub type Jobs = mpsc::UnboundedReceiver<Job>;

pub struct Queue {
    jobs: mpsc::UnboundedSender<Job>,
    length: usize,
    places: Arc<Semaphore>,
}

impl Queue {
    pub fn new(limits: &Limits) -> (Self, Jobs) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        (Self { jobs, length: limits.queue, places: Arc::new(Semaphore::new(limits.queue)) }, receiver)
    }

    /// A slot in the queue, which is released when it is dropped.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| ApiError::busy("the queue is full"))
    }

    /// The places that are taken.
    pub fn taken(&self) -> usize {
        self.length - self.places.available_permits()
    }

    pub fn has_worker(&self) -> bool {
        !self.jobs.is_closed()
    }

    /// Waits for the worker. Dropping the future withdraws the job.
    pub async fn run(&self, file: Bytes, task: Task, thresholds: Thresholds) -> Result<Outcome, ApiError> {
        let (file, (reply, outcome)) = (Arc::new(file), oneshot::channel());
        // A job that cannot be sent is dropped, and with it the reply.
        let _ = self.jobs.send(Job {
            file: Arc::downgrade(&file),
            task,
            thresholds,
            since: Instant::now(),
            reply,
        });
        outcome.await.map_err(|_| ApiError::internal("the model has stopped"))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_bounded_and_released() {
        let (queue, _jobs) = Queue::new(&Limits { queue: 2, ..Limits::default() });
        let (_first, second) = (queue.admit().unwrap(), queue.admit().unwrap());
        assert!(queue.admit().unwrap_err().error.contains("the queue is full"));
        drop(second);
        assert_eq!(queue.taken(), 1);
        assert!(queue.admit().is_ok());
    }
}
