//! The one path from images to detections: decode and preprocess, run and postprocess, and the caller's sink.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use foveate_data::Picture;
use rayon::prelude::*;

use super::detector::Detector;
use crate::detection::{Detection, Found, Thresholds};
use crate::device::Capabilities;
use crate::error::{Error, Result};
use crate::preprocess::input::PreprocessedImage;

/// The chunk size of a tiled model, whose inputs each hold a whole image.
const TILED_CHUNK_SIZE: usize = 2;
/// A chunk ends early once its decoded images take this many bytes per thread.
const MAX_IMAGE_BYTES: usize = 16 << 20;

/// An input or its result, and the decoded image if the sink needs that.
type WithImage<T> = Result<(T, Option<Picture>)>;

impl Detector {
    /// The objects in an image, best first.
    pub fn detect(&mut self, image: &Picture) -> Result<Vec<Detection>> {
        Ok(self.detect_batch(std::slice::from_ref(image))?.swap_remove(0))
    }

    /// The objects in each of several images, which may differ in size.
    pub fn detect_batch(&mut self, images: &[Picture]) -> Result<Vec<Vec<Detection>>> {
        self.detect_batch_with(images, self.thresholds)
    }

    pub(crate) fn detect_batch_with(
        &mut self,
        images: &[Picture],
        thresholds: Thresholds,
    ) -> Result<Vec<Vec<Detection>>> {
        let (loader, mut all) = (self.loader(), Vec::with_capacity(images.len()));
        let collect = |_: &[_], results: Vec<Result<Found>>| {
            results.into_iter().try_for_each(|result| result.map(|found| all.push(found.detections)))
        };
        self.detect_each(images, thresholds, |image| loader.picture(image), collect)?;
        Ok(all)
    }

    /// Detects in image files, and passes the results to `sink` in order, a chunk at a time.
    ///
    /// A file that cannot be read has an error as its result. An error from `sink` ends the work.
    pub fn detect_files<P: AsRef<Path> + Sync, E: From<Error> + Send>(
        &mut self,
        files: &[P],
        sink: impl FnMut(&[P], Vec<Result<Found>>) -> Result<(), E> + Send,
    ) -> Result<(), E> {
        let loader = self.loader();
        self.detect_each(files, self.thresholds, |file| loader.file(file.as_ref()), sink)
    }

    /// Like [`Detector::detect_files`], and passes each decoded image too, to draw on or to crop.
    pub fn detect_files_with_pictures<P: AsRef<Path> + Sync, E: From<Error> + Send>(
        &mut self,
        files: &[P],
        mut sink: impl FnMut(&[P], Vec<Result<(Found, Picture)>>) -> Result<(), E> + Send,
    ) -> Result<(), E> {
        let loader = self.loader();
        let require_image = |result: WithImage<Found>| {
            let (found, image) = result?;
            Ok((found, image.ok_or_else(|| Error::invalid("the decoded image was not retained"))?))
        };
        let sink =
            |files: &[P], results: Vec<_>| sink(files, results.into_iter().map(require_image).collect());
        self.run_pipeline(files, self.thresholds, |file| loader.open(file.as_ref(), true), sink)
    }

    /// Like [`Detector::detect_files`], at `thresholds`, for anything that `load` preprocesses for the model.
    pub fn detect_each<T: Sync, E: From<Error> + Send>(
        &mut self,
        items: &[T],
        thresholds: Thresholds,
        load: impl Fn(&T) -> Result<PreprocessedImage> + Sync,
        mut sink: impl FnMut(&[T], Vec<Result<Found>>) -> Result<(), E> + Send,
    ) -> Result<(), E> {
        let sink = |items: &[T], results: Vec<WithImage<Found>>| {
            sink(items, results.into_iter().map(|result| Ok(result?.0)).collect())
        };
        self.run_pipeline(items, thresholds, |item| Ok((load(item)?, None)), sink)
    }

    /// While one chunk is loaded in parallel, `sink` has an earlier one, and a GPU runs the one between.
    fn run_pipeline<T: Sync, E: From<Error> + Send>(
        &mut self,
        mut items: &[T],
        thresholds: Thresholds,
        load: impl Fn(&T) -> WithImage<PreprocessedImage> + Sync,
        mut sink: impl FnMut(&[T], Vec<WithImage<Found>>) -> Result<(), E> + Send,
    ) -> Result<(), E> {
        let runs_on_host = Capabilities::of(&self.device()).runs_on_host;
        let chunk_size = match self.model().preprocess.tile {
            Some(_) => TILED_CHUNK_SIZE,
            None => (rayon::current_num_threads() * 4).next_multiple_of(self.batch_size),
        };
        let (mut loaded, mut detected) = (None, None);
        while !items.is_empty() || loaded.is_some() || detected.is_some() {
            let (to_load, to_run, to_sink) =
                (&items[..chunk_size.min(items.len())], loaded.take(), detected.take());
            let overlaps = !runs_on_host && to_run.is_some() && (!to_load.is_empty() || to_sink.is_some());
            // A stage that runs alone stays on this thread, which keeps the latency of one image low.
            let run_host = || match to_sink {
                None => (load_chunk(to_load, &load), Ok(())),
                Some((chunk, results)) if to_load.is_empty() => (Vec::new(), sink(chunk, results)),
                Some((chunk, results)) => rayon::join(|| load_chunk(to_load, &load), || sink(chunk, results)),
            };
            let run_device = || {
                to_run.map(|(chunk, inputs)| self.run_chunk(inputs, thresholds).map(|found| (chunk, found)))
            };
            let ((inputs, sink_result), results) = if overlaps {
                std::thread::scope(|scope| {
                    let (host, results) = (scope.spawn(run_host), run_device());
                    (host.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), results)
                })
            } else {
                (run_host(), run_device())
            };
            sink_result?;
            let (chunk, rest) = items.split_at(inputs.len());
            (items, loaded, detected) =
                (rest, (!chunk.is_empty()).then_some((chunk, inputs)), results.transpose()?);
        }
        Ok(())
    }

    fn run_chunk(
        &mut self,
        inputs: Vec<WithImage<PreprocessedImage>>,
        thresholds: Thresholds,
    ) -> Result<Vec<WithImage<Found>>> {
        let readable: Vec<_> = inputs.iter().flatten().map(|(input, _)| input).collect();
        let mut found = self.run_with_tiles(&readable, thresholds)?.into_iter();
        let mut attach = |(input, image): (PreprocessedImage, _)| {
            (Found { size: input.size, detections: found.next().unwrap_or_default() }, image)
        };
        Ok(inputs.into_iter().map(|input| input.map(&mut attach)).collect())
    }
}

/// Loads a prefix of `items` in parallel: as many as [`MAX_IMAGE_BYTES`] allows, and at least the first.
fn load_chunk<T: Sync>(
    items: &[T],
    load: &(impl Fn(&T) -> WithImage<PreprocessedImage> + Sync),
) -> Vec<WithImage<PreprocessedImage>> {
    if items.len() <= 1 {
        return items.iter().map(load).collect();
    }
    let (max_bytes, bytes) = (rayon::current_num_threads() * MAX_IMAGE_BYTES, AtomicUsize::new(0));
    let load_indexed = |(index, item): (usize, &T)| {
        let result = load(item);
        if let Ok((_, Some(image))) = &result {
            bytes.fetch_add(image.pixels().len(), Ordering::Relaxed);
        }
        (index, result)
    };
    let prefix = items.iter().enumerate().take_while(|_| bytes.load(Ordering::Relaxed) < max_bytes);
    let mut loaded: Vec<_> = prefix.par_bridge().map(load_indexed).collect();
    loaded.sort_by_key(|(index, _)| *index);
    loaded.into_iter().map(|(_, result)| result).collect()
}
