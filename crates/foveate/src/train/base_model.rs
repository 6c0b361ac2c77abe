//! Adding classes to a model without forgetting its own.
//!
//! A teacher can only guard what the new images show, so the old model itself stays, unchanged. The run trains
//! a copy of it on the labelled classes, and the result is both, with the frozen layers shared.

use std::path::Path;

use foveate_data::Band;
use foveate_data::class_names::match_names;

use super::data::TrainingData;
use crate::config::model::ModelSettings;
use crate::config::training::Settings;
use crate::detection::DEFAULT_CONFIDENCE;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::file::Storage;
use crate::nn::spec::Arch;
use crate::preprocess::size::Size;

/// The file in a run's directory with the model whose classes it keeps.
pub const KEPT_FILE: &str = "kept.safetensors";

/// The model whose classes a run keeps.
pub(super) struct BaseModel {
    old: Model,
    /// Each of the data's classes that the run is responsible for, with its name in the result.
    learned: Vec<(usize, String)>,
}

impl BaseModel {
    /// The model of a new run, if it keeps any. An input that `settings` leave open stays the model's.
    pub fn choose(settings: &mut Settings, data: &TrainingData) -> Result<Option<Self>> {
        if !settings.keep_classes {
            return Ok(None);
        }
        let requested = &mut settings.model;
        if requested.is_new() {
            return Err(Error::invalid(
                "a new detector has no classes to keep; name a trained one with --from",
            ));
        }
        let stored = ModelSettings {
            from: requested.from.clone(),
            refine: requested.refine,
            ..ModelSettings::default()
        };
        let old = stored.build(None, 0)?;
        if old.refinement_head.is_some() {
            return Err(Error::invalid(
                "a second look needs labels of every class, so it cannot go with kept ones; --no-refine leaves it out",
            ));
        }
        requested.size.get_or_insert(Size::Exact(old.preprocess.size));
        requested.resize.get_or_insert(old.preprocess.resize);
        Self::new(old, data).map(Some)
    }

    /// The model that a run in `directory` has stored, if it keeps any.
    pub fn stored(directory: &Path, settings: &Settings, data: &TrainingData) -> Result<Option<Self>> {
        settings.keep_classes.then(|| Self::new(Model::load(directory.join(KEPT_FILE))?, data)).transpose()
    }

    fn new(old: Model, data: &TrainingData) -> Result<Self> {
        if old.arch().has_regions() {
            return Err(Error::invalid(format!(
                "{} cannot keep its classes; anchor-free, ssd and yolov3 can",
                old.arch()
            )));
        }
        let mut is_labelled = vec![false; data.classes.len()];
        let objects = data.train.iter().flat_map(|sample| sample.training_labels().objects);
        objects.for_each(|object| is_labelled[object.class] = true);

        let mut learned: Vec<(usize, String)> = Vec::new();
        let matched = match_names(&data.classes, &old.classes);
        for (class, name) in data.classes.iter().enumerate() {
            let known = matched[class].map(|index| &old.classes[index]);
            match known {
                // Labelling tools list every class of a project, whether or not it has a box.
                Some(_) if !is_labelled[class] => {}
                Some(name) if old.arch() == Arch::Ssd => {
                    return Err(Error::invalid(format!(
                        "ssd's classes share one softmax, so it cannot learn {name:?} anew and keep the others; \
                         leave that class out with classes.keep, or give it another name with classes.rename"
                    )));
                }
                _ => learned.push((class, known.unwrap_or(name).clone())),
            }
        }
        Ok(Self { old, learned })
    }

    /// The classes that the result finds just as the old model does.
    pub fn classes(&self) -> Vec<String> {
        let is_kept = |name: &&String| self.learned.iter().all(|own| own.1 != **name);
        self.old.classes.iter().filter(is_kept).cloned().collect()
    }

    /// The copy to train, in place of the model that a plain run would start from.
    pub fn start(&self, mut plain: Model, seed: u64) -> Result<Model> {
        if plain.origin.attention != self.old.origin.attention {
            return Err(Error::invalid("a model that keeps its classes keeps its attention units too"));
        }
        if self.old.preprocess.band != Band::FULL {
            plain.preprocess.band = self.old.preprocess.band;
        }
        let Model { network, head, .. } = self.old.branch_for(&plain.classes, seed)?;
        Ok(Model { network, head, ..plain })
    }

    pub fn save(&self, directory: &Path) -> Result<()> {
        self.old.save(directory.join(KEPT_FILE), Storage::F32)
    }

    /// The old model with what the run has trained.
    pub fn join(&self, trained: &Model) -> Result<Model> {
        let names: Vec<_> = self.learned.iter().map(|own| trained.classes[own.0].clone()).collect();
        let mut branch = trained.clone().with_classes(&names, 0)?;
        branch.classes = self.learned.iter().map(|own| own.1.clone()).collect();
        let mut whole = self.old.merge(&branch)?;

        let threshold = |model: &Model, class: usize| {
            model.thresholds.as_ref().map_or(DEFAULT_CONFIDENCE, |all| all[class])
        };
        // The old classes come first, in their order.
        let of_class = |(class, name): (usize, &String)| match self.learned.iter().find(|own| own.1 == *name)
        {
            Some(own) => threshold(trained, own.0),
            None => threshold(&self.old, class),
        };
        whole.thresholds = Some(whole.classes.iter().enumerate().map(of_class).collect());
        whole.origin.notes.insert("classes kept".into(), self.classes().len().to_string());
        Ok(whole)
    }
}
