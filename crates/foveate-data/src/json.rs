//! JSON label and result files, read record by record so that each fault has its line.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::limits;
use crate::text::{self, quoted};

/// The text of a JSON file.
pub struct JsonFile {
    path: PathBuf,
    text: String,
    line_ends: Vec<usize>,
}

impl JsonFile {
    /// Reads a file of at most `limit` bytes, and refuses one that is nested too deeply.
    pub fn read(path: &Path, limit: u64) -> Result<Self> {
        let text = text::read(path, limit)?;
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let file = Self { path: path.to_owned(), text, line_ends };
        match file.too_deep_at() {
            Some(offset) => {
                let cause = format!("nested deeper than the limit of {} levels", limits::NESTING);
                Err(Error::at(path, file.line_at(offset), cause))
            }
            None => Ok(file),
        }
    }

    /// The file's one value. Leave its records as `&RawValue`, for [`record`] and [`JsonFile::line_of`].
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_str(&self.text).map_err(|cause| self.error(&cause))
    }

    /// The file's values, where several follow each other.
    pub fn values(&self) -> Result<Vec<&RawValue>> {
        let values = serde_json::Deserializer::from_str(&self.text).into_iter();
        values.collect::<Result<_, _>>().map_err(|cause| self.error(&cause))
    }

    /// The line on which a record of this file starts.
    pub fn line_of(&self, record: &RawValue) -> usize {
        self.line_at(record.get().as_ptr().addr().saturating_sub(self.text.as_ptr().addr()))
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn error(&self, cause: &serde_json::Error) -> Error {
        let line = self.text.split('\n').nth(cause.line().saturating_sub(1)).unwrap_or_default();
        let here = line.get(cause.column().saturating_sub(1)..).filter(|_| cause.is_syntax());
        let here = here.map(|rest| format!(", at {}", quoted(&rest.chars().take(12).collect::<String>())));
        let message =
            format!("bad JSON: {} (column {}{})", bare(cause), cause.column(), here.unwrap_or_default());
        Error::at(&self.path, cause.line(), message)
    }

    /// The parser has no limit of its own inside the values that it skips.
    fn too_deep_at(&self) -> Option<usize> {
        let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
        self.text.bytes().position(|byte| {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = true,
                b'"' => in_string = !in_string,
                b'[' | b'{' if !in_string => depth += 1,
                b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
                _ => {}
            }
            depth > limits::NESTING
        })
    }
}

/// Parses one record. The error is the cause alone.
pub fn record<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Result<T, String> {
    serde_json::from_str(raw.get()).map_err(|cause| bare(&cause))
}

/// The error without its position, which within a record would mislead.
fn bare(cause: &serde_json::Error) -> String {
    let message = cause.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(bare, _)| bare).to_owned()
}

/// A number, which may be in quotes.
pub fn number(value: &Value) -> Result<f64, String> {
    match value {
        Value::String(written) => text::number(written),
        other => other.as_f64().ok_or_else(|| format!("{} is not a number", quoted(&other.to_string()))),
    }
}

/// An id or name as text: `7`, `7.0` and `"7"` all give `7`.
pub fn key(value: &Value) -> Result<String, String> {
    match value {
        Value::String(written) => Ok(written.clone()),
        Value::Number(number) => {
            let written = number.to_string();
            Ok(written.strip_suffix(".0").unwrap_or(&written).to_owned())
        }
        other => Err(format!("{} is neither a number nor a string", quoted(&other.to_string()))),
    }
}

/// A class name, without the spaces around it.
pub(crate) fn class_name(value: &Value) -> Result<String, String> {
    let name = if value.is_null() { String::new() } else { key(value)?.trim().to_owned() };
    if name.is_empty() { Err("the class has no name".into()) } else { Ok(name) }
}

/// The box that COCO's `[x, y, width, height]` describes.
pub fn corner_and_size(values: &[Value]) -> Result<BoundingBox<f64>, String> {
    match values {
        [x, y, width, height] => {
            Ok(BoundingBox::from_corner(number(x)?, number(y)?, number(width)?, number(height)?))
        }
        _ => Err(format!("bbox has {} numbers, not 4", values.len())),
    }
}

/// An image's width or height; 0 if it is absent.
pub(crate) fn side(value: &Value) -> Result<u32, String> {
    Ok(if value.is_null() { 0 } else { number(value)? as u32 })
}

/// Whether `text` has `"name":` with a value that opens with `opening`.
pub(crate) fn has_key(text: &str, name: &str, opening: &str) -> bool {
    text.split(&format!("\"{name}\"")).skip(1).any(|rest| {
        rest.trim_start().strip_prefix(':').is_some_and(|value| value.trim_start().starts_with(opening))
    })
}
