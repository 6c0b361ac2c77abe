//! Reading a file with a limit on its size.

use std::fs;
use std::path::Path;

use crate::error::{Error, Result};

/// The bytes of a file, which is refused unread if it has more than `limit`.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    check_size(path, limit)?;
    fs::read(path).map_err(|cause| Error::file(path, cause))
}

/// Refuses anything but a regular file of at most `limit` bytes.
pub(crate) fn check_size(path: &Path, limit: u64) -> Result<()> {
    let metadata = fs::metadata(path).map_err(|cause| Error::file(path, cause))?;
    if !metadata.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    if metadata.len() > limit {
        let size = metadata.len();
        return Err(Error::file(path, format!("the file has {size} bytes, over the limit of {limit}")));
    }
    Ok(())
}
