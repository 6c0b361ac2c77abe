//! `detect --save-labels`.

use foveate::{BoundingBox, Dataset, Picture};
use foveate_data::{Format, write_atomic};
use serde_json::Value;

use crate::support::TestDirectory;

/// Two images of one name, one that its EXIF data turns, and one with nothing in it.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::with_trained_model();
    let shapes = |number: u32| directory.read(&format!("shapes/JPEGImages/{number:05}.jpg"));
    let wide = Picture::decode(&shapes(2)).unwrap();
    let wide = foveate_data::resize::resize(&wide, 96, 64, foveate_data::resize::Filter::Smooth).unwrap();
    let exif =
        b"\xff\xd8\xff\xe1\0\x22Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let files = [
        ("a/same.jpg", shapes(0)),
        ("b/same.jpg", shapes(1)),
        ("turned.jpg", [&exif[..], &wide.to_jpeg(95).unwrap()[2..]].concat()),
        ("plain.png", Picture::from_rgb(64, 64, vec![114; 64 * 64 * 3]).unwrap().to_png().unwrap()),
    ];
    for (name, bytes) in files {
        write_atomic(directory.path(&format!("new/{name}")), bytes).unwrap();
    }
    directory
}

#[test]
fn drafts_in_every_format_read_back_as_what_was_detected() {
    let directory = create_directory();
    for format in Format::ALL {
        let call =
            format!("detect new new/plain.png --model trained.safetensors --json --save-labels {format}");
        let (stdout, stderr) = directory.run(&format!("{call} --out {format}"), 0);
        assert!(stderr.contains(&format!("model-labelled {format} drafts of 4 images")), "{stderr}");
        assert!(directory.text(&format!("{format}/README.md")).contains("Model-labelled"));
        directory.run(&format!("check {format}"), 0);

        let data = Dataset::open(directory.path(format.name())).unwrap();
        let samples = &data.split("all").unwrap().samples;
        assert_eq!((data.format, samples.len()), (format, 4));
        assert!(samples.iter().all(|sample| sample.is_draft), "{format}");
        for line in stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let (image, expected) = (line["image"].as_str().unwrap(), line["detections"].as_array().unwrap());
            let sample = samples
                .iter()
                .find(|sample| sample.picture.read().unwrap() == directory.read(image))
                .unwrap();
            assert_eq!(sample.height, if image.contains("turned") { 96 } else { 64 });
            assert_eq!(
                (sample.objects.len(), expected.is_empty()),
                (expected.len(), image.contains("plain"))
            );
            for (object, found) in sample.objects.iter().zip(expected) {
                let bounds: BoundingBox<f64> = serde_json::from_value(found["box"].clone()).unwrap();
                assert!(
                    found["class"] == data.classes[object.class] && bounds.iou(&object.bounds) > 0.99,
                    "{format}"
                );
            }
        }
    }
    directory.run("train yolo TINY --epochs 1", 0);
}

#[test]
fn drafts_with_no_box_at_all_read_back_as_empty_images() {
    let directory = create_directory();
    for format in Format::ALL {
        directory.run(
            &format!(
                "detect new/plain.png --model trained.safetensors --save-labels {format} --out {format}"
            ),
            0,
        );
        let data = Dataset::open(directory.path(format.name())).unwrap();
        let boxes: Vec<_> =
            data.split("all").unwrap().samples.iter().map(|sample| sample.objects.len()).collect();
        assert_eq!((data.format, boxes), (format, vec![0]));
    }
    directory.run("train shapes kitti TINY --epochs 1", 0);
}

#[test]
fn drafts_never_go_among_the_users_files() {
    let test_directory = create_directory();
    let (call, before) =
        ("detect new --model trained.safetensors --save-labels yolo", test_directory.read("new/turned.jpg"));
    test_directory.assert_fails(&format!("{call} --out new"), 1, "not an empty directory");
    for directory in ["runs/labels", "runs/labels-2"] {
        assert!(test_directory.run(call, 0).0.contains(&format!("to {directory};")));
    }
    assert_eq!(
        (test_directory.path("new").read_dir().unwrap().count(), test_directory.read("new/turned.jpg")),
        (4, before)
    );

    write_atomic(test_directory.path("new/bad.jpg"), "not an image").unwrap();
    assert!(test_directory.run(call, 1).0.contains("drafts of 4 images"));
}

#[test]
fn a_second_run_reads_neither_drawings_nor_copies() {
    let directory = create_directory();
    let call = "detect new --model trained.safetensors --json";
    let expected = directory.run(call, 0).0;
    for options in ["--out new/drawn", "--out new", "--save-labels yolo --out new/runs/labels", ""] {
        assert_eq!(directory.run(format!("{call} {options}").trim(), 0).0, expected, "{options}");
    }
    assert_eq!(directory.run("detect new/drawn --model trained.safetensors --json", 0).0.lines().count(), 4);
}
