//! Small objects in large images.

use std::fmt::Write;
use std::ops::ControlFlow;

use foveate::train::{Overrides, Run};
use foveate::{Detector, Model, Picture, Tiling};
use foveate_data::synthetic::Shapes;
use foveate_data::{Object, write_atomic};
use serde_json::json;

use crate::support::{CPU, TestDirectory};

/// Five by four images of shapes, from the one with this number on, and their objects.
fn mosaic(first: usize) -> (Picture, Vec<Object>) {
    let (mut pixels, mut all) = (vec![0; 320 * 256 * 3], Vec::new());
    for directory in 0..20 {
        let (image, objects) = Shapes { images: 1, size: 64, seed: 5 }.picture(first + directory);
        let (left, top) = (directory % 5 * 64, directory / 5 * 64);
        for (row, levels) in image.pixels().chunks(64 * 3).enumerate() {
            pixels[((top + row) * 320 + left) * 3..][..64 * 3].copy_from_slice(levels);
        }
        let moved = |one: Object| Object::new(one.class, one.bounds.translate(left as f64, top as f64));
        all.extend(objects.into_iter().map(moved));
    }
    (Picture::from_rgb(320, 256, pixels).unwrap(), all)
}

/// Writes the set `large`, of five mosaics to train on and one to validate on.
fn write_mosaics(directory: &TestDirectory) {
    for number in 0..6 {
        let ((image, objects), mut labels) = (mosaic(20 * number), String::new());
        for Object { class, bounds, .. } in objects {
            let bounds = bounds.scale(1.0 / 320.0, 1.0 / 256.0);
            let (x, y) = bounds.centre();
            writeln!(labels, "{class} {x} {y} {} {}", bounds.width(), bounds.height()).unwrap();
        }
        let name = format!("{}/{number}", if number < 5 { "train" } else { "val" });
        write_atomic(directory.path(&format!("large/images/{name}.png")), image.to_png().unwrap()).unwrap();
        write_atomic(directory.path(&format!("large/labels/{name}.txt")), labels).unwrap();
    }
    let config = "train: images/train\nval: images/val\nnames: [circle, square, triangle]\n";
    write_atomic(directory.path("large/data.yaml"), config).unwrap();
}

#[test]
fn tiles_find_each_shape_of_a_mosaic_once() {
    let directory = TestDirectory::with_trained_model();
    let (mut model, (large, objects)) =
        (Model::load(directory.path("trained.safetensors")).unwrap(), mosaic(0));
    let small = Shapes { images: 1, size: 64, seed: 0 }.picture(0).0;
    let plain = Detector::new(model.clone(), &CPU).unwrap().detect(&small).unwrap();
    model.preprocess.tile = Some(Tiling::default());
    let mut detector = Detector::new(model, &CPU).unwrap();
    let found = detector.detect_batch(&[small.clone(), large.clone(), small]).unwrap();
    assert_eq!([&found[0], &found[2]], [&plain; 2], "a small image is not cut");
    assert_eq!(found[1], detector.detect(&large).unwrap());

    let boxes_on = |object: &Object| {
        let own = found[1].iter().filter(|found| found.class == object.class);
        own.filter(|found| found.bounds.to_f64().fraction_inside(&object.bounds) > 0.5).count()
    };
    let counts: Vec<_> = objects.iter().map(boxes_on).collect();
    assert!(counts.iter().all(|&count| count <= 1), "{counts:?}");
    assert!(counts.iter().sum::<usize>() * 10 >= objects.len() * 9, "{counts:?}");
}

#[test]
fn a_model_learns_from_tiles_and_remembers_them() {
    let directory = TestDirectory::new(4);
    write_mosaics(&directory);
    let run = directory.json("train --tile large TINY --epochs 9 --set optimiser.rate=0.02 --out run");
    let map = |flags: &str| {
        directory.json(&format!("eval large --model run --device cpu {flags}"))["metrics"]["AP50"].as_f64()
    };
    assert!(map("") > Some(0.75) && map("--no-tile") < Some(0.3), "{:?} {:?}", map(""), map("--no-tile"));
    assert_eq!(map(""), run["validation"]["metrics"]["AP50"].as_f64());
    assert_eq!(directory.json("info run")["tile"], json!({"size": [64, 64], "overlap": 0.4}));

    assert!(directory.run("export run --out run.onnx", 0).1.contains("one tile"));
    directory.run("export run --no-tile --out plain.safetensors", 0);
    assert!(!String::from_utf8_lossy(&directory.read("plain.safetensors")).contains("tile\\\""));
    let found = |arguments: &str| directory.json(&format!("detect {arguments} --device cpu"));
    let remembered = found("large/images/val --model run");
    assert_eq!(remembered, found("--model plain.safetensors --tile large/images/val"));
    assert_eq!(remembered, found("large/images/val --model plain.safetensors --tile-size 64"));
    assert_ne!(remembered, found("large/images/val --model run --tile-overlap 0.2"));
    directory.assert_fails("detect large --tile --no-tile", 2, "--no-tile");
    directory.assert_fails("detect large --tile-overlap 0.9", 2, "0.75");
    directory.assert_fails("train large --tile --arch fast-rcnn --set model.pretrained=false", 1, "tiles");
}

#[test]
fn neither_a_break_nor_the_cache_changes_a_run_on_tiles() {
    let directory = TestDirectory::new(4);
    write_mosaics(&directory);
    let mut settings = directory.settings();
    (settings.data, settings.epochs, settings.model.tile_size) =
        (vec![directory.path("large")], Some(1), Some(128));
    let to_the_end = |run: Run| run.train(|_| ControlFlow::Continue(())).unwrap().model;
    let whole = to_the_end(Run::start(settings.clone(), directory.path("whole")).unwrap());
    settings.cache_mb = Some(0);
    Run::start(settings, directory.path("broken")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    assert!(whole == to_the_end(Run::resume(directory.path("broken"), &Overrides::default()).unwrap()));
}

#[test]
fn without_validation_the_report_detects_in_one_tile_of_each_image() {
    let directory = TestDirectory::new(4);
    write_mosaics(&directory);
    directory.run("train --tile large TINY --epochs 1 --set validation.enabled=false --out run", 0);
    assert_eq!(directory.text("run/report.html").matches("detected in one tile").count(), 5);
}
