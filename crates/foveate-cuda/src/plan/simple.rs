//! The calls for everything but convolutions.

use foveate_engine::program::{
    Epilogue, Instruction, Kernel, Location, NORM_MOMENTUM, NormGrad, NormStats, Prologue, Tensor, TensorId,
};
use foveate_engine::{Axes, DType, Shape, Window};

use super::call::{Call, Family, by_columns, type_name, vector_width};
use super::spans::{Span, TensorSpans};

const THREADS: usize = 256;

/// A launch of `pixel.cu`.
struct Pixel {
    operation: &'static str,
    inputs: [Option<Prologue>; 2],
    shape: Shape,
    epilogue: Epilogue,
    repeat: Option<Axes>,
    index: Option<TensorId>,
    window: Window,
    /// Added to a channel of the result, to find the input's.
    offset: isize,
    /// The result's first channel in the epilogue's tensor, and that tensor's channels.
    part: [usize; 2],
}

impl Pixel {
    fn map(input: Prologue, shape: Shape, epilogue: Epilogue) -> Self {
        let (inputs, window, part) = ([Some(input), None], Window::same(1, 1), [0, shape.c]);
        Self { operation: "MAP", inputs, shape, epilogue, repeat: None, index: None, window, offset: 0, part }
    }

    fn call(&self, tensor_spans: &TensorSpans) -> Call {
        let Self { shape, window, part: [start, pitch], .. } = *self;
        let given = self.inputs[0].map_or(shape, |input| tensor_spans.tensors[input.tensor.0].shape);
        let read = if self.operation == "CHANNELS" { given.c } else { shape.c };
        let width = vector_width(
            tensor_spans.max_vector_width(),
            &[shape.c, read, self.offset.unsigned_abs(), start, pitch],
        );
        let unroll = if matches!(self.operation, "MAP" | "MUL" | "SPREAD") { 4 } else { 1 };

        let mut call = Call::new(Family::Pixel);
        call.define("OPERATION", self.operation);
        let repeat = |axes| if axes == Axes::Space { "OVER_SPACE" } else { "OVER_CHANNELS" };
        call.define("REPEAT", self.repeat.map_or("NOT_REPEATED", repeat));
        call.constants(&[("V", width), ("UNROLL", unroll), ("THREADS", THREADS)]);
        call.alias("Index", type_name(tensor_spans.dtype(self.index)));
        call.prologue("A", tensor_spans, self.inputs[0]);
        call.prologue("B", tensor_spans, self.inputs[1]);
        call.epilogue(tensor_spans, self.epilogue);
        if self.operation == "MAX_POOL" {
            call.output(tensor_spans.span(self.index));
        } else {
            call.input(tensor_spans.span(self.index));
        }
        call.divisors(&[shape.w, shape.h, shape.h * shape.w]);
        call.integers(&[shape.rows(), shape.c, start, pitch, given.h, given.w, read]);
        call.integers(&[window.size, window.stride, window.pad[0], self.offset.cast_unsigned()]);
        // Narrow blocks add up more rows before they meet in the sums.
        let lanes = if self.epilogue.sums.is_some() { 16 } else { 32 };
        let (grid, block) = by_columns(shape.c / width, shape.rows().div_ceil(unroll), THREADS, lanes);
        call.on_grid(grid, block)
    }
}

/// The calls of an instruction that is not a convolution.
pub fn calls(tensor_spans: &TensorSpans, instruction: &Instruction) -> Vec<Call> {
    let Instruction { kernel, ref inputs, shape, epilogue } = *instruction;
    let epilogue = epilogue.unwrap_or_default();
    let map = || Pixel::map(inputs[0], shape, epilogue);
    let pixel = match kernel {
        Kernel::Map => map(),
        Kernel::Mul(repeat) => {
            Pixel { operation: "MUL", inputs: [Some(inputs[0]), Some(inputs[1])], repeat, ..map() }
        }
        Kernel::Broadcast { axes, index } => {
            Pixel { operation: "SPREAD", repeat: Some(axes), index, ..map() }
        }
        Kernel::MaxPool { window, index } => Pixel { operation: "MAX_POOL", window, index, ..map() },
        Kernel::MaxPoolGrad { window, index } => {
            Pixel { operation: "MAX_POOL_GRAD", window, index: Some(index), ..map() }
        }
        Kernel::Resize => Pixel { operation: "RESIZE", ..map() },
        Kernel::ResizeGrad => Pixel { operation: "RESIZE_GRAD", ..map() },
        Kernel::Channels { offset } => Pixel { operation: "CHANNELS", offset, ..map() },
        Kernel::Concat => return concat(tensor_spans, inputs, shape, epilogue),
        Kernel::Sum(axes) => return vec![reduce(tensor_spans, instruction, axes, None)],
        Kernel::Max { axes, index } => return vec![reduce(tensor_spans, instruction, axes, index)],
        Kernel::PoolRegions { grid, index } | Kernel::PoolRegionsGrad { grid, index } => {
            return vec![super::regions::call(tensor_spans, instruction, grid, index)];
        }
        Kernel::NormStats(norm) => return vec![norm_stats(tensor_spans, &norm, shape.c)],
        Kernel::NormGrad(norm) => return vec![norm_grad(tensor_spans, &norm, shape.c)],
        Kernel::Conv(_) | Kernel::ConvGrad { .. } => unreachable!("convolutions are planned apart"),
    };
    vec![pixel.call(tensor_spans)]
}

/// Copies values into another number format.
pub fn convert(from: (Span, DType), to: (Span, DType)) -> Call {
    let count = from.0.bytes / from.1.size();
    let row = vector_width(256, &[count]);
    let shape = Shape::new(count / row, 1, 1, row);
    let tensors = [from.1, to.1].map(|dtype| Tensor { shape, dtype, location: Location::Arena(0) });
    let tensor_spans = TensorSpans { tensors: &tensors, spans: vec![from.0, to.0], dtype: to.1 };
    Pixel::map(TensorId(0).into(), shape, TensorId(1).into()).call(&tensor_spans)
}

fn concat(tensor_spans: &TensorSpans, inputs: &[Prologue], whole: Shape, epilogue: Epilogue) -> Vec<Call> {
    let mut start = 0;
    let copy = |&input: &Prologue| {
        let shape = tensor_spans.tensors[input.tensor.0].shape;
        let part = [start, whole.c];
        start += shape.c;
        Pixel { part, ..Pixel::map(input, shape, epilogue) }.call(tensor_spans)
    };
    inputs.iter().map(copy).collect()
}

fn reduce(
    tensor_spans: &TensorSpans,
    instruction: &Instruction,
    axes: Axes,
    index: Option<TensorId>,
) -> Call {
    let given = tensor_spans.tensors[instruction.inputs[0].tensor.0].shape;
    let width = vector_width(tensor_spans.max_vector_width(), &[given.c]);
    let mut call = Call::new(Family::Reduce);
    call.define("OVER_SPACE", axes == Axes::Space);
    call.define("MAXIMUM", matches!(instruction.kernel, Kernel::Max { .. }));
    call.define("V", width);
    call.define("THREADS", THREADS);
    call.prologue("A", tensor_spans, instruction.inputs.first().copied());
    call.prologue("B", tensor_spans, instruction.inputs.get(1).copied());
    call.epilogue(tensor_spans, instruction.epilogue.unwrap_or_default());
    call.output(tensor_spans.span(index));

    let (columns, pixels) = (given.c / width, given.h * given.w);
    if axes == Axes::Space {
        let rows = pixels.next_power_of_two().min(THREADS / 4);
        let lanes = (THREADS / rows).min(columns.next_power_of_two());
        call.integers(&[given.n, pixels, given.c]);
        call.on_grid([columns.div_ceil(lanes), given.n], [lanes, rows])
    } else {
        let lanes = columns.next_power_of_two().min(16);
        call.integers(&[given.rows(), 1, given.c]);
        call.on_grid([1, given.rows().div_ceil(THREADS / lanes)], [lanes, THREADS / lanes])
    }
}

fn norm_stats(tensor_spans: &TensorSpans, norm: &NormStats, channels: usize) -> Call {
    let mut call = Call::new(Family::Norm);
    (0..2).for_each(|i| call.input(tensor_spans.span(norm.batch.map(|sums| sums[i]))));
    [norm.gamma, norm.beta].into_iter().for_each(|tensor| call.input(tensor_spans.span(Some(tensor))));
    let results = [norm.mean, norm.inverse_deviation, norm.scale, norm.shift];
    norm.running.into_iter().chain(results).for_each(|tensor| call.output(tensor_spans.span(Some(tensor))));
    call.integers(&[channels]);
    call.floats(&[norm.count as f32, norm.epsilon, NORM_MOMENTUM]);
    per_channel(call, channels, false)
}

fn norm_grad(tensor_spans: &TensorSpans, norm: &NormGrad, channels: usize) -> Call {
    let mut call = Call::new(Family::Norm);
    let saved = [norm.stats.mean, norm.stats.inverse_deviation, norm.stats.scale];
    norm.sums.into_iter().chain(saved).for_each(|tensor| call.input(tensor_spans.span(Some(tensor))));
    let results = [norm.gamma_gradient, norm.beta_gradient, norm.blend, norm.shift];
    results.into_iter().for_each(|tensor| call.output(tensor_spans.span(Some(tensor))));
    call.integers(&[channels]);
    call.floats(&[(norm.stats.count as f32).recip()]);
    per_channel(call, channels, true)
}

fn per_channel(mut call: Call, channels: usize, backward: bool) -> Call {
    const THREADS: usize = 64;
    call.define("BACKWARD", backward);
    call.define("THREADS", THREADS);
    call.on_grid([channels.div_ceil(THREADS), 1], [THREADS, 1])
}
