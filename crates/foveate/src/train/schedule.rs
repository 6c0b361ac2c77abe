//! What each step does, from how far the run has come.

use foveate_data::augment::Canvas;
use foveate_data::resize::STRIDE;
use foveate_engine::Step;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::config::{OptimiserConfig, StageConfig};
use crate::preprocess::size::Size;

/// Warm-up ends by this fraction of a stage, however few steps that is.
const WARM_UP_FRACTION: f64 = 0.1;

/// The stage that runs when `progress` (0 to 1) of the run is done, and how much of that stage is done.
pub(super) fn stage_at(stages: &[StageConfig], progress: f64) -> (usize, f64) {
    let mut left = progress * stages.iter().map(|stage| stage.length).sum::<f64>();
    for (index, stage) in stages.iter().enumerate() {
        if left < stage.length {
            return (index, left / stage.length);
        }
        left -= stage.length;
    }
    (stages.len() - 1, 1.0)
}

/// Where a step lies in its run and its stage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    /// Steps done in the run.
    pub step: u64,
    /// Steps done in the stage.
    pub stage_step: u64,
    /// The fraction of the stage that is done.
    pub stage_progress: f64,
}

impl OptimiserConfig {
    /// The update at a position: a linear warm-up to `peak`, under a cosine.
    pub(crate) fn step(&self, peak: f64, at: Position) -> Step {
        let number = at.stage_step + 1;
        let by_steps = number as f64 / self.warm_up_steps as f64;
        let warmth = by_steps.max(at.stage_progress / WARM_UP_FRACTION).min(1.0);
        let cosine = 0.5 * (1.0 + (std::f64::consts::PI * at.stage_progress).cos());
        Step {
            optimiser: self.rule,
            number,
            rate: (peak * warmth * (self.final_rate_factor + (1.0 - self.final_rate_factor) * cosine)) as f32,
            decay: self.weight_decay,
            clip: self.max_gradient_norm,
            // The average forgets quickly at first, when the weights are still poor.
            ema_decay: self.ema_decay.min((1.0 + at.step as f64) / (10.0 + at.step as f64)) as f32,
        }
    }
}

/// `base` with this longer side.
pub(super) fn scaled(base: Canvas, side: u32) -> Canvas {
    let [width, height] = Size::Longer(side).with_aspect(base.width as f64 / base.height as f64);
    Canvas { width: width as usize, height: height as usize, ..base }
}

/// The canvas of a step: `base`, or with multi-scale training one whose longer side is drawn from `sides`.
pub(super) fn canvas_at(base: Canvas, sides: Option<[u32; 2]>, seed: u64, step: u64) -> Canvas {
    let Some([min, max]) = sides else { return base };
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(step);
    scaled(base, rng.random_range(min / STRIDE..=max / STRIDE) * STRIDE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::training::Freeze;

    #[test]
    fn the_rate_warms_up_and_falls_to_its_floor() {
        let rate = |step: u64, steps: u64| {
            let at = Position { step, stage_step: step, stage_progress: step as f64 / steps as f64 };
            OptimiserConfig::default().step(1.0, at).rate
        };
        assert!((rate(149, 1_000_000) - 0.5).abs() < 1e-4);
        assert!((rate(5, 100) - 0.5).abs() < 0.01, "a short run warms up over its first tenth");
        assert!((rate(50, 100) - 0.505).abs() < 1e-6);
        assert!((rate(100, 100) - 0.01).abs() < 1e-6);
    }

    #[test]
    fn stages_divide_the_run_by_their_shares() {
        let stages = [1.0, 3.0].map(|length| StageConfig { length, freeze: Freeze::None, peak_rate: 0.0 });
        let found = [0.0, 0.125, 0.25, 0.625, 1.0].map(|progress| stage_at(&stages, progress));
        assert_eq!(found, [(0, 0.0), (0, 0.5), (1, 0.0), (1, 0.5), (1, 1.0)]);
    }

    #[test]
    fn multi_scale_draws_every_side_and_keeps_the_shape() {
        let base = Canvas { width: 640, height: 320, fit: foveate_data::augment::Fit::Stretch };
        let drawn: std::collections::BTreeSet<_> = (0..100)
            .map(|step| canvas_at(base, Some([320, 384]), 1, step))
            .map(|canvas| (canvas.width, canvas.height))
            .collect();
        assert_eq!(Vec::from_iter(drawn), [(320, 160), (352, 192), (384, 192)]);
    }
}
