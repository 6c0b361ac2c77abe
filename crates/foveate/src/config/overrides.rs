//! Settings as text: TOML files and `KEY=VALUE` pairs, laid over each other.

use std::path::Path;

use foveate_data::{limits, text};
use serde::Serialize;
use toml::{Table, Value};

use super::training::Settings;
use crate::error::{Error, Result};
use crate::preprocess::size::Size;

/// Keys of `[model]` that also go by their bare names, as they do on the command line.
const MODEL_KEYS: &[&str] = &[
    "from",
    "arch",
    "backbone",
    "attention",
    "size",
    "resize",
    "tile",
    "tile_size",
    "tile_overlap",
    "regions",
    "glimpses",
    "refine",
];

/// Changes to settings. A later one wins over an earlier one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Overrides(Table);

impl Overrides {
    /// Adds the keys of a TOML file.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        let text = text::read(path, limits::LABEL_BYTES)?;
        let located = |cause: toml::de::Error| {
            let line = cause
                .span()
                .map_or(0, |span| text.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
            foveate_data::Error::at(path, line + 1, cause.message())
        };
        toml::from_str::<Settings>(&text).map_err(located)?;
        merge(&mut self.0, text.parse().map_err(located)?);
        Ok(())
    }

    /// Sets a dotted key. `value` is read as TOML, or else taken as a string.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match value.parse::<Size>() {
            Ok(size) if key.ends_with("size") => self.put(key, size),
            _ => self.put(key, value.parse().unwrap_or_else(|_| Value::from(value))),
        }
    }

    /// Sets a dotted key to a typed value.
    pub fn put(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        let value = Value::try_from(value).map_err(|cause| Error::invalid(format!("{key}: {cause}")))?;
        let section = if key.split('.').next().is_some_and(|first| MODEL_KEYS.contains(&first)) {
            "model."
        } else {
            ""
        };
        let table = format!("{section}{key} = {value}").parse();
        merge(&mut self.0, table.map_err(|_| Error::invalid(format!("{key:?} is not a setting's key")))?);
        Ok(())
    }

    /// `base` with these changes. An unknown key, or a value of the wrong kind or range, is an error.
    pub fn apply(&self, base: &Settings) -> Result<Settings> {
        let mut table = Table::try_from(base).map_err(Error::invalid)?;
        merge(&mut table, self.0.clone());
        let one_line = |cause: toml::de::Error| Error::invalid(cause.to_string().trim().replace('\n', " "));
        let settings: Settings = table.try_into().map_err(one_line)?;
        settings.validate()?;
        Ok(settings)
    }
}

impl Settings {
    /// The defaults, with the keys of a TOML file. Values are not checked for their ranges.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut file = Overrides::default();
        file.read(path)?;
        file.0.try_into().map_err(|cause| Error::file(path, cause))
    }
}

fn merge(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(inner)), Value::Table(changes)) => merge(inner, changes),
            (_, change) => drop(base.insert(key, change)),
        }
    }
}

impl Settings {
    /// The settings as a TOML file.
    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(Error::invalid)
    }
}
