//! What a run learns, chooses and writes.

use std::fs;
use std::ops::ControlFlow;
use std::time::Duration;

use foveate::train::{Freeze, Run, Settings};
use foveate::{Arch, Model, ModelSettings, Part, Picture, Size};

use crate::support::{CPU, TestDirectory};

#[test]
fn a_network_learns_the_shapes_from_nothing() {
    let directory = TestDirectory::with_trained_model();
    let scores = directory.json("eval shapes --model trained.safetensors --device cpu");
    assert_eq!(scores["protocol"], "voc12");
    assert!(
        scores["map"].as_f64() > Some(0.85) && scores["classes"]["triangle"].as_f64() > Some(0.7),
        "{scores}"
    );
    assert!(directory.json("eval shapes --model tiny.safetensors --device cpu")["map"].as_f64() < Some(0.2));
}

#[test]
fn only_ample_time_keeps_the_embedded_models_input_for_large_objects() {
    let directory = TestDirectory::new(1);
    directory.run("shapes large --pictures 4 --size 512", 0);
    let side = |seconds: Option<u64>| {
        let time = seconds.map(Duration::from_secs);
        let settings = Settings { time, compute: CPU, ..Settings::new(directory.path("large")) };
        Run::start(settings, directory.path(&seconds.unwrap_or(0).to_string()))
            .unwrap()
            .model()
            .preprocess
            .size[0]
    };
    assert_eq!([None, Some(599), Some(600)].map(side), [352, 352, 480]);
}

#[test]
fn a_run_records_itself_and_its_config_repeats_it() {
    let directory = TestDirectory::new(12);
    let summary = directory.json("train shapes TINY --epochs 3 --seed 4 --set optimiser.kind=sgd");
    assert_eq!((&summary["run"], &summary["epochs"]), (&"runs/shapes".into(), &3.into()));
    let metrics = directory.text("runs/shapes/metrics.csv");
    assert!(
        metrics.starts_with("epoch,step,seconds,rate,loss,box_loss,class_loss,val_map\n1,2,"),
        "{metrics}"
    );
    assert_eq!(metrics.lines().count(), 4);
    assert!(directory.text("runs/shapes/config.toml").contains("batch = 8"));
    assert_eq!(Model::open(directory.path("runs/shapes")).unwrap().thresholds.unwrap().len(), 3);

    directory.run("train --config runs/shapes/config.toml", 0);
    assert_eq!(
        directory.read("runs/shapes/model.safetensors"),
        directory.read("runs/shapes-2/model.safetensors")
    );
    directory.assert_fails("train shapes TINY --out runs/shapes", 1, "holds a run already");
}

#[test]
fn classes_can_be_merged_and_sets_joined_without_validation() {
    let directory = TestDirectory::new(8);
    directory.run("shapes more --pictures 4 --size 64 --seed 1", 0);
    let rules = "--set classes.rename.square=circle --set validation.enabled=false --set storage=f16";
    let (_, log) = directory.run(&format!("train shapes more TINY --epochs 1 --out run {rules}"), 0);
    assert!(log.contains("2 classes in 12 images; no validation"), "{log}");
    assert!(log.contains("Horizontal flips on (augment.flip=0.5); hue shifts on (augment.hue=9)"), "{log}");
    assert_eq!(directory.json("info run")["classes"], serde_json::json!(["circle", "triangle"]));
    assert!(directory.read("run/model.safetensors").len() < directory.read("tiny.safetensors").len() * 2 / 3);
    directory.assert_fails("train shapes TINY --set split.val=test", 1, "test split");
}

#[test]
fn frozen_layers_keep_their_bits_and_the_others_move() {
    let directory = TestDirectory::new(4);
    let new = ModelSettings {
        arch: Some(Arch::AnchorFree),
        pretrained: Some(false),
        size: Some(Size::Longer(64)),
        ..Default::default()
    };
    for (freeze, moving) in
        [(Freeze::Early, &[Part::LateBackbone, Part::Head][..]), (Freeze::Backbone, &[Part::Head])]
    {
        let mut settings =
            Settings { model: new.clone(), freeze: Some(freeze), epochs: Some(2), ..directory.settings() };
        (settings.optimiser.average, settings.validation.enabled) = (0.0, false);
        let run = Run::start(settings, directory.path(freeze.name())).unwrap();
        let before = run.model().clone();
        let after = run.train(|_| ControlFlow::Continue(())).unwrap().model.network.weights;
        let parts = before.parts().unwrap();
        for ((param, old), new) in before.network.graph.params.iter().zip(&before.network.weights).zip(&after)
        {
            let is_frozen = !moving.contains(&parts[&param.name]);
            assert!(!is_frozen || old == new, "{} moved", param.name);
            assert!(
                is_frozen || !param.name.starts_with("backbone") || param.dims.len() == 1 || old != new,
                "{} is stuck",
                param.name
            );
        }
    }
}

#[test]
fn wide_images_get_a_wide_input() {
    let directory = TestDirectory::new(4);
    let wide = Picture::from_rgb(384, 96, vec![90; 384 * 96 * 3]).unwrap().to_jpeg(80).unwrap();
    for image in fs::read_dir(directory.path("shapes/JPEGImages")).unwrap() {
        fs::write(image.unwrap().path(), &wide).unwrap();
    }
    directory.edit_labels("<width>64</width><height>64</height>", "");
    let mut settings = directory.settings();
    settings.model.size = None;
    let [width, height] = Run::start(settings, directory.path("run")).unwrap().model().preprocess.size;
    assert!(width >= 3 * height && width <= 2 * 384, "{width}x{height}");
}

#[test]
fn a_time_budget_ends_the_schedule() {
    let directory = TestDirectory::new(8);
    let summary = directory.json("train shapes TINY --time 1s --epochs 1000000 --out run");
    assert!(
        summary["epochs"].as_u64() < Some(1_000_000) && summary["validation"]["map"].is_number(),
        "{summary}"
    );
}

#[test]
fn a_damaged_image_is_named_and_the_rest_are_trained_on() {
    let directory = TestDirectory::new(8);
    let whole = directory.read("shapes/JPEGImages/00003.jpg");
    fs::write(directory.path("shapes/JPEGImages/00003.jpg"), &whole[..whole.len() / 2]).unwrap();
    directory.assert_fails("train shapes TINY --epochs 1 --out run", 1, "00003.jpg");
    assert_eq!(directory.json("info run")["origin"]["trained on"], "7 pictures of shapes");
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_spoils_nothing() {
    let directory = TestDirectory::new(8);
    let diverging = "--set optimiser.rate=1e30 --set optimiser.decay=10 --set validation.every=50";
    let (_, log) = directory.run(&format!("train shapes TINY --epochs 50 --out run {diverging}"), 1);
    assert!(log.contains("not finite"), "{log}");
    Model::load(directory.path("run/checkpoint.safetensors")).unwrap().validate().unwrap();
}

#[test]
fn the_report_is_one_file_and_shows_names_as_text() {
    let directory = TestDirectory::with_trained_model();
    directory.edit_labels("circle", "&lt;script&gt;");
    directory.run("train shapes --from trained.safetensors --size 64 --device cpu --epochs 1 --out run", 0);
    let page = directory.text("run/report.html");
    assert!(
        page.contains("&lt;script&gt;")
            && !page.contains("<script")
            && !page.contains("http:")
            && !page.contains("https:")
    );
    // Two losses, the validation, and three classes.
    assert_eq!(page.matches("<svg").count(), 6);
    assert!(page.contains("data:image/jpeg;base64,") && page.contains("Confusion"));
}

#[test]
fn a_new_class_is_found_within_a_few_steps() {
    let directory = TestDirectory::with_trained_model();
    let train = |flags: &str| {
        let call =
            format!("train shapes --from trained.safetensors --epochs 3 --device cpu --threads 1 {flags}");
        directory.json(&call)["validation"]["classes"]["disc"].as_f64()
    };
    let quick = train("--set classes.rename.circle=disc --out quick").unwrap();
    let slow = train("--set classes.rename.circle=disc --set optimiser.head_start=0 --out slow").unwrap();
    assert!(quick > 0.5 && quick > slow + 0.2, "{quick} {slow}");
    train("--out known");
    assert!(directory.text("quick/config.toml").contains("head_start = 120"));
    assert!(!directory.text("known/config.toml").contains("head_start"));

    let mut long = foveate::train::Settings { epochs: Some(100), ..directory.settings() };
    long.classes.rename.insert("circle".into(), "disc".into());
    let run = foveate::train::Run::start(long, directory.path("long")).unwrap();
    assert_eq!(run.settings().optimiser.head_start, None);
}
