//! The optimiser's calls.

use foveate_engine::{DType, Optimiser, ParameterBuffer, Segment, Step};

use super::call::{Call, Family, type_name};
use super::spans::{Space, Span};

const THREADS: usize = 256;

/// The maximum number of weights that a block takes at a time.
const PIECE: usize = 1024;

/// The most blocks, each of which leaves its part of the gradient's norm.
const BLOCKS: usize = 1024;

/// The size of [`Space::Norm`].
pub const NORM_BYTES: usize = (1 + BLOCKS) * 4;

/// The contents of [`Space::Pieces`]: `update.cu`'s `Piece`s.
pub fn pieces(segments: &[Segment]) -> Vec<[u32; 4]> {
    let split = |&Segment { offset, count, rate, decays }: &Segment| {
        (0..count).step_by(PIECE).map(move |start| {
            let length = PIECE.min(count - start);
            [(offset + start) as u32, length as u32, rate.to_bits(), f32::from(decays).to_bits()]
        })
    };
    segments.iter().flat_map(split).collect()
}

/// Measures the gradient, then steps. `rounded` is the format of [`Space::Rounded`], if that is in use.
pub fn calls(step: &Step, pieces: usize, gradient_scale: f32, rounded: Option<DType>) -> [Call; 2] {
    let (stage, betas, epsilon) = match step.optimiser {
        Optimiser::Sgd { momentum } => ("SGD", [momentum, 0.0], 0.0),
        Optimiser::AdamW { betas, epsilon } => ("ADAMW", betas, epsilon),
    };
    [("MEASURE", None), (stage, rounded)].map(|(stage, rounded)| {
        let start = |space| Span { space, start: 0, bytes: 0 };
        let mut call = Call::new(Family::Update);
        call.define("STAGE", stage);
        call.constants(&[("THREADS", THREADS), ("PIECE", PIECE)]);
        call.alias("T", type_name(rounded));
        call.input(Some(start(Space::Pieces)));
        call.output(Some(start(Space::Norm)));
        ParameterBuffer::ALL
            .into_iter()
            .for_each(|buffer| call.output(Some(start(Space::ParameterBuffer(buffer)))));
        call.output(rounded.map(|_| start(Space::Rounded)));
        call.integers(&[pieces]);
        call.floats(&[gradient_scale, step.rate, step.decay, step.clip, step.ema_decay]);
        call.floats(&[betas[0], betas[1], epsilon]);
        call.floats(&step.corrections());
        call.on_grid([pieces.clamp(1, BLOCKS), 1], [THREADS, 1])
    })
}
