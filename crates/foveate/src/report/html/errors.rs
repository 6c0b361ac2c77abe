//! The part of a report that tells where a model fails.

use std::collections::HashMap;

use foveate_data::Object;
use foveate_eval::{Analysis, Confusion, ImageErrors, LabelMistake};
use maud::{Html, html};

use super::gallery::{GalleryItem, Outline, gallery};
use super::{figure, table};
use crate::error::Result;
use crate::evaluation::Evaluation;
use crate::model::Model;

/// With more classes, the matrix becomes a list of its largest mistakes.
const MATRIX_CLASSES: usize = 30;
/// The images in each gallery.
const SHOWN: usize = 6;
const DETECTED: [u8; 3] = [213, 40, 40];
const LABELLED: [u8; 3] = [250, 210, 30];

pub(super) fn section(model: &Model, evaluation: &Evaluation, analysis: &Analysis) -> Result<Html> {
    let kinds = analysis.errors.iter().map(|kind| {
        vec![format!("{}: {}", kind.name, kind.meaning), kind.count.to_string(), format!("{:.3}", kind.cost)]
    });
    let sizes = analysis.sizes.iter().map(|size| vec![size.name.into(), figure(size.ap50), figure(size.ap)]);
    let worst: Vec<_> =
        analysis.worst_pictures.iter().take(SHOWN).map(|errors| worst(evaluation, errors)).collect();
    let doubts = analysis.label_mistakes.iter().take(SHOWN);
    let doubts: Vec<_> = doubts.map(|mistake| doubt(model, evaluation, mistake)).collect();
    Ok(html! {
        h2 { "Where it fails" }
        h3 { "Kinds of error" }
        p { "The gain is how far AP at an IoU of 0.5 would rise if that kind were put right. The counts take in faint detections too." }
        (table(&["Kind", "Count", "Gain"], kinds))
        h3 { "By the size of objects" }
        p { "Small objects have up to 32×32 pixels, and medium ones up to 96×96." }
        (table(&["Size", "AP at IoU 0.5", "AP at IoU 0.5 to 0.95"], sizes))
        h3 { "Confusion" }
        (confusion(&model.classes, &analysis.confusion))
        @if !worst.is_empty() {
            h3 { "The worst images" }
            p { "Yellow: an object that was missed. Red: a wrong detection." }
            (gallery(&worst, model)?)
        }
        @if !doubts.is_empty() {
            h3 { "Likely mistakes in the labels" }
            p { "The model gives the red box a confidence of at least 0.5, and the labels, in yellow, disagree." }
            (gallery(&doubts, model)?)
        }
    })
}

fn labelled(object: &Object) -> Outline {
    Outline { bounds: object.bounds, class: object.class, score: None, colour: LABELLED }
}

fn worst<'a>(evaluation: &'a Evaluation, errors: &ImageErrors) -> GalleryItem<'a> {
    let sample = &evaluation.samples[errors.sample];
    let missed = errors.missed.iter().map(|&object| labelled(&sample.objects[object]));
    let wrong = errors.wrong.iter().map(|&found| Outline::of(&evaluation.detections[found], DETECTED));
    let caption =
        format!("{} found, {} missed, {} wrong", errors.found, errors.missed.len(), errors.wrong.len());
    GalleryItem { sample, tile: None, outlines: missed.chain(wrong).collect(), caption }
}

fn doubt<'a>(model: &Model, evaluation: &'a Evaluation, mistake: &LabelMistake) -> GalleryItem<'a> {
    let (sample, name) = (&evaluation.samples[mistake.sample], &model.classes[mistake.class]);
    let object = mistake.object.map(|object| &sample.objects[object]);
    let caption = match object {
        Some(object) => format!("labelled {}, but looks like {name}", model.classes[object.class]),
        None => format!("a label of {name} may be missing"),
    };
    let found = Outline {
        bounds: mistake.bounds,
        class: mistake.class,
        score: Some(mistake.score),
        colour: DETECTED,
    };
    GalleryItem {
        sample,
        tile: None,
        outlines: [found].into_iter().chain(object.map(labelled)).collect(),
        caption,
    }
}

fn confusion(classes: &[String], cells: &[Confusion]) -> Html {
    let name = |class: Option<usize>| class.map_or("(nothing)", |class| &classes[class]);
    if classes.len() > MATRIX_CLASSES {
        let mut wrong: Vec<_> = cells.iter().filter(|cell| cell.labelled != cell.detected).collect();
        wrong.sort_by_key(|cell| std::cmp::Reverse(cell.count));
        let row = |cell: &Confusion| {
            vec![name(cell.labelled).into(), name(cell.detected).into(), cell.count.to_string()]
        };
        return table(&["Labelled", "Detected", "Count"], wrong.into_iter().take(MATRIX_CLASSES).map(row));
    }
    let counts: HashMap<_, _> =
        cells.iter().map(|cell| ((cell.labelled, cell.detected), cell.count)).collect();
    let sides: Vec<_> = (0..classes.len()).map(Some).chain([None]).collect();
    html! {
        p { "A row for each label, and a column for what was detected there, at each class's threshold." }
        div.scroll { table.matrix {
            thead { tr { th {} @for &detected in &sides { th { (name(detected)) } } } }
            @for &labelled in &sides {
                @let total: usize = cells.iter().filter(|cell| cell.labelled == labelled).map(|cell| cell.count).sum();
                tr {
                    th { (name(labelled)) }
                    @for &detected in &sides {
                        @let tint = if labelled == detected { "0,114,178" } else { "213,94,0" };
                        @match counts.get(&(labelled, detected)) {
                            Some(&count) => td style=(format!("background:rgba({tint},{:.2})", 0.05 + 0.5 * count as f64 / total as f64)) { (count) },
                            None => td {},
                        }
                    }
                }
            }
        } }
    }
}
