//! Every instruction set and precision of this processor against the naive reference device.

use foveate_cpu::{Cpu, Isa};
use foveate_engine::self_check::{Case, cases, check, quick_cases};
use foveate_engine::{
    Act, Axes, Builder, Calibrator, Conv, Device, Inference, Input, Optimiser, ParameterBuffer, Precision,
    Reduction, Shape, Step, Training, Value, Window,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn failures(case: &Case, threads: usize) -> Vec<String> {
    let mut failures = Vec::new();
    for isa in Isa::available() {
        let mut precisions = Cpu::with_isa(1, isa).unwrap().info().precisions;
        // These differ from their plain forms in int8 alone.
        if matches!(isa, Isa::Avx512Vnni | Isa::Avx2Vnni | Isa::NeonDot) {
            precisions = vec![Precision::Int8];
        }
        for precision in precisions {
            let finding = check(case, &mut Cpu::with_isa(threads, isa).unwrap(), precision).unwrap();
            // Beside `f32`, only an input that lies right between two codes can round another way.
            let is_inaccurate =
                precision == Precision::Int8 && isa != Isa::Avx512Bf16 && finding.error > 2e-3;
            if !finding.passed() || is_inaccurate {
                failures.push(format!("{}, {isa}, {precision}, {threads} threads: {finding:?}", case.name));
            }
        }
    }
    failures
}

#[test]
fn every_operation_and_gradient_matches() {
    let failures: Vec<_> =
        cases().iter().flat_map(|case| [failures(case, 1), failures(case, 3)]).flatten().collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn kernels_too_large_for_the_cache_match() {
    for (input, conv) in [
        (Shape::new(1, 3, 3, 160), Conv::new(290, 3)),
        (Shape::new(2, 19, 22, 32), Conv::new(40, 3)),
        (Shape::new(1, 7, 9, 48), Conv::new(32, 3).pad(0)),
        (Shape::new(1, 2, 3, 512), Conv::new(520, 3)),
        (Shape::new(1, 4, 5, 1100), Conv::new(100, 1)),
        (Shape::new(1, 4, 4, 40), Conv::new(900, 1)),
        (Shape::new(2, 3, 120, 72), Conv::depthwise(3).stride(2)),
    ] {
        assert_eq!(failures(&Case::conv(input, conv), 2), [""; 0]);
    }
}

fn layer(b: &mut Builder, name: &str, x: Value, conv: Conv, act: Act) -> Value {
    let x = b.conv(name, x, conv.bias(0.0));
    b.act(x, act)
}

/// Blocks that are wide enough for int8, with gates that a convolution and a residual both read. They are smooth,
/// since in `bf16` a value that rounds across a kink changes a small map's gradients by a tenth.
fn gated_blocks(input: Shape) -> Case {
    Case::new("gated blocks", input, |b, mut x| {
        x = layer(b, "stem", x, Conv::new(70, 1), Act::Silu);
        for (name, stride) in [("first", 1), ("second", 2)] {
            x = b.scope(name, |b| {
                let wide = layer(b, "expand", x, Conv::new(150, 1), Act::Silu);
                let wide = layer(b, "filter", wide, Conv::depthwise(5).stride(stride), Act::Silu);
                let pooled = [Reduction::Mean, Reduction::Max].map(|kind| b.reduce(wide, kind, Axes::Space));
                let pooled = b.concat(&pooled);
                let gate = layer(b, "gate", pooled, Conv::new(150, 1), Act::Sigmoid);
                let gated = b.mul(wide, gate);
                let narrow = layer(b, "narrow", gated, Conv::new(41, 1), Act::Silu);
                let back = layer(b, "back", narrow, Conv::new(150, 3), Act::Silu);
                let sum = b.add(back, gated);
                let filtered = layer(b, "last", sum, Conv::depthwise(3), Act::Silu);
                layer(b, "project", filtered, Conv::new(70, 1), Act::Identity)
            });
        }
        vec![layer(b, "head", x, Conv::new(9, 1), Act::Identity)]
    })
}

#[test]
fn folded_gates_and_byte_products_match() {
    for input in [Shape::new(1, 7, 13, 4), Shape::new(2, 3, 4, 4)] {
        assert_eq!(failures(&gated_blocks(input), 2), [""; 0]);
    }
}

#[test]
fn every_precision_is_near_f32_and_the_same_on_any_threads_or_worker() {
    let case = gated_blocks(Shape::new(1, 45, 53, 4));
    let values: Vec<f32> = (0..case.input.count()).map(|i| (i * i % 509) as f32 / 254.0 - 1.0).collect();
    let (input, device) = ([Input::f32(case.input, &values)], |threads| Box::new(Cpu::new(threads).unwrap()));
    let mut calibrator = Calibrator::new(&case.network, &[case.input], device(2)).unwrap();
    calibrator.observe(&input).unwrap();
    let calibration = calibrator.finish();
    assert_eq!(calibration.0.len(), 8);
    let network = calibration.apply(&case.network).unwrap();
    let run = |mut inference: Inference| inference.run(&input).unwrap()[0].values.to_vec();
    let exact = run(Inference::new(&case.network, device(1), Precision::F32).unwrap());
    for precision in device(1).info().precisions {
        let on = |threads| Inference::new(&network, device(threads), precision).unwrap();
        let alone = run(on(3).worker().unwrap());
        assert!([1, 2, 5].into_iter().all(|threads| run(on(threads)) == alone), "{precision}");
        let distance: f32 = exact.iter().zip(&alone).map(|(a, b)| (a - b).powi(2)).sum();
        let length: f32 = exact.iter().map(|a| a * a).sum();
        assert_eq!(distance == 0.0, precision == Precision::F32);
        assert!(distance < 0.03f32.powi(2) * length, "{precision}: {distance} of {length}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_convolution_matches(
        (h, w, c) in (7..14usize, 7..14usize, 2..20usize),
        channels in proptest::option::of(1..20usize),
        (size, stride, pad) in (1..6usize, 1..4usize, [0..5usize, 0..5usize]),
    ) {
        let window = Window { size, stride, pad: pad.map(|pad| pad % size) };
        let case = Case::conv(Shape::new(3, h, w, c), Conv { channels, window, ..Conv::depthwise(1) });
        prop_assert_eq!(failures(&case, 2), [""; 0]);
    }
}

/// The outputs in inference, and the gradients in training.
fn results(case: &Case, shape: Shape, threads: usize) -> [Vec<f32>; 2] {
    let values: Vec<f32> = (0..shape.count()).map(|i| (i * i % 509) as f32 / 254.0 - 1.0).collect();
    let (input, device) = ([Input::f32(shape, &values)], || Box::new(Cpu::new(threads).unwrap()));
    let mut inference = Inference::new(&case.network, device(), Precision::F32).unwrap();
    let outputs = inference.run(&input).unwrap().iter().flat_map(|output| output.values.to_vec()).collect();
    let mut training = Training::new(&case.network, device(), Precision::F32).unwrap();
    for output in training.forward(&input).unwrap() {
        output
            .gradient
            .iter_mut()
            .enumerate()
            .for_each(|(i, gradient)| *gradient = (i * i % 13) as f32 - 6.0);
    }
    training.backward().unwrap();
    [outputs, training.read(ParameterBuffer::Gradients).unwrap().concat()]
}

/// The reference device is too slow for inputs that are large enough to be split into many tasks.
#[test]
fn many_threads_agree_with_one() {
    let dense =
        [(64, 72), (160, 200)].map(|(c, filters)| Case::conv(Shape::new(1, 4, 4, c), Conv::new(filters, 3)));
    for case in cases().iter().filter(|case| case.regions.is_empty()).chain(&dense) {
        let shape = Shape { h: 3 * case.input.h + 1, w: 3 * case.input.w + 2, ..case.input };
        let alone = results(case, shape, 1);
        for threads in [2, 7] {
            for (a, b) in alone.iter().zip(results(case, shape, threads)) {
                let distance: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
                let length: f32 = a.iter().map(|a| a * a).sum();
                assert!(
                    distance <= 1e-5 * length,
                    "{}, {threads} threads: {distance} of {length}",
                    case.name
                );
            }
        }
    }
}

fn train(gradient: f32) -> Vec<Vec<f32>> {
    let (case, shape) = (&quick_cases()[0], Shape::new(4, 64, 64, 3));
    let mut training = Training::new(&case.network, Box::new(Cpu::new(4).unwrap()), Precision::F32).unwrap();
    let pixels: Vec<u8> = (0..shape.count()).map(|i| (i * i % 251) as u8).collect();
    for number in 1..4 {
        for output in training.forward(&[Input::u8(shape, &pixels)]).unwrap() {
            output.gradient.iter_mut().zip(output.values).for_each(|(g, value)| *g = gradient * value);
        }
        training.backward().unwrap();
        let optimiser = Optimiser::AdamW { betas: [0.9, 0.99], epsilon: 1e-8 };
        training
            .update(&Step { optimiser, number, rate: 0.01, decay: 0.1, clip: 10.0, ema_decay: 0.5 })
            .unwrap();
    }
    training.read(ParameterBuffer::Average).unwrap()
}

#[test]
fn training_on_several_threads_repeats_bit_for_bit() {
    let first = train(1.0);
    assert_ne!(first, quick_cases()[0].network.weights);
    assert!((0..5).all(|_| train(1.0) == first));
}

#[test]
fn a_gradient_that_is_not_finite_moves_no_weight() {
    assert_eq!(train(f32::NAN), quick_cases()[0].network.weights);
}

#[test]
fn the_mean_of_a_large_feature_map_is_accurate() {
    let shape = Shape::new(2, 640, 640, 2);
    let case = Case::new("mean", shape, |b, x| vec![b.reduce(x, Reduction::Mean, Axes::Space)]);
    let mut inference =
        Inference::new(&case.network, Box::new(Cpu::new(1).unwrap()), Precision::F32).unwrap();
    let outputs = inference.run(&[Input::f32(shape, &vec![1.1; shape.count()])]).unwrap();
    assert!(outputs[0].values.iter().all(|mean| (mean - 1.1).abs() < 2e-5), "{:?}", outputs[0].values);
}
