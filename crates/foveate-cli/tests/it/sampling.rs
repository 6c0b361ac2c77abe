//! Runs on sets that are mostly empty images.

use std::fs;
use std::ops::ControlFlow;

use foveate::train::{Overrides, Run, Settings};
use foveate::{Model, Storage};

use crate::support::TestDirectory;

/// Forty training images, of which only the first six have labels.
fn mostly_empty() -> TestDirectory {
    let directory = TestDirectory::new(40);
    for number in 6..40 {
        let name = format!("shapes/Annotations/{number:05}.xml");
        let text = directory.text(&name);
        fs::write(directory.path(&name), format!("{}</annotation>", &text[..text.find("<object>").unwrap()]))
            .unwrap();
    }
    directory
}

fn steps_of_one_epoch(run: Run) -> u64 {
    run.train(|_| ControlFlow::Continue(())).unwrap().history[0].step
}

#[test]
fn an_epoch_takes_a_few_of_the_empty_images_and_the_config_says_so() {
    let directory = mostly_empty();
    let settings = Settings { epochs: Some(1), batch: Some(2), ..directory.settings() };
    // 30%, rounded up, is three empty images.
    assert_eq!(steps_of_one_epoch(Run::start(settings, directory.path("run")).unwrap()), 5);
    assert!(directory.text("run/config.toml").contains("[sampling]\nempty_share = 0.3\n"));
    directory.assert_fails("train shapes TINY --set sampling.rare_share=2", 2, "at most 1");

    let even = TestDirectory::new(8);
    Run::start(even.settings(), even.path("run")).unwrap();
    assert!(!even.text("run/config.toml").contains("sampling"));
}

#[test]
fn a_checkpoint_without_the_setting_shows_every_image() {
    let directory = mostly_empty();
    Run::start(Settings { epochs: Some(1), batch: Some(2), ..directory.settings() }, directory.path("run"))
        .unwrap();
    let path = directory.path("run/checkpoint.safetensors");
    let (model, mut attachments) = Model::load_with_attachments(&path).unwrap();
    attachments.state["settings"].as_object_mut().unwrap().remove("sampling").unwrap();
    attachments.state.as_object_mut().unwrap().remove("steps_per_epoch").unwrap();
    fs::remove_file(directory.path("run/config.toml")).unwrap();
    model.save_with_attachments(&path, Storage::F32, &attachments).unwrap();
    assert_eq!(steps_of_one_epoch(Run::resume(directory.path("run"), &Overrides::default()).unwrap()), 20);
}
