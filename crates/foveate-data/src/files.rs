//! Finding, reading and writing files.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use crate::drawing_tag::is_drawing;
use crate::error::{Error, Result};
use crate::nested_copy::is_nested_copy;
use crate::staging::{self, StagingDirectory, TEMPORARY_PREFIX};

pub use crate::bounded_read::read;

/// Includes kinds that may not decode, so that such files are named and never passed over.
const IMAGE_EXTENSIONS: &[&str] =
    &["jpg", "jpeg", "jpe", "jfif", "png", "bmp", "webp", "tif", "tiff", "heic", "heif", "avif", "gif"];
/// Rarer extensions of the same formats. Cameras write some of them beside a JPEG of the same scene.
const SECONDARY_EXTENSIONS: &[&str] = &["mpo", "jif", "jfi", "pjpeg", "pjp", "apng", "dib", "hif"];

/// Writes a file whole or not at all, replacing any that is there. Missing directories are made.
pub fn write_atomic(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    write_atomic_with(path, |file| file.write_all(contents.as_ref()))
}

/// Like [`write_atomic`], for contents that `fill` writes piece by piece.
pub fn write_atomic_with(
    path: impl AsRef<Path>,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    let write = || -> io::Result<()> {
        let mut temporary = temporary_beside(path)?;
        let mut writer = BufWriter::new(temporary.as_file_mut());
        fill(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        temporary.persist(path)?;
        Ok(())
    };
    write().map_err(|cause| Error::file(path, format!("cannot write: {cause}")))
}

/// Writes a new file whole or not at all, and fails if there is one. It does not wait for the disk, so it is
/// for what is soon made again.
pub fn write_new(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut temporary = temporary_beside(path)?;
        temporary.write_all(contents)?;
        temporary.persist_noclobber(path)?;
        Ok(())
    };
    write().map_err(|cause| Error::file(path, format!("cannot write: {cause}")))
}

/// A new, hidden file in the directory of `path`, which is made if it is missing.
pub fn temporary_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let directory = parent_directory(path);
    fs::create_dir_all(directory)?;
    // Opened by hand, as a temporary file would otherwise be readable by its owner alone.
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).make_in(directory, |name| fs::File::create_new(name))
}

/// Makes a directory whole or not at all: `fill` writes into a temporary one, which is then renamed.
///
/// Fails if there is anything at `path` but an empty directory.
pub fn write_directory<T>(path: &Path, fill: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let cannot_write = |cause: io::Error| Error::file(path, format!("cannot write: {cause}"));
    require_unused(path)?;
    // A directory that is there stays, as it may be a mount point or someone's working directory.
    let is_there = path.exists();
    let parent = if is_there { path } else { parent_directory(path) };
    let staging = StagingDirectory::create(parent).map_err(cannot_write)?;
    let staged = staging.get_content_path();
    let outcome = fill(&staged)?;
    let move_in = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| fs::rename(entry.path(), path.join(entry.file_name())))
    };
    let moved = if is_there {
        staged.read_dir().and_then(|mut entries| entries.try_for_each(move_in))
    } else {
        fs::rename(&staged, path)
    };
    moved.map(|()| outcome).map_err(cannot_write)
}

/// Fails if there is anything at `path` but an empty directory.
/// What an interrupted [`write_directory`] left is ignored.
pub fn require_unused(path: &Path) -> Result<()> {
    let is_leftover = |entry: io::Result<fs::DirEntry>| entry.is_ok_and(|entry| staging::is_leftover(&entry));
    if path.exists() && !path.read_dir().is_ok_and(|mut entries| entries.all(is_leftover)) {
        return Err(Error::file(path, "already exists, and is not an empty directory; choose another"));
    }
    Ok(())
}

/// Writes the file `name` under a directory that [`write_directory`] is filling.
pub fn write_within(directory: &Path, name: &Path, contents: &[u8]) -> Result<()> {
    let path: PathBuf = directory.join(name).components().collect();
    fs::create_dir_all(parent_directory(&path))
        .and_then(|()| fs::File::create_new(&path)?.write_all(contents))
        .map_err(|cause| Error::file(name, format!("cannot write: {cause}")))
}

/// `name` as one visible file name that any system accepts, and that cannot lead out of its directory.
pub fn safe_name(name: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c);
    let safe = name.trim().replace(is_unsafe, "_");
    let end = (0..=safe.len().min(230)).rfind(|&end| safe.is_char_boundary(end)).unwrap_or(0);
    let safe = safe[..end].trim_end();
    if safe.is_empty() || safe.starts_with('.') { format!("_{safe}") } else { safe.to_owned() }
}

/// The images among `inputs`, in order: a file is taken whatever its name, and a directory is searched to any
/// depth for files with an image's extension. What cannot be reached is an error in its place.
///
/// A search skips [drawings](crate::tag_drawing), unless it finds nothing else.
pub fn list_pictures<P: AsRef<Path>>(inputs: impl IntoIterator<Item = P>) -> Vec<Result<PathBuf>> {
    let mut found = Vec::new();
    for input in inputs {
        let input = input.as_ref();
        match fs::metadata(input) {
            Ok(metadata) if metadata.is_dir() => {
                let images: Vec<_> = walk(input)
                    .filter(|file| file.as_ref().map_or(true, |path| is_primary_image(path)))
                    .collect();
                let (drawings, others): (Vec<_>, Vec<_>) =
                    images.into_par_iter().partition(|file| file.as_ref().is_ok_and(|path| is_drawing(path)));
                found.extend(if others.is_empty() { drawings } else { others });
            }
            Ok(_) => found.push(Ok(input.to_owned())),
            Err(cause) => found.push(Err(Error::file(input, cause))),
        }
    }
    found
}

/// Every file under `directory`, sorted by name, without hidden files, archivers' metadata, and
/// converted copies of a dataset that the search covers. Links are followed, and a loop is walked once.
pub fn walk(directory: &Path) -> impl Iterator<Item = Result<PathBuf>> + use<> {
    let root = directory.to_owned();
    let real_root = directory.canonicalize().unwrap_or_else(|_| root.clone());
    // A directory inside the root is walked under its own name, and not again through a link.
    let is_alias = move |entry: &walkdir::DirEntry| {
        let is_walked = |target: PathBuf| {
            target.strip_prefix(&real_root).is_ok_and(|inner| !inner.iter().any(is_hidden_or_metadata))
        };
        entry.path_is_symlink()
            && entry.file_type().is_dir()
            && entry.path().canonicalize().is_ok_and(is_walked)
    };
    let is_copy =
        |entry: &walkdir::DirEntry| entry.file_type().is_dir() && is_nested_copy(entry.path(), entry.depth());
    WalkDir::new(directory)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(move |entry| {
            entry.depth() == 0
                || !(is_hidden_or_metadata(entry.file_name()) || is_alias(entry) || is_copy(entry))
        })
        .filter_map(move |entry| match entry {
            Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
            Err(error) => {
                let path = error.path().unwrap_or(&root);
                let cause =
                    error.io_error().filter(|_| !path.file_name().is_some_and(is_hidden_or_metadata))?;
                Some(Err(Error::file(path, cause)))
            }
        })
}

fn is_hidden_or_metadata(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX" || name == "@eaDir"
}

/// Whether the file's extension, in any case, is that of an image.
pub fn is_image(path: &Path) -> bool {
    IMAGE_EXTENSIONS.iter().chain(SECONDARY_EXTENSIONS).any(|extension| has_extension(path, extension))
}

/// Whether the file is an image, and not the companion of another as `a.MPO` is of `a.JPG`.
pub(crate) fn is_primary_image(path: &Path) -> bool {
    if !SECONDARY_EXTENSIONS.iter().any(|extension| has_extension(path, extension)) {
        return is_image(path);
    }
    let mut spellings =
        IMAGE_EXTENSIONS.iter().flat_map(|&extension| [extension.to_owned(), extension.to_uppercase()]);
    !spellings.any(|extension| path.with_extension(extension).is_file())
}

/// Whether the file has this extension, in any case.
pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// The file's name without its last extension.
pub fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// The directory that holds `path`; `.` for a bare name.
pub fn parent_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
