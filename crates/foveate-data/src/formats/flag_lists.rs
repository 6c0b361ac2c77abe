//! Flagging pseudo-labels in the formats whose label files cannot hold a flag.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::entry::Entry;
use super::export::{Export, Item};
use super::pseudo_labels::needs_flag;
use crate::error::Result;
use crate::files::{parent_directory, stem};
use crate::sample::Sample;
use crate::{limits, text};

/// YOLO and KITTI files cannot hold a flag, so this file beside them lists the stems of the flagged ones.
const FLAG_LIST: &str = ".foveate-drafts";

/// Lists the flagged items beside their label files, which are in `get_directory(item)`.
pub(super) fn write_flag_lists(export: &Export, get_directory: impl Fn(&Item) -> String) -> Result<()> {
    let mut lists = HashMap::<_, String>::new();
    for item in export.items.iter().filter(|item| needs_flag(item.sample)) {
        *lists.entry(get_directory(item)).or_default() += &format!("{}\n", item.stem);
    }
    lists.into_iter().try_for_each(|(directory, list)| export.write(format!("{directory}/{FLAG_LIST}"), list))
}

/// Sets the flag of the entries that [`write_flag_lists`] listed.
pub(super) fn read_flag_lists(entries: &mut [Entry]) {
    let read_list = |directory: &&Path| -> HashSet<String> {
        let list = text::read(&directory.join(FLAG_LIST), limits::LABEL_BYTES).unwrap_or_default();
        list.lines().map(str::to_owned).collect()
    };
    let mut lists = HashMap::new();
    for Sample { label_file, is_draft, .. } in entries.iter_mut().map(|entry| &mut entry.sample) {
        if let Some(label_file) = label_file.as_deref() {
            let flagged = lists.entry(parent_directory(label_file)).or_insert_with_key(read_list);
            *is_draft |= flagged.contains(&stem(label_file));
        }
    }
}
