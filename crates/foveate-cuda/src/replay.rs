//! Putting planned work on a stream, at once or as a CUDA graph.

use foveate_engine::Result;

use crate::cudnn::Cudnn;
use crate::driver::{Graph, Node, Schedule, Stream};
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::plan::call::Call;
use crate::plan::{Launch, Plan, Work};

/// A stream, with all that its work touches.
pub struct Queue {
    pub gpu: &'static Gpu,
    /// Started by the first program that needs it, since that takes a while.
    cudnn: Option<Cudnn>,
    pub memory: Memory,
    pub stream: Stream,
}

impl Queue {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, cudnn: None, memory: Memory::new(&gpu.card.name), stream: Stream::new()? })
    }

    /// Does all that a capture forbids: allocating, compiling and choosing engines. It spoils the arena.
    pub fn prepare(&mut self, plan: &Plan) -> Result<()> {
        let Self { gpu, memory, stream, .. } = self;
        plan.sizes.iter().try_for_each(|(&space, &bytes)| memory.reserve(space, bytes, stream))?;
        gpu.compile(plan.calls().map(|call| &call.variant));
        for work in plan.work_items() {
            if let &Work::Cudnn(problem, spans) = work {
                let cudnn = match &mut self.cudnn {
                    Some(cudnn) => cudnn,
                    empty => empty.insert(Cudnn::new(stream)?),
                };
                cudnn.prepare(problem, spans, memory, stream)?;
            }
        }
        Ok(())
    }

    /// A graph of prepared launches, in which each waits only for those that it must.
    pub fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        self.stream.capture(|| {
            let mut ends: Vec<Vec<Node>> = Vec::with_capacity(launches.len());
            let mut is_last = vec![true; launches.len()];
            for launch in launches {
                let after = &launch.after;
                let before: Vec<_> = after.iter().flat_map(|&earlier| ends[earlier].clone()).collect();
                self.stream.follow(&before)?;
                after.iter().for_each(|&earlier| is_last[earlier] = false);
                let follows_ours =
                    after.iter().all(|&earlier| matches!(launches[earlier].work, Work::Kernel(_)));
                let urgent = !launch.background;
                let early = self.gpu.starts_early && urgent && follows_ours && !after.is_empty();
                self.enqueue(&launch.work, early, urgent)?;
                ends.push(self.stream.last_nodes()?);
            }
            // A capture may end only when its stream follows every node.
            let last = ends.into_iter().zip(is_last).filter(|(_, is_last)| *is_last);
            self.stream.follow(&last.flat_map(|(nodes, _)| nodes).collect::<Vec<_>>())
        })
    }

    pub fn enqueue(&self, work: &Work, early: bool, urgent: bool) -> Result<()> {
        match work {
            Work::Kernel(call) => self.launch(call, early, urgent),
            Work::Cudnn(problem, spans) => {
                self.cudnn.as_ref().expect("preparing starts cuDNN").run(problem, *spans, &self.memory)
            }
            // SAFETY: `address` checks the span, which planning made of whole words.
            &Work::Zero(span) => unsafe { self.stream.zero(self.memory.address(span), span.bytes) },
            &Work::Copy { from, to } => self.memory.copy(from, to, &self.stream),
        }
    }

    pub fn launch(&self, call: &Call, early: bool, urgent: bool) -> Result<()> {
        let function = self.gpu.function(&call.variant)?;
        // One wave of blocks with equal work: each then sets up, and adds to the sums, only once.
        let resident = function.occupancy(call.block[0] * call.block[1])? * self.gpu.card.multiprocessors;
        let [across, down] = call.grid;
        let rounds = down.div_ceil((resident / across).max(1));
        let schedule = Schedule { grid: [across, down.div_ceil(rounds)], block: call.block, early, urgent };
        let mut arguments = call.arguments(|span| self.memory.address(span));
        // SAFETY: the kernel asserts the size of its arguments, and `address` checks each tensor.
        unsafe { self.stream.launch(function, schedule, &mut arguments) }
    }
}
