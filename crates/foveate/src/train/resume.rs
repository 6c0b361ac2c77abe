//! Checking that a resumed run has the settings and the inputs that it began with.

use std::io::BufRead;
use std::path::Path;

use foveate_data::{Problem, ProblemKind};
use toml::Value;
use xxhash_rust::xxh3::Xxh3;

use super::checkpoint::State;
use super::data::TrainingData;
use super::run_directory::CONFIG_FILE;
use crate::config::overrides::Overrides;
use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::model::Model;

impl State {
    /// Takes the changes that a run allows from its `config.toml` in `directory`, and then from `changes`.
    /// Any other change is an error.
    pub fn update_settings(&mut self, directory: &Path, changes: &Overrides) -> Result<()> {
        let config_path = directory.join(CONFIG_FILE);
        let mut edited =
            if config_path.exists() { Settings::read(&config_path)? } else { self.settings.clone() };
        if self.hashes.is_none() {
            // Release 0.1.0 did not update the file when a run was resumed with other paths or hardware.
            edited.copy_changeable_from(&self.settings);
        }
        let mut requested = changes.apply(&edited)?;
        requested.make_paths_absolute()?;
        if requested.data.len() == self.settings.data.len() {
            self.settings.copy_changeable_from(&requested);
        }
        let to_value = |settings: &Settings| Value::try_from(settings).map_err(Error::invalid);
        let Some(change) =
            describe_change("", Some(&to_value(&self.settings)?), Some(&to_value(&requested)?))
        else {
            return Ok(());
        };
        edited.copy_changeable_from(&self.settings);
        let cause = format!(
            "a run keeps its settings: cannot change {change} with --resume; start a new run with --from"
        );
        Err(Error::file(if edited == self.settings { directory } else { &config_path }, cause))
    }

    /// Reads the run's data, split as it was. Images may have been deleted since, but nothing else may differ.
    pub fn reopen_data(&mut self, model: &mut Model, directory: &Path) -> Result<TrainingData> {
        let mut data = self.open_data()?;
        let deleted_count = match &self.hashes {
            Some(original) => {
                data.hashes.count_deleted_from(original).filter(|_| data.classes == model.classes)
            }
            None => (data.fingerprint() == self.fingerprint).then_some(0),
        };
        let Some(deleted_count) = deleted_count else {
            let cause =
                "its images or labels have changed; put them back, or start a new run --from this one";
            return Err(Error::file(directory, cause));
        };
        if deleted_count > 0 {
            let message = format!(
                "{deleted_count} of the run's images are missing or unreadable; it continues without them"
            );
            data.problems.push(Problem::new(ProblemKind::MissingPicture, directory, None, message));
        }
        let proposals_hash = self.settings.hash_proposals()?;
        if let Some(path) = &self.settings.proposals
            && self.proposals_hash.is_some()
            && self.proposals_hash != proposals_hash
        {
            let cause = "the proposals have changed since the run began; restore them, or start a new run with --from";
            return Err(Error::file(path, cause));
        }
        (self.fingerprint, self.proposals_hash) = (data.fingerprint(), proposals_hash);
        self.hashes.get_or_insert_with(|| data.hashes.clone());
        model.origin.data = Some(self.record.get_or_insert_with(|| data.to_record()).truncate());
        Ok(data)
    }

    /// Reads the run's data with its recorded split, or else repeats the choice of that.
    pub fn open_data(&self) -> Result<TrainingData> {
        match &self.hashes {
            Some(hashes) => TrainingData::restore(&self.settings, self.split_rules(), hashes),
            None => TrainingData::open(&self.settings, self.split_rules()),
        }
    }
}

impl Settings {
    /// Copies the settings that do not affect a run's result.
    fn copy_changeable_from(&mut self, other: &Self) {
        (self.data, self.feature_cache) = (other.data.clone(), other.feature_cache.clone());
        (self.compute, self.cache_mb) = (other.compute, other.cache_mb);
    }

    /// A hash of the contents of the proposals file, if there is one.
    pub(super) fn hash_proposals(&self) -> Result<Option<String>> {
        let hash_file = |path: &Path| -> std::io::Result<String> {
            let mut hash = Xxh3::new();
            for line in std::io::BufReader::new(std::fs::File::open(path)?).split(b'\n') {
                hash.update(&line?);
            }
            Ok(format!("{:032x}", hash.digest128()))
        };
        self.proposals
            .as_deref()
            .map(|path| hash_file(path).map_err(|cause| Error::file(path, cause)))
            .transpose()
    }
}

/// The first dotted key under `key` whose value differs, as `KEY from OLD to NEW`.
fn describe_change(key: &str, old: Option<&Value>, new: Option<&Value>) -> Option<String> {
    if let (Some(Value::Table(old)), Some(Value::Table(new))) = (old, new) {
        let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
        let mut names = old.keys().chain(new.keys());
        return names
            .find_map(|name| describe_change(&format!("{prefix}{name}"), old.get(name), new.get(name)));
    }
    let format_value = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
    (old != new).then(|| format!("{key} from {} to {}", format_value(old), format_value(new)))
}
