//! Reporting class names that look the same but differ.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

use crate::dataset::Dataset;
use crate::problem::{Problem, ProblemKind};

impl Dataset {
    /// Updates the problems about classes that differ only in case, spacing or Unicode form.
    pub(crate) fn report_similar_classes(&mut self) {
        self.problems.retain(|problem| problem.kind != ProblemKind::SimilarClasses);
        let mut first_by_key = HashMap::new();
        for name in &self.classes {
            let first = *first_by_key.entry(compute_visual_key(name)).or_insert(name);
            if first != name {
                let message = format!(
                    "the classes \"{}\" and \"{}\" look alike but are separate; merge them with --rename if they are one",
                    first.escape_default(),
                    name.escape_default()
                );
                self.problems.push(Problem::new(ProblemKind::SimilarClasses, &self.root, None, message));
            }
        }
    }
}

fn compute_visual_key(name: &str) -> String {
    let is_invisible = |c: &char| matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    let visible: String = name.nfkc().filter(|c| !is_invisible(c)).collect();
    // In a dataset of characters, `a` and `A` are two classes, and so are `-` and `_`.
    if visible.trim().chars().count() == 1 {
        return visible.trim().to_owned();
    }
    let is_separator = |c: char| c.is_whitespace() || matches!(c, '_' | '-' | '\u{2010}'..='\u{2015}');
    let words: Vec<_> = visible.trim().split(is_separator).collect();
    // A leading separator may be a minus sign.
    let words = words.iter().enumerate().filter(|(index, word)| *index == 0 || !word.is_empty());
    words.map(|(_, word)| word.to_lowercase()).collect::<Vec<_>>().join(" ")
}
