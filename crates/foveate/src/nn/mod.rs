//! Builds the graphs of backbones, attention units and heads, with each head's loss and decoder.

pub(crate) mod attention;
pub(crate) mod backbones;
pub(crate) mod heads;
pub(crate) mod layers;
pub(crate) mod roi_settings;
pub(crate) mod spec;
