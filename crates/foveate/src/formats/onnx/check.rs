//! Running an exported file on an independent runtime, `rten`, beside the model.

use foveate_engine::{Device, Inference, Input, Network, Output, Precision, Shape};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rten::{ModelOptions, Value, op_registry};

use super::decoder::{CANDIDATE_BOXES, CANDIDATE_SCORES};
use super::{INPUT, OnnxForm, raw_output};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::tensors::transpose_each;

/// More than one, to show that the batch is free.
const PICTURES: usize = 2;
/// An unusual shape, to show that a file which follows its images takes more than the model's.
const PICTURE: [u32; 2] = [1, 3];
/// How far a score may be off, or a raw output in proportion to the greatest one.
const VALUE_TOLERANCE: f32 = 0.001;
const PIXEL_TOLERANCE: f32 = 0.5;
/// The relative rounding error of a long `f32` sum. Runtimes differ by this much in the order of their additions.
const ROUNDING_ERROR: f32 = 1e-5;

/// Checks all that `file` computes before NMS, as `rten` does not suppress by ONNX's rule.
pub(super) fn check(model: &Model, form: OnnxForm, file: Vec<u8>, device: Box<dyn Device>) -> Result<()> {
    let outline = form.preprocess(model).compute_layout(PICTURE);
    let shape = Shape { n: PICTURES, ..outline.shape() };
    let pixels = patchwork(shape.n * shape.h, shape.w);
    let mut inference = Inference::new(&model.network, device, Precision::F32)?;
    let inputs = [Input::f32(shape, &pixels)];
    let expected = get_reference_outputs(model, form, outline.input_size, &inference.run(&inputs)?);

    let names: Vec<_> = expected.iter().map(|output| output.name.clone()).collect();
    let input =
        Value::from_shape([shape.n, 3, shape.h, shape.w], transpose_each(&pixels, shape.h * shape.w, 3));
    let actual = run(file, input.map_err(Error::invalid)?, &names)
        .map_err(|cause| Error::invalid(format!("the exported model does not run: {cause}")))?;
    if expected.iter().zip(&actual).all(|(expected, actual)| expected.compare(actual, 1.0).is_ok()) {
        return Ok(());
    }

    // Far from its training data, a network can amplify rounding errors beyond any fixed tolerance. The tolerance
    // then grows to the change that such errors cause in the model's own outputs.
    inference.set_weights(&perturb_weights(&model.network))?;
    let perturbed = get_reference_outputs(model, form, outline.input_size, &inference.run(&inputs)?);
    expected.iter().zip(&actual).zip(perturbed).try_for_each(|((expected, actual), perturbed)| {
        expected.compare(actual, expected.compute_error_ratios(&perturbed.values).fold(1.0, f32::max))
    })
}

fn perturb_weights(network: &Network) -> Network {
    let (mut network, mut random) = (network.clone(), ChaCha8Rng::seed_from_u64(0));
    for weight in network.weights.iter_mut().flatten() {
        *weight *= 1.0 + random.random_range(-ROUNDING_ERROR..ROUNDING_ERROR);
    }
    network
}

/// The model's values for one tensor of the file, and the absolute tolerance of each.
struct ReferenceOutput {
    name: String,
    values: Vec<f32>,
    tolerances: Vec<f32>,
}

impl ReferenceOutput {
    fn new(name: impl Into<String>, values: Vec<f32>, get_tolerance: impl Fn(f32) -> f32) -> Self {
        Self { name: name.into(), tolerances: values.iter().copied().map(get_tolerance).collect(), values }
    }

    /// Each value's error divided by its tolerance.
    fn compute_error_ratios(&self, actual: &[f32]) -> impl Iterator<Item = f32> {
        (self.values.iter().zip(actual).zip(&self.tolerances))
            .map(|((expected, actual), tolerance)| (expected - actual).abs() / tolerance)
    }

    /// Fails with the worst value if its error is over `tolerance_factor` times its tolerance.
    fn compare(&self, actual: &[f32], tolerance_factor: f32) -> Result<()> {
        let Self { name, values, tolerances } = self;
        let worst =
            self.compute_error_ratios(actual).enumerate().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs()));
        let cause = match worst {
            _ if actual.len() != values.len() => {
                format!("{name} has {} values, expected {}", actual.len(), values.len())
            }
            Some((index, ratio)) if ratio > tolerance_factor || ratio.is_nan() => {
                let (actual, expected, tolerance) =
                    (actual[index], values[index], tolerances[index] * tolerance_factor);
                format!("{name}[{index}] is {actual}, expected {expected} within {tolerance:.1e}")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("the exported model's results differ from the model's: {cause}")))
    }
}

fn get_reference_outputs(
    model: &Model,
    form: OnnxForm,
    size: [u32; 2],
    outputs: &[Output],
) -> Vec<ReferenceOutput> {
    if form == OnnxForm::Raw {
        let to_planar = |(index, output): (usize, &Output)| {
            let planar = transpose_each(output.values, output.shape.h * output.shape.w, output.shape.c);
            let tolerance = VALUE_TOLERANCE * planar.iter().fold(1.0, |max, value| value.abs().max(max));
            ReferenceOutput::new(raw_output(index), planar, |_| tolerance)
        };
        return outputs.iter().enumerate().map(to_planar).collect();
    }
    let candidates: Vec<_> =
        (0..PICTURES).flat_map(|index| model.head.decode(outputs, index, size, 0.0)).collect();
    // Each box is decoded once for each class.
    let boxes =
        candidates.iter().step_by(model.classes.len()).flat_map(|candidate| candidate.bounds.to_array());
    let scores = candidates.iter().map(|candidate| candidate.score);
    vec![
        // A box that is meant to be empty can be vast, and rounding grows with it.
        ReferenceOutput::new(CANDIDATE_BOXES, boxes.collect(), |edge| {
            PIXEL_TOLERANCE.max(edge.abs() * VALUE_TOLERANCE)
        }),
        ReferenceOutput::new(CANDIDATE_SCORES, scores.collect(), |_| VALUE_TOLERANCE),
    ]
}

/// Rows of RGB in squares of random colours, which stir a network more than plain noise does.
fn patchwork(height: usize, width: usize) -> Vec<f32> {
    const SIDE: usize = 13;
    let mut colours = vec![0; height * width * 3];
    ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut colours);
    let colour = |pixel: usize| &colours[(pixel / width / SIDE * width + pixel % width / SIDE) * 3..][..3];
    (0..height * width).flat_map(colour).map(|&value| value.into()).collect()
}

fn run(
    file: Vec<u8>,
    input: Value,
    requested: &[String],
) -> Result<Vec<Vec<f32>>, Box<dyn std::error::Error>> {
    // Naming the operators keeps the rest of them out of the program.
    let operators = op_registry!(
        Add,
        BatchNormalization,
        Cast,
        Clip,
        Concat,
        Conv,
        Exp,
        Gather,
        GatherND,
        GlobalAveragePool,
        Identity,
        LeakyRelu,
        MaxPool,
        Min,
        Mul,
        NonMaxSuppression,
        Range,
        ReduceMax,
        ReduceMean,
        Relu,
        Reshape,
        Resize,
        Shape,
        Sigmoid,
        Slice,
        Softmax,
        Sub,
        Transpose
    );
    let runtime = ModelOptions::with_ops(operators).enable_optimization(false).load(file)?;
    let requested: Vec<_> = requested.iter().map(|name| runtime.node_id(name)).collect::<Result<_, _>>()?;
    let results = runtime.run(vec![(runtime.node_id(INPUT)?, input.into())], &requested, None)?;
    let values = |result: Value| Some(result.into_tensor::<f32>()?.into_data());
    Ok(results.into_iter().map(values).collect::<Option<_>>().ok_or("a result is not of floats")?)
}

#[cfg(test)]
mod tests {
    use foveate_engine::{Axes, Builder, Conv, Reduction, ReferenceDevice};

    use super::*;
    use crate::nn::heads::Head;
    use crate::nn::heads::anchor_free::AnchorFreeHead;
    use crate::nn::spec::ModelSpec;
    use crate::preprocess::Preprocess;

    #[test]
    fn another_models_file_is_refused() {
        let spec = ModelSpec { size: Some([32, 32]), neck_width: Some(8), ..ModelSpec::default() };
        let model = Model::build(&spec, &["cat".into()], 0).unwrap();
        let mut other = model.clone();
        other.network.weights[model.network.graph.find("head.32.box.out.bias").unwrap().0][3] += 0.02;
        for form in [OnnxForm::Raw, OnnxForm::Detector] {
            let file = other.to_onnx(form, None).unwrap();
            assert!(
                check(&model, form, file, Box::new(ReferenceDevice::default()))
                    .unwrap_err()
                    .to_string()
                    .contains("expected")
            );
        }
    }

    /// A model of one level, whose head reads what `build_features` makes of the input.
    fn build_model(
        side: u32,
        build_features: impl FnOnce(&mut Builder, foveate_engine::Value) -> foveate_engine::Value,
    ) -> Model {
        let mut builder = Builder::new(0);
        let input = builder.input(3);
        let features = build_features(&mut builder, input);
        let outputs = [("head.class", 1), ("head.box", 4)]
            .map(|(name, channels)| builder.conv(name, features, Conv::new(channels, 1).stride(8).bias(0.0)));
        Model {
            network: builder.finish(&outputs).unwrap(),
            head: Head::AnchorFree(AnchorFreeHead { strides: vec![8.0] }),
            preprocess: Preprocess::new([side; 2]),
            ..Model::build(&ModelSpec::default(), &["cat".into()], 0).unwrap()
        }
    }

    #[test]
    fn amplified_rounding_errors_are_accepted_and_larger_errors_are_not() {
        // The two biases cancel, so one ulp of the first is 0.06 in the features.
        let build_with_bias = |bias: f32| {
            let mut model = build_model(32, |builder, x| {
                let x = builder.scale(x, 0.001);
                let x = builder.conv("neck.raise", x, Conv::new(1, 1).bias(bias));
                builder.conv("neck.lower", x, Conv::new(1, 1).bias(-1e6))
            });
            model.network.weights[model.network.graph.find("neck.lower.weight").unwrap().0] = vec![1.0];
            model
        };
        for (bias, is_accepted) in [(1e6_f32.next_up(), true), (1.001e6, false)] {
            let file = build_with_bias(bias).to_onnx(OnnxForm::Raw, None).unwrap();
            let result =
                check(&build_with_bias(1e6), OnnxForm::Raw, file, Box::new(ReferenceDevice::default()));
            assert_eq!(result.is_ok(), is_accepted, "bias={bias}: {result:?}");
        }
    }

    #[test]
    fn the_mean_of_a_large_feature_map_is_exported_in_two_stages() {
        for (side, has_row_means) in [(64, false), (384, true)] {
            let model = build_model(side, |builder, x| {
                let x = builder.scale(x, 0.01);
                let mean = builder.reduce(x, Reduction::Mean, Axes::Space);
                builder.mul(x, mean)
            });
            let file = model.to_onnx(OnnxForm::Raw, None).unwrap();
            assert_eq!(String::from_utf8_lossy(&file).contains("ReduceMean"), has_row_means);
            check(&model, OnnxForm::Raw, file, Box::new(ReferenceDevice::default())).unwrap();
        }
    }
}
