//! The sections of a Darknet `.cfg` file.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use foveate_data::text::{lines, quoted};

use crate::error::{Error, Result};

/// A `[header]`, and the `key=value` lines under it.
#[derive(Debug)]
pub(super) struct Section<'a> {
    pub kind: &'a str,
    path: &'a Path,
    line: usize,
    /// Each key, with its value and line.
    entries: Vec<(&'a str, &'a str, usize)>,
}

pub(super) fn parse<'a>(path: &'a Path, text: &'a str) -> Result<Vec<Section<'a>>> {
    let mut sections: Vec<Section> = Vec::new();
    for (line, content) in lines(text) {
        let content = content.split(['#', ';']).next().unwrap_or_default().trim();
        let header = content.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        match (header, content.split_once('='), sections.last_mut()) {
            (Some(kind), ..) => sections.push(Section { kind: kind.trim(), path, line, entries: Vec::new() }),
            (None, Some((key, value)), Some(section)) => {
                section.entries.push((key.trim(), value.trim(), line))
            }
            _ if content.is_empty() => {}
            _ => {
                let cause = format!("{} is neither a [section] nor a key=value in one", quoted(content));
                return Err(foveate_data::Error::at(path, line, cause).into());
            }
        }
    }
    Ok(sections)
}

impl Section<'_> {
    /// An error on the line of `key`, or without such a key on the header's.
    pub fn error(&self, key: &str, cause: impl Display) -> Error {
        let line = self.entries.iter().find(|entry| entry.0 == key).map_or(self.line, |entry| entry.2);
        foveate_data::Error::at(self.path, line, format!("[{}] {cause}", self.kind)).into()
    }

    /// A key's value; the first one, as in Darknet, if it has several.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.entries.iter().find(|entry| entry.0 == key).map(|entry| entry.1)
    }

    /// The numbers, parted by commas, that a key has. A missing key has none.
    pub fn list<T: FromStr>(&self, key: &str) -> Result<Vec<T>> {
        let fields = self.text(key).unwrap_or_default().split(',').map(str::trim).filter(|f| !f.is_empty());
        let wrong = |field| self.error(key, format!("{key} cannot be {}", quoted(field)));
        fields.map(|field| field.parse().map_err(|_| wrong(field))).collect()
    }

    /// A key's number, which must lie in `range`. Without a default, the key must be there.
    pub fn number<T>(&self, key: &str, default: Option<T>, range: RangeInclusive<T>) -> Result<T>
    where
        T: FromStr + PartialOrd + Display + Copy,
    {
        let value = match *self.list(key)? {
            [] => default.ok_or_else(|| self.error(key, format!("has no {key}")))?,
            [value] => value,
            _ => return Err(self.error(key, format!("{key} must be one number"))),
        };
        let (min, max) = (range.start(), range.end());
        let outside = || self.error(key, format!("{key} must be from {min} to {max}, not {value}"));
        range.contains(&value).then_some(value).ok_or_else(outside)
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.number(key, Some(0), 0..=1)? == 1)
    }

    /// Refuses settings that would change the results unnoticed: each key may have only its default.
    pub fn refuse(&self, keys_and_defaults: &[(&str, &str)]) -> Result<()> {
        for &(key, default) in keys_and_defaults {
            if let Some(value) = self.text(key).filter(|&value| value != default) {
                return Err(self.error(key, format!("{key}={} is not supported", quoted(value))));
            }
        }
        Ok(())
    }
}
