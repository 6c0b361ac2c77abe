//! The seeded random streams of augmentation.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The independent random streams of a run.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Order,
    Slot,
    Turns,
}

pub(super) fn random(stream: Stream, seed: u64, major: u64, minor: u64) -> ChaCha8Rng {
    let words = [stream as u64, seed, major, minor].map(u64::to_le_bytes);
    ChaCha8Rng::from_seed(std::array::from_fn(|byte| words[byte / 8][byte % 8]))
}

/// A number from `low` to `high`, which may be equal.
pub(super) fn uniform(rng: &mut impl RngExt, low: f32, high: f32) -> f32 {
    low + (high - low) * rng.random::<f32>()
}
