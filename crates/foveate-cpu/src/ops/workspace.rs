//! Scratch memory and packed weights that persist between instructions.

use super::{pack, profile};
use crate::memory::Buffer;

/// Memory that all threads of an instruction share.
#[derive(Default)]
pub struct Workspace {
    pub(super) packs: pack::Packs,
    pub(super) sums: Buffer,
    pub(super) partials: Buffer,
    pub(super) profile: profile::Profile,
}

impl Workspace {
    /// Drops what was derived from the weights.
    pub fn clear_weight_cache(&mut self) {
        self.packs.clear();
    }

    /// One for another device with the same weights.
    pub fn sharing_weights(&self) -> Self {
        Self { packs: self.packs.shared(), ..Self::default() }
    }
}
