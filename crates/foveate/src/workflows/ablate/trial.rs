//! One training of an ablation, and its score.

use std::path::PathBuf;

use foveate_data::{Dataset, Split};
use foveate_eval::Protocol;
use serde::{Deserialize, Serialize};

use super::{VERSION, read_json, write_json};
use crate::config::overrides::Overrides;
use crate::config::training::Settings;
use crate::device::{Compute, PrecisionChoice};
use crate::error::{Error, Result};
use crate::inference::detector::Detector;
use crate::model::Model;
use crate::report::html::chart::precisions;
use crate::report::summary::{Epoch, Outcome};
use crate::train::Run;
use crate::train::run_directory::CHECKPOINT_FILE;

const RECORD_FILE: &str = "result.json";

/// A variant with one seed.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    /// The variant and the seed, for people.
    pub name: String,
    /// Its run's directory.
    pub directory: PathBuf,
    /// Its settings.
    pub settings: Settings,
    pub(super) protocol: Option<Protocol>,
}

/// What a finished trial leaves behind.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    version: u64,
    /// The protocol that the design named, if any.
    asked: Option<Protocol>,
    pub protocol: Protocol,
    pub split: String,
    pub pictures: usize,
    pub map: f64,
    pub metrics: Vec<(String, f64)>,
    pub classes: Vec<ClassRecord>,
    pub history: Vec<Epoch>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ClassRecord {
    pub name: String,
    pub ap: f64,
    /// At each hundredth of recall.
    pub precisions: Vec<f64>,
}

impl Trial {
    pub(super) fn record(&self) -> Result<Option<Record>> {
        read_json(&self.directory.join(RECORD_FILE))
    }

    /// Whether it is trained, and scored by the design's protocol.
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.record()?.is_some_and(|record| record.asked == self.protocol))
    }

    /// Does what is left to do: hands the new or resumed run to `train`, and scores its model.
    ///
    /// Returns `false` if the run was stopped. A scored run gives up its checkpoint, which is five times the
    /// size of its model.
    pub fn run<E: From<Error>>(&self, train: impl FnOnce(Run) -> Result<Outcome, E>) -> Result<bool, E> {
        let history = match self.record()? {
            Some(record) => record.history,
            None => match train(self.start()?)? {
                Outcome { is_finished: true, history, .. } => history,
                _ => return Ok(false),
            },
        };
        write_json(&self.directory.join(RECORD_FILE), &self.score(history)?)?;
        // One that stays only takes up room.
        let _ = std::fs::remove_file(self.directory.join(CHECKPOINT_FILE));
        Ok(true)
    }

    fn start(&self) -> Result<Run> {
        if !self.directory.join(CHECKPOINT_FILE).exists() {
            return Run::start(self.settings.clone(), &self.directory);
        }
        let mut changes = Overrides::default();
        changes.put("data", &self.settings.data)?;
        changes.put("compute", self.settings.compute)?;
        self.settings.cache_mb.map_or(Ok(()), |megabytes| changes.put("cache_mb", megabytes))?;
        Run::resume(&self.directory, &changes)
    }

    /// The hardware of the run, in the precision that `eval` and `detect` choose.
    pub(super) fn inference(&self) -> Compute {
        Compute { precision: PrecisionChoice::Auto, ..self.settings.compute }
    }

    fn score(&self, history: Vec<Epoch>) -> Result<Record> {
        let data = self.settings.open_data()?;
        let mut split = match own_split(&data, &self.settings) {
            Some(split) => split.clone(),
            None => data.training_splits(&self.settings.split)?.val,
        };
        split.samples.retain(|sample| !sample.is_draft);
        let protocol = self.protocol.unwrap_or_else(|| Protocol::for_dataset(&data));
        let mut detector = Detector::new(Model::open(&self.directory)?, &self.inference())?
            .with_sources(&self.settings.sources())?;
        let mut evaluation = detector.evaluate(&data, &split, protocol, drop)?;
        if let Some(failure) = evaluation.failures.pop() {
            return Err(failure);
        }
        let scores = evaluation.scores;
        let classes = scores.classes.into_iter().filter_map(|class| {
            Some(ClassRecord { ap: class.ap?, precisions: precisions(&class.curve), name: class.name })
        });
        let (asked, pictures, classes) = (self.protocol, split.samples.len(), classes.collect());
        let (map, metrics) = (scores.map, scores.metrics);
        Ok(Record {
            version: VERSION,
            asked,
            protocol,
            split: split.name,
            pictures,
            map,
            metrics,
            classes,
            history,
        })
    }
}

/// The set's own split to score on: `test`, or `val` where no validation uses it and no training learns from it.
fn own_split<'a>(data: &'a Dataset, settings: &Settings) -> Option<&'a Split> {
    let trained =
        data.split(settings.split.train.as_deref().unwrap_or("train")).map(|split| split.name.as_str()).ok();
    let is_val_free = !settings.validation.enabled && trained == Some("train");
    let names = [("test", trained != Some("test")), ("val", is_val_free)].into_iter().filter(|name| name.1);
    names.filter_map(|(name, _)| data.split(name).ok()).find(|split| split.has_ground_truth())
}

/// Fails if a variant would leave no unseen image to be scored on.
pub(super) fn check_scorable(settings: &Settings) -> Result<()> {
    if settings.validation.enabled || own_split(&settings.open_data()?, settings).is_some() {
        return Ok(());
    }
    Err(Error::invalid("without validation or a test split, an ablation has nothing to score on"))
}
