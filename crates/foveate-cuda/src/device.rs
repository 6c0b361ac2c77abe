//! The engine's [`Device`] on a GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::slice;
use std::sync::{Arc, LazyLock};

use foveate_engine::program::{Instruction, Program, Tensor};
use foveate_engine::self_check::{self, Finding};
use foveate_engine::{
    DType, Data, Device, DeviceInfo, Error, Input, Output, ParameterBuffer, PlanId, Precision, Result,
    Segment, Step,
};

use crate::cudnn_check::check_cudnn;
use crate::driver::{Graph, Stream};
use crate::gpu::Gpu;
use crate::nccl::Nccl;
use crate::plan::{self, Plan, Space, Span, Target, simple, update};
use crate::replay::Queue;

/// An NVIDIA GPU. Several may be open at once, on any threads; each has its own buffers and stream.
pub struct Cuda {
    programs: HashMap<PlanId, Loaded>,
    /// The length of each buffer.
    lengths: [usize; 5],
    /// The format in which [`Space::Rounded`] matches the weights, if it does.
    rounded: Option<DType>,
    /// What [`Space::Pieces`] was made from, and how many it holds.
    segments: Option<(Vec<Segment>, usize)>,
    /// Carries inputs while the main stream is busy.
    uploads: Stream,
    /// Whether the main stream may still be reading the host's gradients.
    is_busy: bool,
    queue: Queue,
}

struct Loaded {
    program: Arc<Program>,
    plan: Plan,
    /// A graph per half that has work, and the generation of memory that they were captured on.
    graphs: Vec<Graph>,
    generation: Option<u64>,
}

// SAFETY: its handles may be used by any thread, one at a time, and each method first enters the context.
unsafe impl Send for Cuda {}

impl Cuda {
    /// Opens the GPU, or says what is missing and how to get it.
    pub fn open() -> Result<Self> {
        let gpu = Gpu::get()?;
        gpu.enter()?;
        let (programs, uploads, queue) = (HashMap::new(), Stream::new()?, Queue::new(gpu)?);
        Ok(Self { programs, lengths: [0; 5], rounded: None, segments: None, uploads, is_busy: false, queue })
    }

    /// Opens the GPU if it passes a quick self-check, which is run once in a process.
    pub fn open_checked() -> Result<Self> {
        static CHECK_RESULT: LazyLock<Result<()>> = LazyLock::new(|| {
            check_cudnn(Gpu::get()?)?;
            self_check::quick_cases().iter().try_for_each(|case| {
                let mut gpu = Cuda::open()?;
                let precision = gpu.info().precisions[0];
                match self_check::check(case, &mut gpu, precision)? {
                    finding if finding.passed() => Ok(()),
                    Finding { tensor_name, error, .. } => Err(Error::Device(format!(
                        "the GPU failed its self-check: in {precision}, {tensor_name} is off by {error:.1e}"
                    ))),
                }
            })
        });
        CHECK_RESULT.clone().and_then(|()| Self::open())
    }

    /// Replaces these gradients of the last backward half with their sums over the ranks, and waits for that.
    pub fn sum_gradients(&mut self, nccl: &mut Nccl, spans: Range<usize>) -> Result<()> {
        if spans.end > self.lengths[ParameterBuffer::Gradients as usize] {
            return Err(Error::Device("the gradients to sum lie outside their bank".into()));
        }
        self.queue.gpu.enter()?;
        let span = Span {
            space: Space::ParameterBuffer(ParameterBuffer::Gradients),
            start: spans.start * 4,
            bytes: spans.len() * 4,
        };
        // SAFETY: `address` checks the span, and the buffer is not freed before the wait.
        let sent = unsafe { nccl.sum(self.queue.memory.address(span), spans.len(), &self.queue.stream) };
        self.wait().and(sent)
    }

    /// Prints what each launch of a loaded program takes when it is repeated on its own.
    fn profile(&mut self, id: PlanId) -> Result<()> {
        const REPEATS: usize = 8;
        // The repeats move the batch norms' running statistics.
        let weights = self.read(ParameterBuffer::Weights)?;
        let queue = &self.queue;
        for launch in self.loaded(id)?.plan.halves.iter().flatten() {
            let repeat = || (0..REPEATS).try_for_each(|_| queue.enqueue(&launch.work, false, false));
            let graph = queue.stream.capture(repeat)?;
            // SAFETY: nothing was freed since the capture.
            let replay = || unsafe { queue.stream.replay(&graph) };
            replay()?;
            eprintln!("{:9.1} us  {}", queue.stream.time(replay)? * 1e3 / REPEATS as f32, launch.label);
        }
        self.write(ParameterBuffer::Weights, weights)
    }

    /// Brings the rounded weights and a program's graphs up to date.
    fn ready(&mut self, id: PlanId) -> Result<()> {
        self.queue.gpu.enter()?;
        let dtype = self.loaded(id)?.program.precision.dtype();
        let count = self.lengths[ParameterBuffer::Weights as usize];
        if dtype != DType::F32 && self.rounded != Some(dtype) && count > 0 {
            let from =
                Span { space: Space::ParameterBuffer(ParameterBuffer::Weights), start: 0, bytes: count * 4 };
            let to = Span { space: Space::Rounded, start: 0, bytes: count * dtype.size() };
            self.queue.memory.reserve(to.space, to.bytes, &self.queue.stream)?;
            self.queue.launch(&simple::convert((from, DType::F32), (to, dtype)), false, false)?;
            self.rounded = Some(dtype);
        }
        let (queue, loaded) = (&mut self.queue, self.programs.get_mut(&id).expect("it was found above"));
        if loaded.generation != Some(queue.memory.generation) {
            queue.prepare(&loaded.plan)?;
            let halves = loaded.plan.halves.iter().filter(|half| !half.is_empty());
            loaded.graphs = halves.map(|half| queue.capture(half)).collect::<Result<_>>()?;
            loaded.generation = Some(queue.memory.generation);
        }
        Ok(())
    }

    fn loaded(&self, id: PlanId) -> Result<&Loaded> {
        self.programs.get(&id).ok_or_else(|| Error::Device(format!("{id:?} is not loaded")))
    }

    /// A program whose memory is still where its graphs have it.
    fn current(&self, id: PlanId) -> Result<&Loaded> {
        let loaded =
            Some(self.loaded(id)?).filter(|loaded| loaded.generation == Some(self.queue.memory.generation));
        loaded.ok_or_else(|| Error::Device(format!("{id:?} was not the last to run")))
    }

    fn replay(&self, id: PlanId, half: usize) -> Result<()> {
        let Some(graph) = self.current(id)?.graphs.get(half) else { return Ok(()) };
        // SAFETY: no memory was freed since the capture.
        unsafe { self.queue.stream.replay(graph) }
    }

    fn wait(&mut self) -> Result<()> {
        self.queue.gpu.enter()?;
        self.is_busy = false;
        self.queue.stream.wait()
    }

    fn upload(&self, input: &Input, [host, staging, arena]: [Span; 3]) -> Result<()> {
        /// Sent while the next is copied into pinned memory.
        const CHUNK: usize = 1 << 20;
        let Queue { memory, stream, .. } = &self.queue;
        let bytes = match input.data {
            Data::U8(bytes) => bytes,
            Data::F32(values) => bytemuck::cast_slice(values),
        };
        if bytes.len() != host.bytes {
            return Err(Error::Shape(format!("an input of {} does not fit the program", input.shape)));
        }
        let (target, carrier) = if self.is_busy { (staging, &self.uploads) } else { (arena, stream) };
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            let part = |span: Span| Span { start: span.start + index * CHUNK, bytes: chunk.len(), ..span };
            // SAFETY: `address` checks the span, and the last forward half waited for the copies from it.
            unsafe { (memory.address(part(host)) as *mut u8).copy_from(chunk.as_ptr(), chunk.len()) };
            memory.copy(part(host), part(target), carrier)?;
        }
        if self.is_busy {
            carrier.wait()?;
            memory.copy(staging, arena, stream)?;
        }
        Ok(())
    }
}

impl Device for Cuda {
    fn info(&self) -> DeviceInfo {
        let card = &self.queue.gpu.card;
        // `f16` can overflow, so a GPU without `bf16` trains in `f32` unless it has tensor cores for it.
        let precisions = match card.capability {
            80.. => vec![Precision::Bf16, Precision::F16, Precision::F32],
            75.. => vec![Precision::F16, Precision::F32],
            _ => vec![Precision::F32, Precision::F16],
        };
        DeviceInfo {
            kind: "cuda",
            name: card.name.clone(),
            threads: 1,
            precisions,
            memory: Some(self.queue.gpu.free_memory),
        }
    }

    fn fuses(&self, instruction: &Instruction, tensors: &[Tensor]) -> bool {
        plan::fuses(instruction, tensors)
    }

    fn reuse_delay(&self) -> usize {
        // About two layers, which lets a weight gradient run beside the layers before it.
        8
    }

    fn write(&mut self, buffer: ParameterBuffer, values: Vec<f32>) -> Result<()> {
        self.wait()?;
        self.queue.memory.upload(
            Space::ParameterBuffer(buffer),
            bytemuck::cast_slice(&values),
            &self.queue.stream,
        )?;
        self.lengths[buffer as usize] = values.len();
        self.rounded = self.rounded.filter(|_| buffer != ParameterBuffer::Weights);
        Ok(())
    }

    fn read(&mut self, buffer: ParameterBuffer) -> Result<Vec<f32>> {
        self.wait()?;
        self.queue.memory.download(
            Space::ParameterBuffer(buffer),
            self.lengths[buffer as usize],
            &self.queue.stream,
        )
    }

    fn load(&mut self, id: PlanId, program: Arc<Program>) -> Result<()> {
        let plan = Plan::new(&program, Target { multiprocessors: self.queue.gpu.card.multiprocessors })?;
        self.programs.insert(id, Loaded { program, plan, graphs: Vec::new(), generation: None });
        self.ready(id).inspect_err(|_| self.unload(id))?;
        if std::env::var_os("FOVEATE_PROFILE").is_some() { self.profile(id) } else { Ok(()) }
    }

    fn unload(&mut self, id: PlanId) {
        // An error here is the context's, and the next call reports it too.
        self.wait().ok();
        self.programs.remove(&id);
    }

    fn forward(&mut self, id: PlanId, inputs: &[Input]) -> Result<()> {
        self.ready(id)?;
        let spans = &self.loaded(id)?.plan.inputs;
        let sent = inputs.iter().zip(spans).try_for_each(|(input, &spans)| self.upload(input, spans));
        let replayed = sent.and_then(|()| self.replay(id, 0));
        self.wait().and(replayed)
    }

    fn outputs(&mut self, id: PlanId) -> Result<Vec<Output<'_>>> {
        if self.is_busy {
            self.wait()?;
        }
        let Loaded { program, plan, .. } = self.current(id)?;
        // SAFETY: `address` checks the spans, which are aligned and apart. The stream is idle, and nothing
        // can be put on it while `self` is borrowed.
        let floats = |&span: &Span| unsafe {
            slice::from_raw_parts_mut(self.queue.memory.address(span) as *mut f32, span.bytes / 4)
        };
        let output = |(number, &tensor)| Output {
            shape: program[tensor].shape,
            values: floats(&plan.outputs[number]),
            gradient: plan.output_gradients.get(number).map(floats).unwrap_or_default(),
        };
        Ok(program.outputs.iter().enumerate().map(output).collect())
    }

    fn backward(&mut self, id: PlanId) -> Result<()> {
        self.queue.gpu.enter()?;
        self.is_busy = true;
        self.replay(id, 1)
    }

    fn update(&mut self, step: &Step, segments: &[Segment], gradient_scale: f32) -> Result<()> {
        self.queue.gpu.enter()?;
        let Queue { memory, stream, .. } = &mut self.queue;
        let pieces = match &self.segments {
            Some((known, pieces)) if known == segments => *pieces,
            _ => {
                let end = segments.iter().map(|segment| segment.offset + segment.count).max().unwrap_or(0);
                if self.lengths.iter().any(|&length| length < end) {
                    return Err(Error::Device("an update needs every bank".into()));
                }
                let pieces = update::pieces(segments);
                self.segments = None;
                memory.reserve(Space::Norm, update::NORM_BYTES, stream)?;
                memory.upload(Space::Pieces, bytemuck::cast_slice(&pieces), stream)?;
                self.segments.insert((segments.to_vec(), pieces.len())).1
            }
        };
        let calls = update::calls(step, pieces, gradient_scale, self.rounded);
        calls.iter().try_for_each(|call| self.queue.launch(call, false, false))
    }

    fn gradient_norm(&mut self) -> Result<f32> {
        self.wait()?;
        let count = usize::from(self.segments.is_some());
        Ok(self.queue.memory.download(Space::Norm, count, &self.queue.stream)?.pop().unwrap_or(0.0))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // The fields may free their memory only when the GPU is done with it.
        self.wait().ok();
    }
}
