//! Results as plain text, for any front end. Users' names in it are safe to print on a terminal.

use std::collections::BTreeMap;
use std::path::Path;

use foveate_data::{Counts, Dataset, Problem, Severity, Summary, terminal_safe};
use foveate_eval::Scores;

/// A path that is safe to print.
pub fn display_path(path: &Path) -> String {
    terminal_safe(&path.to_string_lossy()).into_owned()
}

/// Rows in aligned columns: the first `text_columns` to the left, and the others to the right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let rows: Vec<Vec<_>> =
        rows.iter().map(|row| row.iter().map(|cell| terminal_safe(cell)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<_>| {
        let cell = |(column, (cell, &width))| match column < text_columns {
            true => format!("{cell:<width$}"),
            false => format!("{cell:>width$}"),
        };
        row.iter().zip(&widths).enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Each class's AP, the protocol's own figures, and the mean.
pub fn format_scores(scores: &Scores) -> String {
    let figure = |value: Option<f64>| {
        value.filter(|value| *value >= 0.0).map_or("-".into(), |value| format!("{value:.4}"))
    };
    let mut rows = vec![["class", "objects", "AP"].map(String::from).to_vec()];
    rows.extend(
        scores
            .classes
            .iter()
            .map(|class| vec![class.name.clone(), class.objects.to_string(), figure(class.ap)]),
    );
    rows.extend(
        scores.metrics.iter().map(|(name, value)| vec![name.clone(), String::new(), figure(Some(*value))]),
    );
    rows.push(vec![format!("mAP ({})", scores.protocol), String::new(), figure(Some(scores.map))]);
    table(&rows, 1)
}

/// A set's format, and a table of its images and boxes.
pub fn describe_dataset(data: &Dataset) -> String {
    let rows = count_rows(data, &data.summary());
    format!("{} labels in {}\n\n{}\n", data.format, display_path(&data.root), table(&rows, 1))
}

/// A column for each split, and a row for each class with the sizes of its boxes.
pub(crate) fn count_rows(data: &Dataset, summary: &Summary) -> Vec<Vec<String>> {
    let row = |name: &str, count: &dyn Fn(&Counts) -> usize| {
        let counts = data.splits.iter().map(|split| count(&summary.splits[split.name.as_str()]).to_string());
        [name.to_owned()].into_iter().chain(counts).collect::<Vec<_>>()
    };
    let splits = data.splits.iter().map(|split| split.name.as_str());
    let mut rows = vec![
        [""].into_iter().chain(splits).chain(["smallest", "median", "largest"]).map(String::from).collect(),
        row("images", &|counts| counts.images),
        row("without boxes", &|counts| counts.backgrounds),
        row("boxes", &|counts| counts.boxes),
    ];
    for (class, (name, sizes)) in data.classes.iter().zip(&summary.box_sizes).enumerate() {
        let sizes = sizes.iter().flat_map(|sizes| [sizes.smallest, sizes.median, sizes.largest]);
        let counts = row(&format!("  {name}"), &|counts| counts.boxes_by_class[class]);
        rows.push(counts.into_iter().chain(sizes.map(|side| format!("{side:.0} px"))).collect());
    }
    rows
}

/// How many problems there are of each kind.
pub fn summarize_problems(data: &Dataset) -> String {
    let mut kinds = BTreeMap::<_, usize>::new();
    data.problems.iter().for_each(|problem| *kinds.entry(problem.kind).or_default() += 1);
    let kinds: Vec<_> = kinds.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
    if kinds.is_empty() { "No problems.".into() } else { format!("Problems: {}.", kinds.join(", ")) }
}

/// A line for each error, and one for each kind of warning, with its count and its first case.
pub fn format_problems(problems: &[Problem]) -> Vec<(Severity, String)> {
    let (mut lines, mut kinds) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for problem in problems {
        match problem.severity {
            Severity::Error => lines.push((Severity::Error, problem.to_string())),
            Severity::Warning => kinds.entry(problem.kind).or_default().push(problem),
        }
    }
    for (kind, cases) in kinds {
        let line = match cases[..] {
            [only] => only.to_string(),
            _ => format!(
                "{} cases of {}, which `foveate check` lists; the first: {}",
                cases.len(),
                kind.name(),
                cases[0]
            ),
        };
        lines.push((Severity::Warning, line));
    }
    lines
}
