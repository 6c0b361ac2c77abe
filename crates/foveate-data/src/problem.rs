//! Everything that was repaired, left out or could not be read.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::terminal::write_located;

/// One finding about one file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    /// The file concerned.
    #[serde(serialize_with = "serialize_path")]
    pub file: PathBuf,
    /// The line, counted from 1, if the cause is on one line.
    pub line: Option<usize>,
    /// What sort of problem it is.
    pub kind: ProblemKind,
    /// How much it matters.
    pub severity: Severity,
    /// The cause, and what Foveate does about it.
    pub message: String,
    /// The image concerned, where `file` holds its labels.
    #[serde(skip)]
    pub picture: Option<PathBuf>,
}

impl Problem {
    /// A problem with the severity of its kind.
    pub fn new(
        kind: ProblemKind,
        file: impl Into<PathBuf>,
        line: Option<usize>,
        message: impl Display,
    ) -> Self {
        Self {
            file: file.into(),
            line,
            kind,
            severity: kind.severity(),
            message: message.to_string(),
            picture: None,
        }
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_located(f, &self.file, self.line, &self.message)
    }
}

/// Serialises any path, where serde's own way fails on one that is not Unicode.
fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// How much a problem matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something was repaired or left out, and work goes on.
    Warning,
    /// A file cannot be used.
    Error,
}

/// The sorts of problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&'static str")]
#[non_exhaustive]
pub enum ProblemKind {
    /// A label that cannot be read without guessing.
    BadLabel,
    /// Two images for one label file, or two label files for one image.
    Ambiguous,
    /// A stated size that is not the image's.
    SizeMismatch,
    /// An image that cannot be decoded. The rest of the set is still usable.
    BadPicture,
    /// A label whose image is not there.
    MissingPicture,
    /// An image with no label file, taken as background.
    MissingLabel,
    /// An empty label file, taken as background.
    EmptyLabel,
    /// Files that belong to no split.
    Unlisted,
    /// An image that a split lists twice.
    RepeatedPicture,
    /// Labels that were turned upright with their image.
    TurnedLabels,
    /// A box with no area.
    EmptyBox,
    /// A box wholly outside its image.
    OutsideBox,
    /// A box partly outside its image.
    ClippedBox,
    /// A box listed twice.
    DuplicateBox,
    /// A shape or file that holds no boxes.
    Skipped,
    /// A class with no box to train on.
    UntrainedClass,
    /// The same or nearly the same image in training and in a held-out split.
    Leak,
    /// Two classes whose names look the same.
    SimilarClasses,
}

impl ProblemKind {
    /// The kind's name in reports and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::BadLabel => "bad-label",
            Self::Ambiguous => "ambiguous",
            Self::SizeMismatch => "size-mismatch",
            Self::BadPicture => "bad-picture",
            Self::MissingPicture => "missing-picture",
            Self::MissingLabel => "missing-label",
            Self::EmptyLabel => "empty-label",
            Self::Unlisted => "unlisted",
            Self::RepeatedPicture => "repeated-picture",
            Self::TurnedLabels => "turned-labels",
            Self::EmptyBox => "empty-box",
            Self::OutsideBox => "outside-box",
            Self::ClippedBox => "clipped-box",
            Self::DuplicateBox => "duplicate-box",
            Self::Skipped => "skipped",
            Self::UntrainedClass => "untrained-class",
            Self::Leak => "leak",
            Self::SimilarClasses => "similar-classes",
        }
    }

    /// Whether the set cannot be used until this is put right.
    pub fn stops_work(self) -> bool {
        matches!(self, Self::BadLabel | Self::Ambiguous | Self::SizeMismatch)
    }

    fn severity(self) -> Severity {
        if self.stops_work() || self == Self::BadPicture { Severity::Error } else { Severity::Warning }
    }
}

impl From<ProblemKind> for &'static str {
    fn from(kind: ProblemKind) -> Self {
        kind.name()
    }
}
