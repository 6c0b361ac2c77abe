//! The interface of a format's reader and writer.

use std::path::Path;

use super::draft::Draft;
use super::export::Export;
use super::tree::Tree;
use crate::error::Result;

/// What a format's module provides.
pub(super) struct Codec {
    /// The extension of its label files.
    pub extension: &'static str,
    /// How many images a file that starts with this text labels in the format; 0 if it is something else.
    pub recognise: fn(&str) -> usize,
    pub read: fn(&Tree, &[&Path]) -> Draft,
    pub write: fn(&mut Export) -> Result<()>,
}
