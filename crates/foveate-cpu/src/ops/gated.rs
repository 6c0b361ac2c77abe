//! A channel gate and the point-wise convolution after it, as one: the gate is applied as rows are loaded.

use foveate_engine::Axes;
use foveate_engine::program::{Instruction, Kernel};

use super::context::{Context, Operand};
use super::dense;
use super::epilogue::Destination;
use super::workspace::Workspace;
use crate::kernels::rows::Tile;

pub(super) fn is_supported(gate: &Instruction, conv: &Instruction) -> bool {
    gate.kernel == Kernel::Mul(Some(Axes::Space))
        && gate.epilogue.is_some_and(|epilogue| epilogue.is_plain())
        && matches!(conv.kernel, Kernel::Conv(filter) if !filter.depthwise && filter.window.is_pointwise())
        && gate.inputs[0].is_plain()
        && conv.inputs[0].is_plain()
}

pub(super) fn run(cx: &Context, workspace: &mut Workspace, gate: &Instruction, conv: &Instruction) {
    let Kernel::Conv(filter) = conv.kernel else { unreachable!("`suits` found a convolution") };
    let (x, factors) = (cx.operand(&gate.inputs[0]), cx.operand(&gate.inputs[1]));
    let step = cx.padded(x.shape.c);
    let gate = Tile { data: workspace.partials.parts([x.shape.n * step])[0], step };
    // SAFETY: the gate has a row per sample, and the tile was sized for them.
    unsafe { cx.load(&factors, 0..x.shape.n, gate) };
    let out = Destination::new(cx, conv, &mut workspace.sums);
    dense::forward(cx, &mut workspace.packs, filter, &Operand { gate, is_plain: false, ..x }, &out);
    out.finish();
}
