//! Fusion: each `Map` moves into the epilogue of its producer, or else into the prologues of its consumers.

use crate::device::Device;
use crate::graph::Act;
use crate::program::{Epilogue, Instruction, Kernel, Location, ProgramData, Prologue, Tensor, TensorId};

pub(super) fn fuse(program: &mut ProgramData, device: &dyn Device) {
    let boundary = program.forward.len();
    let code = program.forward.drain(..).chain(program.backward.drain(..)).map(Some).collect();
    let mut fuser = Fuser { code, boundary, tensors: &program.tensors, device };
    fuser.merge_into_producers();
    fuser.merge_into_consumers();
    let mut code = fuser.code;
    program.backward = code.split_off(boundary).into_iter().flatten().collect();
    program.forward = code.into_iter().flatten().collect();
}

/// Offers the device each chain of the forward half.
pub(super) fn join(program: &mut ProgramData, device: &dyn Device) {
    let mut reads = vec![0; program.tensors.len()];
    for tensor in program.forward.iter().chain(&program.backward).flat_map(Instruction::reads) {
        reads[tensor.0] += 1;
    }
    let feeds = |first: &Instruction, next: &Instruction| {
        let result = next.inputs.first().map(|prologue| prologue.tensor);
        first.epilogue.is_some_and(|epilogue| epilogue.tensor == result)
            && result.is_some_and(|tensor| reads[tensor.0] == 1)
    };
    let mut start = 0;
    for mut chain in program.forward.chunk_by(feeds) {
        while !chain.is_empty() {
            let count = device.joins(chain, &program.tensors).clamp(1, chain.len());
            program.joined.extend((count > 1).then_some(start..start + count));
            (start, chain) = (start + count, &chain[count..]);
        }
    }
}

struct Fuser<'a> {
    /// Both halves; a merged instruction leaves a gap.
    code: Vec<Option<Instruction>>,
    /// Where the backward half starts.
    boundary: usize,
    tensors: &'a [Tensor],
    device: &'a dyn Device,
}

impl Fuser<'_> {
    fn map_at(&self, at: usize) -> Option<(Prologue, Epilogue)> {
        let map = self.code[at].as_ref().filter(|instruction| instruction.kernel == Kernel::Map)?;
        Some((map.inputs[0], map.epilogue?))
    }

    /// For each tensor, the instructions that read it, once per read.
    fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.tensors.len()];
        for (at, instruction) in self.code.iter().enumerate() {
            instruction.iter().flat_map(Instruction::reads).for_each(|tensor| readers[tensor.0].push(at));
        }
        readers
    }

    fn is_temporary(&self, tensor: TensorId) -> bool {
        matches!(self.tensors[tensor.0].location, Location::Arena(_))
    }

    fn merge_into_producers(&mut self) {
        let reads: Vec<_> = self.readers().iter().map(Vec::len).collect();
        let mut writers = vec![None; self.tensors.len()];
        for at in 0..self.code.len() {
            let mut position = at;
            if let Some((from, to, merged)) = self.merged_with_producer(at, &reads, &writers) {
                (self.code[from], self.code[at]) = (None, None);
                self.code[to] = Some(merged);
                position = to;
            }
            for tensor in self.code[position].iter().flat_map(Instruction::writes) {
                writers[tensor.0] = Some(position);
            }
        }
    }

    /// If the `Map` at `at` can join its producer: the producer's position, the merged one's, and the merged one.
    fn merged_with_producer(
        &self,
        at: usize,
        reads: &[usize],
        writers: &[Option<usize>],
    ) -> Option<(usize, usize, Instruction)> {
        let (prologue, epilogue) = self.map_at(at)?;
        let from =
            writers[prologue.tensor.0].filter(|&from| (from < self.boundary) == (at < self.boundary))?;
        let producer = self.code[from].as_ref()?;
        let first = producer.epilogue.filter(|first| first.tensor == Some(prologue.tensor))?;
        let only_sums =
            prologue.is_plain() && epilogue == Epilogue { sums: epilogue.sums, ..Epilogue::default() };
        let joined = if only_sums && first.sums.is_none() {
            Epilogue { sums: epilogue.sums, ..first }
        } else if reads[prologue.tensor.0] == 1 && self.is_temporary(prologue.tensor) {
            chain(first, prologue, epilogue)?
        } else {
            return None;
        };
        let merged = Instruction { epilogue: Some(joined), ..producer.clone() };
        if !self.device.fuses(&merged, self.tensors) {
            return None;
        }
        if epilogue.reads().all(|tensor| writers[tensor.0].is_none_or(|writer| writer < from)) {
            return Some((from, from, merged));
        }
        // The epilogue needs something computed in between, so the producer has to wait, if it can.
        let written = producer.writes();
        let mut needed =
            self.code[from + 1..at].iter().flatten().flat_map(Instruction::reads).chain(epilogue.reads());
        (!needed.any(|tensor| written.contains(&tensor))).then_some((from, at, merged))
    }

    fn merge_into_consumers(&mut self) {
        let readers = self.readers();
        for at in 0..self.code.len() {
            let Some((prologue, epilogue)) = self.map_at(at) else { continue };
            let Some(result) =
                epilogue.tensor.filter(|&result| epilogue.is_plain() && self.is_temporary(result))
            else {
                continue;
            };
            let rewritten: Option<Vec<_>> =
                readers[result.0].iter().map(|&reader| self.substituted(reader, result, prologue)).collect();
            if let Some(rewritten) = rewritten {
                self.code[at] = None;
                for (&reader, instruction) in readers[result.0].iter().zip(rewritten) {
                    self.code[reader] = Some(instruction);
                }
            }
        }
    }

    /// The instruction at `at`, reading `prologue` in place of `tensor`.
    fn substituted(&self, at: usize, tensor: TensorId, prologue: Prologue) -> Option<Instruction> {
        let mut instruction = self.code[at].clone()?;
        for input in instruction.inputs.iter_mut().filter(|input| input.tensor == tensor) {
            if input.is_plain() {
                *input = prologue;
            } else if prologue.is_plain() && input.blend.is_none() {
                input.tensor = prologue.tensor;
            }
        }
        let is_free = !instruction.reads().contains(&tensor);
        (is_free && self.device.fuses(&instruction, self.tensors)).then_some(instruction)
    }
}

/// Which of an epilogue's stages do something, in their order.
fn stages(epilogue: &Epilogue) -> [bool; 7] {
    let (act, then) = (epilogue.act != Act::Identity, epilogue.then != Act::Identity);
    [
        epilogue.scale.is_some(),
        epilogue.bias.is_some(),
        act,
        epilogue.add.is_some(),
        then,
        epilogue.mask.is_some(),
        epilogue.sums.is_some(),
    ]
}

/// One epilogue that does the work of `first`, `prologue` and `second`, if their stages come in an epilogue's order.
fn chain(mut first: Epilogue, prologue: Prologue, second: Epilogue) -> Option<Epilogue> {
    if prologue != (Prologue { act: prologue.act, ..prologue.tensor.into() }) {
        return None;
    }
    if prologue.act != Act::Identity {
        match stages(&first) {
            [_, _, false, false, false, false, false] => first.act = prologue.act,
            [_, _, _, _, false, false, false] => first.then = prologue.act,
            _ => return None,
        }
    }
    let done = stages(&first).iter().rposition(|&used| used).map_or(0, |last| last + 1);
    if stages(&second)[..done].contains(&true) {
        return None;
    }
    let either = |a: Act, b: Act| if a == Act::Identity { b } else { a };
    Some(Epilogue {
        scale: first.scale.or(second.scale),
        bias: first.bias.or(second.bias),
        act: either(first.act, second.act),
        add: first.add.or(second.add),
        then: either(first.then, second.then),
        mask: first.mask.or(second.mask),
        sums: first.sums.or(second.sums),
        ..second
    })
}
