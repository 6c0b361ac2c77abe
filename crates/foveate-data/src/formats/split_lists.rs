//! Text files that list the images of a split: `train.txt`, or one list per class such as `cat_train.txt`.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::Path;

use super::aliases::{list_aliases, normalize_name};
use super::draft::{Draft, report_unlisted};
use super::entry::Entry;
use super::tree::{Tree, portable_path};
use crate::dataset::split_name;
use crate::files::{is_image, stem};
use crate::limits;
use crate::problem::{Problem, ProblemKind};
use crate::text::{self, quoted, read_start};

/// A file that lists a split's images.
pub(super) struct SplitList<'a> {
    pub split: &'static str,
    pub path: &'a Path,
    /// The directory whose files the list names.
    scope: &'a Path,
    /// Whether it is one of a split's lists per class, whose lines end with a presence flag.
    is_per_class: bool,
}

impl SplitList<'_> {
    pub fn is_in_image_sets(&self) -> bool {
        self.path.parent() != Some(self.scope)
    }
}

/// `train.txt` and its like, in the set's own directory, `ImageSets` or `ImageSets/Main`. If there is none, the
/// lists per class in `ImageSets`.
pub(super) fn split_lists(tree: &Tree) -> Vec<SplitList<'_>> {
    const NAMES: &[&str] = &["train", "val", "valid", "validation", "test", "trainval"];
    let lists = tree.with_extension("txt").filter_map(|path| {
        let name = stem(path).to_ascii_lowercase();
        let suffix = name.rsplit('_').next().filter(|suffix| NAMES.contains(suffix))?;
        let is = |directory: &OsStr, name: &str| directory.eq_ignore_ascii_case(name);
        let depth = match tree.directories(path)[..] {
            [] => 1,
            [.., sets] if is(sets, "ImageSets") => 2,
            [.., sets, main] if is(sets, "ImageSets") && is(main, "Main") => 3,
            _ => return None,
        };
        let scope = path.ancestors().nth(depth)?;
        Some(SplitList { split: split_name(suffix)?, path, scope, is_per_class: suffix != name })
    });
    let (mut per_class, whole): (Vec<_>, Vec<_>) = lists.partition(|list| list.is_per_class);
    if !whole.is_empty() {
        return whole;
    }
    per_class.retain(|list| {
        let start = read_start(list.path).unwrap_or_default();
        list.is_in_image_sets()
            && text::lines(&start).next().is_some_and(|(_, line)| strip_flag(line).is_some())
    });
    per_class.sort_by_key(|list| list.split != "train");
    per_class
}

/// The name in a line such as `a.jpg -1`.
fn strip_flag(line: &str) -> Option<&str> {
    let (name, flag) = line.rsplit_once(char::is_whitespace)?;
    matches!(flag, "1" | "0" | "-1").then(|| name.trim_end())
}

/// Finds entries by the name that a list gives them.
struct EntryIndex<'a> {
    entries: &'a [Entry],
    by_id: HashMap<&'a str, Vec<usize>>,
    /// By the normalized stems of the label file and of the image.
    by_alias: HashMap<String, Vec<usize>>,
}

impl<'a> EntryIndex<'a> {
    fn new(entries: &'a [Entry]) -> Self {
        let (mut by_id, mut by_alias) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, Entry { sample, .. }) in entries.iter().enumerate() {
            by_id.entry(sample.id.as_str()).or_default().push(index);
            for alias in
                HashSet::from([normalize_name(&sample.id), normalize_name(&stem(sample.picture.path()))])
            {
                by_alias.entry(alias).or_default().push(index);
            }
        }
        Self { entries, by_id, by_alias }
    }

    fn get_file(&self, index: usize) -> &'a Path {
        let sample = &self.entries[index].sample;
        sample.label_file.as_deref().unwrap_or(sample.picture.path())
    }

    /// The entries that match the line `written` of `list` best.
    fn find_entries(&self, tree: &Tree, list: &SplitList, written: &str) -> Vec<usize> {
        let name = portable_path(written);
        let whole = name.file_name().unwrap_or_default().to_string_lossy();
        let has_extension = is_image(&name) || name.extension().is_some_and(|end| end == "xml");
        let same_stem = (self.by_id.get(&*whole))
            .or_else(|| self.by_id.get(&*stem(&name)).filter(|_| has_extension))
            .or_else(|| list_aliases(&whole).iter().find_map(|alias| self.by_alias.get(alias)));
        let mut found: Vec<_> = same_stem.into_iter().flatten().copied().collect();
        found.retain(|&index| self.get_file(index).starts_with(list.scope));
        let fit = |&index: &usize| {
            let file = self.get_file(index);
            let directories = file.iter().rev().skip(1).zip(name.iter().rev().skip(1));
            (directories.filter(|(a, b)| a == b).count(), tree.split_of(file) == Some(list.split))
        };
        let best = found.iter().map(fit).max();
        found.retain(|index| Some(fit(index)) == best);
        found
    }
}

pub(super) fn split_by_lists(draft: &mut Draft, tree: &Tree, lists: &[SplitList]) {
    let entries = EntryIndex::new(&draft.entries);
    let (mut seen, mut reported) = (HashSet::new(), HashSet::new());
    for list in lists {
        let contents = text::read(list.path, limits::LABEL_BYTES).unwrap_or_else(|error| {
            draft.problems.push(error.into_problem(ProblemKind::BadLabel, list.path));
            String::new()
        });
        if contents.trim().is_empty() {
            let message = format!("the list is empty, so there is no split {}", list.split);
            draft.problems.push(Problem::new(ProblemKind::Skipped, list.path, None, message));
        }
        for (line, written) in text::lines(&contents) {
            let written = strip_flag(written).filter(|_| list.is_per_class).unwrap_or(written);
            // VoTT splits each class by itself, so an image may be in one's `train` and another's `val`.
            let would_leak =
                |index| list.is_per_class && list.split != "trainval" && seen.contains(&("train", index));
            let (kind, what) = match entries.find_entries(tree, list, written)[..] {
                [index] if would_leak(index) => continue,
                [index] if seen.insert((list.split, index)) => {
                    draft.splits.entry(list.split).or_default().push(index);
                    continue;
                }
                [_] if list.is_per_class => continue,
                [_] => (ProblemKind::RepeatedPicture, "is listed twice, and is taken once"),
                [] => (ProblemKind::MissingPicture, "is listed, but has neither a label nor an image"),
                _ => {
                    (ProblemKind::Ambiguous, "is the name of several label files; list it with its directory")
                }
            };
            if !list.is_per_class || reported.insert(written.to_owned()) {
                let message = format!("{} {what}", quoted(written));
                draft.problems.push(Problem::new(kind, list.path, Some(line), message));
            }
        }
    }
    let listed: HashSet<_> = draft.splits.values().flatten().collect();
    let unlisted = (0..draft.entries.len()).filter(|index| !listed.contains(index));
    let unlisted: Vec<_> = unlisted.map(|index| entries.get_file(index)).collect();
    draft.problems.extend(report_unlisted(&unlisted, "in no split's list"));
}
