//! The call that pools from regions, or spreads the gradient of that.

use foveate_engine::program::{Instruction, Kernel, TensorId};
use foveate_engine::{MAX_LOG_GROWTH, Pooling, Region, RegionGrid};

use super::call::{Call, Family, by_columns, vector_width};
use super::spans::TensorSpans;

const THREADS: usize = 128;

pub fn call(
    tensor_spans: &TensorSpans,
    instruction: &Instruction,
    grid: RegionGrid,
    index: Option<TensorId>,
) -> Call {
    let shape_of = |input: usize| {
        instruction.inputs.get(input).map(|prologue| tensor_spans.tensors[prologue.tensor.0].shape)
    };
    let backward = matches!(instruction.kernel, Kernel::PoolRegionsGrad { .. });
    let mut shapes = [shape_of(0).unwrap_or(instruction.shape), instruction.shape];
    shapes.rotate_left(backward.into());
    let [map, bins] = shapes;
    let width = vector_width(tensor_spans.max_vector_width(), &[map.c]);

    let mut call = Call::new(Family::Regions);
    call.define("BACKWARD", backward);
    call.define("MAXIMUM", grid.pooling == Pooling::Max);
    call.define("HAS_INDEX", index.is_some());
    call.define("MAX_LOG_GROWTH", format_args!("{MAX_LOG_GROWTH:?}f"));
    call.constants(&[("V", width), ("THREADS", THREADS), ("REGION_CHANNELS", Region::CHANNELS)]);
    call.define("MOVE_CHANNELS", shape_of(2).map_or(0, |moves| moves.c));
    for (number, name) in ["A", "Regions", "Moves"].into_iter().enumerate() {
        call.prologue(name, tensor_spans, instruction.inputs.get(number).copied());
    }
    call.epilogue(tensor_spans, instruction.epilogue.unwrap_or_default());
    if backward {
        call.input(tensor_spans.span(index))
    } else {
        call.output(tensor_spans.span(index))
    }
    call.integers(&[bins.n, map.n, map.h, map.w, map.c, grid.side, grid.stride]);
    let (grid, block) = by_columns(map.c / width, instruction.shape.count() / map.c, THREADS, 32);
    call.on_grid(grid, block)
}
