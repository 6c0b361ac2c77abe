//! Scoring against cases worked out by hand from each benchmark's rules.

mod analysis;
mod coco_reference;
mod protocols;
mod result_files;

use foveate_data::{BoundingBox, Object, Sample};
use foveate_eval::Detection;

/// The 50-pixel square at this index of a row.
fn square(object_index: usize) -> BoundingBox<f64> {
    BoundingBox::from_corner(object_index as f64 * 100.0, 0.0, 50.0, 50.0)
}

/// One image with an object of the first class in each of the first `count` squares.
fn row(count: usize) -> Sample {
    Sample {
        objects: (0..count).map(|object_index| Object::new(0, square(object_index))).collect(),
        ..Sample::default()
    }
}

/// Detections of the first class in the first image, with falling scores.
fn ranked(boxes: impl IntoIterator<Item = BoundingBox<f64>>) -> Vec<Detection> {
    let detection = |(bounds, rank): (_, u32)| Detection {
        sample: 0,
        class: 0,
        score: 1.0 - f64::from(rank) / 1000.0,
        bounds,
    };
    boxes.into_iter().zip(1..).map(detection).collect()
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-9, "{found}, where {expected} was expected");
}
