//! Selective search, Fast R-CNN and AOD through the commands.

use std::fs;
use std::ops::ControlFlow;

use foveate::train::{Overrides, Run, Settings};
use foveate::{BoundingBox, Dataset, Model, Picture};
use serde_json::Value;

use crate::support::{CPU, TestDirectory};

/// A light Fast R-CNN on a random, frozen backbone.
const SMALL: &str =
    "--size 64x64 --device cpu --threads 1 --epochs 1 --set freeze=backbone --set validation.enabled=false";
const NEW: &str =
    "--arch fast-rcnn --set model.pretrained=false --set regions.hidden=16 --set regions.proposals=20";

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn selective_search_covers_the_shapes_and_repeats_on_any_threads() {
    let directory = TestDirectory::new(12);
    fs::write(directory.path("dot.png"), Picture::from_rgb(1, 1, vec![9; 3]).unwrap().to_png().unwrap())
        .unwrap();
    assert_eq!(directory.json("propose dot.png")["boxes"], serde_json::json!([[0.0, 0.0, 1.0, 1.0]]));

    let found = directory.run("propose shapes --json --threads 1", 0).0;
    for _ in ["filling the cache", "reading it"] {
        assert_eq!(directory.run("propose shapes --json --threads 3 --cache", 0).0, found);
    }
    assert_ne!(directory.run("propose shapes --json --seed 1", 0).0, found);
    let (data, mut overlaps) = (Dataset::open(directory.path("shapes")).unwrap(), Vec::new());
    for line in lines(&found) {
        let boxes: Vec<BoundingBox<f64>> = serde_json::from_value(line["boxes"].clone()).unwrap();
        let mut samples = data.splits.iter().flat_map(|split| &split.samples);
        let sample =
            samples.find(|sample| sample.picture.path().ends_with(line["image"].as_str().unwrap())).unwrap();
        let best = |bounds| boxes.iter().map(|proposal| proposal.iou(&bounds)).fold(0.0, f64::max);
        overlaps.extend(sample.objects.iter().map(|object| best(object.bounds)));
    }
    assert!(overlaps.iter().sum::<f64>() > 0.75 * overlaps.len() as f64, "{overlaps:?}");
}

#[test]
fn aod_starts_as_its_fast_rcnn_and_goes_through_every_command() {
    let directory = TestDirectory::new(12);
    directory.run(&format!("train shapes --out fast {NEW} {SMALL}"), 0);
    directory
        .run(&format!("train shapes --out still --from fast --arch aod --set optimiser.rate=0 {SMALL}"), 0);
    let best = |model: &str| {
        let found = lines(
            &directory.run(&format!("detect shapes --json --conf 0 --device cpu --model {model}"), 0).0,
        );
        found.iter().map(|line| line["detections"][0]["score"].as_f64().unwrap()).collect::<Vec<_>>()
    };
    assert!(best("fast").iter().zip(best("still")).all(|(fast, aod)| (fast - aod).abs() < 1e-3));

    directory
        .run(&format!("train shapes --out aod --from fast --arch aod --set glimpses.steps=2 {SMALL}"), 0);
    assert_eq!(directory.json("info aod")["arch"], "aod");
    assert!(directory.text("aod/metrics.csv").contains(",return,glimpse_1_size,"));
    assert!(directory.text("aod/report.html").contains("Mean glimpse 1 size"));
    assert!(directory.json("eval shapes --model aod --device cpu")["map"].is_f64());
    assert!(
        directory.json("bench aod --mode train --batch 1 --runs 1 --seconds 0 --device cpu")["median_ms"]
            .is_f64()
    );

    let mut model = Model::open(directory.path("aod")).unwrap();
    model.thresholds = Some(vec![0.1; 3]);
    model.save(directory.path("eager.safetensors"), foveate::Storage::F32).unwrap();
    let explained = lines(
        &directory.run("explain shapes --model eager.safetensors --out drawn --json --device cpu", 0).0,
    );
    let first = &explained[0]["detections"][0];
    assert_eq!(first["glimpses"].as_array().unwrap().len(), 1);
    assert!(directory.path(first["drawing"].as_str().unwrap()).is_file());
}

#[test]
fn proposals_come_from_a_file_and_a_missing_image_is_named() {
    let directory = TestDirectory::new(12);
    let listed = directory.run("propose shapes --json --top 5", 0).0;
    fs::write(directory.path("all.jsonl"), &listed).unwrap();
    fs::write(directory.path("some.jsonl"), listed.split_once('\n').unwrap().1).unwrap();
    fs::write(directory.path("bad.jsonl"), "{\"image\": \"a.jpg\", \"boxes\": [[5, 5, 1, 1]]}").unwrap();
    directory.run(&format!("train shapes --out fast {NEW} {SMALL} --set proposals=all.jsonl"), 0);
    let found = lines(
        &directory.run("detect shapes --model fast --json --conf 0 --iou 1 --proposals all.jsonl", 0).0,
    );
    assert!(found.iter().all(|line| (3..=15).contains(&line["detections"].as_array().unwrap().len())));
    directory.assert_fails(
        "detect shapes --model fast --json --proposals some.jsonl",
        1,
        "has no line for this image",
    );
    directory.assert_fails("detect shapes --model fast --json --proposals bad.jsonl", 1, "x1 <= x2");
    directory.assert_fails("detect shapes --json --proposals all.jsonl", 1, "only fast-rcnn and aod");
    directory.assert_fails("info fast --set glimpses.steps=2", 1, "settings of aod");
    directory.assert_fails(
        &format!("train shapes {NEW} {SMALL} --set augment.mosaic=1"),
        1,
        "only by augment.flip",
    );
}

#[test]
fn neither_a_break_nor_a_cache_of_features_changes_a_bit() {
    let directory = TestDirectory::new(12);
    fs::write(directory.path("all.jsonl"), directory.run("propose shapes --json", 0).0).unwrap();
    let mut changes = Overrides::default();
    let pairs = "arch=aod size=64x64 model.pretrained=false freeze=backbone epochs=2 validation.enabled=false \
                 regions.hidden=16 regions.dropout=0.5 glimpses.baseline=moving-average";
    for (key, value) in pairs.split(' ').filter_map(|pair| pair.split_once('=')) {
        changes.set(key, value).unwrap();
    }
    let base = Settings {
        compute: CPU,
        proposals: Some(directory.path("all.jsonl")),
        ..Settings::new(directory.path("shapes"))
    };
    let settings = changes.apply(&base).unwrap();
    let to_the_end = |run: Run| run.train(|_| ControlFlow::Continue(())).unwrap().model.network.weights;
    let whole = to_the_end(Run::start(settings.clone(), directory.path("whole")).unwrap());

    let cached = Settings { feature_cache: Some(directory.path("features")), ..settings };
    Run::start(cached.clone(), directory.path("broken")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    assert!(whole == to_the_end(Run::resume(directory.path("broken"), &Overrides::default()).unwrap()));
    assert!(whole == to_the_end(Run::start(cached, directory.path("again")).unwrap()));

    // A model that starts from this one shares its features, whatever became of its subnormal weights.
    let mut model = Model::open(directory.path("again")).unwrap();
    let bias = model.network.graph.find("backbone.bn1.bias").unwrap().0;
    model.network.weights[bias][0] = 1e-40;
    model.save(directory.path("tiny.safetensors"), foveate::Storage::F32).unwrap();
    directory.run("train shapes TINY --epochs 1 --out next --set feature_cache=features", 0);
    assert_eq!(fs::read_dir(directory.path("features")).unwrap().count(), 1);
}

#[test]
fn a_resumed_run_refuses_edited_proposals_and_survives_a_deleted_image() {
    let directory = TestDirectory::new(8);
    let listed = directory.run("propose shapes --json --top 5", 0).0;
    fs::write(directory.path("all.jsonl"), &listed).unwrap();
    directory.run(&format!("train shapes --out fast {NEW} {SMALL} --set proposals=all.jsonl"), 0);
    fs::write(directory.path("all.jsonl"), directory.run("propose shapes --json --top 4", 0).0).unwrap();
    directory.assert_fails("train --resume fast", 1, "all.jsonl: the proposals have changed");
    fs::write(directory.path("all.jsonl"), &listed).unwrap();
    directory.run("train --resume fast", 0);

    let mut config = Overrides::default();
    config.read(&directory.path("fast/config.toml")).unwrap();
    let run = Run::start(config.apply(&Settings::default()).unwrap(), directory.path("again")).unwrap();
    fs::remove_file(directory.path("shapes/JPEGImages/00000.jpg")).unwrap();
    assert!(run.train(|_| ControlFlow::Continue(())).unwrap().is_finished);
    assert!(directory.text("again/report.html").contains("continues without this image"));
}
