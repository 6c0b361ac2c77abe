//! Reading users' text, and showing it safely.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::bounded_read;
use crate::error::{Error, Result};

/// The text of a file of at most `limit` bytes: UTF-8, or UTF-16 with a byte-order mark.
pub fn read(path: &Path, limit: u64) -> Result<String> {
    decode(path, &bounded_read::read(path, limit)?, UTF_8)
}

/// Decodes the contents of `path` as `encoding`, or as their byte-order mark says.
pub(crate) fn decode(path: &Path, bytes: &[u8], encoding: &'static Encoding) -> Result<String> {
    let (text, used, malformed) = encoding.decode(bytes);
    // UTF-16 without its mark is valid UTF-8, but full of NULs.
    let bad = if malformed { text.find(char::REPLACEMENT_CHARACTER) } else { text.find('\0') };
    match bad {
        Some(offset) => {
            let line = text[..offset].matches('\n').count() + 1;
            Err(Error::at(path, line, format!("not valid {} text; save the file as UTF-8", used.name())))
        }
        None => Ok(text.into_owned()),
    }
}

/// The lines that are not blank, trimmed, each with its number from 1. LF, CRLF and CR all end a line.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let all = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(all.map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// Parses a finite number whose decimal mark is a point or a comma.
///
/// The error says what is wrong, for the caller to add the file and line.
pub fn number(field: &str) -> Result<f64, String> {
    let field = field.trim();
    match field.parse::<f64>().or_else(|_| field.replacen(',', ".", 1).parse()) {
        Ok(value) if value.is_finite() => Ok(value),
        Ok(_) => Err(format!("{} is not a finite number", quoted(field))),
        Err(_) => Err(format!("{} is not a number", quoted(field))),
    }
}

/// The fields of a line, parted by spaces or tabs, or else by semicolons or commas.
pub fn fields(line: &str) -> Vec<&str> {
    if line.contains(';') && !line.contains(char::is_whitespace) {
        line.trim_end_matches(';').split(';').collect()
    } else if line.contains(char::is_whitespace) {
        line.split_whitespace()
            .map(|field| field.trim_end_matches([',', ';']))
            .filter(|f| !f.is_empty())
            .collect()
    } else {
        line.trim_end_matches(',').split(',').collect()
    }
}

/// A user's text in quotes for a message, cut short if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("\"{}…\"", &text[..end]),
        None => format!("\"{text}\""),
    }
}

/// How much of a file is read to tell its format.
const SNIFFED_BYTES: u64 = 4 << 20;

/// The start of a file, good enough to tell its format by. Its reader reports any fault.
pub(crate) fn read_start(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path).ok()?.take(SNIFFED_BYTES).read_to_end(&mut bytes).ok()?;
    Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
