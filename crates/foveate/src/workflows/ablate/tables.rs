//! A comparison as Markdown, CSV and a page.

use std::collections::BTreeSet;

use foveate_data::terminal_safe;
use maud::{Html, html};

use super::comparison::{Comparison, Row};
use crate::error::{Error, Result};
use crate::report::html::chart::{Chart, Line, legend};
use crate::report::html::{page, table};

impl Comparison {
    fn classes(&self) -> BTreeSet<&str> {
        self.variants.iter().flat_map(|row| row.classes.keys()).map(String::as_str).collect()
    }

    /// A heading, and a row for each variant, with scores in points.
    pub fn table(&self, with_classes: bool) -> Vec<Vec<String>> {
        let classes = if with_classes { self.classes() } else { BTreeSet::new() };
        let rest = ["mAP", "SD", "Difference", "95% interval", "ms", "MB", "GFLOPs", "Training min"];
        let heading =
            ["Variant"].into_iter().chain(classes.iter().copied()).chain(rest).map(String::from).collect();
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let points = |score: Option<f64>| or_dash(score.map(|score| format!("{:.2}", score * 100.0)));
        let signed = |score: f64| format!("{:+.2}", score * 100.0);
        let row = |row: &Row| {
            let mut cells = vec![row.name.clone()];
            cells.extend(classes.iter().map(|&class| points(row.classes.get(class).copied())));
            cells.extend([points(Some(row.map)), points(row.deviation), or_dash(row.difference.map(signed))]);
            cells.push(or_dash(
                row.interval.map(|[low, high]| format!("{} to {}", signed(low), signed(high))),
            ));
            cells.extend(row.costs().map(|cost| format!("{cost:.2}")));
            cells
        };
        [heading].into_iter().chain(self.variants.iter().map(row)).collect()
    }

    /// How to read the table, and what it shows.
    pub fn notes(&self) -> Vec<String> {
        let Self { protocol, split, pictures, timed_on, variants } = self;
        let seeds = variants.first().map_or(0, |row| row.maps.len());
        let mut notes = vec![format!(
            "Points of AP by {protocol} on the {pictures} images of {split}; seeds: {seeds}. Each difference is from \
             the first row, and its interval is Welch's, over the seeds. ms: the network on one image, on {timed_on}."
        )];
        if split != "test" {
            notes.push(
                "There is no test split. Images that also choose each run's best epoch flatter every row."
                    .into(),
            );
        }
        let verdict = |row: &Row| {
            let verdict = match row.interval {
                None => "one seed cannot tell it from the baseline",
                Some([low, _]) if low > 0.0 => "better than the baseline",
                Some([_, high]) if high < 0.0 => "worse than the baseline",
                Some(_) => "no difference from the baseline is shown",
            };
            format!("{}: {verdict}.", row.name)
        };
        notes.extend(variants.iter().skip(1).map(verdict));
        notes
    }

    pub(super) fn markdown(&self) -> String {
        let rows = self.table(true);
        let line = |row: &Vec<String>| {
            format!("| {} |\n", row.iter().map(|cell| markdown_text(cell)).collect::<Vec<_>>().join(" | "))
        };
        let rule = format!("| --- |{}\n", " ---: |".repeat(rows[0].len() - 1));
        let notes: String = self.notes().iter().map(|note| format!("\n{}\n", markdown_text(note))).collect();
        [line(&rows[0]), rule, rows[1..].iter().map(line).collect(), notes].concat()
    }

    /// Scores run from 0 to 1 here.
    pub(super) fn csv(&self) -> Result<String> {
        let (classes, mut writer) = (self.classes(), csv::Writer::from_writer(Vec::new()));
        let rest = ["map", "sd", "difference", "low", "high", "ms", "mb", "gflops", "training_minutes"];
        let seeds = self.variants.first().map_or(0, |row| row.maps.len());
        // The prefix also keeps a spreadsheet from taking a class's name for a formula.
        let heading = ["variant".into()].into_iter().chain(classes.iter().map(|class| format!("ap_{class}")));
        let heading =
            heading.chain(rest.map(String::from)).chain((1..=seeds).map(|seed| format!("map_{seed}")));
        writer.write_record(heading).map_err(Error::invalid)?;
        for row in &self.variants {
            let [low, high] = row.interval.map_or([None; 2], |interval| interval.map(Some));
            let numbers = classes.iter().map(|&class| row.classes.get(class).copied());
            let numbers = numbers.chain([Some(row.map), row.deviation, row.difference, low, high]);
            let numbers = numbers.chain(row.costs().into_iter().chain(row.maps.iter().copied()).map(Some));
            let guard = if row.name.starts_with(char::is_alphanumeric) { "" } else { "'" };
            let cells = numbers.map(|number| number.map(|number| format!("{number:.6}")).unwrap_or_default());
            writer
                .write_record([format!("{guard}{}", row.name)].into_iter().chain(cells))
                .map_err(Error::invalid)?;
        }
        String::from_utf8(writer.into_inner().map_err(Error::invalid)?).map_err(Error::invalid)
    }

    pub(super) fn html(&self) -> String {
        let (summary, by_class) = (self.table(false), self.table(true));
        let width = self.classes().len() + 1;
        let body = html! {
            (table(&summary[0], summary[1..].iter().cloned()))
            @for note in self.notes() { p { (note) } }
            h2 { "Training" }
            (self.overlay(|row| &row.over_epochs, |title, lines| Chart::over_epochs(title, "mean over seeds", lines)))
            h2 { "Classes" }
            (table(&by_class[0][..width], by_class[1..].iter().map(|row| row[..width].to_vec())))
            h3 { "Precision against recall" }
            (self.overlay(|row| &row.over_recall, |title, lines| Chart::precision_recall(title, lines)))
        };
        page("Foveate ablation", &body)
    }

    /// A chart for each title that any variant has a line for.
    fn overlay(&self, lines_of: fn(&Row) -> &[(String, Line)], chart: fn(&str, Vec<Line>) -> Chart) -> Html {
        let all = self.variants.iter().flat_map(lines_of).filter(|(_, line)| !line.is_empty());
        let titles: BTreeSet<_> = all.map(|(title, _)| title).collect();
        let line =
            |row, title: &String| lines_of(row).iter().find(|own| own.0 == *title).map(|own| own.1.clone());
        html! {
            (legend(self.variants.iter().map(|row| row.name.as_str())))
            div.grid {
                @for title in titles {
                    (chart(title, self.variants.iter().map(|row| line(row, title).unwrap_or_default()).collect()).draw())
                }
            }
        }
    }
}

impl Row {
    fn costs(&self) -> [f64; 4] {
        [self.milliseconds, self.megabytes, self.gflops, self.training_minutes]
    }
}

/// Text that Markdown shows as it is.
fn markdown_text(text: &str) -> String {
    let escaped =
        |letter: char| "\\`*_[]<>|&~#$!".contains(letter).then_some('\\').into_iter().chain([letter]);
    terminal_safe(text).chars().flat_map(escaped).collect()
}
