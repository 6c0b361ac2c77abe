//! A page that shows a set's labels on their images.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use foveate_data::draw::{Mark, annotate, class_colour};
use foveate_data::files::{write_directory, write_within};
use foveate_data::resize::{Filter, resize};
use foveate_data::{Band, Dataset, Problem, ProblemKind, Result, Sample, terminal_safe};
use maud::{DOCTYPE, Html, html};
use rayon::prelude::*;

use super::paths::PathRedactor;
use crate::report::text::{count_rows, summarize_problems};

/// The longer side of each drawing.
const SIDE: f64 = 800.0;
/// How many problems the page lists; the command prints them all.
const LISTED_PROBLEMS: usize = 1000;

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { margin: 2rem; overflow-wrap: anywhere }
td, th { padding: .1rem .7rem; text-align: right } td:first-child { text-align: left }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
main { display: grid; gap: 1.2rem; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }
figure { margin: 0 } img { width: 100% } figcaption { font-size: .85rem } figcaption p { margin: .2rem 0; color: #d2691e }
";

struct Drawing<'a> {
    split: &'a str,
    sample: &'a Sample,
    problems: Vec<&'a Problem>,
}

/// Writes a page with up to `count` of a set's images and their labels into a new or empty directory, and
/// returns its path. `band` is that of [`Dataset::check_images`].
pub fn write_label_page(directory: &Path, data: &Dataset, band: Band, count: usize) -> Result<PathBuf> {
    let (drawings, total) = choose(data, count);
    write_directory(directory, |directory| {
        drawings.par_iter().enumerate().try_for_each(|(number, drawing)| {
            write_within(directory, file_name(number).as_ref(), &draw(drawing.sample, &data.classes, band)?)
        })?;
        write_within(directory, "index.html".as_ref(), page(data, &drawings, total).into_string().as_bytes())
    })?;
    Ok(directory.join("index.html"))
}

fn file_name(number: usize) -> String {
    format!("pictures/{number}.jpg")
}

/// The images with problems and an even spread of the others, and how many there are to choose from.
fn choose(data: &Dataset, count: usize) -> (Vec<Drawing<'_>>, usize) {
    let mut by_picture = HashMap::<_, Vec<_>>::new();
    for problem in &data.problems {
        by_picture.entry(problem.picture.as_deref().unwrap_or(&problem.file)).or_default().push(problem);
    }
    let mut seen = HashSet::new();
    let samples =
        data.splits.iter().flat_map(|split| split.samples.iter().map(|sample| (split.name.as_str(), sample)));
    let (mut chosen, sound): (Vec<_>, Vec<_>) = samples
        .filter(|(_, sample)| sample.has_image() && seen.insert(&sample.picture))
        .map(|(split, sample)| Drawing {
            split,
            sample,
            problems: by_picture.remove(sample.picture.path()).unwrap_or_default(),
        })
        .filter(|drawing| drawing.problems.iter().all(|problem| problem.kind != ProblemKind::BadPicture))
        .partition(|drawing| !drawing.problems.is_empty());
    let (total, available) = (chosen.len() + sound.len(), sound.len());
    // Half the places go to sound images even so, as a thousand leaks say nothing about the boxes.
    chosen.truncate(count - available.min(count / 2));
    let requested = (count - chosen.len()).min(available);
    chosen.extend(
        sound
            .into_iter()
            .zip(0..)
            .filter(|(_, place)| place * requested % available < requested)
            .map(|(drawing, _)| drawing),
    );
    (chosen, total)
}

fn draw(sample: &Sample, classes: &[String], band: Band) -> Result<Vec<u8>> {
    let image = sample.load_image_in_band(band)?;
    let scale = SIDE / f64::from(image.width().max(image.height()));
    let [width, height] =
        [image.width(), image.height()].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
    let objects =
        sample.objects.iter().map(|object| (object.class, classes[object.class].as_str(), object.bounds));
    let regions = sample.regions.iter().filter(|region| region.is_dont_care());
    let marks: Vec<_> = objects
        .chain(regions.map(|region| (classes.len(), region.name.as_str(), region.bounds)))
        .map(|(class, name, bounds)| Mark {
            bounds: bounds.scale(scale, scale).to_f32(),
            class,
            name,
            score: None,
        })
        .collect();
    annotate(resize(&image, width, height, Filter::Smooth)?, &marks)
        .to_jpeg(85)
        .map(foveate_data::tag_drawing)
}

fn page(data: &Dataset, drawings: &[Drawing], total: usize) -> Html {
    let rows = count_rows(data, &data.summary());
    let first_class = rows.len() - data.classes.len();
    let listed: Vec<_> = data.problems.iter().take(LISTED_PROBLEMS).collect();
    let redactor = PathRedactor::new(std::slice::from_ref(&data.root), &listed);
    let inner = |path: &Path| {
        redactor.redact(&terminal_safe(&path.strip_prefix(&data.root).unwrap_or(path).to_string_lossy()))
    };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Labels in " (redactor.redact(&data.root.to_string_lossy())) }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body {
                h1 { (data.format) " labels in " (redactor.redact(&data.root.to_string_lossy())) }
                table {
                    tr { @for cell in &rows[0] { th { (cell) } } }
                    @for (place, row) in rows.iter().enumerate().skip(1) {
                        tr {
                            td {
                                @if let Some([red, green, blue]) = place.checked_sub(first_class).map(class_colour) {
                                    i style={ "background: rgb(" (red) " " (green) " " (blue) ")" } {}
                                }
                                (row[0].trim_start())
                            }
                            @for cell in &row[1..] { td { (cell) } }
                        }
                    }
                }
                details open[data.problems.len() <= 20] {
                    summary { (summarize_problems(data)) }
                    ul {
                        @for problem in &listed { li { (redactor.redact(&problem.to_string())) } }
                        @if data.problems.len() > LISTED_PROBLEMS { li { "The command prints the rest." } }
                    }
                }
                h2 { (drawings.len()) " of " (total) " images" }
                main {
                    @for (number, drawing) in drawings.iter().enumerate() {
                        @let name = inner(drawing.sample.picture.path());
                        figure {
                            a href=(file_name(number)) { img src=(file_name(number)) alt=(name) loading="lazy"; }
                            figcaption {
                                (name) " (" (drawing.split) ")"
                                @for problem in drawing.problems.iter().take(5) { p { (redactor.redact(&problem.message)) } }
                            }
                        }
                    }
                }
            }
        }
    }
}
