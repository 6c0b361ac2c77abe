//! Inputs that take each image's shape.

use std::fs;

use foveate::train::Run;
use foveate::{Compute, Detector, Model, ModelSettings, Picture, Resize, Size};
use foveate_data::resize::{Filter, resize};
use foveate_data::synthetic::Shapes;
use serde_json::json;

use crate::support::{CPU, TestDirectory};

#[test]
fn mixed_shapes_keep_their_order_and_their_boxes() {
    let directory = TestDirectory::with_trained_model();
    let mut model =
        Model::load(directory.path("trained.safetensors")).unwrap().with_size([128, 128]).unwrap();
    model.preprocess.resize = Resize::Follow;
    let compute = Compute { threads: Some(8), ..CPU };
    let sizes = [[160, 96], [96, 160], [128, 128]];
    let image = |number: usize| {
        let [width, height] = sizes[number * number % 7 % 3];
        let (square, _) = Shapes { images: 1, size: 64, seed: 0 }.picture(number);
        resize(&square, width, height, Filter::Smooth).unwrap()
    };
    let images: Vec<_> = (0..11).map(image).collect();
    let mut detector = Detector::new(model.clone(), &compute).unwrap();
    detector.thresholds.confidence = Some(0.05);
    for (image, found) in images.iter().zip(detector.detect_batch(&images).unwrap()) {
        // The same network, given that shape as its only one.
        let mut fixed = model.clone().with_size([image.width(), image.height()]).unwrap();
        fixed.preprocess.resize = Resize::Stretch;
        let mut fixed = Detector::new(fixed, &CPU).unwrap();
        fixed.thresholds = detector.thresholds;
        let expected = fixed.detect(image).unwrap();
        assert!(!found.is_empty() && found.len() == expected.len());
        assert!(
            found.iter().zip(expected).all(|(a, b)| a.class == b.class && a.bounds.iou(&b.bounds) > 0.999)
        );
    }
}

#[test]
fn an_exact_size_stretches_unless_the_rule_is_named() {
    let directory = TestDirectory::new(4);
    directory.run("export tiny.safetensors --set resize=follow --size 96x64 --out follows.safetensors", 0);
    for (flags, size, rule) in [
        ("", [96, 64], "follow"),
        ("--size 192", [192, 128], "follow"),
        ("--size 64x64", [64, 64], "stretch"),
        ("--size 64x64 --set resize=follow", [64, 64], "follow"),
    ] {
        let info = directory.json(&format!("info follows.safetensors {flags}"));
        assert_eq!((&info["size"], &info["resize"]), (&json!(size), &json!(rule)), "{flags}");
    }
    for mode in ["infer", "train"] {
        let timing = directory.json(&format!("bench follows.safetensors --mode {mode} --runs 1 --seconds 0"));
        assert_eq!(timing["size"], json!([96, 64]));
    }
    assert!(
        directory.run("export follows.safetensors --out a.onnx", 0).0.contains("[batch, 3, height, width]")
    );
    assert!(
        directory.run("export follows.safetensors --out b.onnx --raw", 0).0.contains("[batch, 3, 64, 96]")
    );
    directory.assert_fails("info --arch ssd --set resize=follow", 1, "ssd");
}

#[test]
fn training_follows_only_mixed_shapes() {
    let directory = TestDirectory::new(8);
    directory.run("export tiny.safetensors --set resize=follow --out follows.safetensors", 0);
    let chosen = |from: Option<&str>, size: Size| {
        let model = ModelSettings {
            from: from.map(|name| directory.path(name)),
            size: Some(size),
            ..Default::default()
        };
        let settings = foveate::train::Settings { model, ..directory.settings() };
        Run::start(settings, tempfile::tempdir().unwrap().path()).unwrap().model().preprocess.resize
    };
    let (follows, free) = (Some("follows.safetensors"), Size::Longer(64));
    assert_eq!([chosen(follows, free), chosen(None, free)], [Resize::Stretch; 2]);

    for (number, [width, height]) in [[192, 64], [64, 192], [192, 64], [64, 192]].into_iter().enumerate() {
        let long = Picture::from_rgb(width, height, vec![90; 192 * 64 * 3]).unwrap();
        fs::write(directory.path(&format!("shapes/JPEGImages/{number:05}.jpg")), long.to_jpeg(80).unwrap())
            .unwrap();
    }
    directory.edit_labels("<width>64</width><height>64</height>", "");
    assert_eq!([chosen(follows, free), chosen(None, free)], [Resize::Follow; 2]);
    assert_eq!(chosen(follows, Size::Exact([64, 64])), Resize::Stretch);
    assert_eq!(chosen(Some("tiny.safetensors"), free), Resize::Stretch);

    directory.run("train shapes --from follows.safetensors --size 64 --device cpu --epochs 2 --out run", 0);
    directory.run("train --config run/config.toml --out again", 0);
    assert_eq!(directory.json("info run")["resize"], "follow");
    assert_eq!(directory.read("run/model.safetensors"), directory.read("again/model.safetensors"));
}
