//! Calibrating for int8, and the precision that `auto` takes.

use base64::prelude::{BASE64_STANDARD, Engine};
use foveate::{Compute, Detector, Model, Precision, Storage};

use crate::support::{CPU, TestDirectory, supports_precision};

#[test]
fn a_quantised_model_scores_as_reported_until_it_is_trained() {
    let (directory, cpu) = (TestDirectory::new(48), "--device cpu --threads 1");
    directory.run(&format!("train shapes --out run --size 64 --epochs 12 {cpu}"), 0);
    let eval = |model: &str, precision: &str| {
        format!("eval shapes --split val --model {model} --precision {precision} {cpu}")
    };
    directory.assert_fails(&eval("run", "int8"), 1, "foveate quantize");
    directory.assert_fails("train shapes --precision int8", 1, "int8 cannot train");

    let report = directory.json("quantize run shapes --out small.safetensors --threads 1");
    directory.assert_fails("quantize run shapes --out small.safetensors", 1, "--force");
    assert!(
        directory.read("small.safetensors").len() < directory.read("run/model.safetensors").len() * 3 / 5
    );
    assert_eq!(report["map"]["f32"], directory.json(&eval("run", "f32"))["map"]);
    if supports_precision(Precision::Int8) {
        assert_eq!(report["map"]["int8"], directory.json(&eval("small.safetensors", "int8"))["map"]);
        let [exact, bytes] = ["f32", "int8"].map(|precision| report["map"][precision].as_f64().unwrap());
        assert!(exact > 0.3 && (exact - bytes).abs() < 0.1, "{report}");
    }

    directory
        .run(&format!("train shapes --from small.safetensors --out again --size 64 --epochs 1 {cpu}"), 0);
    assert_eq!(Model::open(directory.path("again")).unwrap().quantisation, None);
}

#[test]
fn auto_takes_only_what_was_measured_to_cost_little_on_these_weights() {
    let directory = TestDirectory::new(8);
    directory.run("quantize tiny.safetensors shapes --out known.safetensors --threads 1 --precision f32", 0);
    let mut model = Model::open(directory.path("known.safetensors")).unwrap();
    assert_eq!(model.current_quantisation().unwrap().map.len(), 1);
    let taken = |model: &Model, compute: &Compute| Detector::new(model.clone(), compute).unwrap().precision();
    let mut score = |bf16: f64| {
        let scores = [(Precision::F32, 0.5), (Precision::Bf16, bf16), (Precision::Int8, 0.4)];
        model.quantisation.as_mut().unwrap().map = scores.into();
        Model::from_bytes(&model.to_bytes(Storage::F32).unwrap()).unwrap()
    };
    assert_eq!(taken(&score(0.497), &CPU), Precision::F32);
    let mut cheap = score(0.499);
    assert_eq!(
        taken(&cheap, &CPU),
        if supports_precision(Precision::Bf16) { Precision::Bf16 } else { Precision::F32 }
    );
    assert_eq!(taken(&cheap, &Compute { precision: Precision::F32.into(), ..CPU }), Precision::F32);
    let known = cheap.quantisation.as_mut().unwrap();
    known.map.insert(Precision::Int8, 0.5);
    known.missing_classes = 1;
    assert_ne!(taken(&cheap, &CPU), Precision::Int8);
    cheap.network.weights[2][0] += 1.0;
    assert_eq!(taken(&cheap, &CPU), Precision::F32);
}

#[test]
fn images_inside_labelme_files_are_calibrated_on() {
    let directory = TestDirectory::new(8);
    directory.run("convert shapes labelme --to labelme", 0);
    directory.run("quantize tiny.safetensors labelme --out files.safetensors --threads 1 --precision f32", 0);
    for image in foveate_data::list_pictures([directory.path("labelme")]).into_iter().map(Result::unwrap) {
        let path = image.with_extension("json");
        let mut labels: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        labels["imageData"] = BASE64_STANDARD.encode(std::fs::read(&image).unwrap()).into();
        std::fs::write(path, labels.to_string()).unwrap();
        std::fs::remove_file(image).unwrap();
    }
    directory
        .run("quantize tiny.safetensors labelme --out embedded.safetensors --threads 1 --precision f32", 0);
    assert!(directory.read("embedded.safetensors") == directory.read("files.safetensors"));
}
