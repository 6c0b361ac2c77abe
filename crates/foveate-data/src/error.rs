//! What can go wrong with a user's files.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use crate::problem::{Problem, ProblemKind};
use crate::terminal::{terminal_safe, write_located};

/// The result of anything that reads or writes data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to read or write data. Its message is safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One file cannot be used.
    File {
        /// The file or directory.
        path: PathBuf,
        /// The line, counted from 1, if the cause is on one line.
        line: Option<usize>,
        /// What is wrong with it.
        cause: String,
    },
    /// Labels that cannot be read without guessing, all of them at once.
    Labels(Vec<Problem>),
    /// An invalid argument or buffer that comes from no file.
    Invalid(String),
}

impl Error {
    /// An error in the file as a whole.
    pub fn file(path: impl Into<PathBuf>, cause: impl Display) -> Self {
        Self::File { path: path.into(), line: None, cause: cause.to_string() }
    }

    /// An error on one line of a file.
    pub fn at(path: impl Into<PathBuf>, line: usize, cause: impl Display) -> Self {
        Self::File { path: path.into(), line: Some(line), cause: cause.to_string() }
    }

    /// This error as a problem of `kind`, attributed to `path` unless it names a file itself.
    pub(crate) fn into_problem(self, kind: ProblemKind, path: &Path) -> Problem {
        match self {
            Self::File { path, line, cause } => Problem::new(kind, path, line, cause),
            other => Problem::new(kind, path, None, other),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line, cause } => write_located(f, path, *line, cause),
            Self::Invalid(cause) => f.write_str(&terminal_safe(cause)),
            Self::Labels(problems) => {
                if let [only] = problems.as_slice() {
                    return only.fmt(f);
                }
                write!(f, "{} errors in the labels:", problems.len())?;
                problems.iter().try_for_each(|problem| write!(f, "\n  {problem}"))
            }
        }
    }
}
