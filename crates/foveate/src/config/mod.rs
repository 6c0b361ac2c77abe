//! What the user asked for: the model, the training settings, and their text forms.

pub(crate) mod model;
pub(crate) mod overrides;
pub(crate) mod training;

use std::path::PathBuf;

/// Where a two-stage detector gets what it would otherwise compute.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sources {
    /// A file of proposals, in place of selective search. See [`ProposalFile`](crate::proposals::ProposalFile).
    pub proposals: Option<PathBuf>,
    /// A directory that keeps the backbone's features of labelled images, as bf16, for later commands.
    pub feature_cache: Option<PathBuf>,
}
