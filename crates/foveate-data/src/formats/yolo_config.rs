//! What says where a YOLO set's images are and names its classes: `data.yaml`, Darknet's `.data`, and lists
//! of names.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::tree::{Tree, portable_path};
use super::yolo_line::LongLine;
use crate::dataset::split_name;
use crate::error::{Error, Result};
use crate::files::{has_extension, parent_directory};
use crate::limits;
use crate::text::{self, quoted, read_start};

pub(super) struct Config {
    pub names: Vec<String>,
    /// Each split's directories, images and lists of images, as written.
    pub sources: Vec<(&'static str, String)>,
    /// What lines of seven or more fields hold, if `kpt_shape` or `task` declares it.
    pub long_line: Option<LongLine>,
    /// The directories that paths are relative to, likeliest first.
    pub bases: Vec<PathBuf>,
}

pub(super) fn has_config_extension(path: &Path) -> bool {
    ["yaml", "yml", "data"].iter().any(|extension| has_extension(path, extension))
}

/// Whether the file is named as a list of class names is.
pub(super) fn lists_names(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    ["classes.txt", "labels.txt", "_darknet.labels"]
        .iter()
        .any(|default_name| name.eq_ignore_ascii_case(default_name))
        || has_extension(path, "names")
}

/// The names in a list, one a line.
pub(super) fn read_names(path: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (line, name) in text::lines(&text::read(path, limits::LABEL_BYTES)?) {
        if names.len() == limits::CLASSES {
            return Err(Error::at(path, line, format!("more classes than the limit of {}", limits::CLASSES)));
        }
        names.push(name.to_owned());
    }
    Ok(names)
}

/// The file under `directory` that describes the set, if one does.
pub(super) fn find<'a>(tree: &'a Tree, directory: &Path) -> Result<Option<&'a Path>> {
    let describes_set = |path: &&Path| {
        let start = replace_syntax_spaces(&read_start(path).unwrap_or_default()).to_lowercase();
        let has = |key: &str| {
            let mut after_key = start
                .split(['\n', '\r', '{', ','])
                .filter_map(|line| line.trim_start_matches([' ', '"', '\'']).strip_prefix(key));
            after_key.any(|rest| rest.trim_start_matches([' ', '\t', '"', '\'']).starts_with([':', '=']))
        };
        (has("names") || has("nc"))
            && (["train", "val", "validation", "test"].into_iter().any(has) || path.ends_with("data.yaml"))
    };
    let configs = tree.others.iter().map(PathBuf::as_path).filter(|path| has_config_extension(path));
    let rank = |path: &Path| {
        (tree.directories(path).len(), !path.ends_with("data.yaml"), has_extension(path, "data"))
    };
    let mut found: Vec<_> =
        configs.filter(|path| path.starts_with(directory)).filter(describes_set).collect();
    found.sort_by_key(|path| rank(path));
    match found[..] {
        [first, second, ..] if rank(first) == rank(second) => Err(Error::file(
            directory,
            format!("both {} and {} describe a set; name the one to read", first.display(), second.display()),
        )),
        _ => Ok(found.first().copied()),
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let source = text::read(path, limits::LABEL_BYTES)?;
        let (config, count) = if has_extension(path, "data") {
            Self::from_darknet(path, &source)?
        } else {
            Self::from_yaml(path, &source)?
        };
        match count {
            _ if config.names.is_empty() => Err(Error::file(path, "no class has a name; add `names`")),
            Some(count) if count != config.names.len() => {
                let line = text::lines(&source)
                    .find(|(_, line)| line.starts_with("nc") || line.starts_with("classes"));
                let cause =
                    format!("the class count (nc) is {count}, but there are {} names", config.names.len());
                Err(Error::File { path: path.to_owned(), line: line.map(|(number, _)| number), cause })
            }
            _ => Ok(config),
        }
    }

    fn from_yaml(path: &Path, source: &str) -> Result<(Self, Option<usize>)> {
        let source = &replace_syntax_spaces(source);
        let create_options = || {
            serde_saphyr::options! {
                with_snippet: false,
                null_as_string: true,
                non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
                budget: serde_saphyr::budget! { max_depth: limits::NESTING },
            }
        };
        let yaml: Yaml =
            serde_saphyr::from_str_with_options(source, create_options()).map_err(|cause| Error::File {
                path: path.to_owned(),
                line: cause.location().map(|location| location.line() as usize),
                cause: format!("bad YAML: {cause}"),
            })?;
        let splits = match yaml.all {
            Some(all) => vec![("all", Some(all))],
            None => vec![
                ("train", yaml.train),
                ("val", yaml.val),
                ("trainval", yaml.trainval),
                ("test", yaml.test),
            ],
        };
        let sources = splits
            .into_iter()
            .flat_map(|(split, list)| list.unwrap_or_default().0.into_iter().map(move |p| (split, p)));
        let mut sources: Vec<_> = sources.filter(|(_, written)| !written.trim().is_empty()).collect();
        // Keys that other tools read may hold anything, which is no reason to refuse the file.
        let entries = serde_saphyr::from_str_with_options(source, create_options()).unwrap_or_default();
        add_other_splits(entries, &mut sources);
        let bases = find_bases(parent_directory(path), yaml.path.as_deref(), &sources);
        let long_line = match (yaml.kpt_shape, yaml.task) {
            (Some([points, fields]), _) => Some(LongLine::KeyPoints(points.saturating_mul(fields))),
            (None, Some(LooseValue::One(task))) if task == "segment" => Some(LongLine::Polygon(0)),
            _ => None,
        };
        let count = yaml
            .nc
            .as_deref()
            .map(text::number)
            .transpose()
            .map_err(|cause| Error::file(path, format!("nc: {cause}")))?;
        let names = yaml.names.unwrap_or_default().0;
        Ok((Self { names, sources, long_line, bases }, count.map(|count| count as usize)))
    }

    fn from_darknet(path: &Path, source: &str) -> Result<(Self, Option<usize>)> {
        let bases = vec![parent_directory(path).to_owned()];
        let (mut config, mut count) =
            (Self { names: Vec::new(), sources: Vec::new(), long_line: None, bases }, None);
        for (line, entry) in text::lines(source) {
            let Some((key, value)) = entry.split_once('=') else { continue };
            let at_line = |cause| Error::at(path, line, cause);
            match key.trim() {
                "classes" => count = Some(text::number(value).map_err(at_line)? as usize),
                "names" => config.names = read_names(&resolve(value, &config.bases).map_err(at_line)?)?,
                "train" => config.sources.push(("train", value.into())),
                "valid" => config.sources.push(("val", value.into())),
                _ => {}
            }
        }
        Ok((config, count))
    }
}

/// `source` with ASCII spaces for the no-break spaces that indent a line or follow YAML's punctuation, as in text
/// copied from a web page. Those inside names are kept.
fn replace_syntax_spaces(source: &str) -> String {
    let (mut is_indentation, mut follows_punctuation) = (true, false);
    let replace = |c: char| {
        if c.is_whitespace() {
            let is_syntax = is_indentation || follows_punctuation;
            is_indentation |= matches!(c, '\n' | '\r');
            return if is_syntax && !c.is_ascii() { ' ' } else { c };
        }
        is_indentation &= c == '-';
        follows_punctuation = matches!(c, ':' | ',' | '[' | ']' | '{' | '}');
        c
    };
    source.chars().map(replace).collect()
}

/// Adds the splits under keys that [`Yaml`] lacks: other spellings such as `Train`, and CVAT's `NAME: NAME.txt`.
fn add_other_splits(entries: BTreeMap<String, LooseValue>, sources: &mut Vec<(&'static str, String)>) {
    let declared = sources.clone();
    if declared.iter().any(|(split, _)| *split == "all") {
        return;
    }
    for (key, value) in
        entries.into_iter().filter(|(key, _)| !["names", "classes", "labels"].contains(&&**key))
    {
        let paths = match value {
            LooseValue::One(path) => vec![path],
            LooseValue::Many(paths) => paths,
            LooseValue::Other(_) => continue,
        };
        let is_subset = paths == [format!("{key}.txt")];
        // `train_labels` and `val_ratio` are not splits.
        let is_spelling = key.chars().all(char::is_alphanumeric);
        let split = match split_name(&key) {
            Some(split) if is_spelling && declared.iter().all(|(own, _)| *own != split) => split,
            split if is_subset && declared.iter().all(|(_, path)| *path != paths[0]) => {
                split.unwrap_or("all")
            }
            _ => continue,
        };
        sources.extend(paths.into_iter().filter(|path| !path.trim().is_empty()).map(|path| (split, path)));
    }
}

/// The directories that `sources` are relative to, for a file in `directory` whose `path` key is `root`.
fn find_bases(directory: &Path, root: Option<&str>, sources: &[(&str, String)]) -> Vec<PathBuf> {
    let list_bases = |parent: PathBuf| -> Vec<_> {
        let root = resolve(root.unwrap_or_default(), &[parent]).ok().filter(|root| root != directory);
        root.into_iter().chain([directory.to_owned()]).collect()
    };
    let has_sources =
        |bases: &Vec<_>| sources.first().is_none_or(|(_, written)| resolve(written, bases).is_ok());
    // Other trainers resolve `path` from a `datasets` directory, in the project or beside it.
    let parents = [directory.to_owned(), directory.join("datasets"), directory.join("../datasets")];
    parents.into_iter().map(list_bases).find(has_sources).unwrap_or_else(|| list_bases(directory.to_owned()))
}

/// The file or directory that `written` means: under one of `bases`, with as little as possible of a stale
/// leading part dropped. The error lists the paths tried.
pub(super) fn resolve(written: &str, bases: &[PathBuf]) -> Result<PathBuf, String> {
    let path = portable_path(written);
    let parts: Vec<_> = path.components().filter(|part| *part != Component::CurDir).collect();
    let tails = (0..parts.len().max(1)).map(|start| parts[start..].iter().collect::<PathBuf>());
    let mut tried: Vec<_> = tails.flat_map(|tail| bases.iter().map(move |base| base.join(&tail))).collect();
    // Roboflow's `../train/images` means the directory beside the file, even if another set lies above.
    if let Ok(inner) = path.strip_prefix("..") {
        tried.splice(
            ..0,
            bases
                .iter()
                .map(|base| base.join(inner))
                .filter(|_| inner.ends_with("images") && inner.iter().count() == 2),
        );
    }
    tried.iter().find(|path| path.exists()).map(|path| path.components().collect()).ok_or_else(|| {
        let tried: Vec<_> = tried.iter().take(12).map(|path| path.display().to_string()).collect();
        format!("{} was not found; tried {}", quoted(written.trim()), tried.join(", "))
    })
}

/// The keys that Foveate reads. `download` is not one of them.
#[derive(Deserialize)]
struct Yaml {
    path: Option<String>,
    train: Option<Strings>,
    #[serde(alias = "valid", alias = "validation", alias = "Validation")]
    val: Option<Strings>,
    trainval: Option<Strings>,
    test: Option<Strings>,
    all: Option<Strings>,
    nc: Option<String>,
    names: Option<Strings>,
    kpt_shape: Option<[usize; 2]>,
    task: Option<LooseValue>,
}

/// The value of a key that other tools may use for something else.
#[derive(Deserialize)]
#[serde(untagged)]
enum LooseValue {
    One(String),
    Many(Vec<String>),
    Other(IgnoredAny),
}

/// One string, a list, or a map from index; each stays as written, though it may look like a number.
#[derive(Default)]
struct Strings(Vec<String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Strings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string, a list, or a map from index to name")
    }

    fn visit_str<E>(self, only: &str) -> Result<Self, E> {
        Ok(Self(vec![only.to_owned()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let mut by_index = BTreeMap::new();
        while let Some((index, name)) = items.next_entry::<String, String>()? {
            let not_an_index = |_| de::Error::custom(format!("{} is not a class index", quoted(&index)));
            by_index.insert(usize::from(index.parse::<u16>().map_err(not_an_index)?), name);
        }
        let count = by_index.last_key_value().map_or(0, |(last, _)| last + 1);
        Ok(Self((0..count).map(|index| by_index.remove(&index).unwrap_or_default()).collect()))
    }
}
