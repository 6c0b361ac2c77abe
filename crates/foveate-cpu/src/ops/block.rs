//! An inverted residual in one pass, for inference: a dense convolution, a depth-wise one and a point-wise
//! one, of which either end may be missing.
//!
//! It goes through the wide channels a panel at a time, and line by line, so their values never leave the cache.

use std::ops::Range;

use foveate_engine::program::{Epilogue, Filter, Instruction, Kernel, Tensor};
use foveate_engine::{Act, DType, Shape};

use super::context::{Context, Operand};
use super::depthwise::{Lines, Weights};
use super::epilogue::Destination;
use super::panels::{Packed, Panels, words};
use super::patch::{Patches, WindowAxis};
use super::ring::Ring;
use super::tiling::{chunks, partition, row_step};
use super::workspace::Workspace;
use crate::kernels::Finish;
use crate::kernels::product::Product;
use crate::kernels::rows::{Block, Raw, Tile, Writer};
use crate::memory::Buffer;

/// The maximum number of columns of patches that the first convolution may have, since each panel reads them again.
const MAX_COLUMNS: usize = 512;

/// The maximum number of pixels of a line that go through the last two layers at once.
const MAX_PIXELS: usize = 48;

/// With fewer lines than this to a thread, computing those at its borders again costs more than splitting channels.
const MIN_LINES: usize = 12;

/// The lines of a result that a task adds its panels to may take this many `f32`s, to stay in the second-level cache.
const TASK_RESULT: usize = 96 * 1024;

/// How many of a chain's first instructions make a block.
pub(super) fn length(chain: &[Instruction], tensors: &[Tensor]) -> usize {
    let filter = |at: usize| match chain.get(at)?.kernel {
        Kernel::Conv(filter) => Some(filter),
        _ => None,
    };
    // Between two of its convolutions there is a bias and an activation, and nothing else.
    let links = |at: usize| {
        let is_simple = |epilogue: Epilogue| {
            epilogue.bias.is_some()
                && Finish::takes(epilogue.act)
                && Epilogue { bias: None, act: Act::Identity, ..epilogue }.is_plain()
        };
        chain[at].epilogue.is_some_and(is_simple)
            && chain.get(at + 1).is_some_and(|next| next.inputs[0].is_plain())
    };
    let expands = filter(0).is_some_and(|filter| {
        let columns = tensors[filter.weight.0].shape.count() / chain[0].shape.c;
        let is_cheap = if filter.window.is_pointwise() { columns <= MAX_COLUMNS } else { columns <= 32 };
        !filter.depthwise && is_cheap && links(0)
    });
    let middle = usize::from(expands);
    if !filter(middle).is_some_and(|filter| filter.depthwise) {
        return 1;
    }
    let projects = filter(middle + 1).is_some_and(|filter| !filter.depthwise && filter.window.is_pointwise());
    middle + 1 + usize::from(projects && links(middle))
}

/// A convolution inside a block, with its bias and activation.
#[derive(Clone, Copy)]
struct Layer {
    filter: Filter,
    shape: Shape,
    bias: *const f32,
    act: Act,
}

impl Layer {
    fn new(cx: &Context, instruction: &Instruction) -> Self {
        let Kernel::Conv(filter) = instruction.kernel else { unreachable!("blocks hold convolutions") };
        let epilogue = instruction.epilogue.unwrap_or_default();
        Self {
            filter,
            shape: instruction.shape,
            bias: cx.optional(epilogue.bias).data.cast(),
            act: epilogue.act,
        }
    }

    /// What its kernel applies to the channels from this one on, if the next layer is in the block.
    fn finish(&self, cx: &Context, first_channel: usize) -> Finish {
        Finish {
            bias: self.bias.wrapping_add(first_channel),
            act: self.act,
            is_approximate: cx.is_approximate(),
        }
    }
}

struct Job<'a> {
    cx: &'a Context<'a>,
    x: &'a Operand,
    /// The operands of the first convolution, if they need not be gathered line by line.
    left: Option<Tile>,
    expand: Option<(Layer, Packed)>,
    depthwise: Layer,
    project: Option<Packed>,
    /// Of the wide channels.
    panels: Panels,
}

pub(super) fn run(cx: &Context, workspace: &mut Workspace, block: &[Instruction]) {
    let Workspace { packs, sums, partials, .. } = workspace;
    let (x, first) = (cx.operand(&block[0].inputs[0]), Layer::new(cx, &block[0]));
    let mut pack = |layer: Layer| {
        let rows = cx.program[layer.filter.weight].shape.count() / layer.shape.c;
        packs.cached(cx, layer.filter, rows, layer.shape.c)
    };
    let expand = (!first.filter.depthwise).then(|| (first, pack(first)));
    let middle = usize::from(expand.is_some());
    let depthwise = Layer::new(cx, &block[middle]);
    let project = block.get(middle + 1).map(|last| pack(Layer::new(cx, last)));
    let (last, panels) = (&block[block.len() - 1], Panels::new(cx, depthwise.shape.c));

    // Threads that split the lines each compute the lines at their border again, and those that split the
    // channels must add up their results.
    let (shape, step) = (last.shape, cx.padded(last.shape.c));
    let lines = shape.n * shape.h;
    let work = shape.rows() * depthwise.shape.c * (2 + (x.shape.c + shape.c) / 16);
    let threads = cx.tasks(cx.thread_pool.size(), work);
    let min_lines = if expand.is_none() && project.is_some() { 1 } else { MIN_LINES };
    let by_lines = (lines / min_lines).max(threads / panels.count).clamp(1, threads.min(lines));
    let channel_parts = if min_lines == 1 { 1 } else { (threads / by_lines).min(panels.count) };
    let rounds = project.map_or(1, |_| (shape.rows() * step).div_ceil(by_lines * TASK_RESULT));
    let line_parts = (by_lines * rounds).min(lines);
    let tasks = (line_parts * channel_parts).min(cx.max_tasks());
    let is_shared = project.is_some() && channel_parts > 1;
    let out = if is_shared { Destination::new(cx, last, sums) } else { Destination::by_line(cx, last, sums) };

    // Each panel reads all the operands of the first convolution, so those of a point-wise one are made once.
    let patches = Patches::forward(&x, first.filter.window, first.shape);
    let in_place = expand.and_then(|(_, packed)| patches.in_place(packed.operands));
    let to_gather = expand.filter(|_| in_place.is_none() && patches.is_pointwise()).map(|(_, packed)| packed);
    let left_step = to_gather.map_or(0, |packed| words(packed.operands, cx.padded(x.shape.c)));
    let [shared, left] = partials
        .parts([usize::from(is_shared) * channel_parts * shape.rows() * step, patches.rows() * left_step]);
    let (shared, left) = (Tile { data: shared, step }, Tile { data: left, step: left_step });
    let job =
        Job { cx, x: &x, left: in_place.or(to_gather.map(|_| left)), expand, depthwise, project, panels };

    let task = |task, scratch: &mut Buffer| {
        for part in partition(line_parts * channel_parts, task, tasks) {
            let (lines, channels) = (partition(lines, part % line_parts, line_parts), part / line_parts);
            let result = is_shared.then(|| shared.at(channels * shape.rows() + lines.start * shape.w, 0));
            // SAFETY: these lines and channels are the task's own.
            unsafe {
                job.compute(lines, partition(panels.count, channels, channel_parts), result, &out, scratch)
            };
        }
    };
    // SAFETY: each task has its own rows of the operands, then its own lines and channels, and then its own rows
    // of the sum.
    unsafe {
        if let Some(packed) = to_gather {
            cx.split(cx.tasks(patches.rows(), x.shape.count()), patches.rows(), |_, rows, _| {
                patches.gather(cx, rows.clone(), 0..x.shape.c, left.at(rows.start, 0), packed.left());
            });
        }
        cx.thread_pool.run(tasks, &task);
        if is_shared {
            out.fill([], |rows, tile, []| {
                for part in 0..channel_parts {
                    let add = if part == 0 { Raw::NONE } else { Raw::f32(tile.data) };
                    let block = Block { step: tile.step, ..Block::rows(0, rows.len(), shape.c) };
                    let from = shared.at(part * shape.rows() + rows.start, 0);
                    (cx.kernels.store)(&Writer { add, ..Raw::f32(tile.data).into() }, block, from);
                }
            });
        }
    }
    out.finish();
}

impl Job<'_> {
    /// Computes some lines from some panels of the wide channels: into `shared`, or else through `out`.
    unsafe fn compute(
        &self,
        lines: Range<usize>,
        panels: Range<usize>,
        shared: Option<Tile>,
        out: &Destination,
        scratch: &mut Buffer,
    ) {
        let Self { cx, depthwise, .. } = *self;
        let (window, shape, width) = (depthwise.filter.window, depthwise.shape, self.panels.width);
        let (down, across) = (WindowAxis::forward(window, shape.h), WindowAxis::forward(window, shape.w));
        let wide = Shape { c: width, ..self.expand.map_or(self.x.shape, |(layer, _)| layer.shape) };
        let patch_step = self.expand.map_or(0, |(_, packed)| row_step(packed.depth + 16));
        let result_step = cx.padded(out.shape.c);
        let is_own = self.project.is_some() && shared.is_none();
        let [ring, patches, line, result] = scratch.parts([
            Ring::size(cx, wide, window.size),
            wide.w * patch_step,
            shape.w * width,
            usize::from(is_own) * lines.len() * shape.w * result_step,
        ]);
        let (patches, tile) = (Tile { data: patches, step: patch_step }, Tile { data: line, step: width });
        let result = shared.unwrap_or(Tile { data: result, step: result_step });
        let chunk_width = shape.w.div_ceil(shape.w.div_ceil(MAX_PIXELS)).next_multiple_of(12);
        let mut weights = Weights::of(cx, depthwise.filter, shape.c);

        for panel in panels.clone() {
            let channels = self.panels.columns(panel..panel + 1);
            weights.select(cx, depthwise.filter, channels.clone());
            weights.finish = self.project.map(|_| depthwise.finish(cx, channels.start));
            // SAFETY: the ring and the tiles were sized for a panel of these lines.
            unsafe {
                let mut ring = Ring::new(cx, wide, window.size, ring);
                for line in lines.clone() {
                    // Each line fetches its part of the next panel's weights, which come from far away.
                    let prefetch_range = |words: usize| partition(words, line - lines.start, lines.len());
                    let under = Lines::under(&down, line % shape.h, wide.h, |y| {
                        ring.line_from(line / shape.h, y, |rows, to| {
                            self.widen(rows, panel, prefetch_range, patches, to)
                        })
                    });
                    let (first, result) = (line * shape.w, result.at((line - lines.start) * shape.w, 0));
                    for positions in chunks(0..shape.w, chunk_width) {
                        let (rows, result) =
                            (first + positions.start..first + positions.end, result.at(positions.start, 0));
                        weights.convolve(cx, &under, &across, positions.clone(), tile);
                        let Some(project) = &self.project else {
                            out.line(line).store_block(
                                Block::rows(rows.start, rows.len(), shape.c).columns(channels.clone()),
                                tile,
                            );
                            continue;
                        };
                        if project.operands != DType::F32 {
                            // Each register is read before it, or any earlier part of its row, is written.
                            let block =
                                Block { step: tile.step, ..Block::rows(0, rows.len(), channels.len()) };
                            (cx.kernels.load)(
                                &Raw::f32(tile.data).into(),
                                block,
                                &project.left().tiles(tile, channels.start),
                            );
                        }
                        for index in 0..project.panels.count {
                            let depth = words(project.operands, channels.start)
                                ..words(project.operands, channels.end);
                            let c = result.at(0, index * project.panels.width);
                            let product = project.product(cx, tile, rows.len(), depth, index, c);
                            let next = prefetch_range(product.depth * product.b.step);
                            let product =
                                product.prefetching(product.b.at(product.depth, next.start).data, next.len());
                            cx.kernels.product(&Product { accumulate: panel > panels.start, ..product });
                        }
                        if is_own && panel + 1 == panels.end {
                            out.line(line).store(rows, result);
                        }
                    }
                }
            }
        }
    }

    /// Fills a line of the ring with a panel of the wide channels.
    unsafe fn widen(
        &self,
        rows: Range<usize>,
        panel: usize,
        prefetch_range: impl Fn(usize) -> Range<usize>,
        spare: Tile,
        to: Tile,
    ) {
        let (cx, channels) = (self.cx, self.panels.columns(panel..panel + 1));
        // SAFETY: the caller sized both tiles for a line. A bias can be read in whole registers, since the
        // buffers pad each parameter.
        unsafe {
            let Some((layer, packed)) = &self.expand else {
                let block = Block::rows(rows.start, rows.len(), self.x.shape.c).columns(channels);
                return (cx.kernels.load)(&self.x.reader, block, &to.into());
            };
            let patches = Patches::forward(self.x, layer.filter.window, layer.shape);
            let left = self.left.map(|matrix| matrix.at(rows.start, 0)).unwrap_or_else(|| {
                patches.gather(cx, rows.clone(), 0..patches.columns(), spare, packed.left());
                spare
            });
            let finish = Some(layer.finish(cx, channels.start));
            let product =
                Product { finish, ..packed.product(cx, left, rows.len(), 0..packed.depth, panel, to) };
            let next = prefetch_range(packed.depth * packed.panels.width);
            cx.kernels
                .product(&product.prefetching(packed.panel(panel + 1).at(0, next.start).data, next.len()));
        }
    }
}
