//! A directory to work in, and the binary.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::LazyLock;

use foveate::train::{Run, Settings};
use foveate::{AnchorFreeHead, Compute, DeviceChoice, Head, Model, Origin, Precision, Preprocess, Storage};
use foveate_data::synthetic::Shapes;
use foveate_engine::{Act, Builder, Conv};
use tempfile::TempDir;

pub const CPU: Compute =
    Compute { device: DeviceChoice::Cpu, threads: Some(1), precision: foveate::PrecisionChoice::Auto };

pub fn supports_precision(precision: Precision) -> bool {
    CPU.open().unwrap().info().precisions.contains(&precision)
}

/// A temporary directory with the set `shapes` and the untrained `tiny.safetensors`.
pub struct TestDirectory(TempDir);

impl TestDirectory {
    pub fn new(pictures: usize) -> Self {
        let directory = Self(TempDir::new().unwrap());
        Shapes { images: pictures, size: 64, seed: 0 }.write(directory.path("shapes")).unwrap();
        tiny_model().save(directory.path("tiny.safetensors"), Storage::F32).unwrap();
        directory
    }

    /// One that also has `trained.safetensors`, which finds the shapes.
    pub fn with_trained_model() -> Self {
        static TRAINED: LazyLock<Model> = LazyLock::new(|| {
            let directory = TestDirectory::new(96);
            let mut settings = Settings { epochs: Some(40), ..directory.settings() };
            settings.optimiser.rate = Some(0.02);
            Run::start(settings, directory.path("run"))
                .unwrap()
                .train(|_| ControlFlow::Continue(()))
                .unwrap()
                .model
        });
        let directory = Self::new(96);
        TRAINED.save(directory.path("trained.safetensors"), Storage::F32).unwrap();
        directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Replaces text in every label file.
    pub fn edit_labels(&self, from: &str, to: &str) {
        for file in fs::read_dir(self.path("shapes/Annotations")).unwrap().map(|entry| entry.unwrap().path())
        {
            fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
        }
    }

    /// The tiny model on the shapes.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings { compute: CPU, ..Settings::new(self.path("shapes")) };
        settings.model.from = Some(self.path("tiny.safetensors"));
        settings.model.size = Some(foveate::Size::Longer(64));
        settings
    }

    /// The binary with these arguments, which are split at spaces. `TINY` stands for a quick training's.
    pub fn command(&self, arguments: &str) -> Command {
        let arguments =
            arguments.replace("TINY", "--from tiny.safetensors --size 64 --device cpu --threads 1");
        let mut command = Command::new(env!("CARGO_BIN_EXE_foveate"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .env("FOVEATE_CACHE", self.path("cache"));
        command
    }

    /// Runs the binary, checks its exit code, and returns its standard output and standard error.
    #[track_caller]
    pub fn run(&self, arguments: &str, code: i32) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "foveate {arguments}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"), 0).0).unwrap()
    }

    /// Checks that a call fails with `code`, and one line of error that holds `cause`.
    #[track_caller]
    pub fn assert_fails(&self, arguments: &str, code: i32, cause: &str) {
        let (_, stderr) = self.run(arguments, code);
        let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(matches!(errors[..], [only] if only.contains(cause)), "foveate {arguments}\n{stderr}");
    }
}

/// Five plain layers under an anchor-free head of one level.
fn tiny_model() -> Model {
    let mut b = Builder::new(1);
    let x = b.input(3);
    let mut x = b.normalise("input", x, &[1.0 / 64.0; 3], &[-2.0; 3]);
    for (layer, (channels, stride)) in [(16, 2), (16, 2), (32, 2), (32, 1), (32, 1)].into_iter().enumerate() {
        x = b.conv(&format!("neck.{layer}.conv"), x, Conv::new(channels, 3).stride(stride));
        x = b.batch_norm(&format!("neck.{layer}.norm"), x, 1e-5);
        x = b.act(x, Act::Relu6);
    }
    let scores = b.conv("head.class", x, Conv::new(3, 1).bias(-4.0));
    let sides = b.conv("head.box", x, Conv::new(4, 1).bias(0.0));
    Model {
        network: b.finish(&[scores, sides]).unwrap(),
        classes: foveate_data::synthetic::CLASSES.map(String::from).into(),
        head: Head::AnchorFree(AnchorFreeHead { strides: vec![8.0] }),
        preprocess: Preprocess::new([64, 64]),
        thresholds: None,
        refinement_head: None,
        quantisation: None,
        origin: Origin::default(),
    }
}
