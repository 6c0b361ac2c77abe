//! Other spellings of a file name, which are tried when no image has the name as written.

use std::path::Path;

use percent_encoding::percent_decode_str;
use unicode_normalization::UnicodeNormalization;

use crate::files::{is_image, stem};

/// The key that all spellings of `name` share: percent-decoded, in Unicode form NFC, and in lower case.
pub(super) fn normalize_name(name: &str) -> String {
    percent_decode_str(name).decode_utf8().unwrap_or(name.into()).nfc().collect::<String>().to_lowercase()
}

/// The normalized stems of the images that a label with the stem `label_stem` may describe, likeliest first.
pub(super) fn list_aliases(label_stem: &str) -> Vec<String> {
    let decoded = normalize_name(label_stem);
    // Label Studio refers to local files as `?d=directory%2Fa.jpg`.
    let name = decoded.rsplit(['/', '\\']).next().unwrap_or_default().trim_start_matches("?d=");
    let mut aliases = vec![name.to_owned()];
    if is_image(Path::new(name)) {
        aliases.push(stem(Path::new(name)));
    }
    let unprefixed: Vec<_> =
        aliases.iter().filter_map(|alias| strip_upload_prefix(alias)).map(str::to_owned).collect();
    aliases.extend(unprefixed);
    aliases
}

/// Label Studio prefixes a file name with eight hexadecimal digits and `-` or `__`.
fn strip_upload_prefix(name: &str) -> Option<&str> {
    let (prefix, rest) = name.split_at_checked(8)?;
    let original = rest.strip_prefix('-').or_else(|| rest.strip_prefix("__"))?;
    prefix.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(original)
}
