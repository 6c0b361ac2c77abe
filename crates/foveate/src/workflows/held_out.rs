//! Fitting a dataset to a model for evaluation: the images that training held out, and the class names that it used.

use std::collections::HashSet;
use std::path::Path;

use foveate_data::class_names::match_names;
use foveate_data::{ClassRules, Dataset, Sample, Split};
use foveate_eval::{Protocol, is_unscored_by_kitti};
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::data_record::{DataRecord, SPLIT_FILE, hash_image};
use crate::train::provenance::Provenance;

/// The name of the split that holds the images which a run held out.
const HELD_OUT_SPLIT: &str = "held-out";
/// How many of the images that were trained on a note names.
const LISTED_IMAGES: usize = 5;

/// Chooses what a model is evaluated on, and collects notes that explain each choice.
#[derive(Default)]
pub(crate) struct EvaluationSelector {
    /// `None` for result files, and for a model that was not trained by a run.
    record: Option<DataRecord>,
    model_classes: Vec<String>,
    pub notes: Vec<String>,
}

impl EvaluationSelector {
    /// For `model`, read from `model_path`, on the dataset at `data_path`.
    pub fn new(model: &Model, model_path: Option<&Path>, data_path: &Path) -> Self {
        let Provenance { record, caveat } = Provenance::find(model, model_path, data_path);
        Self { record, model_classes: model.classes.clone(), notes: Vec::from_iter(caveat) }
    }

    /// The user's `rules`, resolved, and the renames of training for the classes that those do not mention.
    pub fn extend_class_rules(
        &mut self,
        data: &Dataset,
        rules: &ClassRules,
        protocol: Protocol,
    ) -> Result<ClassRules> {
        let mut extended = data.resolve_class_rules(&ClassRules { keep: Vec::new(), ..rules.clone() })?;
        let is_mentioned =
            |name: &String| extended.rename.iter().any(|(old, new)| old == name || new == name);
        // KITTI's benchmark fixes what a `Car` is, whatever was merged into it for training.
        let is_fixed = |old: &str, new| {
            protocol == Protocol::Kitti && is_unscored_by_kitti(old) && data.classes.contains(new)
        };
        let renames: Vec<_> = self
            .find_renames(&data.classes)
            .into_iter()
            .filter(|&(old, new)| old != new && !is_mentioned(old) && !is_fixed(old, new))
            .map(|(old, new)| (old.clone(), new.clone()))
            .collect();
        if !renames.is_empty() {
            let pairs: Vec<_> = renames.iter().map(|(old, new)| format!("{old} to {new}")).collect();
            self.notes.push(format!("classes renamed as in training: {}", pairs.join(", ")));
        }
        let renamed = ClassRules { rename: renames.into_iter().collect(), keep: Vec::new() };
        extended.rename.extend(renamed.rename.clone());
        // `keep` may name a class by its name in the data.
        let classes = extended.rename_classes(&data.classes);
        let kept = rules.keep.iter().zip(renamed.rename_classes(&rules.keep));
        extended.keep =
            kept.map(|(old, new)| if classes.contains(old) { old.clone() } else { new }).collect();
        Ok(data.resolve_class_rules(&extended)?)
    }

    /// Those of `classes` that training renamed to one of the model's, each with that name.
    fn find_renames<'a>(&'a self, classes: &'a [String]) -> Vec<(&'a String, &'a String)> {
        let is_known =
            |name: &String| match_names(std::slice::from_ref(name), &self.model_classes)[0].is_some();
        let renamed = self.record.iter().flat_map(|record| &record.renamed).filter(|(_, new)| is_known(new));
        let (old_names, new_names): (Vec<_>, Vec<_>) = renamed.map(|(old, new)| (old.clone(), new)).unzip();
        let matched = match_names(&old_names, classes);
        // The dataset was converted to the new names already.
        if matched.contains(&None) && classes.iter().all(is_known) {
            return Vec::new();
        }
        matched.into_iter().zip(new_names).filter_map(|(old, new)| Some((&classes[old?], new))).collect()
    }

    /// `default`, unless the model was trained on it and `data` has images that its run held out: then those.
    pub fn avoid_training_images(&mut self, data: &Dataset, default: &Split) -> Split {
        let Some(record) = self.record.as_ref().filter(|record| was_trained_on(record, default)) else {
            return default.clone();
        };
        let others = data.splits.iter().filter(|split| split.name != default.name && split.name != "test");
        let mut seen = HashSet::new();
        let samples = [default].into_iter().chain(others).flat_map(|split| &split.samples);
        let distinct: Vec<_> =
            samples.filter(|sample| !sample.is_draft && seen.insert(&sample.picture)).collect();
        let is_held_out =
            |sample: &&Sample| hash_image(sample).is_ok_and(|digest| record.held_out.contains(digest));
        let samples: Vec<_> = distinct.into_par_iter().filter(is_held_out).cloned().collect();
        if samples.is_empty() {
            return default.clone();
        }
        let (count, name) = (samples.len(), &default.name);
        self.notes.push(format!(
            "the model was trained on part of the split {name}, so the {count} images that its run held out are \
             scored; --split {name} scores the whole split{}",
            describe_truncation(record)
        ));
        Split { name: HELD_OUT_SPLIT.into(), samples, category_ids: default.category_ids.clone() }
    }

    /// The indices of the samples of `split` to score. Draft labels are scored only if the split `is_named`.
    pub fn select_ground_truth(
        &mut self,
        data: &Dataset,
        split: &Split,
        is_named: bool,
    ) -> Result<Vec<usize>> {
        let (total, name) = (split.samples.len(), &split.name);
        let draft_count = split.samples.iter().filter(|sample| sample.is_draft).count();
        if draft_count > 0 && !is_named && !split.has_ground_truth() {
            let cause = format!(
                "the split {name} has only draft labels, which are not ground truth; \
                 correct them, or score against them with --split {name}"
            );
            return Err(Error::file(&data.root, cause));
        }
        if draft_count > 0 {
            let effect = if is_named { "are not ground truth" } else { "are left out" };
            self.notes
                .push(format!("{draft_count} of {total} images have unedited draft labels, which {effect}"));
        }
        Ok((0..total).filter(|&index| is_named || !split.samples[index].is_draft).collect())
    }

    /// Notes which images of `split` the model was trained on, if any.
    pub fn note_overlap(&mut self, split: &Split) {
        let Some(record) = &self.record else { return };
        let is_trained =
            |sample: &&Sample| hash_image(sample).is_ok_and(|digest| record.trained.contains(digest));
        let trained: Vec<_> = split.samples.par_iter().filter(is_trained).collect();
        if trained.is_empty() {
            return;
        }
        let file_name =
            |sample: &&Sample| sample.picture.path().file_name().unwrap_or_default().display().to_string();
        let mut names: Vec<_> = trained.iter().take(LISTED_IMAGES).map(file_name).collect();
        names.extend((trained.len() > LISTED_IMAGES).then(|| "…".into()));
        self.notes.push(format!(
            "{}{} of the {} images were trained on, which inflates the scores: {}{}",
            if record.is_truncated() { "at least " } else { "" },
            trained.len(),
            split.samples.len(),
            names.join(", "),
            describe_truncation(record)
        ));
    }

    /// `split` without the images that the model's run held out, unless that leaves none.
    pub fn exclude_held_out<'a>(&self, split: &'a Split) -> Vec<&'a Sample> {
        let is_held_out = |sample: &Sample| {
            self.record
                .as_ref()
                .is_some_and(|record| hash_image(sample).is_ok_and(|own| record.held_out.contains(own)))
        };
        let others: Vec<_> = split.samples.par_iter().filter(|sample| !is_held_out(sample)).collect();
        if others.is_empty() { split.samples.iter().collect() } else { others }
    }
}

/// Whether the run drew training images from `split`. A few copies of training images do not disqualify `test`.
fn was_trained_on(record: &DataRecord, split: &Split) -> bool {
    let is_covered = |digest: &u64| record.trained.covers(*digest) && record.held_out.covers(*digest);
    let digests: Vec<_> =
        split.samples.par_iter().filter_map(|sample| hash_image(sample).ok()).filter(is_covered).collect();
    let trained =
        digests.iter().filter(|&&own| record.trained.contains(own) && !record.held_out.contains(own)).count();
    trained > if split.name == "test" { digests.len() / 3 } else { 0 }
}

fn describe_truncation(record: &DataRecord) -> String {
    let text =
        format!(" (without its run's {SPLIT_FILE} beside it, the model knows only a sample of its images)");
    if record.is_truncated() { text } else { String::new() }
}

#[cfg(test)]
mod tests {
    use foveate_data::synthetic::Shapes;

    use super::*;

    fn create_dataset() -> (tempfile::TempDir, Dataset) {
        let directory = tempfile::tempdir().unwrap();
        Shapes { images: 8, size: 32, seed: 0 }.write(directory.path()).unwrap();
        let data = Dataset::open(directory.path()).unwrap();
        (directory, data)
    }

    #[test]
    fn draft_labels_are_scored_only_in_a_named_split() {
        let (_directory, data) = create_dataset();
        let mut split = data.split("val").unwrap().clone();
        let select = |split: &Split, is_named| {
            EvaluationSelector::default().select_ground_truth(&data, split, is_named)
        };
        split.samples[0].is_draft = true;
        assert_eq!((select(&split, false).unwrap(), select(&split, true).unwrap()), (vec![1], vec![0, 1]));
        split.samples[1].is_draft = true;
        assert!(select(&split, false).unwrap_err().to_string().contains("only draft labels"));
    }

    #[test]
    fn a_merge_of_training_does_not_change_the_kitti_benchmark() {
        let (_directory, mut data) = create_dataset();
        data.classes = ["Car", "Pedestrian", "Van"].map(String::from).into();
        let record = DataRecord { renamed: [("Van".into(), "Car".into())].into(), ..DataRecord::default() };
        let mut selector = EvaluationSelector {
            record: Some(record),
            model_classes: data.classes[..2].to_vec(),
            notes: Vec::new(),
        };
        let mut count_renames = |protocol| {
            selector.extend_class_rules(&data, &ClassRules::default(), protocol).unwrap().rename.len()
        };
        assert_eq!([count_renames(Protocol::Voc12), count_renames(Protocol::Kitti)], [1, 0]);
    }
}
