//! The anchor-free detector's refinement head.

use std::ops::ControlFlow;
use std::time::Duration;

use foveate::train::{Overrides, Run, Settings};
use foveate::{Detector, Model, Picture, RefinementHead, Storage};

use crate::support::{CPU, TestDirectory};

const TRAINED: &str = "--from trained.safetensors --device cpu --threads 1";

fn eager(model: Model) -> Detector {
    let mut detector = Detector::new(model, &CPU).unwrap();
    detector.thresholds.confidence = Some(0.01);
    detector
}

fn refined(mut settings: Settings, epochs: usize, refine_epochs: usize) -> Settings {
    settings.model.refine = Some(true);
    Settings { epochs: Some(epochs), refine_epochs: Some(refine_epochs), ..settings }
}

#[test]
fn an_untrained_refinement_head_changes_no_detection() {
    let directory = TestDirectory::with_trained_model();
    let alone = Model::open(directory.path("trained.safetensors")).unwrap();
    let model = alone.clone().with_refinement_head(RefinementHead::default_head(), 0).unwrap();
    assert!(Model::from_bytes(&model.to_bytes(Storage::F32).unwrap()).unwrap() == model);
    assert!(model.clone().without_refinement_head() == alone);

    let ([mut alone, mut detector], mut looks) = ([alone, model].map(eager), 0);
    for number in 0..8 {
        let image = Picture::open(directory.path(&format!("shapes/JPEGImages/{number:05}.jpg"))).unwrap();
        let found = alone.detect(&image).unwrap();
        assert_eq!(detector.detect(&image).unwrap(), found);
        let traces =
            detector.trace(&detector.loader().picture(&image).unwrap(), detector.thresholds).unwrap();
        assert_eq!(traces.iter().map(|trace| trace.detection).collect::<Vec<_>>(), found);
        for trace in traces {
            let is_uncertain = (0.02..0.8).contains(&trace.detection.score);
            assert_eq!(trace.glimpses.len(), if is_uncertain { 2 } else { 0 });
            looks += usize::from(is_uncertain);
        }
    }
    assert!(looks > 0);
}

#[test]
fn a_refinement_head_mends_a_detector_whose_boxes_are_off() {
    let directory = TestDirectory::with_trained_model();
    let mut model = Model::open(directory.path("trained.safetensors")).unwrap();
    let mut shift = |name: &str, changes: &[f32]| {
        let biases = &mut model.network.weights[model.network.graph.find(name).unwrap().0];
        biases.iter_mut().zip(changes).for_each(|(bias, change)| *bias += change);
    };
    shift("head.box.bias", &[0.3, 0.3, -0.1, -0.1]);
    shift("head.class.bias", &[-1.0; 3]);
    model.save(directory.path("trained.safetensors"), Storage::F32).unwrap();
    directory.run(&format!("train shapes {TRAINED} --refine --epochs 0 --set refine_epochs=12 --out run"), 0);

    let score = |flags: &str| {
        directory.json(&format!("eval shapes --protocol coco --device cpu --model {flags}"))["map"]
            .as_f64()
            .unwrap()
    };
    let [before, alone, after] = ["trained.safetensors", "run --no-refine", "run"].map(score);
    assert!(alone == before && after > before + 0.08, "{before} {alone} {after}");
}

#[test]
fn the_detector_trains_as_without_and_stopping_at_any_step_changes_no_bit() {
    let directory = TestDirectory::new(20);
    let to_the_end = |settings, name| {
        Run::start(settings, directory.path(name)).unwrap().train(|_| ControlFlow::Continue(())).unwrap()
    };
    let (settings, mut fractions) = (refined(directory.settings(), 2, 2), vec![0.0]);
    let (whole, plain) = (
        to_the_end(settings.clone(), "whole"),
        to_the_end(Settings { epochs: Some(2), ..directory.settings() }, "plain"),
    );
    let alone = whole.model.clone().without_refinement_head();
    assert!((alone.network, alone.thresholds) == (plain.model.network, plain.model.thresholds));
    assert_eq!(whole.unrefined_map(), plain.scores.map(|scores| scores.map));

    let mut run = Run::start(settings, directory.path("broken")).unwrap();
    let mut stop = |progress: foveate::train::Progress| {
        fractions.push(progress.share);
        ControlFlow::Break(())
    };
    while !run.train(&mut stop).unwrap().is_finished {
        run = Run::resume(directory.path("broken"), &Overrides::default()).unwrap();
    }
    assert!(
        fractions.len() == 13 && fractions.is_sorted() && (fractions[6], fractions[12]) == (0.5, 1.0),
        "{fractions:?}"
    );
    assert!(directory.read("broken/model.safetensors") == directory.read("whole/model.safetensors"));
    let metrics = directory.text("broken/metrics.csv");
    assert!(metrics.lines().all(|line| line.split(',').count() == 11), "{metrics}");
}

#[test]
fn a_time_budget_ends_both_phases() {
    let directory = TestDirectory::new(12);
    let settings = Settings {
        time: Some(Duration::from_secs(1)),
        ..refined(directory.settings(), 1_000_000, 1_000_000)
    };
    let outcome =
        Run::start(settings, directory.path("run")).unwrap().train(|_| ControlFlow::Continue(())).unwrap();
    assert!(
        outcome.is_finished && outcome.model.refinement_head.is_some() && outcome.unrefined_map().is_some()
    );
}

#[test]
fn it_goes_through_every_command() {
    let directory = TestDirectory::with_trained_model();
    directory.run(&format!("train shapes {TRAINED} --refine --epochs 1 --set glimpses.steps=2 --out run"), 0);
    assert!(directory.text("run/report.html").contains("Mean glimpse 1 size"));
    let [with, without] = ["run", "run --no-refine"].map(|model| directory.json(&format!("info {model}")));
    assert!(with["refine"] == true && without["refine"] == false);
    assert!(
        ["parameters", "bytes_f32", "gflops"].iter().all(|key| with[key].as_f64() > without[key].as_f64())
    );
    for mode in ["infer", "train"] {
        directory.run(&format!("bench run --mode {mode} --runs 1 --seconds 0 --device cpu"), 0);
    }

    let explained = directory.run("explain shapes --model run --refine --out drawn --json --device cpu", 0).0;
    let lines: Vec<serde_json::Value> =
        explained.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut found = lines.iter().flat_map(|line| line["detections"].as_array().unwrap());
    let drawn = found.find(|found| found["drawing"].is_string()).unwrap();
    assert!(drawn["glimpses"].as_array().unwrap().len() == 1 && drawn["proposal"] != drawn["box"]);
    assert!(directory.path(drawn["drawing"].as_str().unwrap()).is_file());

    directory.assert_fails("export run --out run.onnx", 1, "--no-refine exports the detector alone");
    directory.run("export run --no-refine --out run.onnx --device cpu", 0);

    // A detector that changes needs a new refinement head, which keeps the old one's settings.
    directory.run("train shapes --from run --epochs 1 --device cpu --threads 1 --out next", 0);
    let refinement = Model::open(directory.path("next")).unwrap().refinement_head.unwrap();
    assert_eq!(refinement.head.glimpses.unwrap().steps, 2);
}

#[test]
fn ablate_varies_it() {
    let directory = TestDirectory::new(12);
    let table = directory.json(
        "ablate shapes TINY --epochs 1 --vary refine=false,true --set regions.hidden=8 --seeds 1 --out both",
    );
    assert!(table["variants"][0]["gflops"].as_f64() < table["variants"][1]["gflops"].as_f64());
}

#[test]
fn what_cannot_be_refined_is_refused() {
    let directory = TestDirectory::new(4);
    directory.assert_fails("detect shapes --json --refine", 1, "`foveate train DATA --refine`");
    directory.assert_fails(
        "eval shapes --model tiny.safetensors --refine",
        1,
        "--from tiny.safetensors --refine",
    );
    directory.assert_fails("info --arch ssd --refine", 1, "for the anchor-free detector");
    directory.assert_fails("train shapes TINY --epochs 0", 2, "at least 1");
    directory.assert_fails("train shapes TINY --set refine_epochs=2", 1, "needs --refine");
    directory.assert_fails("train shapes --refine --epochs 0", 1, "does not know");

    let model = Model::open(directory.path("tiny.safetensors")).unwrap();
    let mut model = model.with_refinement_head(RefinementHead::default_head(), 0).unwrap();
    model.refinement_head = Model::embedded()
        .unwrap()
        .with_refinement_head(RefinementHead::default_head(), 0)
        .unwrap()
        .refinement_head;
    assert!(model.validate().is_err());
}
