//! The top level of a LabelMe file, which may embed its image.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::json::{self, JsonFile};
use crate::limits;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Labels<'a> {
    #[serde(borrow)]
    pub shapes: Vec<&'a RawValue>,
    pub image_path: Option<String>,
    #[serde(borrow)]
    pub image_data: Option<&'a RawValue>,
    #[serde(default)]
    pub image_width: Value,
    #[serde(default)]
    pub image_height: Value,
    #[serde(default, rename = "foveate_draft")]
    pub draft_flag: Value,
}

/// The bytes of the image inside a LabelMe file.
pub(crate) fn embedded_image(path: &Path) -> Result<Vec<u8>> {
    let file = JsonFile::read(path, limits::LABEL_BYTES)?;
    let data = file.parse::<Labels>()?.image_data.ok_or("absent".to_owned()).and_then(json::record::<String>);
    data.and_then(|data| {
        BASE64_STANDARD.decode(data.replace(char::is_whitespace, "")).map_err(|cause| cause.to_string())
    })
    .map_err(|cause| Error::file(path, format!("cannot read imageData: {cause}")))
}
