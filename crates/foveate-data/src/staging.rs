//! The hidden directory in which an output directory is assembled, and what an interrupted process leaves of it.

use std::fs::{self, DirEntry, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// The start of the name of every temporary file and directory.
pub(crate) const TEMPORARY_PREFIX: &str = ".foveate-";
const LOCK_FILE: &str = "lock";
const CONTENT_DIRECTORY: &str = "new";

/// Removed when dropped. Its lock shows other processes that it is in use.
pub(crate) struct StagingDirectory {
    // Declared first, as Windows cannot remove an open file.
    _lock: File,
    directory: TempDir,
}

impl StagingDirectory {
    /// Creates one in `parent`, and removes those that interrupted processes left there.
    pub fn create(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        for abandoned in parent.read_dir().into_iter().flatten().flatten().filter(is_abandoned) {
            // It may belong to another user, and it blocks nothing.
            fs::remove_dir_all(abandoned.path()).ok();
        }
        let directory = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(parent)?;
        let lock = File::create_new(directory.path().join(LOCK_FILE))?;
        // Where the file system has no locks, no other process takes the directory for abandoned.
        lock.lock().ok();
        let staging = Self { _lock: lock, directory };
        fs::create_dir(staging.get_content_path())?;
        Ok(staging)
    }

    /// The directory to write into.
    pub fn get_content_path(&self) -> PathBuf {
        self.directory.path().join(CONTENT_DIRECTORY)
    }
}

/// Whether `entry` is a staging directory that no process is known to be using.
pub(crate) fn is_leftover(entry: &DirEntry) -> bool {
    is_temporary_directory(entry) && !matches!(probe_lock(entry), Err(TryLockError::WouldBlock))
}

fn is_abandoned(entry: &DirEntry) -> bool {
    // The content directory is created after the lock is taken.
    is_temporary_directory(entry)
        && entry.path().join(CONTENT_DIRECTORY).is_dir()
        && probe_lock(entry).is_ok()
}

fn is_temporary_directory(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
        && entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Succeeds if the lock is free or absent.
fn probe_lock(entry: &DirEntry) -> Result<(), TryLockError> {
    match File::options().write(true).open(entry.path().join(LOCK_FILE)) {
        Ok(lock) => lock.try_lock(),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(cause) => Err(TryLockError::Error(cause)),
    }
}
