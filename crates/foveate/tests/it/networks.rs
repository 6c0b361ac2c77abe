//! Small models, and running them.

use foveate::{Arch, Backbone, Detection, Model, ModelSpec};
use foveate_engine::{Inference, Input, Op, Precision, ReferenceDevice};

pub fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

pub fn small_spec(arch: Arch) -> ModelSpec {
    let (backbone, size) = (Some(Backbone::MobileNetV2), Some([64, 32]));
    ModelSpec { backbone, size, neck_width: Some(8), neck_depth: 1, ..ModelSpec::new(arch) }
}

/// A model of cats and dogs with random weights, in which the image reaches the outputs.
pub fn small_model(spec: &ModelSpec) -> Model {
    let mut model = Model::build(spec, &names(&["cat", "dog"]), 1).unwrap();
    for node in &model.network.graph.nodes {
        // Without training, nothing else makes up for what each convolution shrinks.
        if let Op::BatchNorm { variance, .. } = node.op {
            model.network.weights[variance.0].fill(0.2);
        }
    }
    model
}

pub fn pixels(model: &Model) -> Vec<u8> {
    (0..model.preprocess.shape(1).count()).map(|index| (index * index / 7) as u8).collect()
}

/// Every box and class for a fixed image, before NMS.
pub fn candidates(model: &Model) -> Vec<Detection> {
    let mut inference =
        Inference::new(&model.network, Box::new(ReferenceDevice::default()), Precision::F32).unwrap();
    let outputs = inference.run(&[Input::u8(model.preprocess.shape(1), &pixels(model))]).unwrap();
    model.head.decode(&outputs, 0, model.preprocess.size, 0.0)
}
