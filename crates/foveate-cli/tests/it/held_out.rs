//! Which images and class names `eval` and `quantize` score a trained model on.

use std::fs;

use foveate::{Model, Storage};
use serde_json::{Value, json};

use crate::support::TestDirectory;

/// One epoch that leaves a trained model's quality as it is.
const FINE_TUNE: &str =
    "--from trained.safetensors --size 64 --device cpu --threads 1 --epochs 1 --lr 0.0001";

/// A directory whose `trained.safetensors` has no record of its data.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::with_trained_model();
    let mut model = Model::open(directory.path("trained.safetensors")).unwrap();
    model.origin.data = None;
    model.save(directory.path("trained.safetensors"), Storage::F32).unwrap();
    directory
}

/// The scores of `eval` with these arguments, and what it printed besides.
fn evaluate(directory: &TestDirectory, arguments: &str) -> (Value, String) {
    let (stdout, log) = directory.run(&format!("eval {arguments} --device cpu --json"), 0);
    (serde_json::from_str(&stdout).unwrap(), log)
}

#[track_caller]
fn assert_scores_validation_images(directory: &TestDirectory, arguments: &str, run: &Value, count: usize) {
    let (scores, log) = evaluate(directory, arguments);
    assert!(log.contains(&format!("split=held-out ({count} images)")) && !log.contains("inflates"), "{log}");
    assert!(scores["map"].as_f64() > Some(0.3), "{scores}");
    assert_eq!(scores["classes"], run["validation"]["classes"]);
}

#[test]
fn a_dataset_without_splits_is_scored_on_the_held_out_images_wherever_it_is() {
    let directory = create_directory();
    fs::remove_dir_all(directory.path("shapes/ImageSets")).unwrap();
    let run = directory.json(&format!("train shapes {FINE_TUNE} --out run"));
    fs::copy(directory.path("run/model.safetensors"), directory.path("copy.safetensors")).unwrap();
    directory.run("convert shapes converted --to cvat", 0);
    for arguments in
        ["shapes --model run", "shapes --model run/model.safetensors", "converted --model copy.safetensors"]
    {
        assert_scores_validation_images(&directory, arguments, &run, 22);
    }
    let (scores, _) = evaluate(&directory, "shapes --model run --split all");
    assert!(scores["notes"].to_string().contains("122 of the 144 images were trained on"), "{scores}");

    let quantised = directory.json("quantize run shapes --out small.safetensors --threads 1 --precision f32");
    assert_eq!((&quantised["pictures"], &quantised["map"]["f32"]), (&json!(22), &run["validation"]["map"]));
    assert!(
        evaluate(&directory, "shapes --model small.safetensors").1.contains("split=held-out (22 images)")
    );
}

#[test]
fn one_directory_named_as_every_split_is_scored_on_the_held_out_images() {
    let directory = create_directory();
    directory.run("convert shapes yolo --to yolo", 0);
    let config =
        "train: images/train\nval: images/train\ntest: images/train\nnames: [circle, square, triangle]\n";
    fs::write(directory.path("yolo/data.yaml"), config).unwrap();
    let run = directory.json(&format!("train yolo {FINE_TUNE} --out run"));
    assert_scores_validation_images(&directory, "yolo --model run", &run, 14);
}

#[test]
fn a_resplit_replaces_val_but_not_test() {
    let directory = create_directory();
    let run = directory.json(&format!("train shapes {FINE_TUNE} --set split.resplit=true --out run"));
    let (_, log) = evaluate(&directory, "shapes --model run");
    assert!(log.contains("split=test (24 images)") && !log.contains("trained on"), "{log}");
    assert_eq!(directory.json("quantize run shapes --out small.safetensors --precision f32")["pictures"], 18);
    assert!(evaluate(&directory, "shapes --model run --split val").1.contains("images were trained on"));
    fs::remove_file(directory.path("shapes/ImageSets/Main/test.txt")).unwrap();
    assert_scores_validation_images(&directory, "shapes --model run", &run, 18);
}

#[test]
fn a_test_image_that_an_earlier_run_trained_on_is_named() {
    let directory = TestDirectory::new(8);
    directory.run("train shapes TINY --epochs 1 --out first", 0);
    directory.run("shapes other --pictures 4 --size 64 --seed 1", 0);
    directory.run("train other --from first --epochs 1 --device cpu --out second", 0);
    fs::copy(directory.path("shapes/JPEGImages/00000.jpg"), directory.path("shapes/JPEGImages/00011.jpg"))
        .unwrap();
    let (_, log) = evaluate(&directory, "shapes --model second --split test");
    assert!(log.contains("1 of the 2 images were trained on, which inflates the scores: 00011.jpg"), "{log}");
}

#[test]
fn a_large_run_keeps_its_complete_record_beside_the_model() {
    let directory = TestDirectory::new(1);
    directory.run("shapes large --pictures 1500 --size 32", 0);
    fs::remove_dir_all(directory.path("large/ImageSets")).unwrap();
    let flags =
        "--from tiny.safetensors --size 32 --device cpu --threads 1 --epochs 1 --set split.val_share=0.5";
    directory.run(&format!("train large {flags} --out run"), 0);
    assert!(
        evaluate(&directory, "large --model run/model.safetensors")
            .1
            .contains("split=held-out (1125 images)")
    );
    fs::copy(directory.path("run/model.safetensors"), directory.path("copy.safetensors")).unwrap();
    let (_, log) = evaluate(&directory, "large --model copy.safetensors");
    assert!(log.contains("split=held-out (1024 images)") && log.contains("split.json"), "{log}");
}

#[test]
fn classes_that_training_renamed_or_merged_are_scored_by_their_new_names() {
    let directory = create_directory();
    directory.edit_labels("circle", "Kreis");
    let rules = "--set classes.rename.Kreis=circle --set classes.rename.triangle=square";
    let run = directory.json(&format!("train shapes {FINE_TUNE} {rules} --out run"));
    let (scores, _) = evaluate(&directory, "shapes --model run --split val");
    assert!(scores["classes"]["circle"].as_f64() > Some(0.7), "{scores}");
    assert_eq!(scores["classes"], run["validation"]["classes"]);
    let (kept, _) = evaluate(&directory, "shapes --model run --split val --keep Kreis");
    assert_eq!(kept["classes"], json!({"circle": scores["classes"]["circle"]}));
    assert_eq!(
        directory.json("quantize run shapes --out small.safetensors --precision f32")["map"]["f32"],
        scores["map"]
    );
}

#[test]
fn a_class_that_the_model_or_the_results_lack_is_named() {
    let directory = create_directory();
    directory.run(
        "eval shapes --model trained.safetensors --device cpu --keep circle,square --submission sent",
        0,
    );
    let scores = directory.json("eval shapes --detections sent");
    assert!(
        scores["notes"][0].as_str().unwrap().ends_with("no detection of these classes: triangle"),
        "{scores}"
    );
    directory.edit_labels("triangle", "wedge");
    let (scores, _) = evaluate(&directory, "shapes --model trained.safetensors");
    let note = scores["notes"][0].as_str().unwrap();
    assert!(note.contains("the model has no class") && note.ends_with(": wedge"), "{note}");
}

#[test]
fn a_class_in_another_case_is_scored_after_keep_classes_and_from_result_files() {
    let directory = create_directory();
    directory.edit_labels("triangle", "Triangle");
    directory.run(&format!("train shapes {FINE_TUNE} --keep-classes --out run"), 0);
    assert_eq!(directory.json("info run")["classes"][2], "triangle");
    let (scores, _) = evaluate(&directory, "shapes --model run --split val");
    assert!(scores["classes"]["Triangle"].as_f64() > Some(0.7), "{scores}");

    let images: String = (96..120).map(|number| format!(" shapes/JPEGImages/{number:05}.jpg")).collect();
    let (lines, _) =
        directory.run(&format!("detect{images} --model run --device cpu --conf 0.005 --json"), 0);
    fs::write(directory.path("found.jsonl"), lines).unwrap();
    assert_eq!(
        directory.json("eval shapes --split val --detections found.jsonl")["classes"],
        scores["classes"]
    );
}

#[test]
fn joined_datasets_share_their_classes_and_each_is_validated() {
    let directory = create_directory();
    directory.run("shapes other --pictures 40 --size 64 --seed 1", 0);
    fs::remove_dir_all(directory.path("other/ImageSets")).unwrap();
    directory.edit_labels("circle", "Circle");
    let (_, log) = directory.run(&format!("train shapes other shapes {FINE_TUNE} --out run"), 0);
    // Twice the 96 of `shapes` and 51 of the 60 others; the 24 of `shapes` once and the 9 that are left.
    assert!(log.contains("3 classes in 243 images; 33 more held out"), "{log}");
    assert_eq!(directory.json("info run")["classes"], json!(["Circle", "square", "triangle"]));
    let (scores, log) = evaluate(&directory, "other --model run");
    assert!(
        log.contains("split=held-out (9 images)") && scores["classes"]["circle"].as_f64() > Some(0.7),
        "{log}"
    );
    directory
        .run(&format!("train shapes other {FINE_TUNE} --set classes.rename.circle=Circle --out renamed"), 0);
}
