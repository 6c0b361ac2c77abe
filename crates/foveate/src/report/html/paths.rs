//! Keeping absolute paths out of pages, which are passed around.

use std::collections::BTreeSet;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use foveate_data::{Problem, files};

use crate::config::training::Settings;

/// `settings`, with only the last component of each path.
pub(super) fn redact_settings(settings: &Settings) -> Settings {
    let mut redacted = settings.clone();
    redacted.paths_mut().for_each(|path| *path = path.file_name().unwrap_or(".".as_ref()).into());
    redacted
}

/// Removes from text the directories that lead to some datasets.
pub(super) struct PathRedactor {
    /// Each ends with a separator. An ancestor comes after its descendants.
    prefixes: Vec<String>,
}

impl PathRedactor {
    /// For text about the datasets at `data_paths`, such as `problems`, whose files may lie outside those.
    pub fn new(data_paths: &[PathBuf], problems: &[&Problem]) -> Self {
        let given =
            data_paths.iter().map(|path| if path.is_file() { files::parent_directory(path) } else { path });
        let roots: Vec<_> =
            given.flat_map(|root| [root.to_owned()].into_iter().chain(root.canonicalize())).collect();
        let outside = problems
            .iter()
            .map(|problem| &problem.file)
            .filter(|file| !roots.iter().any(|root| file.starts_with(root)));
        let kept = roots.iter().map(PathBuf::as_path).chain(outside.filter_map(|file| file.parent()));
        let ancestors: BTreeSet<&Path> = kept.flat_map(|directory| directory.ancestors().skip(1)).collect();
        let removed =
            ancestors.into_iter().rev().filter(|path| path.is_absolute() && path.parent().is_some());
        Self { prefixes: removed.map(|path| format!("{}{MAIN_SEPARATOR}", path.display())).collect() }
    }

    pub fn redact(&self, text: &str) -> String {
        self.prefixes.iter().fold(text.to_owned(), |text, prefix| text.replace(prefix, ""))
    }
}
