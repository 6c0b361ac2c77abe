//! Running instructions: splitting each into tasks and tiles for the kernels.
//!
//! The safety of all this module rests on three facts. The engine has checked that the shapes of an
//! instruction agree, and has planned memory for each of its tensors that no other of them shares. Each task
//! writes only its own part of the result. And tiles come from a `Buffer` that was asked for their size.

mod block;
mod bytes;
mod context;
mod dense;
mod depthwise;
mod elementwise;
mod epilogue;
mod gated;
mod norm;
mod optimiser;
mod pack;
mod panels;
mod patch;
mod pool;
mod profile;
mod reduce;
mod regions;
mod ring;
mod tiling;
mod weight_gradient;
mod winograd;
mod workspace;

use std::ops::Range;

use foveate_engine::program::{Instruction, Kernel, Prologue, Tensor};

use epilogue::Destination;

pub use context::{Addresses, Context};
pub use optimiser::update;
pub use workspace::Workspace;

/// Whether a fused instruction can run, and is worth it.
pub fn accepts(instruction: &Instruction) -> bool {
    let is_plain = |input: usize| instruction.inputs.get(input).is_none_or(Prologue::is_plain);
    // A dense window reads each pixel many times, so transforming it on every read would cost more than once.
    match instruction.kernel {
        Kernel::Conv(filter) if patch::gathers(filter) => is_plain(0),
        Kernel::ConvGrad { filter, .. } if patch::gathers(filter) => {
            is_plain(1) && (is_plain(0) || instruction.epilogue.is_none())
        }
        Kernel::Map
        | Kernel::Conv(_)
        | Kernel::ConvGrad { .. }
        | Kernel::NormStats(_)
        | Kernel::NormGrad(_)
        | Kernel::Mul(_)
        | Kernel::Sum(_)
        | Kernel::Max { .. }
        | Kernel::Broadcast { .. }
        | Kernel::MaxPool { .. }
        | Kernel::MaxPoolGrad { .. }
        | Kernel::Resize
        | Kernel::ResizeGrad
        | Kernel::Concat
        | Kernel::Channels { .. }
        | Kernel::PoolRegions { .. }
        | Kernel::PoolRegionsGrad { .. } => true,
    }
}

/// How many of a chain's first instructions run as one.
pub fn joins(chain: &[Instruction], tensors: &[Tensor]) -> usize {
    match chain {
        [gate, conv, ..] if gated::is_supported(gate, conv) => 2,
        _ => block::length(chain, tensors),
    }
}

/// Runs one half of a program, with each of the `joined` spans as one.
pub fn run(cx: &Context, workspace: &mut Workspace, code: &[Instruction], joined: &[Range<usize>]) {
    let (mut at, mut joined) = (0, joined.iter().peekable());
    while at < code.len() {
        let end = joined.next_if(|span| span.start == at).map_or(at + 1, |span| span.end);
        let started = workspace.profile.start();
        match &code[at..end] {
            [instruction] => execute(cx, workspace, instruction),
            [gate, conv] if gated::is_supported(gate, conv) => gated::run(cx, workspace, gate, conv),
            block => block::run(cx, workspace, block),
        }
        workspace.profile.record(started, cx.program, &code[at..end]);
        at = end;
    }
}

fn execute(cx: &Context, workspace: &mut Workspace, instruction: &Instruction) {
    let Workspace { packs, sums, partials, .. } = workspace;
    let input = |number: usize| instruction.inputs.get(number).map(|prologue| cx.operand(prologue));
    let out = Destination::new(cx, instruction, sums);
    match (instruction.kernel, input(0)) {
        (Kernel::NormStats(stats), _) => norm::statistics(cx, &stats),
        (Kernel::NormGrad(gradient), _) => norm::gradient(cx, &gradient),
        (_, None) => unreachable!("every other kernel has an input"),
        (Kernel::Conv(filter), Some(x)) if filter.depthwise => depthwise::forward(cx, filter, &x, &out),
        (Kernel::Conv(filter), Some(x)) => match winograd::tile_side(cx, filter, &x, out.shape.c) {
            Some(side) => winograd::forward(cx, packs, filter, side, &x, &out),
            None => dense::forward(cx, packs, filter, &x, &out),
        },
        (Kernel::ConvGrad { filter, weight_gradient }, Some(dy)) => {
            let weights = input(1).zip(weight_gradient.map(|tensor| cx.floats(tensor)));
            let dx = instruction.epilogue.map(|_| &out);
            if filter.depthwise {
                depthwise::backward(cx, partials, filter, &dy, dx, weights);
            } else {
                weight_gradient::backward(cx, packs, partials, filter, &dy, dx, weights);
            }
        }
        (Kernel::Map, Some(x)) => elementwise::map(cx, &x, &out),
        (Kernel::Mul(axes), Some(x)) => {
            elementwise::mul(cx, axes, &x, &cx.operand(&instruction.inputs[1]), &out)
        }
        (Kernel::Concat, _) => elementwise::concat(cx, &instruction.inputs, &out),
        (Kernel::Channels { offset }, Some(x)) => elementwise::channels(cx, offset, &x, &out),
        (Kernel::Sum(axes), Some(x)) => reduce::sum(cx, axes, &x, input(1), &out),
        (Kernel::Max { axes, index }, Some(x)) => reduce::max(cx, axes, &x, index, &out),
        (Kernel::Broadcast { axes, index }, Some(x)) => reduce::broadcast(cx, axes, &x, index, &out),
        (Kernel::MaxPool { window, index }, Some(x)) => pool::max(cx, window, &x, index, &out),
        (Kernel::MaxPoolGrad { window, index }, Some(dy)) => pool::max_gradient(cx, window, &dy, index, &out),
        (Kernel::PoolRegions { grid, index }, _) => {
            regions::pool(cx, partials, grid, &instruction.inputs, index, &out)
        }
        (Kernel::PoolRegionsGrad { grid, index }, _) => {
            regions::gradient(cx, grid, &instruction.inputs, index, &out)
        }
        (Kernel::Resize, Some(x)) => pool::resize(cx, &x, &out),
        (Kernel::ResizeGrad, Some(dy)) => pool::resize_gradient(cx, &dy, &out),
    }
    out.finish();
}
