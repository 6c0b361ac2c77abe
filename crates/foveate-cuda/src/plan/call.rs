//! One launch of one of our kernels: the text that specialises it, and its arguments.

use std::fmt::{Display, Write};

use foveate_engine::program::{Epilogue, Prologue, TensorId};
use foveate_engine::{Act, DType};

use super::spans::{Span, TensorSpans};

/// A file of `kernels/`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Family {
    Pixel,
    Reduce,
    Depthwise,
    Dense,
    Norm,
    Update,
    Regions,
}

impl Family {
    /// The name of its entry point, and its text.
    pub fn code(self) -> (&'static str, &'static str) {
        match self {
            Self::Pixel => ("pixel", include_str!("../kernels/pixel.cu")),
            Self::Reduce => ("reduce", include_str!("../kernels/reduce.cu")),
            Self::Depthwise => ("depthwise", include_str!("../kernels/depthwise.cu")),
            Self::Dense => ("dense", include_str!("../kernels/dense.cu")),
            Self::Norm => ("norm_vectors", include_str!("../kernels/norm.cu")),
            Self::Regions => ("regions", include_str!("../kernels/regions.cu")),
            Self::Update => ("update", include_str!("../kernels/update.cu")),
        }
    }
}

/// A kernel as NVRTC compiles it. Sizes are arguments, so that layers and input shapes share variants.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub family: Family,
    /// The types and constants that the family's file leaves open, one a line.
    pub header: String,
}

impl Variant {
    /// The whole translation unit.
    pub fn source(&self) -> String {
        let shared = [include_str!("../kernels/hardware.cuh"), include_str!("../kernels/common.cuh")];
        let check = "static_assert(sizeof(Args) == ARGS_BYTES, \"the host writes other arguments\");\n";
        [shared[0], shared[1], &self.header, self.family.code().1, check].concat()
    }
}

/// A kernel with its grid and arguments, which are added in the order of the fields of its `Args`.
#[derive(Debug, Clone)]
pub struct Call {
    pub variant: Variant,
    pub block: [usize; 2],
    /// Every kernel loops over its work along the second side, so that may be cut to what runs at once.
    pub grid: [usize; 2],
    pub reads: Vec<Span>,
    pub writes: Vec<Span>,
    words: Vec<u32>,
    /// The first word of each pointer, and what it points at.
    pointers: Vec<(usize, Span)>,
}

impl Call {
    pub fn new(family: Family) -> Self {
        let variant = Variant { family, header: String::new() };
        let (reads, writes, words, pointers) = Default::default();
        Self { variant, block: [1; 2], grid: [1; 2], reads, writes, words, pointers }
    }

    /// Ends the arguments.
    pub fn on_grid(mut self, grid: [usize; 2], block: [usize; 2]) -> Self {
        self.words.resize(self.words.len().next_multiple_of(2), 0);
        self.define("ARGS_BYTES", self.words.len() * 4);
        Self { grid, block, ..self }
    }

    /// The arguments, given where each span is.
    pub fn arguments(&self, address: impl Fn(Span) -> u64) -> Vec<u32> {
        let mut words = self.words.clone();
        for &(at, span) in &self.pointers {
            words[at..at + 2].copy_from_slice(&bytemuck::cast::<u64, [u32; 2]>(address(span)));
        }
        words
    }

    pub fn define(&mut self, name: &str, value: impl Display) {
        writeln!(self.variant.header, "#define {name} {value}").expect("a string takes any text");
    }

    pub fn constants(&mut self, constants: &[(&str, usize)]) {
        constants.iter().for_each(|(name, value)| self.define(name, value));
    }

    pub fn alias(&mut self, name: &str, kind: &str) {
        writeln!(self.variant.header, "using {name} = {kind};").expect("a string takes any text");
    }

    pub fn integers(&mut self, values: &[usize]) {
        self.words.extend(values.iter().map(|&value| value as u32));
    }

    pub fn floats(&mut self, values: &[f32]) {
        self.words.extend(values.iter().map(|value| value.to_bits()));
    }

    pub fn divisors(&mut self, values: &[usize]) {
        values.iter().for_each(|&value| self.words.extend(divisor(value as u32)));
    }

    /// A pointer to something that the kernel reads, or a null one.
    pub fn input(&mut self, span: Option<Span>) {
        self.reads.extend(span);
        self.pointer(span);
    }

    /// A pointer to something that the kernel writes, or a null one.
    pub fn output(&mut self, span: Option<Span>) {
        self.writes.extend(span);
        self.pointer(span);
    }

    fn pointer(&mut self, span: Option<Span>) {
        self.pointers.extend(span.map(|span| (self.words.len(), span)));
        self.words.extend([0; 2]);
    }

    /// A `Prologue`, whose type gets this name.
    pub fn prologue(&mut self, name: &str, tensor_spans: &TensorSpans, prologue: Option<Prologue>) {
        let kind = self.prologue_fields(tensor_spans, prologue);
        self.alias(name, &kind);
    }

    /// A `Prologue` that is no tensor of the program.
    pub fn plain_prologue(&mut self, name: &str, span: Span, dtype: DType) {
        self.input(Some(span));
        self.words.extend([0; 10]);
        self.alias(name, &format!("Source<{}>", type_name(Some(dtype))));
    }

    fn prologue_fields(&mut self, tensor_spans: &TensorSpans, prologue: Option<Prologue>) -> String {
        let Some(Prologue { tensor, scale, blend, shift, act }) = prologue else {
            self.words.extend([0; 12]);
            return "Source<absent>".into();
        };
        for tensor in [Some(tensor), blend.map(|b| b.tensor), scale, blend.map(|b| b.scale), shift] {
            self.input(tensor_spans.span(tensor));
        }
        let (act, negative_slope) = activation(act);
        self.floats(&[negative_slope, 0.0]);
        let (scale, blend, shift) = (scale.is_some(), blend.is_some(), shift.is_some());
        format!("Source<{}, {scale}, {blend}, {shift}, {act}>", type_name(tensor_spans.dtype(Some(tensor))))
    }

    /// A `Epilogue`, whose type is named `Out`.
    pub fn epilogue(&mut self, tensor_spans: &TensorSpans, epilogue: Epilogue) {
        let (total, product) =
            (epilogue.sums.map(|sums| sums.total), epilogue.sums.and_then(|sums| sums.product));
        let (sums, with): (_, Option<TensorId>) = match (product, epilogue.sums.and_then(|sums| sums.with)) {
            (None, _) => (if total.is_some() { "TOTAL" } else { "NO_SUMS" }, None),
            (_, None) => ("SQUARES", None),
            (_, with) if with == epilogue.mask.map(|mask| mask.tensor) => ("MASK_PARTNERS", None),
            (_, with) => ("PARTNERS", with),
        };
        let prologues = [epilogue.add.map(Prologue::from), epilogue.mask, with.map(Prologue::from)];
        let prologues = prologues.map(|prologue| self.prologue_fields(tensor_spans, prologue)).join(", ");
        self.output(tensor_spans.span(epilogue.tensor));
        self.input(tensor_spans.span(epilogue.bias));
        self.output(tensor_spans.span(total));
        self.output(tensor_spans.span(product));
        let ((act, negative_slope), (then, then_negative_slope)) =
            (activation(epilogue.act), activation(epilogue.then));
        self.floats(&[epilogue.scale.unwrap_or(1.0), negative_slope, then_negative_slope, 0.0]);
        let (stored, scale, bias) = (
            type_name(tensor_spans.dtype(epilogue.tensor)),
            epilogue.scale.is_some(),
            epilogue.bias.is_some(),
        );
        self.alias("Out", &format!("Sink<{stored}, {scale}, {bias}, {act}, {then}, {sums}, {prologues}>"));
    }
}

pub fn type_name(dtype: Option<DType>) -> &'static str {
    match dtype {
        Some(DType::F32) => "f32",
        Some(DType::Bf16) => "bf16",
        Some(DType::F16) => "f16",
        Some(DType::U8) => "u8",
        None => "absent",
    }
}

/// Its name, and its slope below zero if that is an argument.
fn activation(act: Act) -> (&'static str, f32) {
    match act {
        Act::Identity => ("IDENTITY", 0.0),
        Act::Relu => ("RELU", 0.0),
        Act::Relu6 => ("RELU6", 0.0),
        Act::Leaky(slope) => ("LEAKY", slope),
        Act::Sigmoid => ("SIGMOID", 0.0),
        Act::Silu => ("SILU", 0.0),
    }
}

/// A `Divisor`, after Granlund and Montgomery's "Division by invariant integers using multiplication".
pub fn divisor(value: u32) -> [u32; 3] {
    let shift = value.next_power_of_two().ilog2();
    let multiplier = (((1u64 << shift) - u64::from(value)) << 32) / u64::from(value) + 1;
    [value, multiplier as u32, shift]
}

/// The most values, up to `limit`, that can move together in rows of each of these lengths.
pub fn vector_width(limit: usize, lengths: &[usize]) -> usize {
    1 << lengths.iter().fold(limit, |bits, length| bits | length).trailing_zeros()
}

/// The grid and block for threads that each keep one of `columns`, and share `rows` among them.
pub fn by_columns(columns: usize, rows: usize, threads: usize, max_lanes: usize) -> ([usize; 2], [usize; 2]) {
    let groups = columns.div_ceil(max_lanes);
    let lanes = columns.div_ceil(groups);
    ([groups, rows.div_ceil(threads / lanes)], [lanes, threads / lanes])
}
