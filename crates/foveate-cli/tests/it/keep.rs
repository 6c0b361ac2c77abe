//! Adding classes to a model without forgetting its own.

use std::fs;
use std::ops::ControlFlow;

use foveate::train::{Freeze, Overrides, Run, Settings};
use foveate::{Arch, Detection, Detector, Model, ModelSpec, Picture, Storage};

use crate::support::{CPU, TestDirectory};

/// What a model finds of some classes in an image, however faintly.
fn found(directory: &TestDirectory, model: &Model, classes: &[&str]) -> Vec<(String, f32, [f32; 4])> {
    let mut detector = Detector::new(model.clone(), &CPU).unwrap();
    detector.thresholds.confidence = Some(0.0005);
    let all =
        detector.detect(&Picture::open(directory.path("shapes/JPEGImages/00001.jpg")).unwrap()).unwrap();
    let named = |own: &Detection| (model.classes[own.class].clone(), own.score, own.bounds.to_array());
    all.iter().map(named).filter(|own| classes.contains(&own.0.as_str())).take(10).collect()
}

#[track_caller]
fn assert_alike(before: &[(String, f32, [f32; 4])], after: &[(String, f32, [f32; 4])]) {
    assert!(!before.is_empty() && before.len() == after.len(), "{before:?}\n{after:?}");
    for (old, new) in before.iter().zip(after) {
        let is_near = old.2.iter().zip(new.2).all(|(old, new)| (old - new).abs() < 0.01);
        assert!(old.0 == new.0 && (old.1 - new.1).abs() < 1e-5 && is_near, "{old:?} became {new:?}");
    }
}

fn keeping(directory: &TestDirectory, from: &str, class: &str) -> Settings {
    let mut settings = Settings { keep_classes: true, epochs: Some(1), ..directory.settings() };
    (settings.model.from, settings.model.size) = (Some(directory.path(from)), None);
    settings.classes.keep = vec![class.into()];
    settings
}

fn train(directory: &TestDirectory, settings: Settings, run: &str) -> Model {
    let model = Run::start(settings, directory.path(run))
        .unwrap()
        .train(|_| ControlFlow::Continue(()))
        .unwrap()
        .model;
    assert_eq!(model, Model::open(directory.path(run)).unwrap());
    model
}

#[test]
fn a_new_class_is_learned_and_the_old_ones_stay() {
    let directory = TestDirectory::with_trained_model();
    let mut old = Model::open(directory.path("trained.safetensors")).unwrap();
    old = old.with_classes(&["circle".into(), "square".into()], 0).unwrap();
    old.thresholds = Some(vec![0.31, 0.47]);
    old.save(directory.path("old.safetensors"), Storage::F32).unwrap();

    // The circles and squares are still in the images, but no longer in the labels.
    let flags = "--from old.safetensors --keep-classes --device cpu --threads 1 --epochs 20";
    let run = directory.json(&format!(
        "train shapes {flags} --set classes.keep=[\"triangle\"] --set optimiser.rate=0.01 --out run"
    ));
    assert_eq!(run["validation"]["classes"].as_object().unwrap().len(), 1);
    let new = Model::open(directory.path("run")).unwrap();
    assert_eq!(new.classes, ["circle", "square", "triangle"]);
    assert_eq!(new.thresholds.as_ref().unwrap()[..2], [0.31, 0.47]);

    let [before, after] =
        ["old.safetensors", "run"].map(|model| directory.json(&format!("eval shapes --model {model}")));
    for class in ["circle", "square"] {
        assert_eq!(before["classes"][class], after["classes"][class]);
    }
    assert!(after["classes"]["triangle"].as_f64().unwrap() > 0.7, "{after}");
    assert!(directory.text("run/report.html").contains("as it did before: circle, square."));
    directory.run("export run --out run.onnx", 0);
}

#[test]
fn a_class_in_both_follows_its_labels_and_later_additions_replace_their_branch() {
    let directory = TestDirectory::with_trained_model();
    let old = Model::open(directory.path("trained.safetensors")).unwrap();
    directory.edit_labels("triangle", "Triangle");
    let first = train(&directory, keeping(&directory, "trained.safetensors", "Triangle"), "first");
    assert_eq!(first.classes, old.classes);
    assert_alike(
        &found(&directory, &old, &["circle", "square"]),
        &found(&directory, &first, &["circle", "square"]),
    );
    let branch = Model::open(directory.path("first/checkpoint.safetensors")).unwrap();
    let boxes =
        |model, name| Vec::from_iter(found(&directory, model, &[name]).iter().map(|own| (own.1, own.2)));
    assert_eq!(boxes(&first, "triangle"), boxes(&branch, "Triangle"));

    let again = train(&directory, keeping(&directory, "first", "Triangle"), "again");
    assert_eq!(again.parameters(), first.parameters());
    directory.edit_labels("square", "box");
    let third = train(&directory, keeping(&directory, "again", "box"), "third");
    assert_eq!(third.classes, ["circle", "square", "triangle", "box"]);
    assert_alike(
        &found(&directory, &again, &["circle", "triangle"]),
        &found(&directory, &third, &["circle", "triangle"]),
    );
    assert!(third.parameters() < 3 * old.parameters() + 200, "a branch is a copy of one other");
}

#[test]
fn a_class_that_is_listed_but_has_no_box_is_kept() {
    let directory = TestDirectory::new(8);
    directory.run("convert shapes yolo --to yolo", 0);
    for split in fs::read_dir(directory.path("yolo/labels")).unwrap().flatten() {
        for file in fs::read_dir(split.path()).unwrap().flatten() {
            let text = fs::read_to_string(file.path()).unwrap();
            let triangles: String = text.split_inclusive('\n').filter(|line| line.starts_with('2')).collect();
            fs::write(file.path(), triangles).unwrap();
        }
    }
    let settings =
        Settings { data: vec![directory.path("yolo")], keep_classes: true, ..directory.settings() };
    assert_eq!(
        Run::start(settings, directory.path("run")).unwrap().plan().kept_classes,
        ["circle", "square"]
    );
}

#[test]
fn every_dense_detector_shares_its_frozen_backbone() {
    let directory = TestDirectory::new(4);
    for arch in [Arch::AnchorFree, Arch::Ssd, Arch::Yolov3] {
        let (backbone, size) = (Some(foveate::Backbone::MobileNetV2), Some([64; 2]));
        let spec = ModelSpec { backbone, size, neck_width: Some(8), ..ModelSpec::new(arch) };
        let old = Model::build(&spec, &["cat".into(), "dog".into()], 1).unwrap();
        old.save(directory.path("old.safetensors"), Storage::F32).unwrap();
        let mut settings =
            Settings { freeze: Some(Freeze::Backbone), ..keeping(&directory, "old.safetensors", "circle") };
        (settings.batch, settings.validation.enabled) = (Some(4), false);
        let new = train(&directory, settings, arch.name());
        assert_alike(&found(&directory, &old, &["cat", "dog"]), &found(&directory, &new, &["cat", "dog"]));
        let in_backbone = |model: &Model| {
            model.network.graph.params.iter().filter(|own| own.name.starts_with("backbone.")).count()
        };
        assert_eq!(in_backbone(&new), in_backbone(&old), "{arch}");
    }
    directory.assert_fails("train shapes --from ssd --keep-classes", 1, "cannot learn \"circle\" anew");
    directory.assert_fails("train shapes --from yolov3 --keep-classes --attention aca", 1, "attention");
    directory.assert_fails("train shapes --from anchor-free --keep-classes --refine", 1, "second look");
    directory.assert_fails("train shapes --arch ssd --keep-classes", 1, "no classes to keep");
}

#[test]
fn the_run_resumes_without_the_model_that_it_started_from() {
    let directory = TestDirectory::new(16);
    let settings = keeping(&directory, "tiny.safetensors", "circle");
    let whole = train(&directory, settings.clone(), "whole");
    Run::start(settings, directory.path("broken")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    fs::remove_file(directory.path("tiny.safetensors")).unwrap();
    let run = Run::resume(directory.path("broken"), &Overrides::default()).unwrap();
    assert_eq!(run.train(|_| ControlFlow::Continue(())).unwrap().model, whole);
}
