//! Where results go when the user names no directory.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The directory, relative to the working directory, under which results go by default.
pub const RUNS_DIRECTORY: &str = "runs";

/// The directory of a run to start or resume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunTarget {
    /// The run in this directory is resumed.
    Resume(PathBuf),
    /// A new run writes to this directory.
    Directory(PathBuf),
    /// A new run gets a new directory under this one, named after its data.
    Under(PathBuf),
}

impl RunTarget {
    /// `resume` if it is given, else `out`, else a new directory under `runs_directory`.
    pub fn choose(resume: Option<PathBuf>, out: Option<PathBuf>, runs_directory: PathBuf) -> Self {
        resume.map(Self::Resume).or(out.map(Self::Directory)).unwrap_or(Self::Under(runs_directory))
    }
}

/// `parent/NAME`, `parent/NAME-2` and so on.
fn list_numbered_paths(parent: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    let name = foveate_data::files::safe_name(name);
    (1_u64..)
        .map(move |number| parent.join(if number == 1 { name.clone() } else { format!("{name}-{number}") }))
}

/// Creates the first of `parent/NAME`, `parent/NAME-2` and so on that does not exist. Creation is atomic, so
/// simultaneous callers get different directories.
pub fn create_numbered_directory(parent: &Path, name: &str) -> Result<PathBuf> {
    std::fs::create_dir_all(parent).map_err(|cause| Error::file(parent, cause))?;
    let create = |path: PathBuf| match std::fs::create_dir(&path) {
        Ok(()) => Some(Ok(path)),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => None,
        Err(cause) => Some(Err(Error::file(path, cause))),
    };
    list_numbered_paths(parent, name)
        .find_map(create)
        .unwrap_or_else(|| Err(Error::file(parent, "no free name")))
}

/// What to call a run on these datasets, if there are any.
pub fn data_name(data: &[PathBuf]) -> Option<String> {
    let first = data.first()?;
    let whole = first.canonicalize().unwrap_or_else(|_| first.clone());
    let directory = if whole.is_file() { foveate_data::files::parent_directory(&whole) } else { &whole };
    Some(directory.file_name().unwrap_or("train".as_ref()).to_string_lossy().into_owned())
}
