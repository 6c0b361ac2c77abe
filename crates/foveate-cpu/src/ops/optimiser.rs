//! The optimiser's step, in two passes over the buffers: the gradient's norm, and then the update.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foveate_engine::{ParameterBuffer, Segment, Step};

use super::tiling::partition;
use crate::kernels::Kernels;
use crate::kernels::optimiser::Update;
use crate::thread_pool::ThreadPool;

/// The buffers are cut into this many parts, whatever the number of threads.
const PARTS: usize = 64;

/// The segments must be in order, apart, and within the buffers. Returns the gradient's norm.
pub fn update(
    thread_pool: &ThreadPool,
    kernels: &Kernels,
    buffers: &mut [Vec<f32>; 5],
    step: &Step,
    segments: &[Segment],
    scale: f32,
) -> f32 {
    let length = buffers[ParameterBuffer::Weights as usize].len();
    let part = |task| {
        let lines = partition(length.div_ceil(16), task, PARTS);
        overlaps(segments, lines.start * 16..lines.end * 16)
    };

    let gradients = &buffers[ParameterBuffer::Gradients as usize];
    let sums = [const { AtomicU64::new(0) }; PARTS];
    // SAFETY: the tasks only read, and the kernels are for this processor.
    unsafe {
        thread_pool.run(PARTS, &|task, _| {
            let trained = part(task).filter(|(segment, _)| segment.rate != 0.0);
            let sum: f64 = trained.map(|(_, range)| f64::from((kernels.squares)(&gradients[range]))).sum();
            sums[task].store(sum.to_bits(), Relaxed);
        });
    }
    let norm = sums.iter().map(|sum| f64::from_bits(sum.load(Relaxed))).sum::<f64>().sqrt() as f32 * scale;
    if !norm.is_finite() {
        return norm;
    }

    let (scale, corrections) = (scale * (step.clip / norm).min(1.0), step.corrections());
    let buffers = buffers.each_mut().map(|buffer| buffer.as_mut_ptr());
    // SAFETY: each task has its own part of every buffer.
    unsafe {
        thread_pool.run(PARTS, &|task, _| {
            for (segment, range) in part(task) {
                let decay = if segment.decays { step.decay } else { 0.0 };
                let step = Step { rate: step.rate * segment.rate, decay, ..*step };
                let (buffers, is_trained) =
                    (buffers.map(|buffer| buffer.add(range.start)), segment.rate != 0.0);
                (kernels.update)(&Update {
                    buffers,
                    count: range.len(),
                    is_trained,
                    step,
                    corrections,
                    scale,
                });
            }
        });
    }
    norm
}

/// The segments that reach into `range`, each with the part of it that does.
fn overlaps(segments: &[Segment], range: Range<usize>) -> impl Iterator<Item = (&Segment, Range<usize>)> {
    let first = segments.partition_point(|segment| segment.offset + segment.count <= range.start);
    let inside = segments[first..].iter().take_while(move |segment| segment.offset < range.end);
    inside.map(move |segment| {
        (segment, segment.offset.max(range.start)..range.end.min(segment.offset + segment.count))
    })
}
