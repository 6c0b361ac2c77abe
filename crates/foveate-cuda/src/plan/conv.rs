//! The calls for convolutions, and the choice of those that go to cuDNN.

use foveate_engine::program::{Epilogue, Filter, Instruction, Kernel, Prologue, Tensor, TensorId};
use foveate_engine::{DType, Shape, Window};

use super::call::{Call, Family, by_columns, type_name, vector_width};
use super::spans::TensorSpans;

/// One of the three products of a dense convolution, in the order of `dense.cu`'s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Product {
    Forward,
    InputGradient,
    WeightGradient,
}

/// A convolution's sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layer {
    pub input: Shape,
    pub output: Shape,
    pub window: Window,
}

impl Layer {
    fn taps(&self) -> usize {
        self.window.size.pow(2)
    }

    /// Whether arithmetic bounds it, so that cuDNN's faster products outweigh the fusion that they forgo.
    fn is_heavy(&self) -> bool {
        let (inputs, outputs) = (self.input.c, self.output.c);
        let products = self.output.count() * self.taps() * inputs;
        let per_value_moved = products / (self.input.count() + self.output.count());
        let aligned = inputs.is_multiple_of(8) && outputs.is_multiple_of(8);
        // A small 1x1 layer takes less time than the launches that cuDNN would add.
        let min_products = if self.window.size == 1 { 1000 << 20 } else { 16 << 20 };
        aligned && per_value_moved >= 90 && products >= min_products
    }
}

/// A `Conv` or `ConvGrad` instruction, taken apart.
pub struct Convolution {
    pub layer: Layer,
    pub filter: Filter,
    pub backward: bool,
    /// The input or, going backward, the output's gradient; and then the input, for the weights' gradient.
    pub inputs: [Option<Prologue>; 2],
    pub epilogue: Option<Epilogue>,
    pub weight_gradient: Option<TensorId>,
}

impl Convolution {
    pub fn of(instruction: &Instruction, tensors: &[Tensor]) -> Option<Self> {
        let (filter, backward, weight_gradient) = match instruction.kernel {
            Kernel::Conv(filter) => (filter, false, None),
            Kernel::ConvGrad { filter, weight_gradient } => (filter, true, weight_gradient),
            _ => return None,
        };
        let (given, made) = (tensors[instruction.inputs[0].tensor.0].shape, instruction.shape);
        let (input, output) = if backward { (made, given) } else { (given, made) };
        let layer = Layer { input, output, window: filter.window };
        let inputs = [0, 1].map(|i| instruction.inputs.get(i).copied());
        Some(Self { layer, filter, backward, inputs, epilogue: instruction.epilogue, weight_gradient })
    }

    pub fn uses_cudnn(&self) -> bool {
        !self.filter.depthwise && self.layer.is_heavy()
    }

    /// The products that a dense one needs, the most urgent first.
    pub fn products(&self) -> impl Iterator<Item = Product> + use<> {
        let main = if self.backward { Product::InputGradient } else { Product::Forward };
        self.epilogue.map(|_| main).into_iter().chain(self.weight_gradient.map(|_| Product::WeightGradient))
    }

    fn call(&self, family: Family) -> Call {
        let Window { size, stride, pad } = self.layer.window;
        let mut call = Call::new(family);
        call.constants(&[("SIZE", size), ("STRIDE", stride), ("PAD", pad[0])]);
        call
    }

    pub fn depthwise(&self, tensor_spans: &TensorSpans, target: &Target) -> Call {
        const THREADS: usize = 128;
        let Layer { input, output, window } = self.layer;
        let (given, made) = if self.backward { (output, input) } else { (input, output) };
        // The weights, and their gradients, stay in registers.
        let registers = if self.backward { 2 } else { 1 } * self.layer.taps();
        let max_vector_width = [4, 2].into_iter().find(|width| width * registers <= 50).unwrap_or(1);
        let width = vector_width(max_vector_width, &[made.c]);
        let is_small = made.count() / width < target.multiprocessors * 1024;
        let [down, across] = match (self.backward, window.stride) {
            (false, _) if is_small => [1, 1],
            (_, 1) => [4, 2],
            (true, stride) => [2 * stride, stride],
            (false, _) => [2, 2],
        };

        let mut call = self.call(Family::Depthwise);
        let epilogue = self.epilogue.unwrap_or_default();
        call.define("BACKWARD", self.backward);
        call.define("MASK_IS_INPUT", epilogue.mask.is_some() && epilogue.mask == self.inputs[1]);
        call.constants(&[("V", width), ("TILE_H", down), ("TILE_W", across), ("THREADS", THREADS)]);
        call.define("MIN_BLOCKS", 3);
        call.prologue("A", tensor_spans, self.inputs[0]);
        call.prologue("B", tensor_spans, self.inputs[1]);
        call.epilogue(tensor_spans, epilogue);
        call.input(tensor_spans.span(Some(self.filter.weight)));
        call.output(tensor_spans.span(self.weight_gradient));
        let sides = [made.w.div_ceil(across), made.h.div_ceil(down)];
        let tiles = made.n * sides[0] * sides[1];
        call.divisors(&sides);
        call.integers(&[tiles, made.c, made.h, made.w, given.h, given.w]);
        let (grid, block) = by_columns(made.c / width, tiles, THREADS, 16);
        call.on_grid(grid, block)
    }

    pub fn dense(&self, product: Product, tensor_spans: &TensorSpans, target: &Target) -> Call {
        let [left, right] = self.matrices(product);
        let is_weight_gradient = product == Product::WeightGradient;
        let [m, n, k] = match product {
            Product::Forward => [left.rows, right.rows, left.columns],
            Product::InputGradient => [left.rows, right.columns, left.columns],
            Product::WeightGradient => [left.columns, right.columns, left.rows],
        };
        let widths = [left, right].map(|matrix| vector_width(tensor_spans.max_vector_width(), &[matrix.run]));
        let is_deep = tensor_spans.dtype != DType::F32 && widths == [8; 2];
        let tile = if is_weight_gradient {
            Tile::for_weights([m, n], is_deep)
        } else {
            Tile::for_pixels([m, n, k], is_deep, target)
        };

        let mut call = self.call(Family::Dense);
        call.alias("T", type_name(Some(tensor_spans.dtype)));
        call.define("PRODUCT", product as usize);
        call.define("LEFT_WALK", left.walk);
        call.define("RIGHT_WALK", right.walk);
        call.define("LEFT_V", widths[0]);
        call.define("RIGHT_V", widths[1]);
        call.define(
            "V",
            if is_weight_gradient { 1 } else { vector_width(tensor_spans.max_vector_width(), &[n]) },
        );
        tile.define(&mut call);
        call.prologue("A", tensor_spans, self.inputs[0]);
        if is_weight_gradient {
            call.prologue("B", tensor_spans, self.inputs[1]);
            call.epilogue(tensor_spans, Epilogue::default());
            call.output(tensor_spans.span(self.weight_gradient));
        } else {
            call.plain_prologue("B", tensor_spans.rounded(self.filter.weight), tensor_spans.dtype);
            call.epilogue(tensor_spans, self.epilogue.unwrap_or_default());
            call.output(None);
        }
        for Matrix { rows, columns, pixels, channels, read, .. } in [left, right] {
            call.integers(&[rows, columns]);
            call.divisors(&[pixels.w, pixels.h, channels]);
            call.integers(&[read.h, read.w]);
        }
        let (down, across) = (m.div_ceil(tile.m), n.div_ceil(tile.n));
        // Each block of a weight gradient ends in atomic additions, which a few steps must pay for.
        let grid = if is_weight_gradient { [down * across, k.div_ceil(2 * tile.k)] } else { [across, down] };
        call.on_grid(grid, [tile.threads(), 1])
    }

    fn matrices(&self, product: Product) -> [Matrix; 2] {
        let Layer { input, output, window } = self.layer;
        let taps = self.layer.taps();
        let walk = |walk| if window.is_pointwise() { "DIRECT" } else { walk };
        let windows = |name, pixels: Shape, read: Shape| {
            let (rows, columns) = (pixels.rows(), taps * read.c);
            Matrix { walk: walk(name), rows, columns, run: read.c, pixels, channels: read.c, read }
        };
        let direct = |rows, columns| {
            let (pixels, read) = (output, input);
            Matrix { walk: "DIRECT", rows, columns, run: columns, pixels, channels: output.c, read }
        };
        match product {
            Product::Forward => [windows("WINDOWS", output, input), direct(output.c, taps * input.c)],
            Product::InputGradient => [
                windows("REVERSE_WINDOWS", input, output),
                Matrix { walk: walk("TAPS_FIRST"), ..direct(taps * output.c, input.c) },
            ],
            Product::WeightGradient => [direct(output.rows(), output.c), windows("WINDOWS", output, input)],
        }
    }
}

/// A `Matrix` of `dense.cu`.
#[derive(Clone, Copy)]
struct Matrix {
    walk: &'static str,
    rows: usize,
    columns: usize,
    /// How many columns are adjacent in memory.
    run: usize,
    pixels: Shape,
    channels: usize,
    read: Shape,
}

/// A block's part of a product. The operands' tiles, and the results', must each fit 48 KB.
#[derive(Clone, Copy)]
struct Tile {
    m: usize,
    n: usize,
    k: usize,
}

impl Tile {
    /// The wider side, unless much of it would be padding.
    fn side(length: usize) -> usize {
        if length.next_multiple_of(64) * 5 > length.next_multiple_of(32) * 6 { 32 } else { 64 }
    }

    /// The largest tile that still gives every multiprocessor work. `is_deep`: a step may take many terms.
    fn for_pixels([m, n, k]: [usize; 3], is_deep: bool, target: &Target) -> Self {
        let wide = Self::side(n);
        let fills = |&(down, across): &(usize, usize)| {
            m.div_ceil(down) * n.div_ceil(across) >= target.multiprocessors
        };
        let tall = if wide == 32 || k >= 128 { 128 } else { 64 };
        let (m, n) = [(tall, wide), (64, wide), (64, 32)].into_iter().find(fills).unwrap_or((32, 32));
        let deepest = if !is_deep {
            32
        } else if m + n <= 96 {
            128
        } else {
            64
        };
        Self { m, n, k: k.next_power_of_two().clamp(32, deepest) }
    }

    fn for_weights([m, n]: [usize; 2], is_deep: bool) -> Self {
        Self { m: Self::side(m), n: Self::side(n), k: if is_deep { 64 } else { 32 } }
    }

    fn threads(self) -> usize {
        if self.m * self.n > 64 * 64 { 256 } else { 128 }
    }

    fn define(self, call: &mut Call) {
        let warps_down = if self.m == 128 { 4 } else { 2 };
        let min_blocks = if self.threads() == 256 { 1 } else { 3 };
        call.constants(&[("TILE_M", self.m), ("TILE_N", self.n), ("TILE_K", self.k)]);
        call.constants(&[("WARPS_M", warps_down), ("THREADS", self.threads()), ("MIN_BLOCKS", min_blocks)]);
    }
}

/// What planning knows of a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    pub multiprocessors: usize,
}
