//! One small convolution through cuDNN, which the networks of the quick self-check are too small to reach.
//!
//! A cuDNN that was built for another GPU or CUDA version loads without error, and fails only when it runs.

use foveate_engine::{DType, Error, ParameterBuffer, Result, Shape, Window};

use crate::cudnn::Cudnn;
use crate::driver::Stream;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::plan::{Layer, Problem, Product, Space, Span};

const CHANNELS: usize = 32;
const LAYER: Layer = Layer {
    input: Shape::new(1, 8, 8, CHANNELS),
    output: Shape::new(1, 6, 6, CHANNELS),
    window: Window { size: 3, stride: 1, pad: [0, 0] },
};
/// The number of weights of one output channel.
const FILTER_LENGTH: usize = 9 * CHANNELS;
const TOLERANCE: f32 = 1e-2;

/// Compares cuDNN's result with a naive loop.
pub fn check_cudnn(gpu: &Gpu) -> Result<()> {
    let make_values = |count| Vec::from_iter((0..count).map(|i: usize| (i * i % 17) as f32 / 8.0 - 1.0));
    let (input, weights) = (make_values(LAYER.input.count()), make_values(CHANNELS * FILTER_LENGTH));
    let cudnn = format!("cuDNN {} ({})", gpu.cudnn.version, gpu.cudnn.path.display());
    let output = convolve_on_gpu(gpu, &input, &weights)
        .map_err(|cause| Error::Device(format!("{cudnn} failed its self-check: {cause}")))?;
    for (index, actual) in output.into_iter().enumerate() {
        let expected = compute_output_value(&input, &weights, index);
        if !(..=TOLERANCE).contains(&(actual - expected).abs()) {
            let cause = format!("output {index} is {actual}, expected {expected}");
            return Err(Error::Device(format!("{cudnn} failed its self-check: {cause}")));
        }
    }
    Ok(())
}

fn compute_output_value(input: &[f32], weights: &[f32], index: usize) -> f32 {
    let (pixel, channel) = (index / CHANNELS, index % CHANNELS);
    let (y, x) = (pixel / LAYER.output.w, pixel % LAYER.output.w);
    let row_length = LAYER.window.size * CHANNELS;
    let patch =
        (y..y + LAYER.window.size).flat_map(|y| &input[(y * LAYER.input.w + x) * CHANNELS..][..row_length]);
    patch.zip(&weights[channel * FILTER_LENGTH..]).map(|(value, weight)| value * weight).sum()
}

fn convolve_on_gpu(gpu: &Gpu, input: &[f32], weights: &[f32]) -> Result<Vec<f32>> {
    gpu.enter()?;
    let (stream, mut memory) = (Stream::new()?, Memory::new(&gpu.card.name));
    let zeros = vec![0.0; LAYER.output.count()];
    let mut upload = |space, values: &[f32]| {
        let span = Span { space, start: 0, bytes: size_of_val(values) };
        memory.upload(space, bytemuck::cast_slice(values), &stream).map(|()| span)
    };
    let spans = [
        upload(Space::Staging, input)?,
        upload(Space::ParameterBuffer(ParameterBuffer::Weights), weights)?,
        upload(Space::Arena, &zeros)?,
    ];
    let problem = Problem { product: Product::Forward, layer: LAYER, dtype: DType::F32 };
    let mut cudnn = Cudnn::new(&stream)?;
    let enqueued = cudnn
        .prepare(problem, spans, &mut memory, &stream)
        .and_then(|()| cudnn.run(&problem, spans, &memory));
    // The download waits for the stream, which must be idle before `memory` is freed.
    enqueued.and(memory.download(Space::Arena, zeros.len(), &stream))
}
