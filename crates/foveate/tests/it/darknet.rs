//! Importing Darknet's files.

use std::fs;

use foveate::{Arch, Attention, Darknet, Imported, Model, ModelSpec, Resize, Result};

use crate::networks::{candidates, names};

const CFG: &str = include_str!("tiny.cfg");
/// The floats of each of its convolutions.
const FLOATS: [usize; 6] = [16 + 108, 24 + 108, 6 + 54, 4 + 432, 14 + 56, 7 + 49];

fn file_of(version: [u32; 2], floats: impl Iterator<Item = f32>) -> Vec<u8> {
    let header = [version[0], version[1], 0, 0, 0].map(u32::to_le_bytes);
    let header = header[..if version == [0, 1] { 4 } else { 5 }].concat();
    header.into_iter().chain(floats.flat_map(f32::to_le_bytes)).collect()
}

/// The weights of the first `layers` convolutions: a fixed pattern, with positive variances.
fn weights(version: [u32; 2], layers: usize) -> Vec<u8> {
    let value = |index: usize| match index {
        12..16 | 142..148 => 0.5,
        _ => (index * 37 % 101) as f32 / 80.0 - 0.625,
    };
    file_of(version, (0..FLOATS[..layers].iter().sum()).map(value))
}

fn import(cfg: &str, weights: &[u8]) -> Result<Imported> {
    let directory = tempfile::tempdir().unwrap();
    let files = [("a.cfg", cfg.as_bytes()), ("a.weights", weights), ("a.names", b"cat\r\ndog\r\n\r\n")];
    let [cfg, weights, names] = files.map(|(name, contents)| {
        fs::write(directory.path().join(name), contents).unwrap();
        directory.path().join(name)
    });
    Darknet { cfg: &cfg, weights: &weights, names: &names, resize: None }.import()
}

pub fn tiny_model() -> Model {
    import(CFG, &weights([0, 2], 6)).unwrap().model
}

#[test]
fn every_kind_of_layer_gives_what_opencv_gives() {
    let found = candidates(&tiny_model());
    assert_eq!(found.len(), 2 * (2 * 2 * 2 + 4 * 4));
    // From OpenCV's Darknet reader: a candidate's number, its score and its box.
    for (index, score, bounds) in [
        (0, 0.31673, [5.4213, 5.2037, 14.7376, 9.3157]),
        (7, 0.24273, [6.9550, 2.1442, 41.1679, 10.9504]),
        (14, 0.31893, [5.5597, 18.1188, 43.5122, 26.8367]),
        (17, 0.12176, [0.1867, 0.9428, 6.8170, 6.3447]),
        (28, 0.33324, [16.7395, 9.0720, 22.6318, 14.2099]),
        (47, 0.12956, [24.6958, 25.0600, 31.5408, 29.9397]),
    ] {
        let found: foveate::Detection = found[index];
        assert!((found.score - score).abs() < 1e-4 && found.bounds.iou(&bounds.into()) > 0.999, "{found:?}");
    }
}

#[test]
fn files_as_people_save_them_give_the_same_model() {
    let cfg = format!(
        "\u{feff}{}",
        CFG.replace('=', " = ").replace("\n\n", " # note\n; note\n").replace('\n', "\r\n")
    );
    assert!(import(&cfg, &weights([0, 1], 6)).unwrap().model == tiny_model());
    let model = import(&CFG.replace("[net]", "[net]\nletter_box=1"), &weights([0, 2], 6)).unwrap().model;
    assert_eq!((model.preprocess.resize, model.preprocess.antialias), (Resize::Letterbox, false));
}

#[test]
fn an_imported_model_takes_attention_and_other_classes() {
    let model = tiny_model().with_attention(&Attention::AcaAsa.into(), 0).unwrap();
    assert!(
        model.parameters() > tiny_model().parameters() && candidates(&model) == candidates(&tiny_model())
    );
    model.with_classes(&names(&["bird"]), 0).unwrap().validate().unwrap();
}

#[test]
fn a_backbone_alone_leaves_the_rest_fresh() {
    let Imported { model, untrained_from } = import(CFG, &weights([0, 2], 3)).unwrap();
    assert_eq!(untrained_from, Some(8));
    assert_eq!(model.network.weights[..8], tiny_model().network.weights[..8]);
    assert!(candidates(&model).iter().all(|found| found.score < 0.01));
}

#[test]
fn faults_are_named_with_their_file_and_line() {
    let whole = weights([0, 2], 6);
    for (old, new, expected) in [
        ("[dropout]", "[lstm]", "a.cfg:83: [lstm] is an unknown layer"),
        ("=swish", "=mish", "a.cfg:26: [convolutional] the activation \"mish\""),
        ("padding=1", "dilation=2", "a.cfg:32: [convolutional] dilation=\"2\" is not supported"),
        ("from=-2", "from=9", "layer 9 does not come before it"),
        ("layers=-1, 4", "layers=-1, 0", "different sizes"),
        ("filters=14", "filters=15", "linear convolution of 14 filters"),
        ("classes=2", "classes=3", "the names file has 2 names"),
        ("mask=1,2", "mask=1,3", "lacks a pair"),
        ("stride=2", "stride=0", "stride must be from 1 to 15"),
        ("[net]", "", "neither a [section] nor a key=value"),
    ] {
        let fault = import(&CFG.replacen(old, new, 1), &whole).unwrap_err().to_string();
        assert!(fault.contains(expected), "{fault}");
    }
    for (bytes, expected) in [
        (whole[..whole.len() - 4].to_vec(), "a.weights: has 3528 bytes, where the .cfg needs 3532"),
        (weights([0, 2], 5), "it ends at layer 16"),
        (weights([0, 2], 0), "it ends at layer 0"),
        ([&whole[..], &[0; 4]].concat(), "another network"),
        (b"<!DOCTYPE html><html>".to_vec(), "not a Darknet weights file"),
    ] {
        let fault = import(CFG, &bytes).unwrap_err().to_string();
        assert!(fault.contains(expected), "{fault}");
    }
}

#[test]
fn darknet53_reads_its_backbone_file() {
    // The published `darknet53.conv.74` has 162,482,580 bytes.
    const COUNT: usize = (162_482_580 - 20) / 4;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("darknet53.conv.74");
    let spec = ModelSpec { neck_width: Some(8), ..ModelSpec::new(Arch::Yolov3) };
    let mut model = Model::build(&spec, &names(&["a"]), 0).unwrap();
    fs::write(&path, file_of([0, 2], (0..1000).map(|index| index as f32))).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();

    file.set_len(20 + 4 * COUNT as u64 - 4).unwrap();
    assert!(model.load_imagenet_weights(Some(&path)).unwrap_err().to_string().contains("too short"));
    file.set_len(20 + 4 * COUNT as u64).unwrap();
    model.load_imagenet_weights(Some(&path)).unwrap();
    let second = |name: &str| {
        model.network.weights[model.network.graph.find(&format!("backbone.stem.{name}")).unwrap().0][1]
    };
    assert_eq!(
        ["bn.bias", "bn.weight", "bn.running_mean", "bn.running_var", "conv.weight"].map(second),
        [1.0, 33.0, 65.0, 97.0, 137.0]
    );
}
