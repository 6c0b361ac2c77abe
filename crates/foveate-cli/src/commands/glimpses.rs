//! What `foveate explain` shows of a two-stage detector or a refinement head: proposal, glimpses and result, as in Hara
//! et al.'s Fig. 3.

use std::path::{Path, PathBuf};

use anyhow::Result;
use foveate::json::Object;
use foveate::{Detector, Picture, Trace};
use foveate_data::draw::{Mark, annotate_in};
use foveate_data::write_atomic;
use serde_json::json;

use crate::output::{display_path, table};

const JPEG_QUALITY: u8 = 90;
/// Each detection has its own drawing, up to this many of the best.
const DRAWINGS: usize = 12;

const RESULT: [u8; 3] = [230, 30, 30];
const PROPOSAL: [u8; 3] = [255; 3];
/// Blue and yellow, and green for a third.
const GLIMPSES: [[u8; 3]; 3] = [[30, 90, 255], [255, 220, 0], [0, 180, 90]];

/// Draws an image's detections where `target` says for each ending. Returns the figures, and their summary.
pub fn explain(
    detector: &mut Detector,
    (path, image): (&Path, &Picture),
    mut target: impl FnMut(&str) -> PathBuf,
) -> Result<(serde_json::Value, String)> {
    let traces = detector.trace(&detector.loader().file(path)?, detector.thresholds)?;
    let (mut entries, mut rows) =
        (Vec::new(), vec![["  class", "drawing", "score"].map(String::from).to_vec()]);
    let (has_regions, mut numbers) = (detector.model().arch().has_regions(), 1..=DRAWINGS);
    for trace in &traces {
        let (found, class) = (trace.detection, &detector.model().classes[trace.detection.class]);
        // A box that got no refinement head has nothing to show.
        let number = (has_regions || !trace.glimpses.is_empty()).then(|| numbers.next()).flatten();
        let drawing = number.map(|number| target(&format!("-glimpses{number}.jpg")));
        if let Some(drawing) = &drawing {
            write_atomic(
                drawing,
                foveate_data::tag_drawing(draw(image, trace, class).to_jpeg(JPEG_QUALITY)?),
            )?;
        }
        rows.push(vec![
            format!("  {class}"),
            drawing.as_deref().map_or("-".into(), display_path),
            format!("{:.2}", found.score),
        ]);
        let mut entry = json!(Object::new(&found, &detector.model().classes));
        entry["proposal"] = json!(trace.proposal);
        entry["glimpses"] = json!(trace.glimpses);
        entry["drawing"] = json!(drawing.as_deref().map(Path::to_string_lossy));
        entries.push(entry);
    }
    let summary = if traces.is_empty() { "  nothing found".into() } else { table(&rows, 2) };
    Ok((entries.into(), summary))
}

fn draw(image: &Picture, trace: &Trace, class: &str) -> Picture {
    let names: Vec<_> = (1..=trace.glimpses.len()).map(|number| number.to_string()).collect();
    let result = Mark {
        bounds: trace.detection.bounds,
        class: trace.detection.class,
        name: class,
        score: Some(trace.detection.score),
    };
    let looks = names.iter().map(String::as_str).zip(&trace.glimpses).chain([("0", &trace.proposal)]);
    let marks: Vec<_> = [result]
        .into_iter()
        .chain(looks.map(|(name, &bounds)| Mark { bounds, name, score: None, ..result }))
        .collect();
    annotate_in(image.clone(), &marks, |index| match index {
        0 => RESULT,
        _ if index > names.len() => PROPOSAL,
        _ => GLIMPSES[(index - 1) % GLIMPSES.len()],
    })
}
