//! Functions of floats with no branches or calls, so that loops over them vectorise.

/// The independent sums that a vectorised loop keeps.
const LANES: usize = 16;

/// Replaces a logit that is excluded from [`negative_cross_entropy`]: its loss and gradient are under 1e-13.
pub(crate) const MASKED_LOGIT: f32 = -30.0;

/// `e^x` to a few units in the last place, for `x` clamped to ±80.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves that number in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The leading bits of ln 2, whose multiples are exact, and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-80.0, 80.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = x - power * LN_2[0] - power * LN_2[1];
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    (1.0 + r * (1.0 + r * (0.5 + r * tail))) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// `ln(1 + x)` for `x` from 0 to 1, by the series of `2 atanh(x / (2 + x))`.
#[inline(always)]
fn ln_1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let z = s * s;
    s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0 + z * (2.0 / 11.0))))))
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Writes the softmax of `logits`, and returns the logarithm of the sum of their exponentials.
pub(crate) fn softmax(logits: &[f32], probabilities: &mut [f32]) -> f32 {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    // The floor keeps gradients clear of subnormal numbers.
    probabilities
        .iter_mut()
        .zip(logits)
        .for_each(|(odds, logit)| *odds = exp((logit - max).clamp(-30.0, 0.0)));
    let sum: f32 = probabilities.iter().sum();
    probabilities.iter_mut().for_each(|odds| *odds /= sum);
    max + sum.ln()
}

/// The cross-entropy of a softmax over the background and the classes, and the probability of `label`, where 0 is the
/// background and class `c` is `c + 1`. `accepted_classes` count as `label` too. Writes the gradient.
pub(crate) fn softmax_cross_entropy(
    logits: &[f32],
    label: usize,
    accepted_classes: &[usize],
    gradient: &mut [f32],
) -> (f32, f32) {
    let log_sum = softmax(logits, gradient);
    let accepted = || accepted_classes.iter().map(|class| class + 1).chain([label]);
    let (label_probability, probability) =
        (gradient[label], accepted().map(|index| gradient[index]).sum::<f32>());
    accepted().for_each(|index| gradient[index] -= gradient[index] / probability);
    (log_sum - logits[label] - (probability / label_probability).ln(), probability)
}

/// A value a little under the logit whose sigmoid is `probability`, for a first, cheap test of a score.
pub(crate) fn logit_floor(probability: f32) -> f32 {
    let probability = probability.clamp(0.0, 0.999);
    (probability / (1.0 - probability)).ln() - 0.01
}

/// The binary cross-entropy of a logit against `target`, and its derivative.
#[inline(always)]
pub(crate) fn cross_entropy(logit: f32, target: f32) -> (f32, f32) {
    // The cap keeps every product clear of subnormal numbers, which are slow.
    let odds = exp(-logit.abs().min(30.0));
    let probability = (if logit < 0.0 { odds } else { 1.0 }) / (1.0 + odds);
    (logit.max(0.0) - logit * target + ln_1p(odds), probability - target)
}

/// The summed cross-entropy of logits against zero. Writes `scale` times its gradient.
pub(crate) fn negative_cross_entropy(logits: &[f32], gradient: &mut [f32], scale: f32) -> f32 {
    let mut sums = [0.0; LANES];
    let mut losses = [0.0; 16 * LANES];
    for (logits, gradient) in logits.chunks(losses.len()).zip(gradient.chunks_mut(losses.len())) {
        for ((&logit, gradient), loss) in logits.iter().zip(gradient).zip(&mut losses) {
            let (value, grad) = cross_entropy(logit, 0.0);
            (*loss, *gradient) = (value, grad * scale);
        }
        for lanes in losses[..logits.len()].chunks(LANES) {
            sums.iter_mut().zip(lanes).for_each(|(sum, loss)| *sum += loss);
        }
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_match_double_precision() {
        for x in (-2900..2900).map(|step| step as f32 * 0.01) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 5e-7, "exp({x})");
            let (loss, gradient) = cross_entropy(x, 0.0);
            assert!((f64::from(loss) / exact.ln_1p() - 1.0).abs() < 1e-6, "loss({x})");
            assert!((f64::from(gradient) * (1.0 + exact) / exact - 1.0).abs() < 1e-6, "slope({x})");
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_shows_in_the_loss() {
        for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!negative_cross_entropy(&[0.0, logit], &mut [0.0; 2], 1.0).is_finite());
        }
    }
}
