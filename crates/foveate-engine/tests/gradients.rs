//! The gradient rules, folding and planning, checked on the reference device.

use foveate_engine::program::Location;
use foveate_engine::self_check::{Case, cases};
use foveate_engine::{
    Builder, Conv, DType, Error, Inference, Input, ParameterBuffer, Precision, ReferenceDevice, Request,
    Shape, Training, compile,
};

fn wave(count: usize, phase: f32) -> Vec<f32> {
    (0..count).map(|i| ((i as f32 * 12.9898 + phase).sin() * 437.585).fract()).collect()
}

fn training(case: &Case) -> Training {
    let mut training =
        Training::new(&case.network, Box::new(ReferenceDevice::default()), Precision::F32).unwrap();
    training.set_rates(|name| if name.starts_with("frozen") { 0.0 } else { 1.0 });
    training
}

/// A fixed linear function of the outputs, whose gradient is left in them.
fn loss(training: &mut Training, case: &Case) -> f64 {
    let input = wave(case.input.count(), 0.0);
    let mut loss = 0.0;
    for output in training.forward(&case.inputs(Input::f32(case.input, &input))).unwrap() {
        output.gradient.copy_from_slice(&wave(output.values.len(), 1.0));
        loss += output.values.iter().zip(&*output.gradient).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
    }
    loss
}

#[test]
fn gradients_match_finite_differences() {
    for case in cases().iter().filter(|case| case.dtype == DType::F32 && case.input.rows() < 300) {
        let mut training = training(case);
        loss(&mut training, case);
        training.backward().unwrap();
        let gradients = training.read(ParameterBuffer::Gradients).unwrap();
        for (index, _) in case.trained().iter().enumerate().filter(|(_, trained)| **trained) {
            // Along the gradient itself, the directional derivative must equal the gradient's norm.
            let length = gradients[index].iter().map(|g| g * g).sum::<f32>().sqrt();
            let mut moved = |distance: f32| {
                let mut weights = case.network.weights.clone();
                weights[index]
                    .iter_mut()
                    .zip(&gradients[index])
                    .for_each(|(w, g)| *w += distance * g / length);
                training.write(ParameterBuffer::Weights, &weights).unwrap();
                loss(&mut training, case)
            };
            let derivative = (moved(1e-3) - moved(-1e-3)) / 2e-3;
            let name = &case.network.graph.params[index].name;
            assert!(
                (derivative / f64::from(length) - 1.0).abs() < 0.02,
                "{}: {name}: {derivative} {length}",
                case.name
            );
        }
    }
}

#[test]
fn folding_batch_norms_changes_no_output() {
    for case in cases() {
        let input = wave(case.input.count(), 0.0);
        let input = case.inputs(Input::f32(case.input, &input));
        let mut frozen = training(&case);
        frozen.set_rates(|_| 0.0);
        let mut folded =
            Inference::new(&case.network, Box::new(ReferenceDevice::default()), Precision::F32).unwrap();
        for (a, b) in frozen.forward(&input).unwrap().iter().zip(folded.run(&input).unwrap()) {
            assert!(a.values.iter().zip(b.values).all(|(a, b)| (a - b).abs() < 1e-4), "{}", case.name);
        }
    }
}

#[test]
fn a_chain_of_layers_needs_only_two_of_its_tensors() {
    let mut b = Builder::new(0);
    let input = b.input(8);
    let output = (0..10).fold(input, |x, i| b.conv(&i.to_string(), x, Conv::new(8, 1)));
    let graph = b.finish(&[output]).unwrap().graph;
    let shape = Shape::new(1, 8, 8, 8);
    let request = Request { inputs: &[(shape, DType::F32)], precision: Precision::F32, trained: None };
    let program = compile(&graph, &request, &ReferenceDevice::default()).unwrap();
    assert_eq!(program.arena_bytes, 2 * 4 * shape.count());
    assert_eq!(program[program.outputs[0]].location, Location::Output(0));
}

#[test]
fn unsound_graphs_and_inputs_are_errors() {
    let mut b = Builder::new(0);
    let (x, y) = (b.input(3), b.input(4));
    let sum = b.add(x, y);
    assert!(matches!(b.finish(&[sum]), Err(Error::Graph(_))));

    let case = Case::conv(Shape::new(1, 8, 8, 4), Conv::new(4, 3).pad(0));
    let mut inference =
        Inference::new(&case.network, Box::new(ReferenceDevice::default()), Precision::F32).unwrap();
    for (shape, count) in
        [(Shape::new(1, 2, 2, 4), 16), (Shape::new(1, 8, 8, 4), 5), (Shape::new(0, 8, 8, 4), 0)]
    {
        assert!(matches!(inference.run(&[Input::f32(shape, &vec![0.0; count])]), Err(Error::Shape(_))));
    }
}
