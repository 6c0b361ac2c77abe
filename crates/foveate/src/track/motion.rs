//! A Kalman filter for a box whose centre and size change at a steady rate.
//!
//! The noises of the four quantities are independent, so the standard filter of eight states falls apart into
//! four of two states each.

use foveate_data::BoundingBox;

/// The noises below are for one step of this many seconds.
const STEP: f64 = 1.0 / 30.0;
/// The standard deviation of a measurement and of a step's jolt, as a fraction of the box's side.
const POSITION_NOISE: f64 = 1.0 / 20.0;
/// The same for a step's change of speed.
const SPEED_NOISE: f64 = 1.0 / 160.0;

/// The centre's x and y, the width and the height.
#[derive(Debug, Clone)]
pub(super) struct Motion([Axis; 4]);

#[derive(Debug, Clone)]
struct Axis {
    value: f64,
    speed: f64,
    value_variance: f64,
    covariance: f64,
    speed_variance: f64,
}

impl Motion {
    /// A box whose speed is not known.
    pub fn new(bounds: &BoundingBox) -> Self {
        Self(measure(bounds).map(|(value, side)| Axis {
            value,
            speed: 0.0,
            value_variance: (2.0 * POSITION_NOISE * side).powi(2),
            covariance: 0.0,
            speed_variance: (10.0 * SPEED_NOISE * side).powi(2),
        }))
    }

    /// Moves on by `seconds`. A lost box keeps its size, as one that slid behind something was only shrinking
    /// out of sight.
    pub fn predict(&mut self, seconds: f64, is_lost: bool) {
        let (steps, sides) = (seconds / STEP, [self.0[2].value, self.0[3].value]);
        if is_lost {
            self.0[2..].iter_mut().for_each(|size| size.speed = 0.0);
        }
        for (axis, side) in self.0.iter_mut().zip(sides.into_iter().cycle()) {
            axis.value += steps * axis.speed;
            axis.value_variance += steps
                * (2.0 * axis.covariance + steps * axis.speed_variance + (POSITION_NOISE * side).powi(2));
            axis.covariance += steps * axis.speed_variance;
            axis.speed_variance += steps * (SPEED_NOISE * side).powi(2);
        }
    }

    /// Takes in where the box was seen.
    pub fn correct(&mut self, bounds: &BoundingBox) {
        for (axis, (seen, side)) in self.0.iter_mut().zip(measure(bounds)) {
            let (surprise, variance) =
                (seen - axis.value, axis.value_variance + (POSITION_NOISE * side).powi(2));
            let (value_gain, speed_gain) = (axis.value_variance / variance, axis.covariance / variance);
            axis.value += value_gain * surprise;
            axis.speed += speed_gain * surprise;
            axis.speed_variance -= speed_gain * axis.covariance;
            axis.covariance *= 1.0 - value_gain;
            axis.value_variance *= 1.0 - value_gain;
        }
    }

    /// Where the box is thought to be.
    pub fn bounds(&self) -> BoundingBox {
        let [x, y, width, height] = self.0.each_ref().map(|axis| axis.value as f32);
        BoundingBox::from_centre(x, y, width.max(0.0), height.max(0.0))
    }
}

/// Each quantity, with the side that its noise grows with.
fn measure(bounds: &BoundingBox) -> [(f64, f64); 4] {
    let bounds = bounds.to_f64();
    let ((x, y), width, height) = (bounds.centre(), bounds.width(), bounds.height());
    [(x, width), (y, height), (width, width), (height, height)]
}
