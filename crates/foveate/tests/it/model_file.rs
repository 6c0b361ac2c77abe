//! Saving and loading models, and reading other tools' weights.

use foveate::{Arch, Attachments, Attention, Model, ModelSpec, Storage};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::darknet::tiny_model;
use crate::networks::{candidates, small_model, small_spec};

/// The file with its JSON header changed.
fn with_header(bytes: &[u8], edit: impl FnOnce(&str) -> String) -> Vec<u8> {
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = edit(str::from_utf8(header).unwrap());
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn a_saved_model_comes_back_whole() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    for &arch in Arch::ALL {
        let mut model = small_model(&ModelSpec { attention: Attention::Cbam, ..small_spec(arch) });
        model.thresholds = Some(vec![0.3, 0.45]);
        let attachments = Attachments { arrays: [("m".into(), vec![1e-30, 2.0])].into(), state: 7.into() };
        model.save_with_attachments(&path, Storage::F32, &attachments).unwrap();
        let loaded = Model::load_with_attachments(&path).unwrap();
        assert!(loaded == (model.clone(), attachments));

        let half = model.to_bytes(Storage::F16).unwrap();
        assert!(half.len() < model.bytes_f32() * 6 / 10);
        assert!(Model::from_bytes(&half).unwrap().to_bytes(Storage::F16).unwrap() == half);
    }
}

#[test]
fn weights_that_cannot_be_stored_leave_the_old_file() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mut model) = (directory.path().join("model.safetensors"), tiny_model());
    model.save(&path, Storage::F32).unwrap();
    let kernel = model.network.graph.find("backbone.0.conv.weight").unwrap().0;
    for (value, storage, cause) in [(1e5, Storage::F16, "too large"), (f32::NAN, Storage::F32, "not finite")]
    {
        model.network.weights[kernel][0] = value;
        assert!(model.save(&path, storage).unwrap_err().to_string().contains(cause));
        assert!(Model::load(&path).unwrap() == tiny_model());
    }
}

#[test]
fn a_damaged_file_is_an_error_or_a_model_that_runs() {
    let bytes =
        tiny_model().with_attention(&Attention::AcaAsa.into(), 0).unwrap().to_bytes(Storage::F32).unwrap();
    let fault = |bytes: &[u8]| Model::from_bytes(bytes).unwrap_err().to_string();
    let replaced = |old: &str, new: &str| with_header(&bytes, |header| header.replacen(old, new, 1));
    assert!(fault(&bytes[..bytes.len() - 1]).contains("not a whole safetensors file"));
    assert!(fault(&replaced("version\\\":1", "version\\\":2")).contains("update Foveate"));
    assert!(fault(&replaced("\"foveate\"", "\"other\"")).contains("not a Foveate model"));
    assert!(fault(&replaced("\\\"cat\\\",", "")).contains("with 1 classes"));

    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..300 {
        let damaged = with_header(&bytes, |header| {
            let digits: Vec<_> = header.match_indices(|c: char| c.is_ascii_digit()).collect();
            let at = digits[random.random_range(0..digits.len() / 2)].0;
            let new = ["0", "1", "3", "7", "18446744073709551615"][random.random_range(0..5)];
            [&header[..at], new, &header[at + 1..]].concat()
        });
        if let Ok(model) = Model::from_bytes(&damaged) {
            assert!(!candidates(&model).is_empty());
        }
    }
}

#[test]
fn a_file_of_the_first_format_gives_the_detections_that_it_gave() {
    let model = Model::from_bytes(include_bytes!("format-1.safetensors")).unwrap();
    let expected = candidates(&tiny_model());
    assert_eq!(candidates(&model).len(), expected.len());
    for (found, expected) in candidates(&model).iter().zip(expected) {
        assert!((found.score - expected.score).abs() < 1e-3 && found.bounds.iou(&expected.bounds) > 0.99);
    }
}

#[test]
fn corrupt_tensor_data_is_rejected() {
    for storage in [Storage::F32, Storage::F16] {
        let bytes = tiny_model().to_bytes(storage).unwrap();
        let data_start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let mut zeroed = bytes.clone();
        zeroed[data_start.midpoint(bytes.len())..].fill(0);
        let flipped = (data_start..bytes.len()).step_by(97).map(|index| {
            let mut flipped = bytes.clone();
            flipped[index] ^= 1;
            flipped
        });
        for corrupt in flipped.chain([zeroed]) {
            assert!(Model::from_bytes(&corrupt).unwrap_err().to_string().contains("the weights are corrupt"));
        }
    }
}

#[test]
fn a_stored_checksum_stays_valid() {
    let bytes = include_bytes!("format-1-checksum.safetensors");
    assert!(String::from_utf8_lossy(bytes).contains("checksum"));
    let without_checksum = Model::from_bytes(include_bytes!("format-1.safetensors")).unwrap();
    assert!(Model::from_bytes(bytes).unwrap() == without_checksum);
}

#[test]
fn imagenet_weights_are_turned_from_pytorchs_layout() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mut model) = (directory.path().join("timm.safetensors"), small_model(&small_spec(Arch::Ssd)));
    let counting: Vec<_> = (0..400_000).flat_map(|value| (value as f32).to_le_bytes()).collect();
    let tensors = model.network.graph.params.iter().filter_map(|param| {
        let dims = match *param.dims {
            [outputs, height, width, inputs] => vec![outputs, inputs, height, width],
            [height, width, channels] => vec![channels, 1, height, width],
            _ => param.dims.clone(),
        };
        let name = param.name.strip_prefix("backbone.")?.to_owned();
        Some((name, TensorView::new(Dtype::F32, dims, &counting[..4 * param.count()]).unwrap()))
    });
    let tensors: Vec<_> = tensors.collect();

    let before = model.clone();
    safetensors::serialize_to_file(tensors[..20].to_vec(), None, &path).unwrap();
    let fault = model.load_imagenet_weights(Some(&path)).unwrap_err().to_string();
    assert!(fault.contains("timm.safetensors") && fault.contains("is missing") && model == before);

    safetensors::serialize_to_file(tensors, None, &path).unwrap();
    model.load_imagenet_weights(Some(&path)).unwrap();
    let first = |name| &model.network.weights[model.network.graph.find(name).unwrap().0][..4];
    assert_eq!(first("backbone.conv_stem.weight"), [0.0, 9.0, 18.0, 1.0]);
    assert_eq!(first("backbone.blocks.0.0.conv_dw.weight"), [0.0, 9.0, 18.0, 27.0]);
}
