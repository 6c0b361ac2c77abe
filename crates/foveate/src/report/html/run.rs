//! A run's `report.html`.

use foveate_eval::{Analysis, ClassScore, analyse_at_thresholds};
use maud::{Html, html};

use super::chart::{Chart, over_recall, precisions};
use super::gallery::gallery;
use super::paths::{PathRedactor, redact_settings};
use super::preview::Preview;
use super::{errors, figure, page, table};
use crate::config::training::Settings;
use crate::detection::Thresholds;
use crate::error::Result;
use crate::evaluation::Evaluation;
use crate::report::summary::{Epoch, Outcome, Plan};

/// The most problems that are listed.
const PROBLEMS: usize = 200;

/// All that a run's page tells of.
pub(crate) struct RunReport<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    pub plan: &'a Plan,
    pub outcome: &'a Outcome,
    /// Of the validation images.
    pub evaluation: Option<&'a Evaluation>,
    pub previews: &'a [Preview],
}

impl RunReport<'_> {
    pub fn render(&self) -> Result<String> {
        let model = &self.outcome.model;
        // Those that `detect` applies, so that the page counts what it reports.
        let thresholds: Vec<_> =
            Thresholds::default().resolve_confidences(model).into_iter().map(f64::from).collect();
        let analyse = |on: &Evaluation| {
            analyse_at_thresholds(
                &model.classes,
                &on.samples,
                &on.detections,
                on.scores.protocol,
                &thresholds,
            )
        };
        let analysis = self.evaluation.map(analyse).transpose()?;
        let analysed = self.evaluation.zip(analysis.as_ref());
        let body = html! {
            (self.summary(analysis.as_ref()))
            (self.curves())
            @if let Some((evaluation, analysis)) = analysed { (self.classes(&evaluation.scores.classes, analysis)) }
            @if !self.previews.is_empty() { (self.samples()?) }
            @if let Some((evaluation, analysis)) = analysed { (errors::section(model, evaluation, analysis)?) }
            (self.problems())
            h2 { "Settings" }
            details { summary { "config.toml" } pre { (redact_settings(self.settings).to_toml()?) } }
        };
        Ok(page(&format!("Foveate run: {}", self.name), &body))
    }

    fn summary(&self, analysis: Option<&Analysis>) -> Html {
        let (Outcome { model, history, scores, epoch, .. }, plan) = (self.outcome, self.plan);
        let ([width, height], seconds) =
            (model.preprocess.size, history.last().map_or(0.0, |last| last.seconds));
        html! {
            div.tiles {
                @if let Some((scores, analysis)) = scores.as_ref().zip(analysis) {
                    div {
                        b { (figure(Some(scores.map))) }
                        (format!("validation mAP ({}), 95% interval {:.3} to {:.3}", scores.protocol, analysis.interval.low, analysis.interval.high))
                    }
                    @if scores.uncapped_map() != scores.map {
                        div { b { (figure(Some(scores.uncapped_map()))) } "mAP without the cap of 100 detections" }
                    }
                    @if let Some(ap50) = scores.metric("AP50").filter(|ap50| *ap50 != scores.map) {
                        div { b { (figure(Some(ap50))) } "AP at IoU 0.5" }
                    }
                }
                div { b { (epoch) " of " (history.len()) } "the model's epoch" }
                div { b { (format!("{:.1} min", seconds / 60.0)) } "of training" }
                div { b { (format!("{:.1} MB", model.bytes_f32() as f64 / 1e6)) } "as f32" }
            }
            p {
                (model.arch()) " at " (width) "×" (height) ", trained on " (plan.train_image_count) " images, on " (plan.hardware()) ". "
                @if !self.outcome.is_finished {
                    b { "The run was stopped before its end, and can be resumed." }
                } @else if plan.val_image_count == 0 {
                    "No image was validated on, so nothing here says how good the model is."
                } @else {
                    "The figures are from " (plan.val_image_count) " validation images. They also chose the epoch and the "
                    "thresholds, so expect a little less on new ones."
                }
            }
            @if !plan.kept_classes.is_empty() {
                p { "This page is about the branch that was trained. The model also finds, as it did before: " (plan.kept_classes.join(", ")) "." }
            }
        }
    }

    fn curves(&self) -> Html {
        let line = |value: &dyn Fn(&Epoch) -> Option<f64>| {
            vec![
                self.outcome
                    .history
                    .iter()
                    .filter_map(|epoch| Some((epoch.number as f64, value(epoch)?)))
                    .collect(),
            ]
        };
        html! {
            h2 { "Training" }
            div.grid {
                @for (part, name) in self.outcome.model.head.loss_names().iter().enumerate() {
                    (Chart::over_epochs(&format!("Loss: {name}"), "loss", line(&|epoch| epoch.losses.get(part).copied())).draw())
                }
                @for (gauge, name) in self.outcome.model.metric_names().iter().map(|name| name.replace('_', " ")).enumerate() {
                    @let unit = if gauge == 0 { "return" } else { "side over the proposal's" };
                    (Chart::over_epochs(&format!("Mean {name}"), unit, line(&|epoch| epoch.metrics.get(gauge).copied())).draw())
                }
                @if self.plan.val_image_count > 0 {
                    (Chart::over_epochs("Validation", "mAP", line(&|epoch| epoch.map)).draw())
                }
            }
        }
    }

    fn classes(&self, classes: &[ClassScore], analysis: &Analysis) -> Html {
        let rows = classes.iter().zip(&analysis.operating_points).map(|(class, point)| {
            let figures = [class.ap, point.precision, point.recall].map(figure);
            let facts = [class.name.clone(), class.objects.to_string()];
            facts.into_iter().chain(figures).chain([format!("{:.2}", point.threshold)]).collect()
        });
        html! {
            h2 { "Classes" }
            p { "Precision and recall are at an IoU of 0.5, and at the confidence threshold that " code { "detect" } " applies to each class." }
            (table(&["Class", "Objects", "AP", "Precision", "Recall", "Threshold"], rows))
            h3 { "Precision against recall" }
            div.grid {
                @for class in classes.iter().filter(|class| class.ap.is_some()) {
                    (Chart::precision_recall(&class.name, vec![over_recall(precisions(&class.curve))]).draw())
                }
            }
        }
    }

    fn samples(&self) -> Result<Html> {
        let exhibits: Vec<_> = self.previews.iter().map(Preview::to_gallery_item).collect();
        Ok(html! {
            h2 { "Sample detections" }
            p { @if self.plan.val_image_count > 0 { "Validation" } @else { "Training" } " images, evenly spaced through the split." }
            (gallery(&exhibits, &self.outcome.model)?)
        })
    }

    fn problems(&self) -> Html {
        let mut problems: Vec<_> = self.plan.problems.iter().collect();
        // A leak bears on every figure above, so it is never cut from the list.
        problems.sort_by_key(|problem| problem.kind != foveate_data::ProblemKind::Leak);
        let listed = &problems[..problems.len().min(PROBLEMS)];
        let redactor = PathRedactor::new(&self.settings.data, listed);
        html! {
            @if !problems.is_empty() {
                h2 { "Problems in the data: " (problems.len()) }
                ul { @for problem in listed { li { b { (problem.kind.name()) } " " (redactor.redact(&problem.to_string())) } } }
                @if problems.len() > PROBLEMS { p { code { "foveate check" } " lists the rest." } }
            }
        }
    }
}
