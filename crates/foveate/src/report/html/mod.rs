//! Pages that open offline: one file each, with no script. `maud` escapes all text.

pub(crate) mod chart;
pub(crate) mod errors;
pub(crate) mod gallery;
pub(crate) mod labels;
pub(crate) mod paths;
pub(crate) mod preview;
pub(crate) mod run;

use maud::{DOCTYPE, Html, html};

/// A whole page.
pub(crate) fn page(title: &str, body: &Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'";
                title { (title) }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// A table whose first row is its heading.
pub(crate) fn table<S: AsRef<str>>(heading: &[S], rows: impl Iterator<Item = Vec<String>>) -> Html {
    html! {
        div.scroll {
            table {
                thead { tr { @for cell in heading { th { (cell.as_ref()) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}

/// A figure from 0 to 1, or a dash.
fn figure(value: Option<f64>) -> String {
    value.map_or("–".into(), |value| format!("{value:.3}"))
}
