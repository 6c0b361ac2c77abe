//! Attention on one sample, at no pass of its own: a channel's maximum is taken by the epilogue that makes the
//! values, and a channel gate is applied by those who read them.

use crate::device::Device;
use crate::graph::Axes;
use crate::program::{Instruction, Kernel, Location, ProgramData, Prologue, Tensor, TensorId};
use crate::shape::DType;

pub(super) fn fold(program: &mut ProgramData, device: &dyn Device) {
    for at in (0..program.forward.len()).rev() {
        let Instruction { kernel, inputs, shape, .. } = &program.forward[at];
        match kernel {
            _ if shape.n > 1 || !inputs.iter().all(Prologue::is_plain) => None,
            Kernel::Max { axes: Axes::Space, index: None } => fuse_maximum_into_producer(program, at),
            Kernel::Mul(Some(Axes::Space)) => fuse_gate_into_consumers(program, at, device),
            _ => None,
        };
    }
}

fn fuse_maximum_into_producer(program: &mut ProgramData, at: usize) -> Option<()> {
    let (before, [maximum, ..]) = program.forward.split_at_mut(at) else { return None };
    let mut sinks = before.iter_mut().rev().filter_map(|producer| producer.epilogue.as_mut());
    let epilogue = sinks.find(|epilogue| epilogue.tensor == Some(maximum.inputs[0].tensor))?;
    let maxima = *epilogue.maxima.get_or_insert_with(|| {
        program.tensors.push(Tensor {
            shape: maximum.shape,
            dtype: DType::F32,
            location: Location::Arena(0),
        });
        TensorId(program.tensors.len() - 1)
    });
    (maximum.kernel, maximum.inputs[0]) = (Kernel::Map, maxima.into());
    Some(())
}

fn fuse_gate_into_consumers(program: &mut ProgramData, at: usize, device: &dyn Device) -> Option<()> {
    let product = &program.forward[at];
    let (x, gate) = (product.inputs[0].tensor, product.inputs[1].tensor);
    let result = product.epilogue.filter(|epilogue| epilogue.is_plain())?.tensor?;
    if ![gate, result].iter().all(|&tensor| matches!(program[tensor].location, Location::Arena(_))) {
        return None;
    }
    let rewrite = |(position, reader): (usize, &Instruction)| {
        let mut reader = reader.clone();
        for input in reader.inputs.iter_mut().filter(|input| **input == result.into()) {
            *input = Prologue { scale: Some(gate), ..x.into() };
        }
        for epilogue in reader
            .epilogue
            .iter_mut()
            .filter(|epilogue| epilogue.add == Some(result) && epilogue.add_scale.is_none())
        {
            (epilogue.add, epilogue.add_scale) = (Some(x), Some(gate));
        }
        (!reader.reads().contains(&result) && device.fuses(&reader, &program.tensors))
            .then_some((position, reader))
    };
    let readers = program.forward.iter().enumerate().filter(|(_, reader)| reader.reads().contains(&result));
    for (position, reader) in readers.map(rewrite).collect::<Option<Vec<_>>>()? {
        program.forward[position] = reader;
    }
    program.tensors[gate.0].dtype = DType::F32;
    program.forward.remove(at);
    Some(())
}
