//! What can go wrong.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use foveate_data::terminal_safe;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause, and is safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An image, label, model or other file cannot be read or written.
    #[error(transparent)]
    Data(#[from] foveate_data::Error),
    /// A network cannot be built or run.
    #[error("{}", terminal_safe(&.0.to_string()))]
    Engine(#[from] foveate_engine::Error),
    /// A setting or a model makes no sense.
    #[error("{}", terminal_safe(.0))]
    Invalid(String),
}

impl Error {
    /// An error that blames a file.
    pub fn file(path: impl Into<PathBuf>, cause: impl Display) -> Self {
        foveate_data::Error::file(path, cause).into()
    }

    /// An error with no file to blame.
    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }
}

pub(crate) fn check_range<T: PartialOrd + Display>(
    key: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) if value > *range.end() => {
            Err(Error::invalid(format!("{key} is {value}; it must be at most {}", range.end())))
        }
        Some(value) => {
            Err(Error::invalid(format!("{key} is {value}; it must be at least {}", range.start())))
        }
        None => Ok(()),
    }
}
