//! An instruction's epilogue, shared out among its tasks.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::null_mut;

use foveate_engine::Shape;
use foveate_engine::program::{Epilogue, Instruction, TensorId};

use super::context::Context;
use super::tiling::{TILE, chunks, partition};
use crate::kernels::rows::{Block, Raw, Tile, Writer};
use crate::memory::Buffer;

/// Where an instruction's values go.
pub(super) struct Destination<'a> {
    cx: &'a Context<'a>,
    pub shape: Shape,
    writer: Writer,
    epilogue: Epilogue,
    /// The tensors that get the [`REDUCTION_IDENTITIES`].
    reductions: [Option<TensorId>; 3],
    /// A row of [`REDUCTION_IDENTITIES`] for each task, or for each line, so that they can be added in a fixed order.
    partials: Tile,
    is_by_line: bool,
    /// How many rows have been cleared.
    opened: Cell<usize>,
}

/// Where the sums, the sums of products and the maxima start.
const REDUCTION_IDENTITIES: [f32; 3] = [0.0, 0.0, f32::NEG_INFINITY];

/// One task's handle for writing to a [`Destination`].
pub(super) struct TaskWriter<'a> {
    cx: &'a Context<'a>,
    pub channels: usize,
    pub writer: Writer,
}

impl<'a> Destination<'a> {
    pub fn new(cx: &'a Context<'a>, instruction: &Instruction, memory: &mut Buffer) -> Self {
        Self::with_rows(cx, instruction, memory, cx.max_tasks())
    }

    /// One whose tasks store through [`Self::line`], so that its sums do not depend on how the lines are shared.
    pub fn by_line(cx: &'a Context<'a>, instruction: &Instruction, memory: &mut Buffer) -> Self {
        let lines = instruction.shape.n * instruction.shape.h;
        let destination = Self { is_by_line: true, ..Self::with_rows(cx, instruction, memory, lines) };
        // SAFETY: there is a row for each line, and no task runs yet.
        (0..lines).for_each(|line| unsafe { destination.clear(line) });
        destination.opened.set(lines);
        destination
    }

    fn with_rows(cx: &'a Context<'a>, instruction: &Instruction, memory: &mut Buffer, rows: usize) -> Self {
        let (epilogue, shape) = (instruction.epilogue.unwrap_or_default(), instruction.shape);
        let writer = Writer {
            scale: epilogue.scale.unwrap_or(1.0),
            bias: cx.optional(epilogue.bias).data.cast(),
            act: epilogue.act,
            is_approximate: cx.is_approximate(),
            add: cx.optional(epilogue.add),
            add_scale: cx.optional(epilogue.add_scale).data.cast(),
            then: epilogue.then,
            mask: epilogue.mask.map_or(Raw::NONE.into(), |mask| cx.operand(&mask).reader),
            sums: [null_mut(); 2],
            maxima: null_mut(),
            with: cx.optional(epilogue.sums.and_then(|sums| sums.with)),
            values: cx.optional(epilogue.tensor),
        };
        let reductions = [
            epilogue.sums.map(|sums| sums.total),
            epilogue.sums.and_then(|sums| sums.product),
            epilogue.maxima,
        ];
        let step = shape.c.next_multiple_of(32) * reductions.iter().flatten().count();
        let partials = Tile { data: memory.parts([step * rows])[0], step };
        Self { cx, shape, writer, epilogue, reductions, partials, is_by_line: false, opened: Cell::new(0) }
    }

    /// Where each reduction lies in a row of the partials, or null.
    fn partials(&self, row: usize) -> [*mut f32; 3] {
        let mut pointers =
            (0..).map(|count| self.partials.at(row, count * self.shape.c.next_multiple_of(32)).data);
        self.reductions.map(|reduction| reduction.and_then(|_| pointers.next()).unwrap_or(null_mut()))
    }

    /// # Safety
    /// The row must exist, and nothing else may be using it.
    unsafe fn clear(&self, row: usize) {
        for (data, start) in
            self.partials(row).into_iter().zip(REDUCTION_IDENTITIES).filter(|(data, _)| !data.is_null())
        {
            // SAFETY: passed on to the caller.
            unsafe { std::slice::from_raw_parts_mut(data, self.shape.c.next_multiple_of(32)).fill(start) };
        }
    }

    /// The writer for a line, counted over all samples, if it was made [by line](Self::by_line).
    pub fn line(&self, line: usize) -> TaskWriter<'a> {
        let [totals, products, maxima] = self.partials(line);
        let writer = Writer { sums: [totals, products], maxima, ..self.writer };
        TaskWriter { cx: self.cx, channels: self.shape.c, writer }
    }

    /// Whether it only stores.
    pub fn is_plain(&self) -> bool {
        self.epilogue.is_plain()
    }

    /// Runs `job` for each of at most [`Context::max_tasks`] tasks.
    ///
    /// # Safety
    /// The tasks must be safe to run at the same time.
    pub unsafe fn run(&self, tasks: usize, job: impl Fn(usize, &TaskWriter, &mut Buffer)) {
        assert!(tasks <= self.cx.max_tasks() && !self.is_by_line);
        let (cx, opened) = (self.cx, self.opened.replace(tasks.max(self.opened.get())));
        let task = |task, scratch: &mut Buffer| {
            if task >= opened {
                // SAFETY: this row is this task's own.
                unsafe { self.clear(task) };
            }
            job(task, &self.line(task), scratch);
        };
        // SAFETY: passed on to the caller.
        unsafe { cx.thread_pool.run(tasks, &task) }
    }

    /// Has `fill` compute all rows, a few at a time. It gets their numbers, the tile for them, and a spare tile
    /// for each of `widths`.
    ///
    /// # Safety
    /// `fill` must be safe to run for different rows at the same time.
    pub unsafe fn fill<const N: usize>(
        &self,
        widths: [usize; N],
        fill: impl Fn(Range<usize>, Tile, [Tile; N]),
    ) {
        let (cx, shape) = (self.cx, self.shape);
        // One register more, for loads that start between registers.
        let steps = widths.map(|width| cx.padded(width) + cx.kernels.lanes);
        let step = cx.padded(shape.c) + cx.kernels.lanes;
        let total = step + steps.iter().sum::<usize>();
        let height = (TILE / total).max(1).next_multiple_of(6);
        let tasks = cx.tasks(shape.rows(), shape.rows() * total);
        let job = |task, task_writer: &TaskWriter, scratch: &mut Buffer| {
            let tile = Tile { data: scratch.parts([height * total])[0], step };
            let mut next = tile.at(height, 0).data;
            let spares = steps.map(|step| {
                let spare = Tile { data: next, step };
                next = spare.at(height, 0).data;
                spare
            });
            for rows in chunks(partition(shape.rows(), task, tasks), height) {
                fill(rows.clone(), tile, spares);
                // SAFETY: the rows are this task's own, and the tile holds them.
                unsafe { task_writer.store(rows, tile) };
            }
        };
        // SAFETY: tasks store different rows; the rest is passed on to the caller.
        unsafe { self.run(tasks, job) }
    }

    /// Gathers the rows' reductions.
    pub fn finish(self) {
        for (kind, tensor) in self.reductions.into_iter().enumerate() {
            let Some(tensor) = tensor else { continue };
            // SAFETY: the tensor has a value per channel, and the tasks are over.
            unsafe {
                let all = std::slice::from_raw_parts_mut(self.cx.floats(tensor), self.shape.c);
                all.fill(REDUCTION_IDENTITIES[kind]);
                for row in 0..self.opened.get() {
                    let pairs = all
                        .iter_mut()
                        .zip(std::slice::from_raw_parts(self.partials(row)[kind], self.shape.c));
                    if Some(tensor) == self.epilogue.maxima {
                        pairs.for_each(|(all, &part)| *all = if part > *all { part } else { *all });
                    } else {
                        pairs.for_each(|(all, part)| *all += part);
                    }
                }
            }
        }
    }
}

impl TaskWriter<'_> {
    /// Stores whole rows.
    ///
    /// # Safety
    /// As for [`Self::store_block`].
    pub unsafe fn store(&self, rows: Range<usize>, from: Tile) {
        // SAFETY: passed on to the caller.
        unsafe { self.store_block(Block::rows(rows.start, rows.len(), self.channels), from) }
    }

    /// # Safety
    /// The block must be this task's own part of the result, start on a whole register, and be in the tile.
    pub unsafe fn store_block(&self, block: Block, from: Tile) {
        // SAFETY: passed on to the caller.
        unsafe { (self.cx.kernels.store)(&self.writer, block, from) }
    }
}
