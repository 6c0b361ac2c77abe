//! Batch norm's arithmetic per channel. Its passes over the tensor are prologues and epilogues of other kernels.

use foveate_engine::program::{NORM_MOMENTUM, NormGrad, NormStats, TensorId};

use super::context::Context;

/// The vectors of one instruction.
///
/// # Safety
/// They must be distinct, and used only while that instruction runs.
unsafe fn vectors<'a, const N: usize>(cx: &Context, ids: [TensorId; N]) -> [&'a mut [f32]; N] {
    // SAFETY: passed on to the caller.
    ids.map(|id| unsafe { std::slice::from_raw_parts_mut(cx.floats(id), cx.program[id].shape.count()) })
}

pub(super) fn statistics(cx: &Context, norm: &NormStats) {
    // SAFETY: the results are distinct, and a damaged model's shared parameters are touched one at a time.
    let [mean, inverse, scale, shift] =
        unsafe { vectors(cx, [norm.mean, norm.inverse_deviation, norm.scale, norm.shift]) };
    // `inverse` holds the variance at first.
    match norm.batch {
        Some(batch) => {
            // SAFETY: as above.
            let [total, squares] = unsafe { vectors(cx, batch) };
            let inverse_count = (norm.count as f64).recip();
            for (((mean, variance), total), squares) in
                mean.iter_mut().zip(&mut *inverse).zip(total).zip(squares)
            {
                let average = f64::from(*total) * inverse_count;
                (*mean, *variance) =
                    (average as f32, (f64::from(*squares) * inverse_count - average * average) as f32);
                *variance = variance.max(0.0);
            }
            let unbias = norm.count as f32 / (norm.count - 1).max(1) as f32;
            for (id, batch, factor) in [(norm.running[0], &*mean, 1.0), (norm.running[1], &*inverse, unbias)]
            {
                // SAFETY: as above.
                let [running] = unsafe { vectors(cx, [id]) };
                running
                    .iter_mut()
                    .zip(batch)
                    .for_each(|(old, new)| *old += NORM_MOMENTUM * (new * factor - *old));
            }
        }
        // SAFETY: as above.
        None => unsafe {
            mean.copy_from_slice(vectors(cx, [norm.running[0]])[0]);
            inverse.copy_from_slice(vectors(cx, [norm.running[1]])[0]);
        },
    }
    inverse.iter_mut().for_each(|variance| *variance = (*variance + norm.epsilon).sqrt().recip());
    // SAFETY: as above.
    unsafe {
        scale.copy_from_slice(vectors(cx, [norm.gamma])[0]);
        shift.copy_from_slice(vectors(cx, [norm.beta])[0]);
    }
    for (((scale, shift), inverse), mean) in scale.iter_mut().zip(shift).zip(inverse).zip(mean) {
        *scale *= *inverse;
        *shift -= *mean * *scale;
    }
}

pub(super) fn gradient(cx: &Context, norm: &NormGrad) {
    let NormGrad { stats, sums, .. } = *norm;
    // SAFETY: lowering made each of these for this batch norm alone.
    let ([total, product, mean, inverse, scale], [gamma, beta, blend, shift]) = unsafe {
        (
            vectors(cx, [sums[0], sums[1], stats.mean, stats.inverse_deviation, stats.scale]),
            vectors(cx, [norm.gamma_gradient, norm.beta_gradient, norm.blend, norm.shift]),
        )
    };
    let inverse_count = (stats.count as f32).recip();
    beta.copy_from_slice(total);
    for c in 0..total.len() {
        gamma[c] = (product[c] - mean[c] * total[c]) * inverse[c];
        blend[c] = -scale[c] * gamma[c] * inverse[c] * inverse_count;
        shift[c] = -scale[c] * total[c] * inverse_count - mean[c] * blend[c];
    }
}
