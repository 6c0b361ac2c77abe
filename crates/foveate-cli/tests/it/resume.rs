//! Runs that are stopped, killed and taken up again.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::process::{Child, Stdio};

use foveate::train::{Overrides, Run, Settings, Stage};
use foveate::{Model, Storage};

use crate::support::TestDirectory;

#[test]
fn stopping_at_any_step_changes_no_bit() {
    let directory = TestDirectory::new(20);
    let stages = vec![Stage::default(), Stage { share: 2.0, rate: Some(0.001), ..Stage::default() }];
    let settings = Settings { epochs: Some(4), stages, multi_scale: Some([32, 96]), ..directory.settings() };
    let whole = Run::start(settings.clone(), directory.path("whole"))
        .unwrap()
        .train(|_| ControlFlow::Continue(()))
        .unwrap();

    let mut changes = Overrides::default();
    changes.set("cache_mb", "0").unwrap();
    let mut outcome =
        Run::start(settings, directory.path("broken")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    let mut sittings = 1;
    while !outcome.is_finished {
        outcome = Run::resume(directory.path("broken"), &changes)
            .unwrap()
            .train(|_| ControlFlow::Break(()))
            .unwrap();
        sittings += 1;
    }
    assert_eq!(sittings, 12);
    assert_eq!(directory.read("broken/model.safetensors"), directory.read("whole/model.safetensors"));
    assert_eq!(outcome.scores, whole.scores);
    for (own, other) in outcome.history.iter().zip(&whole.history) {
        assert_eq!((&own.losses, own.rate, own.map), (&other.losses, other.rate, other.map));
    }
}

/// Starts the binary, and returns once it has reported `epochs` epochs or has ended.
fn start_and_wait(directory: &TestDirectory, arguments: &str, epochs: usize) -> Child {
    let mut child =
        directory.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map_while(Result::ok);
    lines.filter(|line| line.starts_with("epoch")).take(epochs).for_each(drop);
    child
}

#[test]
fn kills_change_no_bit() {
    let directory = TestDirectory::new(16);
    directory.run("train shapes TINY --epochs 30 --out whole", 0);
    let mut arguments = "train shapes TINY --epochs 30 --out killed";
    for epochs in [1, 7, 19, 30] {
        let mut child = start_and_wait(&directory, arguments, epochs);
        child.kill().unwrap();
        child.wait().unwrap();
        arguments = "train --resume killed";
    }
    directory.run(arguments, 0);
    assert_eq!(directory.read("killed/model.safetensors"), directory.read("whole/model.safetensors"));
}

#[test]
#[cfg(unix)]
fn an_interrupt_saves_first_and_the_folder_is_locked_until_then() {
    let directory = TestDirectory::new(8);
    let mut child = start_and_wait(&directory, "train shapes TINY --epochs 1000000 --out run", 2);
    let second = directory.command("train --resume run").output().unwrap();
    let signal = format!("kill -INT {}", child.id());
    std::process::Command::new("sh").args(["-c", &signal]).status().unwrap();
    let log = std::io::read_to_string(child.stderr.take().unwrap()).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(log.contains("foveate train --resume run"), "{log}");
    assert!(String::from_utf8_lossy(&second.stderr).contains("another run is using this directory"));
    assert!(Run::resume(directory.path("run"), &Overrides::default()).unwrap().history().len() >= 2);
}

#[test]
fn data_may_move_but_neither_it_nor_the_settings_may_change() {
    let directory = TestDirectory::new(8);
    let settings = Settings { epochs: Some(2), ..directory.settings() };
    Run::start(settings, directory.path("run")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    directory.assert_fails("train --resume run --epochs 3", 1, "keeps its settings");

    directory.edit_labels("</xmin>", ".5</xmin>");
    directory.assert_fails("train --resume run", 1, "have changed");
    directory.edit_labels(".5</xmin>", "</xmin>");

    let (image, bytes) =
        (directory.path("shapes/JPEGImages/00000.jpg"), directory.read("shapes/JPEGImages/00000.jpg"));
    fs::write(&image, directory.read("shapes/JPEGImages/00001.jpg")).unwrap();
    directory.assert_fails("train --resume run", 1, "have changed");
    fs::write(&image, bytes).unwrap();

    fs::rename(directory.path("shapes"), directory.path("moved")).unwrap();
    assert_eq!(directory.json("train moved --resume run")["epochs"], 2);
}

#[test]
fn an_edited_config_is_applied_where_it_may_be_and_refused_by_key_elsewhere() {
    let directory = TestDirectory::new(8);
    let settings = Settings { epochs: Some(8), ..directory.settings() };
    Run::start(settings, directory.path("run")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    let config = directory.text("run/config.toml");
    let edit_config = |from: &str, to: &str| {
        fs::write(directory.path("run/config.toml"), config.replace(from, to)).unwrap()
    };
    edit_config("epochs = 8", "epochs = 20");
    directory.assert_fails(
        "train --resume run",
        1,
        "config.toml: a run keeps its settings: cannot change epochs from 8 to 20",
    );
    edit_config("clip = 10.0\n", "clip = 1.0\n");
    directory.assert_fails("train --resume run", 1, "optimiser.clip from 10.0 to 1.0");

    fs::rename(directory.path("shapes"), directory.path("moved")).unwrap();
    edit_config("shapes", "moved");
    assert_eq!(directory.json("train --resume run")["epochs"], 8);
    fs::rename(directory.path("moved"), directory.path("again")).unwrap();
    directory.run("train again --resume run", 0);
    directory.run("train --resume run", 0);
}

#[test]
fn a_run_continues_and_resumes_without_deleted_images() {
    let directory = TestDirectory::new(16);
    fs::remove_dir_all(directory.path("shapes/ImageSets")).unwrap();
    let settings = Settings { epochs: Some(6), cache_mb: Some(0), ..directory.settings() };
    let (split, data) = (settings.split.clone(), settings.open_data().unwrap());
    let splits = data.training_splits(&split).unwrap();
    let deleted = [&splits.train, &splits.val].map(|split| split.samples[0].picture.path());

    let (run, mut reported) = (Run::start(settings, directory.path("run")).unwrap(), Vec::new());
    deleted.iter().for_each(|path| fs::remove_file(path).unwrap());
    run.train(|progress| {
        reported.extend(progress.problems.iter().map(|problem| problem.file.clone()));
        if progress.step < 9 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
    .unwrap();
    assert_eq!(reported, deleted);

    let (_, log) = directory.run("train --resume run", 0);
    assert!(log.contains("in 19 images; 3 more held out") && log.contains("epoch   6/6"), "{log}");
    assert!(directory.run("eval shapes --model run", 0).1.contains("split=held-out (3 images)"));
}

#[test]
fn a_run_stops_when_most_of_its_images_are_gone() {
    let directory = TestDirectory::new(8);
    let run =
        Run::start(Settings { cache_mb: Some(0), ..directory.settings() }, directory.path("run")).unwrap();
    fs::rename(directory.path("shapes"), directory.path("unmounted")).unwrap();
    let error = run.train(|_| ControlFlow::Continue(())).unwrap_err().to_string();
    assert!(error.contains("of 8 images can no longer be read"), "{error}");
}

#[test]
fn a_resumed_run_takes_its_split_from_its_record_and_not_from_the_random_generator() {
    let directory = TestDirectory::new(16);
    fs::remove_dir_all(directory.path("shapes/ImageSets")).unwrap();
    let settings = Settings { epochs: Some(2), ..directory.settings() };
    Run::start(settings.clone(), directory.path("whole"))
        .unwrap()
        .train(|_| ControlFlow::Continue(()))
        .unwrap();
    Run::start(settings, directory.path("run")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    // Another seed stands in for a generator that draws other numbers.
    let path = directory.path("run/checkpoint.safetensors");
    let (model, mut attachments) = Model::load_with_attachments(&path).unwrap();
    attachments.state["settings"]["split"]["seed"] = 1.into();
    model.save_with_attachments(&path, Storage::F32, &attachments).unwrap();
    fs::remove_file(directory.path("run/config.toml")).unwrap();
    directory.run("train --resume run", 0);
    assert!(directory.read("run/model.safetensors") == directory.read("whole/model.safetensors"));
}

#[test]
fn an_interrupted_validation_is_repeated_on_resume() {
    let directory = TestDirectory::new(8);
    let settings = Settings { epochs: Some(2), ..directory.settings() };
    let to_the_end = |run: Run| run.train(|_| ControlFlow::Continue(())).unwrap();
    let whole = to_the_end(Run::start(settings.clone(), directory.path("whole")).unwrap());
    Run::start(settings, directory.path("run")).unwrap().train(|_| ControlFlow::Break(())).unwrap();
    let resume = || Run::resume(directory.path("run"), &Overrides::default()).unwrap();
    let interrupted = to_the_end(resume().with_interrupt(|| true));
    assert!(!interrupted.is_finished && interrupted.history.len() == 1);
    let outcome = to_the_end(resume());
    assert!(outcome.model == whole.model && outcome.history[1].losses == whole.history[1].losses);
}

#[test]
fn simultaneous_runs_get_their_own_directories() {
    let directory = TestDirectory::new(8);
    let spawn = |_| {
        directory.command("train shapes TINY --epochs 1").stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    };
    for child in (0..4).map(spawn).collect::<Vec<_>>() {
        assert!(child.unwrap().wait().unwrap().success());
    }
    for name in ["shapes", "shapes-2", "shapes-3", "shapes-4"] {
        assert!(directory.path(&format!("runs/{name}/report.html")).is_file());
    }
}
