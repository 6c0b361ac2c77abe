//! Seeded mutations of valid files: a reader may refuse them, but never panics or returns nonsense.
//! `FOVEATE_FUZZ_ROUNDS` sets a longer run.

use foveate_data::{Dataset, Format, Picture, files};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const TOKENS: [&str; 20] = [
    "-",
    "1e308",
    "1e999",
    "NaN",
    "99999999999999999999",
    "\"",
    "<",
    ">",
    "&",
    "[",
    "]",
    "{",
    "}",
    ",",
    ":",
    "\n",
    " ",
    "null",
    "é",
    "../",
];

fn rounds() -> usize {
    std::env::var("FOVEATE_FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap())
}

fn mutate(bytes: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.random_range(1..4) {
        let start = random.random_range(0..=bytes.len());
        let end = bytes.len().min(start + random.random_range(0..6));
        let replacement = match random.random_range(0..4) {
            0 => bytes[start..end].iter().map(|_| random.random()).collect(),
            1 => bytes[start..end].repeat(random.random_range(0..4)),
            _ => TOKENS.choose(random).unwrap().as_bytes().to_vec(),
        };
        bytes.splice(start..end, replacement);
    }
    bytes
}

#[test]
fn label_readers_survive() {
    let source = voc_set(&(voc_cat() + &voc_object("dog", [41, 6, 60, 25])));
    source.file("ImageSets/Main/train.txt", "a");
    for format in Format::ALL {
        let (directory, mut random) = (TestDirectory::new(), ChaCha8Rng::seed_from_u64(1));
        source.open().write(directory.root(), format).unwrap();
        let labels: Vec<_> =
            files::walk(directory.root()).map(Result::unwrap).filter(|path| !files::is_image(path)).collect();
        let mut accepted = 0;
        for _ in 0..rounds() {
            let path = labels.choose(&mut random).unwrap();
            let original = std::fs::read(path).unwrap();
            std::fs::write(path, mutate(&original, &mut random)).unwrap();
            if let Ok(data) = Dataset::open(directory.root()) {
                accepted += 1;
                for sample in data.splits.iter().flat_map(|split| &split.samples) {
                    assert!(
                        sample
                            .objects
                            .iter()
                            .all(|object| object.class < data.classes.len() && object.bounds.is_finite())
                    );
                    let mut bounds = sample.training_labels().objects.into_iter().map(|object| object.bounds);
                    assert!(bounds.all(|bounds| !bounds.is_empty() && bounds == bounds.clip(100.0, 50.0)));
                }
            }
            std::fs::write(path, original).unwrap();
        }
        assert!((1..rounds()).contains(&accepted), "{format}: {accepted} accepted");
    }
}

#[test]
fn the_jpeg_reader_survives() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for progressive in [false, true] {
        let whole = jpeg(&scene(1, 24, 16), |encoder| encoder.set_progressive(progressive));
        // The size stays, as a larger one would only make the test slow.
        let size_end = whole.windows(2).position(|marker| matches!(marker, [0xff, 0xc0 | 0xc2])).unwrap() + 9;
        for round in 0..rounds() {
            let rest = mutate(&whole[size_end..whole.len() - 2 * (round % 2)], &mut random);
            if let Ok(image) = Picture::decode(&[&whole[..size_end], &rest].concat()) {
                assert_eq!(image.pixels().len(), 24 * 16 * 3);
            }
        }
    }
}
