//! The optimiser's step, one weight at a time.

use crate::update::{Optimiser, Segment, Step};

/// Returns the gradient's norm.
pub(super) fn update(buffers: &mut [Vec<f32>; 5], step: &Step, segments: &[Segment], scale: f64) -> f64 {
    let [weights, gradients, first, second, average] = buffers;
    let indices = |segment: &Segment| segment.offset..segment.offset + segment.count;
    let trained = segments.iter().filter(|segment| segment.rate != 0.0).flat_map(indices);
    let norm = trained.map(|i| (f64::from(gradients[i]) * scale).powi(2)).sum::<f64>().sqrt();
    if !norm.is_finite() {
        return norm;
    }
    let scale = (scale * (f64::from(step.clip) / norm).min(1.0)) as f32;
    let corrections = step.corrections();
    for segment in segments {
        let (rate, decay) = (step.rate * segment.rate, if segment.decays { step.decay } else { 0.0 });
        for i in indices(segment) {
            let g = gradients[i] * scale;
            match step.optimiser {
                _ if segment.rate == 0.0 => {}
                Optimiser::Sgd { momentum } => {
                    first[i] = momentum * first[i] + g + decay * weights[i];
                    weights[i] -= rate * first[i];
                }
                Optimiser::AdamW { betas, epsilon } => {
                    first[i] = betas[0] * first[i] + (1.0 - betas[0]) * g;
                    second[i] = betas[1] * second[i] + (1.0 - betas[1]) * g * g;
                    let change = first[i] / corrections[0] / ((second[i] / corrections[1]).sqrt() + epsilon);
                    weights[i] -= rate * (decay * weights[i] + change);
                }
            }
            average[i] += (1.0 - step.ema_decay) * (weights[i] - average[i]);
        }
    }
    norm
}
