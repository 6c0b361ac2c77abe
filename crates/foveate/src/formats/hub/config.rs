//! The environment variables of `huggingface_hub`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use crate::error::{Error, Result};

pub(super) struct Config {
    /// Without a trailing slash.
    pub endpoint: String,
    pub cache_directory: PathBuf,
    /// Where earlier releases kept downloads. It is only read.
    pub legacy_directory: Option<PathBuf>,
    pub is_offline: bool,
    pub token: Option<String>,
}

impl Config {
    /// An empty variable counts as unset.
    pub fn from_variables(get_variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let get_text = |name: &str| get_variable(name)?.into_string().ok().filter(|value| !value.is_empty());
        let get_path = |name: &str| {
            let path = PathBuf::from(get_variable(name).filter(|value| !value.is_empty())?);
            path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).or(Some(path))
        };
        let is_true = |name: &str| {
            get_text(name).is_some_and(|value| ["1", "ON", "TRUE", "YES"].contains(&&*value.to_uppercase()))
        };
        let user_cache = get_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = get_path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let join_home = |name: &str| Some(home.as_ref()?.join(name));
        let cache_directory = (get_path("HF_HUB_CACHE").or_else(|| get_path("HUGGINGFACE_HUB_CACHE")))
            .or_else(|| join_home("hub"))
            .ok_or_else(|| Error::invalid("no cache directory for downloads: set HF_HOME"))?;
        let read_token_file =
            || fs::read_to_string(get_path("HF_TOKEN_PATH").or_else(|| join_home("token"))?).ok();
        let token = match is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            true => None,
            false => get_text("HF_TOKEN").or_else(read_token_file),
        };
        let endpoint = get_text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache_directory,
            legacy_directory: join_home("foveate"),
            is_offline: is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE"),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }
}
