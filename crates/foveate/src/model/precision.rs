//! A model's int8 calibration and its scores in lower precisions, and the choice of precision.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foveate_cpu::Isa;
use foveate_engine::{Calibration, Calibrator, DeviceInfo, Input, Network, Precision};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Model, first_stage};
use crate::device::{Capabilities, Compute, PrecisionChoice};
use crate::error::{Error, Result};
use crate::preprocess::input::PreprocessedImage;

/// `auto` takes a lower precision only if it was measured to lose less mAP than this, from 0 to 1.
pub const MAX_AUTOMATIC_LOSS: f64 = 0.002;

/// What is known of a model in lower precisions. It holds only for the weights that it was made from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Quantisation {
    /// The mAP, from 0 to 1, in each precision that was scored.
    pub map: BTreeMap<Precision, f64>,
    /// The number of images behind those scores.
    pub pictures: usize,
    /// How many of the model's classes the data lacked. The ranges of int8 may not suit those.
    #[serde(default)]
    pub missing_classes: usize,
    pub(crate) weights_hash: String,
    #[serde(skip)]
    pub(crate) calibration: Calibration,
}

impl Quantisation {
    /// The mAP that a precision lost against `f32`, if both were scored.
    pub fn loss(&self, precision: Precision) -> Option<f64> {
        Some(self.map.get(&Precision::F32)? - self.map.get(&precision)?)
    }
}

impl Model {
    /// Its quantisation, unless its weights have changed since that was made.
    pub fn current_quantisation(&self) -> Option<&Quantisation> {
        self.quantisation.as_ref().filter(|known| known.weights_hash == self.weights_hash())
    }

    fn weights_hash(&self) -> String {
        let mut hash = Xxh3::new();
        self.network.weights.iter().for_each(|values| hash.update(bytemuck::cast_slice(values)));
        format!("{:016x}", hash.digest())
    }

    /// Sets the ranges of its bytes from these inputs, and forgets any scores.
    pub(crate) fn calibrate(
        &mut self,
        inputs: impl Iterator<Item = PreprocessedImage>,
        compute: &Compute,
    ) -> Result<()> {
        let mut inputs = inputs.peekable();
        let first =
            inputs.peek().ok_or_else(|| Error::invalid("there is no readable image to calibrate on"))?;
        let mut calibrator = Calibrator::new(&*first_stage(self)?, &[first.shape()], compute.open()?)?;
        inputs.try_for_each(|input| calibrator.observe(&[Input::u8(input.shape(), &input.pixels)]))?;
        let (calibration, weights_hash) = (calibrator.finish(), self.weights_hash());
        self.quantisation = Some(Quantisation { calibration, weights_hash, ..Quantisation::default() });
        Ok(())
    }

    /// The precision that it detects in on a device. On a CPU, `auto` is the fastest one that is known to lose
    /// under [`MAX_AUTOMATIC_LOSS`].
    pub fn precision_on(&self, device: &DeviceInfo, compute: &Compute) -> Result<Precision> {
        let default = compute.inference_precision(device);
        let is_free = compute.precision == PrecisionChoice::Auto && Capabilities::of(device).runs_on_host;
        let Some(known) = self.current_quantisation().filter(|_| is_free) else { return Ok(default) };
        let takes_bytes = Isa::preferred()?.has_byte_products() && known.missing_classes == 0;
        let lower = [takes_bytes.then_some(Precision::Int8), Some(Precision::Bf16)];
        let suits = |precision: &Precision| {
            device.precisions.contains(precision)
                && known.loss(*precision).is_some_and(|loss| loss < MAX_AUTOMATIC_LOSS)
        };
        Ok(lower.into_iter().flatten().find(suits).unwrap_or(default))
    }

    /// The layers that take the image, as they run in a precision.
    pub(crate) fn first_stage_in(&self, precision: Precision) -> Result<Cow<'_, Network>> {
        if precision != Precision::Int8 {
            return first_stage(self);
        }
        let known = self.current_quantisation().ok_or_else(|| {
            Error::invalid("this model is not calibrated for int8; `foveate quantize` makes one that is")
        })?;
        Ok(Cow::Owned(known.calibration.apply(&*first_stage(self)?)?))
    }
}
