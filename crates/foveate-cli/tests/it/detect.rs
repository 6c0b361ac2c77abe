//! Finding objects, through the library and the binary.

use std::fs;

use foveate::{BoundingBox, Detector, Model, Picture, Resize};
use foveate_data::resize::{Filter, resize};
use foveate_data::synthetic::Shapes;
use serde_json::Value;

use crate::support::{CPU, TestDirectory};

fn detector(directory: &TestDirectory, how: Resize) -> Detector {
    let mut model = Model::load(directory.path("trained.safetensors")).unwrap();
    model.preprocess.resize = how;
    Detector::new(model, &foveate::Compute { threads: Some(4), ..CPU }).unwrap()
}

#[test]
fn boxes_come_back_in_the_images_own_pixels() {
    let directory = TestDirectory::with_trained_model();
    let (image, objects) = Shapes { images: 1, size: 64, seed: 0 }.picture(0);
    let stretched = resize(&image, 320, 128, Filter::Smooth).unwrap();
    let best = detector(&directory, Resize::Stretch).detect(&stretched).unwrap()[0];
    assert!(
        objects.iter().any(|object| object.bounds.to_f32().scale(5.0, 2.0).iou(&best.bounds) > 0.7),
        "{best:?}"
    );

    let letterbox = detector(&directory, Resize::Letterbox).model().preprocess;
    let input = letterbox.prepare(&Picture::from_rgb(256, 128, vec![7; 256 * 128 * 3]).unwrap()).unwrap();
    let row = |row: usize| input.pixels[row * 64 * 3];
    assert_eq!([15, 16, 47, 48].map(row), [114, 7, 7, 114]);
    assert_eq!(
        input.to_image(&BoundingBox::new(8.0, 24.0, 70.0, 32.0)),
        BoundingBox::new(32.0, 32.0, 256.0, 64.0)
    );
}

#[test]
fn an_image_gives_the_same_boxes_alone_and_in_a_batch() {
    let directory = TestDirectory::with_trained_model();
    let mut detector = detector(&directory, Resize::Stretch);
    let images: Vec<_> =
        (0..5).map(|number| Shapes { images: 1, size: 50 + 20 * number, seed: 0 }.picture(9).0).collect();
    for (image, in_batch) in images.iter().zip(detector.detect_batch(&images).unwrap()) {
        let alone = detector.detect(image).unwrap();
        assert!(!alone.is_empty() && alone.len() == in_batch.len());
        assert!(
            alone.iter().zip(in_batch).all(|(a, b)| a.class == b.class && a.bounds.iou(&b.bounds) > 0.999)
        );
    }
}

#[test]
fn json_has_a_line_per_image_and_a_bad_one_is_named() {
    let directory = TestDirectory::with_trained_model();
    fs::write(directory.path("shapes/JPEGImages/00040.jpg"), "not an image").unwrap();
    fs::write(directory.path("shapes/JPEGImages/notes.txt"), "passed over").unwrap();
    let (stdout, stderr) =
        directory.run("detect shapes/JPEGImages --model trained.safetensors --json --conf 0.2", 1);
    assert!(stderr.contains("00040.jpg") && !stderr.contains("notes.txt"), "{stderr}");
    let lines: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.len(), 143);
    assert!(lines.is_sorted_by_key(|line| line["image"].as_str().unwrap().to_owned()));
    for line in &lines {
        let scores: Vec<_> = line["detections"]
            .as_array()
            .unwrap()
            .iter()
            .map(|found| found["score"].as_f64().unwrap())
            .collect();
        assert!(scores.iter().rev().is_sorted() && scores.iter().all(|&score| score >= 0.2), "{line}");
        assert_eq!((&line["width"], &line["height"]), (&64.into(), &64.into()));
    }
    let first = &lines[0]["detections"][0];
    assert!(first["class"].is_string() && first["box"].as_array().unwrap().len() == 4, "{first}");
    assert!(!directory.path("runs").exists(), "--json draws nothing");
}

#[test]
fn drawings_never_replace_a_file_or_each_other() {
    let test_directory = TestDirectory::with_trained_model();
    let original = test_directory.read("shapes/JPEGImages/00000.jpg");
    for directory in ["a", "b"] {
        foveate_data::write_atomic(test_directory.path(&format!("{directory}/same.jpg")), &original).unwrap();
    }
    let (stdout, _) = test_directory.run("detect a b --model trained.safetensors --out a", 0);
    assert!(stdout.contains("Drew 2 images in a"), "{stdout}");
    assert_eq!(test_directory.read("a/same.jpg"), original);
    assert_eq!(test_directory.read("a/same-2.jpg"), test_directory.read("a/same-3.jpg"));
    assert_ne!(test_directory.read("a/same-2.jpg"), original);
    assert!(test_directory.run("detect b --model trained.safetensors", 0).0.contains("runs/detect"));
    assert_eq!(Picture::size_of(test_directory.path("runs/detect/same.jpg")).unwrap(), (64, 64));
}
