//! Printing untrusted text on a terminal.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

/// `text` with control codes and direction overrides spelled out, so that it cannot drive a terminal.
pub fn terminal_safe(text: &str) -> Cow<'_, str> {
    let is_code = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_code) {
        return text.into();
    }
    text.chars().map(|c| if is_code(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Writes `path:line: message` on one line.
pub(crate) fn write_located(
    f: &mut fmt::Formatter<'_>,
    path: &Path,
    line: Option<usize>,
    message: &str,
) -> fmt::Result {
    let line = line.map(|line| format!(":{line}")).unwrap_or_default();
    f.write_str(&terminal_safe(&format!("{}{line}: {message}", path.display())))
}
