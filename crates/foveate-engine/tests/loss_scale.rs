//! `f16` training against `f32`, with gradients that a fixed loss scale overflows or underflows.

use foveate_engine::self_check::Case;
use foveate_engine::{
    Conv, Input, Optimiser, ParameterBuffer, Precision, ReferenceDevice, Result, Shape, Step, Training,
};

/// The change of each weight and running statistic in the last of `step_count` steps. The output gradients are
/// about `magnitude`, and the learning rate is inverse to it.
fn compute_last_update(precision: Precision, magnitude: f32, step_count: u64) -> Result<Vec<f32>> {
    let case = Case::new("two layers", Shape::new(2, 2, 2, 4), |builder, x| {
        let x = builder.conv("first", x, Conv::new(4, 1));
        let x = builder.batch_norm("norm", x, 1e-5);
        vec![builder.conv("second", x, Conv::new(3, 1))]
    });
    let values: Vec<f32> = (0..case.input.count()).map(|i| (i * i % 23) as f32 / 11.0 - 1.0).collect();
    let mut training = Training::new(&case.network, Box::new(ReferenceDevice::default()), precision)?;
    for number in 1..=step_count {
        training.write(ParameterBuffer::Weights, &case.network.weights)?;
        for output in training.forward(&[Input::f32(case.input, &values)])? {
            for (index, gradient) in output.gradient.iter_mut().enumerate() {
                *gradient = magnitude * ((index * index % 7) as f32 - 2.5);
            }
        }
        training.backward()?;
        let (optimiser, rate) = (Optimiser::Sgd { momentum: 0.0 }, 0.01 / magnitude);
        training.update(&Step {
            optimiser,
            number,
            rate,
            decay: 0.0,
            clip: f32::INFINITY,
            ema_decay: 0.0,
        })?;
    }
    let weights = training.read(ParameterBuffer::Weights)?.concat();
    Ok(weights.iter().zip(case.network.weights.concat()).map(|(after, before)| after - before).collect())
}

fn assert_matches_f32(magnitude: f32, step_count: u64) {
    let [actual, expected] = [Precision::F16, Precision::F32]
        .map(|precision| compute_last_update(precision, magnitude, step_count).unwrap());
    assert!(expected.iter().any(|change| change.abs() > 0.05));
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() < 2e-3, "magnitude={magnitude}: {actual}, expected {expected}");
    }
}

#[test]
fn an_overflowing_step_is_repeated_and_updates_running_statistics_once() {
    for magnitude in [1.0, 1e3, 1e7] {
        assert_matches_f32(magnitude, 1);
    }
    // The scale grows into overflow again at step 101.
    (100..104).for_each(|step_count| assert_matches_f32(1e3, step_count));
}

#[test]
fn the_loss_scale_grows_until_small_gradients_do_not_underflow() {
    assert_matches_f32(1e-11, 1700);
}

#[test]
fn a_gradient_that_is_finite_at_no_loss_scale_is_an_error() {
    let error = compute_last_update(Precision::F16, f32::INFINITY, 1).unwrap_err().to_string();
    assert!(error.contains("the f16 gradient is not finite at loss scale"), "{error}");
}
