//! A naive device: the definition that the fast ones are tested against.

mod kernels;
mod optimiser;
mod regions;

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::{Data, Device, DeviceInfo, Input, Output, ParameterBuffer, PlanId};
use crate::error::{Error, Result};
use crate::graph::Act;
use crate::program::{Epilogue, Instruction, Location, Program, Prologue, Tensor, TensorId};
use crate::shape::Precision;
use crate::update::{Segment, Step};

/// Runs programs with plain loops in `f64`, giving each tensor its own memory. It refuses all fusion, but
/// runs any program.
#[derive(Debug, Default)]
pub struct ReferenceDevice {
    buffers: [Vec<f32>; 5],
    programs: HashMap<PlanId, Arc<Program>>,
    values: HashMap<TensorId, Vec<f32>>,
    outputs: Vec<Vec<f32>>,
    output_gradients: Vec<Vec<f32>>,
    gradient_norm: f32,
}

impl ReferenceDevice {
    fn program(&self, id: PlanId) -> Result<Arc<Program>> {
        self.programs.get(&id).cloned().ok_or_else(|| Error::Device(format!("{id:?} is not loaded")))
    }
}

impl Device for ReferenceDevice {
    fn info(&self) -> DeviceInfo {
        let precisions = vec![Precision::F32, Precision::Bf16, Precision::F16, Precision::Int8];
        DeviceInfo { kind: "cpu", name: "naive loops".into(), threads: 1, precisions, memory: None }
    }

    fn fuses(&self, _: &Instruction, _: &[Tensor]) -> bool {
        false
    }

    fn write(&mut self, buffer: ParameterBuffer, values: Vec<f32>) -> Result<()> {
        self.buffers[buffer as usize] = values;
        Ok(())
    }

    fn read(&mut self, buffer: ParameterBuffer) -> Result<Vec<f32>> {
        Ok(self.buffers[buffer as usize].clone())
    }

    fn load(&mut self, id: PlanId, program: Arc<Program>) -> Result<()> {
        self.programs.insert(id, program);
        Ok(())
    }

    fn unload(&mut self, id: PlanId) {
        self.programs.remove(&id);
    }

    fn forward(&mut self, id: PlanId, inputs: &[Input]) -> Result<()> {
        let program = self.program(id)?;
        let floats = |input: &Input| match input.data {
            Data::U8(bytes) => bytes.iter().map(|&byte| byte.into()).collect(),
            Data::F32(values) => values.to_vec(),
        };
        self.values = program.inputs.iter().copied().zip(inputs.iter().map(floats)).collect();
        Interpreter { program: &program, device: self }.run(&program.forward);
        self.outputs = program.outputs.iter().map(|output| self.values[output].clone()).collect();
        self.output_gradients = (0..self.outputs.len())
            .map(|i| program.output_gradients.get(i).map_or(vec![], |&t| vec![0.0; program[t].shape.count()]))
            .collect();
        Ok(())
    }

    fn outputs(&mut self, id: PlanId) -> Result<Vec<Output<'_>>> {
        let program = self.program(id)?;
        let buffers = self.outputs.iter().zip(&mut self.output_gradients);
        let shapes = program.outputs.iter().map(|&tensor| program[tensor].shape);
        Ok(shapes
            .zip(buffers)
            .map(|(shape, (values, gradient))| Output { shape, values, gradient })
            .collect())
    }

    fn backward(&mut self, id: PlanId) -> Result<()> {
        let program = self.program(id)?;
        self.values.extend(program.output_gradients.iter().copied().zip(self.output_gradients.clone()));
        Interpreter { program: &program, device: self }.run(&program.backward);
        Ok(())
    }

    fn update(&mut self, step: &Step, segments: &[Segment], gradient_scale: f32) -> Result<()> {
        self.gradient_norm =
            optimiser::update(&mut self.buffers, step, segments, gradient_scale.into()) as f32;
        Ok(())
    }

    fn gradient_norm(&mut self) -> Result<f32> {
        Ok(self.gradient_norm)
    }
}

/// The reference device while it runs one program.
struct Interpreter<'a> {
    program: &'a Program,
    device: &'a mut ReferenceDevice,
}

impl Interpreter<'_> {
    fn run(&mut self, code: &[Instruction]) {
        for instruction in code {
            let values = self.compute(instruction);
            if let Some(epilogue) = &instruction.epilogue {
                self.store(epilogue, instruction.shape.c, values);
            }
        }
    }

    fn get(&self, id: TensorId) -> Vec<f64> {
        let count = self.program[id].shape.count();
        let values = match self.program[id].location {
            Location::Weights(offset) => {
                &self.device.buffers[ParameterBuffer::Weights as usize][offset..][..count]
            }
            Location::Gradients(offset) => {
                &self.device.buffers[ParameterBuffer::Gradients as usize][offset..][..count]
            }
            _ => &self.device.values[&id],
        };
        values.iter().map(|&value| value.into()).collect()
    }

    fn set(&mut self, id: TensorId, values: &[f64]) {
        let tensor = self.program[id];
        assert_eq!(values.len(), tensor.shape.count());
        let values: Vec<f32> = values.iter().map(|&value| tensor.dtype.round(value as f32)).collect();
        let (buffer, offset) = match tensor.location {
            Location::Weights(offset) => (ParameterBuffer::Weights, offset),
            Location::Gradients(offset) => (ParameterBuffer::Gradients, offset),
            _ => return drop(self.device.values.insert(id, values)),
        };
        self.device.buffers[buffer as usize][offset..][..values.len()].copy_from_slice(&values);
    }

    /// Combines `values` with a tensor, which repeats if it has only one value per channel.
    fn combine(&self, values: &mut [f64], other: Option<TensorId>, f: impl Fn(f64, f64) -> f64) {
        if let Some(other) = other {
            values.iter_mut().zip(self.get(other).iter().cycle()).for_each(|(a, &b)| *a = f(*a, b));
        }
    }

    /// What a prologue gives to its activation function.
    fn linear_part(&self, prologue: &Prologue) -> Vec<f64> {
        let mut values = self.get(prologue.tensor);
        self.combine(&mut values, prologue.scale, |a, b| a * b);
        if let Some(blend) = prologue.blend {
            let mut other = self.get(blend.tensor);
            self.combine(&mut other, Some(blend.scale), |a, b| a * b);
            values.iter_mut().zip(other).for_each(|(a, b)| *a += b);
        }
        self.combine(&mut values, prologue.shift, |a, b| a + b);
        values
    }

    fn load(&self, prologue: &Prologue) -> Vec<f64> {
        self.linear_part(prologue).into_iter().map(|x| activate(prologue.act, x)).collect()
    }

    fn store(&mut self, epilogue: &Epilogue, channels: usize, mut values: Vec<f64>) {
        values.iter_mut().for_each(|value| *value *= f64::from(epilogue.scale.unwrap_or(1.0)));
        self.combine(&mut values, epilogue.bias, |a, b| a + b);
        values.iter_mut().for_each(|value| *value = activate(epilogue.act, *value));
        if let Some(add) = epilogue.add {
            let other = self.linear_part(&Prologue { scale: epilogue.add_scale, ..add.into() });
            values.iter_mut().zip(other).for_each(|(a, b)| *a += b);
        }
        values.iter_mut().for_each(|value| *value = activate(epilogue.then, *value));
        if let Some(mask) = &epilogue.mask {
            values
                .iter_mut()
                .zip(self.linear_part(mask))
                .for_each(|(value, x)| *value *= derivative(mask.act, x));
        }
        if let Some(sums) = epilogue.sums {
            let partners = sums.with.map_or_else(|| values.clone(), |with| self.get(with));
            let (mut totals, mut products) = (vec![0.0; channels], vec![0.0; channels]);
            for (i, (value, partner)) in values.iter().zip(partners).enumerate() {
                totals[i % channels] += value;
                products[i % channels] += value * partner;
            }
            self.set(sums.total, &totals);
            sums.product.into_iter().for_each(|product| self.set(product, &products));
        }
        if let Some(maxima) = epilogue.maxima {
            let maximum = |c: usize| values[c..].iter().step_by(channels).copied().fold(f64::MIN, f64::max);
            self.set(maxima, &Vec::from_iter((0..channels).map(maximum)));
        }
        epilogue.tensor.into_iter().for_each(|tensor| self.set(tensor, &values));
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn activate(act: Act, x: f64) -> f64 {
    match act {
        Act::Identity | Act::Relu | Act::Leaky(_) => x * derivative(act, x),
        Act::Relu6 => x.clamp(0.0, 6.0),
        Act::Sigmoid => sigmoid(x),
        Act::Silu => x * sigmoid(x),
    }
}

fn derivative(act: Act, x: f64) -> f64 {
    match act {
        Act::Identity => 1.0,
        Act::Relu => f64::from(x > 0.0),
        Act::Relu6 => f64::from(x > 0.0 && x < 6.0),
        Act::Leaky(_) if x > 0.0 => 1.0,
        Act::Leaky(derivative) => derivative.into(),
        Act::Sigmoid => sigmoid(x) * (1.0 - sigmoid(x)),
        Act::Silu => sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x))),
    }
}
