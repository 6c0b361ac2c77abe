//! Dynamic loss scaling, which keeps `f16` gradients between underflow and overflow.

use crate::device::{Data, Input, Output};
use crate::error::{Error, Result};
use crate::shape::Shape;

const INITIAL_SCALE: f32 = 256.0;
const MIN_SCALE: f32 = 1.0 / (1 << 16) as f32;
const MAX_SCALE: f32 = (1 << 24) as f32;

/// The number of consecutive steps without overflow after which the scale doubles. An overflow only repeats one
/// step, so a short interval is cheap.
const GROWTH_INTERVAL: u32 = 100;

enum OwnedData {
    U8(Vec<u8>),
    F32(Vec<f32>),
}

/// The loss scale, and copies of what is needed to repeat the current step at a lower one.
pub(crate) struct LossScaler {
    scale: f32,
    steps_since_change: u32,
    inputs: Vec<(Shape, OwnedData)>,
    /// Before scaling.
    output_gradients: Vec<Vec<f32>>,
}

impl LossScaler {
    pub fn new() -> Self {
        Self { scale: INITIAL_SCALE, steps_since_change: 0, inputs: Vec::new(), output_gradients: Vec::new() }
    }

    /// The factor in the gradients of the last backward pass.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    pub fn save_inputs(&mut self, inputs: &[Input]) {
        let copy_data = |data: Data| match data {
            Data::U8(values) => OwnedData::U8(values.to_vec()),
            Data::F32(values) => OwnedData::F32(values.to_vec()),
        };
        self.inputs = inputs.iter().map(|input| (input.shape, copy_data(input.data))).collect();
        self.output_gradients.clear();
    }

    pub fn saved_inputs(&self) -> Vec<Input<'_>> {
        (self.inputs.iter())
            .map(|(shape, data)| match data {
                OwnedData::U8(values) => Input::u8(*shape, values),
                OwnedData::F32(values) => Input::f32(*shape, values),
            })
            .collect()
    }

    /// Saves the gradients that the loss wrote into `outputs`, and grows the scale if that is due.
    pub fn begin_backward(&mut self, outputs: &[Output]) {
        self.output_gradients = outputs.iter().map(|output| output.gradient.to_vec()).collect();
        if self.steps_since_change == GROWTH_INTERVAL {
            (self.scale, self.steps_since_change) = ((self.scale * 2.0).min(MAX_SCALE), 0);
        }
        self.steps_since_change += 1;
    }

    /// Writes the saved gradients, times the scale, into `outputs`.
    pub fn write_scaled_gradients(&self, outputs: &mut [Output]) {
        for (output, saved) in outputs.iter_mut().zip(&self.output_gradients) {
            output.gradient.iter_mut().zip(saved).for_each(|(scaled, saved)| *scaled = saved * self.scale);
        }
    }

    /// Halves the scale after an overflow. It fails if no lower scale can give a finite gradient.
    pub fn reduce_scale(&mut self) -> Result<()> {
        if self.scale <= MIN_SCALE || self.output_gradients.is_empty() {
            return Err(Error::Device(format!(
                "the f16 gradient is not finite at loss scale {:e}: lower the learning rate, or use --precision f32",
                self.scale
            )));
        }
        (self.scale, self.steps_since_change) = (self.scale / 2.0, 0);
        Ok(())
    }
}
