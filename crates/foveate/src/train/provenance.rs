//! Finding a model's complete [`DataRecord`]: in its file, in its run's directory, or by recomputing its split.

use std::path::{Path, PathBuf};

use foveate_data::{files, limits};

use super::checkpoint;
use super::data::{SplitRules, TrainingData};
use super::run_directory::{CHECKPOINT_FILE, CONFIG_FILE};
use crate::config::training::Settings;
use crate::model::Model;
use crate::model::data_record::{DataRecord, SPLIT_FILE};
use crate::model::file::MODEL_FILE;

/// What is known of the data that a model was trained on.
#[derive(Default)]
pub(crate) struct Provenance {
    pub record: Option<DataRecord>,
    /// Why the split of a run that stored none could not be recomputed exactly.
    pub caveat: Option<String>,
}

impl Provenance {
    /// For `model`, which was read from `model_path`. `data_path` may be the new location of its training data.
    pub fn find(model: &Model, model_path: Option<&Path>, data_path: &Path) -> Self {
        if let Some(record) = read_record(model, model_path) {
            return Self { record: Some(record), caveat: None };
        }
        let is_run_model =
            |path: &&Path| path.is_dir() || path.ends_with(MODEL_FILE) || path.ends_with(CHECKPOINT_FILE);
        let directory = model_path.filter(is_run_model).map(get_directory);
        directory.and_then(|directory| recompute(model, directory, data_path)).unwrap_or_default()
    }
}

fn get_directory(model_path: &Path) -> &Path {
    if model_path.is_dir() { model_path } else { files::parent_directory(model_path) }
}

/// The record in `model`, or the complete one beside its file if the model holds a sample of that.
pub(super) fn read_record(model: &Model, model_path: Option<&Path>) -> Option<DataRecord> {
    let own = model.origin.data.as_ref()?;
    let read_complete = |path: &Path| {
        let bytes = files::read(&get_directory(path).join(SPLIT_FILE), limits::COCO_BYTES).ok()?;
        serde_json::from_slice::<DataRecord>(&bytes).ok().filter(|complete| complete.truncate() == *own)
    };
    Some(model_path.filter(|_| own.is_truncated()).and_then(read_complete).unwrap_or_else(|| own.clone()))
}

/// Repeats the split of a run of release 0.1.0, which stored none. `None` if `directory` holds no run.
fn recompute(model: &Model, directory: &Path, data_path: &Path) -> Option<Provenance> {
    let (settings, fingerprint) = match checkpoint::load(&directory.join(CHECKPOINT_FILE)) {
        Ok(checkpoint) => (checkpoint.state.settings, Some(checkpoint.state.fingerprint)),
        Err(_) => (Settings::read(&directory.join(CONFIG_FILE)).ok()?, None),
    };
    let mut plausible = None;
    for data in list_locations(&settings.data, data_path) {
        let Ok(data) = TrainingData::open(&Settings { data, ..settings.clone() }, SplitRules::Legacy) else {
            continue;
        };
        let count_prefix = format!("{} pictures ", data.train.len());
        let has_same_count =
            model.origin.notes.get("trained on").is_some_and(|note| note.starts_with(&count_prefix));
        if fingerprint.as_ref().map_or(has_same_count, |stored| *stored == data.fingerprint()) {
            return Some(Provenance { record: Some(data.to_record()), caveat: None });
        }
        plausible = plausible.or(has_same_count.then(|| data.to_record()));
    }
    let caveat = match plausible {
        Some(_) => "the run's data has changed since training, so its recomputed split may be inexact",
        None => {
            "the run stores no split and its data has changed or is gone, so these images may have been trained on"
        }
    };
    let renamed = DataRecord { renamed: settings.classes.rename, ..DataRecord::default() };
    Some(Provenance { record: Some(plausible.unwrap_or(renamed)), caveat: Some(caveat.into()) })
}

/// Where a run's datasets may be now: where they were, and then with `data_path` in place of each in turn.
fn list_locations(recorded: &[PathBuf], data_path: &Path) -> Vec<Vec<PathBuf>> {
    let mut locations = vec![recorded.to_vec()];
    let absolute = std::path::absolute(data_path).unwrap_or_else(|_| data_path.into());
    for moved in recorded.iter().filter(|path| recorded.len() == 1 || !path.exists()) {
        let location: Vec<_> =
            recorded.iter().map(|path| if path == moved { &absolute } else { path }.clone()).collect();
        if !locations.contains(&location) {
            locations.push(location);
        }
    }
    locations
}
