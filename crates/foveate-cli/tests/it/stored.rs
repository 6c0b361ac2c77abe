//! Models and stopped runs that earlier releases wrote. The files in `stored/` are only ever added to.
//!
//! Release 0.1.0 wrote `plain`. `found.json` has what each model's writer detected in [`PICTURE`], and `loss.json`
//! has the mean loss of the last 50 epochs when its writer finished each run.
//!
//! `unsplit` and `joined` are checkpoints of version 1 on copies of the shapes: without splits, and joined with such
//! a copy that spells `Circle`. `recorded` is of version 2, with its split, a renamed class and `early_stop`.

use std::path::Path;

use foveate::{BoundingBox, Model, Precision, Resize};
use foveate_data::write_atomic;
use serde_json::Value;

use crate::support::{TestDirectory, supports_precision};

const PICTURE: &str = "stored/shapes/JPEGImages/00000.jpg";
const EXACT: &str = "--device cpu --threads 1 --precision f32";

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        return write_atomic(to, std::fs::read(from).unwrap()).unwrap();
    }
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}

fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new(1);
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/stored"), &directory.path("stored"));
    directory
}

fn recorded(directory: &TestDirectory, name: &str) -> serde_json::Map<String, Value> {
    serde_json::from_str(&directory.text(&format!("stored/{name}.json"))).unwrap()
}

#[test]
fn models_detect_what_they_detected() {
    let directory = create_directory();
    let bounds = |found: &Value| serde_json::from_value::<BoundingBox<f64>>(found["box"].clone()).unwrap();
    for (model, before) in recorded(&directory, "found") {
        let now = directory.json(&format!("detect {PICTURE} --model stored/{model} {EXACT}"));
        let [before, now] = [&before, &now["detections"]].map(|list| list.as_array().unwrap());
        assert!(!now.is_empty() && now.len() == before.len(), "{model}: {now:?}");
        for (before, now) in before.iter().zip(now) {
            let change = before["score"].as_f64().unwrap() - now["score"].as_f64().unwrap();
            assert!(
                before["class"] == now["class"]
                    && change.abs() < 1e-3
                    && bounds(before).iou(&bounds(now)) > 0.99,
                "{model}: {before} became {now}"
            );
        }
    }
}

#[test]
fn a_model_keeps_its_resizing_tiles_and_calibration() {
    let directory = create_directory();
    let model = Model::open(directory.path("stored/quantised.safetensors")).unwrap();
    assert_eq!((model.preprocess.resize, model.preprocess.tile.unwrap().size), (Resize::Follow, Some(48)));
    assert_eq!(model.current_quantisation().unwrap().map.len(), 3);
    if supports_precision(Precision::Int8) {
        let found = directory.json(&format!(
            "detect {PICTURE} --model stored/quantised.safetensors --precision int8 --device cpu"
        ));
        assert_eq!(
            found["detections"][0]["class"],
            recorded(&directory, "found")["quantised.safetensors"][0]["class"]
        );
    }
}

#[test]
fn stopped_runs_finish_as_they_would_have() {
    let directory = create_directory();
    for (run, before) in recorded(&directory, "loss") {
        directory.run(&format!("train stored/shapes --resume stored/{run} {EXACT}"), 0);
        let metrics = directory.text(&format!("stored/{run}/metrics.csv"));
        let losses: Vec<f64> =
            metrics.lines().skip(1).map(|row| row.split(',').nth(4).unwrap().parse().unwrap()).collect();
        let now = losses[150..].iter().sum::<f64>() / 50.0;
        assert!(losses.len() == 200 && (now / before.as_f64().unwrap() - 1.0).abs() < 0.02, "{run}: {now}");
    }
    assert!(Model::open(directory.path("stored/refined")).unwrap().refinement_head.is_some());
    assert_eq!(
        Model::open(directory.path("stored/added")).unwrap().classes,
        ["circle", "square", "triangle", "wedge"]
    );
}

/// Copies the stored shapes to `name`, without their splits, and with `circle` spelled as `circle_name`.
fn copy_without_splits(directory: &TestDirectory, name: &str, circle_name: &str) {
    copy(&directory.path("stored/shapes/JPEGImages"), &directory.path(&format!("{name}/JPEGImages")));
    for file in (0..6).map(|number| format!("Annotations/{number:05}.xml")) {
        let labels = directory.text(&format!("stored/shapes/{file}")).replace("circle", circle_name);
        write_atomic(directory.path(&format!("{name}/{file}")), labels).unwrap();
    }
}

#[test]
fn the_split_of_a_run_that_stored_none_is_recomputed() {
    let directory = create_directory();
    copy_without_splits(&directory, "moved", "circle");
    let model = Model::load(directory.path("stored/unsplit/checkpoint.safetensors")).unwrap();
    model.save(directory.path("stored/unsplit/model.safetensors"), foveate::Storage::F32).unwrap();
    let assert_held_out = |model: &str| {
        let (table, log) = directory.run(&format!("eval moved --model {model} {EXACT}"), 0);
        assert!(log.contains("split=held-out (1 images)") && log.contains("triangle to wedge"), "{log}");
        assert!(
            table.lines().last().unwrap().ends_with("1.0000") && !log.contains("changed"),
            "{table}{log}"
        );
    };
    assert_held_out("stored/unsplit");
    assert_held_out("stored/unsplit/model.safetensors");
    assert_eq!(directory.json(&format!("train moved --resume stored/unsplit {EXACT}"))["epochs"], 200);
    std::fs::rename(directory.path("stored/unsplit/model.safetensors"), directory.path("alone.safetensors"))
        .unwrap();
    assert_held_out("alone.safetensors");
}

#[test]
fn a_joined_run_of_version_1_resumes_with_its_own_classes_and_split() {
    let directory = create_directory();
    copy_without_splits(&directory, "capital", "Circle");
    for _ in ["from version 1", "from what that wrote"] {
        let (_, log) =
            directory.run(&format!("train stored/shapes capital --resume stored/joined {EXACT}"), 0);
        assert!(log.contains("4 classes in 10 images; 1 more for validation"), "{log}");
    }
    assert_eq!(
        Model::open(directory.path("stored/joined")).unwrap().classes,
        ["circle", "square", "triangle", "Circle"]
    );
}

#[test]
fn a_stored_record_selects_the_held_out_images() {
    let directory = create_directory();
    copy_without_splits(&directory, "moved", "circle");
    let (_, log) =
        directory.run(&format!("eval moved --model stored/recorded/checkpoint.safetensors {EXACT}"), 0);
    assert!(log.contains("split=held-out (1 images)") && log.contains("triangle to wedge"), "{log}");
}
