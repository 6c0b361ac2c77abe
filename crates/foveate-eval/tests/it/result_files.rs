use std::path::{Path, PathBuf};

use foveate_data::{BoundingBox, Dataset, Result, files, write_atomic};
use foveate_eval::{Detection, Protocol, Results, Submission, evaluate};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use tempfile::TempDir;

const FOUND: Detection = Detection {
    sample: 1,
    class: 1,
    score: 0.75,
    bounds: BoundingBox { x1: 10.0, y1: 5.0, x2: 30.5, y2: 25.0 },
};

/// A COCO set without images, in a directory that also takes result files.
fn set() -> (TempDir, Dataset) {
    let directory = tempfile::tempdir().unwrap();
    let image = |id, name| json!({"id": id, "file_name": name, "width": 100, "height": 50});
    let labels = json!({
        "categories": [{"id": 3, "name": "light"}, {"id": 9, "name": "red light"}],
        "images": [image(json!(42), "a.jpg"), image(json!("07"), "b.jpg")],
        "annotations": [{"image_id": "07", "category_id": 9, "bbox": [10, 5, 20.5, 20]}],
    });
    write_atomic(directory.path().join("labels.json"), labels.to_string()).unwrap();
    let data = Dataset::open_labels(directory.path()).unwrap();
    (directory, data)
}

fn read(name: &str, contents: &str) -> Result<Results> {
    let (directory, data) = set();
    write_atomic(directory.path().join(name), contents).unwrap();
    Results::read(directory.path().join(name), &data, &data.splits[0])
}

fn submit(directory: &Path, data: &Dataset, protocol: Protocol) -> PathBuf {
    let out = directory.join(protocol.name());
    let submission = Submission {
        protocol,
        classes: &data.classes,
        split: &data.splits[0],
        detections: &[FOUND],
        outside_data: false,
    };
    submission.write(&out).unwrap();
    out
}

#[test]
fn submissions_have_each_benchmarks_form_and_read_back() {
    let (directory, data) = set();
    let forms = [
        (
            Protocol::Voc07,
            "results/VOC2007/Main/comp3_det_all_red light.txt",
            "07 0.75 11.000000 6.000000 30.500000 25.000000\n",
        ),
        (Protocol::Kitti, "07.txt", "red_light -1 -1 -10 10 5 30.5 25 -1 -1 -1 -1000 -1000 -1000 -10 0.75\n"),
        (Protocol::Coco, "detections.json", "\"category_id\":9,\"image_id\":\"07\""),
    ];
    for (protocol, name, expected) in forms {
        let out = submit(directory.path(), &data, protocol);
        let written = std::fs::read_to_string(out.join(name)).unwrap();
        assert!(expected.split(',').all(|part| written.contains(part)), "{written}");
        let back = Results::read(&out, &data, &data.splits[0]).unwrap();
        assert_eq!((back.detections, back.notes), (vec![FOUND], vec![]), "{protocol}");
    }
    assert_eq!(std::fs::read(directory.path().join("kitti/42.txt")).unwrap(), b"");
}

#[test]
fn detects_json_and_yolo_results_are_read_too() {
    let line = json!({"image": "shots/b.jpg", "detections": [{"class": "red light", "score": 0.75, "box": [10, 5, 30.5, 25]}]});
    assert_eq!(read("found.jsonl", &format!("{line}\n{line}\n")).unwrap().detections, [FOUND; 2]);
    let yolo = read("b.txt", "1 0.2025 0.3 0.205 0.4 0.75").unwrap().detections[0];
    assert!(
        yolo.bounds.iou(&FOUND.bounds) > 0.999_999 && Detection { bounds: FOUND.bounds, ..yolo } == FOUND
    );
}

#[test]
fn an_empty_array_scores_zero_and_an_unknown_category_is_said() {
    let (_directory, data) = set();
    let none = read("r.json", "[]").unwrap();
    assert_eq!(
        evaluate(&none.classes, &data.splits[0].samples, &none.detections, Protocol::Coco).unwrap().map,
        0.0
    );
    let unknown =
        read("r.json", r#"[{"image_id": 42, "category_id": 4, "bbox": [1, 1, 1, 1], "score": 1}]"#).unwrap();
    assert!(unknown.detections.is_empty() && unknown.notes[0].ends_with("ids: 4"));
}

#[test]
fn coco_results_for_a_set_without_ids_need_names_or_a_plain_start() {
    let directory = tempfile::tempdir().unwrap();
    for (frame, class) in [("000011", "ant"), ("000012", "bee"), ("000013", "cat")] {
        write_atomic(
            directory.path().join(format!("label_2/{frame}.txt")),
            format!("{class} 0 0 0 1 1 9 9 0 0 0 0 0 0 0"),
        )
        .unwrap();
    }
    let data = Dataset::open_labels(directory.path()).unwrap();
    let read = |path: &Path| Results::read(path, &data, &data.splits[0]).map(|results| results.detections);
    assert_eq!(read(&submit(directory.path(), &data, Protocol::Coco)).unwrap(), [FOUND]);
    let classes_of = |ids: [u8; 2]| {
        let records =
            ids.map(|id| json!({"image_id": 12, "category_id": id, "bbox": [1, 1, 1, 1], "score": 1}));
        write_atomic(directory.path().join("r.json"), json!(records).to_string()).unwrap();
        read(&directory.path().join("r.json")).map(|found| [found[0].sample, found[0].class, found[1].class])
    };
    assert_eq!([classes_of([0, 1]).unwrap(), classes_of([1, 3]).unwrap()], [[1, 0, 1], [1, 0, 2]]);
    assert!(classes_of([1, 2]).unwrap_err().to_string().contains("from 0 or from 1"));
}

#[test]
fn faults_name_their_file_and_line() {
    let cases = [
        (
            "r.json",
            "[\n{\"image_id\": 1, \"category_id\": 3, \"bbox\": [1, 1, 1, 1], \"score\": 1}]",
            "r.json:2: result 0: the split all has no image \"1\"",
        ),
        (
            "r.json",
            "[{\"image_id\": 42, \"category_id\": 3, \"bbox\": [1, 1, 1, 1]}]",
            "missing field `score`",
        ),
        (
            "comp4_det_test_light.txt",
            "42 1 1 1 2 2\n43 1 1 1 2 2",
            "light.txt:2: the split all has no image \"43\"",
        ),
        ("light.txt", "42 nan 1 1 2 2", "light.txt:1: \"nan\" is not a finite number"),
        ("42.txt", "light 0 0 0 1 1 2 2 0 0 0 0 0 0 0", "42.txt:1: the line has no score"),
        ("42.txt", "Bus 0 0 0 1 1 2 2 0 0 0 0 0 0 0 1", "no class name in common"),
    ];
    for (name, contents, expected) in cases {
        let message = read(name, contents).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn mutated_result_files_are_refused_or_scored() {
    let ((directory, data), mut random) = (set(), ChaCha8Rng::seed_from_u64(1));
    for protocol in Protocol::ALL {
        let out = submit(directory.path(), &data, protocol);
        let path =
            files::walk(&out).map(Result::unwrap).max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        let original = std::fs::read_to_string(&path).unwrap();
        for _ in 0..150 {
            let (mut text, start) = (original.clone(), random.random_range(0..original.len() - 1));
            let token = ["", "-", " ", ",", "\n", "e300", "\"", "[", "9"][random.random_range(0..9)];
            text.replace_range(start..start + random.random_range(0..2), token);
            std::fs::write(&path, text).unwrap();
            if let Ok(results) = Results::read(&out, &data, &data.splits[0]) {
                let scores =
                    evaluate(&results.classes, &data.splits[0].samples, &results.detections, protocol)
                        .unwrap();
                assert!((0.0..=1.0).contains(&scores.map));
            }
        }
    }
}

#[test]
fn class_names_match_in_any_spelling() {
    let line = json!({"image": "b.jpg", "detections": [{"class": "Red-Light", "score": 0.75, "box": [10, 5, 30.5, 25]}]});
    let files = [
        ("found.jsonl", line.to_string()),
        ("RedLight.txt", "07 0.75 11 6 30.5 25".into()),
        ("det_Red_Light.txt", "07 0.75 11 6 30.5 25".into()),
        ("comp3_det_test_RED-LIGHT.txt", "07 0.75 11 6 30.5 25".into()),
    ];
    for (name, contents) in files {
        assert_eq!(read(name, &contents).unwrap().detections, [FOUND], "{name}");
    }
}
