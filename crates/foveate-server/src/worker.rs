//! The thread that owns the model.

use std::io;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use axum::body::Bytes;
use foveate::{Capabilities, Compute, Detector, Found, Picture, PreprocessedImage, Thresholds};

use crate::api_error::{ApiError, catch_panic};
use crate::batcher::{Batcher, Loaded};
use crate::metrics::Metrics;
use crate::queue::{Jobs, Outcome};
use crate::settings::Limits;
use crate::visualizations::Visualizer;

pub struct Worker {
    detector: Detector,
    visualizer: Visualizer,
}

impl Worker {
    /// Runs one image, so that a model that cannot serve fails now and not in every request.
    pub fn new(mut detector: Detector, compute: Compute) -> foveate::Result<Self> {
        detector.detect(&Picture::from_rgb(64, 64, vec![128; 64 * 64 * 3])?)?;
        Ok(Self { detector, visualizer: Visualizer::new(compute) })
    }

    /// Answers jobs until the queue is dropped.
    pub fn spawn(mut self, jobs: Jobs, limits: Limits, metrics: Arc<Metrics>) -> io::Result<JoinHandle<()>> {
        let Capabilities { runs_on_host, inference_batch_size } = Capabilities::of(&self.detector.device());
        let batcher = self.batcher(jobs, limits, metrics, inference_batch_size.max(16));
        thread::Builder::new().name("worker".into()).spawn(move || self.work(batcher, !runs_on_host))
    }

    fn batcher(&self, jobs: Jobs, limits: Limits, metrics: Arc<Metrics>, max_batch_size: usize) -> Batcher {
        let (loader, band) = (self.detector.loader(), self.detector.model().preprocess.band);
        let max_batch_size = max_batch_size.max(2 * rayon::current_num_threads());
        Batcher { jobs, loader, band, max_batch_size, limits, metrics, held: None }
    }

    /// A CPU's threads spin while the network runs, so there decoding takes turns with it. A GPU runs one batch
    /// while the next is decoded.
    fn work(&mut self, mut batcher: Batcher, decodes_ahead: bool) {
        if !decodes_ahead {
            return batcher.for_each(|batch| self.run(batch));
        }
        thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(0);
            scope.spawn(move || batcher.all(|batch| sender.send(batch).is_ok()));
            batches.into_iter().for_each(|batch| self.run(batch));
        });
    }

    /// Images with the same thresholds run together, so each gets just what it would get alone.
    fn run(&mut self, mut batch: Vec<Loaded>) {
        while let Some(thresholds) = batch.first().map(|first| first.job.thresholds) {
            let group: Vec<_> = batch.extract_if(.., |loaded| loaded.job.thresholds == thresholds).collect();
            self.run_group(group, thresholds);
        }
    }

    /// Answers as the results come. A job that draws waits for the end, since it needs the detector too.
    fn run_group(&mut self, group: Vec<Loaded>, thresholds: Thresholds) {
        let inputs: Vec<_> =
            group.iter().map(|loaded| (loaded.input.clone(), loaded.job.file.clone())).collect();
        let load_if_connected = |(input, file): &(PreprocessedImage, Weak<Bytes>)| {
            file.upgrade()
                .map(|_| input.clone())
                .ok_or_else(|| foveate::Error::invalid("the caller has left"))
        };
        let (mut waiting, mut to_draw) = (group.into_iter(), Vec::new());
        let answer = |_: &[_], results: Vec<foveate::Result<Found>>| {
            for (found, Loaded { job, input, image }) in results.into_iter().zip(&mut waiting) {
                match (found, image) {
                    (Ok(found), Some(image)) => to_draw.push((job, found, image, input)),
                    (found, _) => job.answer(
                        found.map(|found| Outcome { found, visualizations: None }).map_err(ApiError::from),
                    ),
                }
            }
            Ok(())
        };
        if let Err(api_error) =
            catch_panic(|| self.detector.detect_each(&inputs, thresholds, load_if_connected, answer))
        {
            waiting.for_each(|loaded| loaded.job.answer(Err(api_error.clone())));
        }
        for (job, found, image, input) in to_draw.into_iter().filter(|(job, ..)| !job.reply.is_closed()) {
            let visualizations = catch_panic(|| {
                Ok(self.visualizer.visualize(&mut self.detector, &image, &input, thresholds)?)
            });
            job.answer(
                visualizations.map(|visualizations| Outcome { found, visualizations: Some(visualizations) }),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use foveate::{DeviceChoice, Model};
    use tokio::sync::{mpsc, oneshot};

    use super::*;
    use crate::queue::{Job, Task};

    /// All the jobs wait before the worker starts, so its batches are known.
    #[test]
    fn a_batch_gives_each_job_its_own_answer_and_skips_the_abandoned() {
        let compute = Compute { device: DeviceChoice::Cpu, threads: Some(1), ..Compute::default() };
        let detector = Detector::new(Model::embedded().unwrap().with_size([96, 96]).unwrap(), &compute);
        let mut worker = Worker::new(detector.unwrap(), compute).unwrap();
        let cases: Vec<_> = (0..6)
            .map(|number: u32| {
                let levels = (0..(40 + number) * 30 * 3).map(|at| (at * at / 99) as u8).collect();
                let image = Picture::from_rgb(40 + number, 30, levels).unwrap();
                let confidence = Some([0.001, 0.01, 0.001][number as usize % 3]);
                let thresholds = Thresholds { confidence, iou_threshold: (number > 3).then_some(0.1) };
                worker.detector.thresholds = thresholds;
                let file = Arc::new(Bytes::from(image.to_png().unwrap()));
                (file, thresholds, worker.detector.detect(&image).unwrap())
            })
            .collect();
        assert!(!cases[0].2.is_empty());

        // The second limit has room for three small images.
        for (decodes_ahead, pixels, batches) in [(false, 80_000_000, 1), (true, 800_000, 2)] {
            let ((sender, jobs), metrics) = (mpsc::unbounded_channel(), Arc::new(Metrics::new()));
            let send = |file: &Arc<Bytes>, thresholds, since| {
                let (reply, outcome) = oneshot::channel();
                let job = Job { file: Arc::downgrade(file), task: Task::Detect, thresholds, since, reply };
                assert!(sender.send(job).is_ok());
                outcome
            };
            let text = Arc::new(Bytes::from("no image"));
            let (now, default) = (Instant::now(), Thresholds::default());
            let refused =
                [send(&text, default, now), send(&cases[0].0, default, now - Duration::from_secs(16))];
            drop(send(&Arc::new(Bytes::clone(&cases[0].0)), default, now));
            let outcomes: Vec<_> =
                cases.iter().map(|(file, thresholds, _)| send(file, *thresholds, now)).collect();
            drop(sender);
            let batcher =
                worker.batcher(jobs, Limits { pixels, ..Limits::default() }, Arc::clone(&metrics), 16);
            worker.work(batcher, decodes_ahead);

            for (outcome, (_, _, alone)) in outcomes.into_iter().zip(&cases) {
                assert_eq!(&outcome.blocking_recv().unwrap().unwrap().found.detections, alone);
            }
            assert_eq!(
                refused.map(|outcome| outcome.blocking_recv().unwrap().err().unwrap().status),
                [415, 503]
            );
            assert_eq!(metrics.abandoned.get(), 1);
            assert!(metrics.text().unwrap().contains(&format!("foveate_batch_pictures_count {batches}\n")));
        }
    }
}
