//! The choice of the best epoch, early stopping, and the optimiser's flags.

use std::fmt::Write;
use std::ops::ControlFlow;

use foveate::Picture;
use foveate::train::{Outcome, Overrides, Run, Settings};
use foveate_data::write_atomic;

use crate::support::TestDirectory;

fn train_to_end(run: Run) -> Outcome {
    run.train(|_| ControlFlow::Continue(())).unwrap()
}

#[test]
fn a_run_stops_exactly_n_epochs_after_its_last_gain_and_resumes_to_the_same_model() {
    let directory = TestDirectory::new(16);
    let mut settings = Settings { epochs: Some(500), early_stop: Some(3), ..directory.settings() };
    (settings.optimiser.rate, settings.validation.every) = (Some(0.02), Some(2));
    let whole = train_to_end(Run::start(settings.clone(), directory.path("whole")).unwrap());
    let best_map = whole.history.iter().filter_map(|epoch| epoch.map).fold(0.0, f64::max);
    let last_gain = whole.history.iter().find(|epoch| epoch.map == Some(best_map)).unwrap().number;
    assert!(whole.is_finished && whole.has_stopped_early && best_map > 0.0);
    assert_eq!((whole.history.len(), whole.scores.unwrap().map), (last_gain + 3, best_map));

    let step_once = |run: Run| run.train(|_| ControlFlow::Break(())).unwrap();
    let mut outcome = step_once(Run::start(settings, directory.path("broken")).unwrap());
    while !outcome.is_finished {
        outcome = step_once(Run::resume(directory.path("broken"), &Overrides::default()).unwrap());
    }
    assert!(directory.read("broken/model.safetensors") == directory.read("whole/model.safetensors"));
    assert_eq!(directory.json("train --resume broken")["epochs"], last_gain + 3);
}

#[test]
fn flags_set_early_stopping_and_the_optimiser() {
    let directory = TestDirectory::new(8);
    let flags = "--epochs 50 --early-stop 2 --lr 0 --weight-decay 0.25 --freeze backbone";
    let summary = directory.json(&format!("train shapes TINY {flags} --out run"));
    assert!(summary["stopped_early"] == true && summary["epochs"].as_u64() < Some(50), "{summary}");
    let config = directory.text("run/config.toml");
    for line in ["early_stop = 2", "rate = 0.0", "decay = 0.25", "freeze = \"backbone\""] {
        assert!(config.lines().any(|own| own == line), "{line} is not in {config}");
    }
    assert_eq!(directory.json("train shapes TINY --epochs 6 --early-stop 0 --lr 0")["epochs"], 6);
    directory.assert_fails(
        "train shapes --early-stop 2 --set validation.enabled=false",
        2,
        "early_stop needs validation",
    );
    directory.assert_fails("train shapes --lr NaN", 2, "optimiser.rate");
}

#[test]
fn crowded_images_choose_the_best_epoch_by_uncapped_ap() {
    let directory = TestDirectory::new(1);
    for (index, split) in ["train", "val"].into_iter().enumerate() {
        // 144 bright squares of 12 px, 16 px apart.
        let is_bright =
            |pixel: usize| [pixel % 192, pixel / 192].iter().all(|at| (2..14).contains(&(at % 16)));
        let pixels =
            (0..192 * 192).flat_map(|pixel| [if is_bright(pixel) { 220 } else { 20 + index as u8 }; 3]);
        let image = Picture::from_rgb(192, 192, pixels.collect()).unwrap();
        let mut labels = String::new();
        for cell in 0..144 {
            let [x, y] = [cell % 12, cell / 12].map(|at| (f64::from(at) + 0.5) / 12.0);
            writeln!(labels, "0 {x} {y} 0.0625 0.0625").unwrap();
        }
        write_atomic(directory.path(&format!("grid/images/{split}/a.png")), image.to_png().unwrap()).unwrap();
        write_atomic(directory.path(&format!("grid/labels/{split}/a.txt")), labels).unwrap();
    }
    write_atomic(directory.path("grid/data.yaml"), "train: images/train\nval: images/val\nnames: [square]\n")
        .unwrap();
    let mut settings = Settings {
        data: vec![directory.path("grid")],
        epochs: Some(60),
        batch: Some(2),
        ..directory.settings()
    };
    (settings.model.size, settings.optimiser.rate) = (Some(foveate::Size::Longer(192)), Some(0.02));
    let outcome = train_to_end(Run::start(settings, directory.path("run")).unwrap());
    let (scores, best_map) =
        (outcome.scores.unwrap(), outcome.history.iter().filter_map(|own| own.map).fold(0.0, f64::max));
    assert!(scores.metric("AP_uncapped") == Some(best_map) && best_map > scores.map, "{scores:?}");
}
