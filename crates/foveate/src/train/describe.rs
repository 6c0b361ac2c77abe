//! A run's progress as plain text.

use std::path::Path;

use foveate_data::augment::Augment;
use foveate_eval::Protocol;

use super::Run;
use crate::report::summary::{Epoch, Outcome};
use crate::report::text::display_path;

/// What a run is about to do.
pub fn describe_run(run: &Run, directory: &Path) -> String {
    let (plan, model) = (run.plan(), run.model());
    let ([width, height], batch) = (model.preprocess.size, run.config.batch_size);
    let validation = match (plan.val_image_count, plan.is_held_out) {
        (0, _) => "no validation".to_owned(),
        (count, true) => format!("{count} more held out for validation"),
        (count, false) => format!("{count} more for validation"),
    };
    let drafts = match plan.draft_count {
        0 => String::new(),
        count => format!("; {count} images have unedited draft labels, and are used only for training"),
    };
    let kept = match plan.kept_classes.len() {
        0 => String::new(),
        count => format!("; {count} more classes are kept as they are"),
    };
    let verb = if run.history().is_empty() { "Training" } else { "Resuming" };
    format!(
        "{verb} {} at {width}x{height} ({}), batch {batch}, on {}, into {}\n{} classes in {} images; {validation}{drafts}{kept}\n{}",
        model.arch(),
        model.preprocess.resize,
        plan.hardware(),
        display_path(directory),
        model.classes.len(),
        plan.train_image_count,
        describe_augmentation(&run.settings().augment),
    )
}

/// The augmentations that a run chooses from its data, with the settings that override them.
fn describe_augmentation(augment: &Augment) -> String {
    let [flip, hue] = [augment.flip, augment.hue].map(Option::unwrap_or_default);
    let state = |value: f32| if value > 0.0 { "on" } else { "off" };
    format!(
        "Horizontal flips {} (augment.flip={flip}); hue shifts {} (augment.hue={hue})",
        state(flip),
        state(hue)
    )
}

/// What writes a line for each of a run's epochs.
pub fn create_epoch_formatter(run: &Run) -> impl Fn(&Epoch) -> String + use<> {
    let (settings, names) = (run.settings(), run.model().head.loss_names());
    let epochs = settings.total_epochs().filter(|_| settings.time.is_none());
    let out_of = epochs.map(|epochs| format!("/{epochs}")).unwrap_or_default();
    let metric = settings.validation.protocol.map_or("", Protocol::metric_name);
    move |Epoch { number, seconds, losses, map, .. }| {
        let parts: String =
            names.iter().zip(losses).map(|(name, part)| format!("  {name} {part:.3}")).collect();
        let map = map.map(|map| format!("  val mAP {map:.4} ({metric})")).unwrap_or_default();
        format!("epoch {number:>3}{out_of}  {seconds:>6.1} s{parts}{map}")
    }
}

/// Says that a run stopped early, if it did.
pub fn describe_early_stop(outcome: &Outcome) -> Option<String> {
    let (count, best) = (outcome.history.len(), outcome.epoch);
    let text = format!(
        "Stopped early, as validation mAP no longer rose: {count} epochs ran, and the model is from epoch {best}"
    );
    (outcome.has_stopped_early && outcome.is_finished).then_some(text)
}
