//! Exporting to ONNX, which runs each file on another runtime before it is written.

use foveate::{Arch, Attention, AttentionStart, Compute, ModelSpec, OnnxForm, Resize, Storage};

use crate::darknet::tiny_model;
use crate::networks::{small_model, small_spec};

#[test]
fn every_detector_and_operation_exports() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    // Sides that 32 does not divide make the neck enlarge by fractions.
    let built = |(arch, attention)| {
        let (size, attention_start) = (Some([40, 32]), AttentionStart::Plain);
        small_model(&ModelSpec { size, attention, attention_start, ..small_spec(arch) })
    };
    let models = [(Arch::AnchorFree, Attention::Cbam), (Arch::Ssd, Attention::AcaAsa)].map(built);
    let following = [models[0].clone(), tiny_model()].map(|mut model| {
        model.preprocess.resize = Resize::Follow;
        model.with_size([64, 64]).unwrap()
    });
    for (model, form) in [
        (&following[0], OnnxForm::Detector),
        (&following[1], OnnxForm::Detector),
        (&following[1], OnnxForm::Raw),
        (&models[0], OnnxForm::Detector),
        (&models[1], OnnxForm::Detector),
        (&tiny_model(), OnnxForm::Detector),
        (&tiny_model(), OnnxForm::Raw),
    ] {
        model.export_onnx(&path, form, None, &Compute::default()).unwrap();
        let bytes = std::fs::read(&path).unwrap();
        assert!(String::from_utf8_lossy(&bytes).contains(r#"["cat","dog"]"#));
    }
}

#[test]
fn an_extension_of_another_format_is_rejected() {
    let (directory, model) = (tempfile::tempdir().unwrap(), tiny_model());
    let export =
        |name| model.export_onnx(directory.path().join(name), OnnxForm::Raw, None, &Compute::default());
    for name in ["m.tflite", "m.engine", "m.onnx.gz", "m.safetensors"] {
        assert!(export(name).unwrap_err().to_string().contains("cannot export as ."), "{name}");
    }
    for name in ["m.onnx", "m.PT"] {
        let error = model.save(directory.path().join(name), Storage::F32).unwrap_err();
        assert!(error.to_string().contains("cannot save as ."), "{name}");
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    for name in ["m.ONNX", "m"] {
        export(name).unwrap();
    }
}

#[test]
fn the_ir_version_supports_the_operator_set() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    let region_model = small_model(&ModelSpec::new(Arch::FastRcnn));
    for (model, expected) in [(tiny_model(), 7), (region_model, 8)] {
        model.export_onnx(&path, OnnxForm::Raw, None, &Compute::default()).unwrap();
        // `ir_version` is protobuf field 1, a varint.
        assert_eq!(std::fs::read(&path).unwrap()[..2], [1 << 3, expected]);
    }
}
