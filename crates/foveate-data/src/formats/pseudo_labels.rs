//! Marking pseudo-labels so that they are recognised until someone edits them.
//!
//! The edges of a pseudo-label's boxes are rounded to 0.01 px, and their next two decimals hold a checksum of all
//! the image's boxes and classes. Every format preserves those, wherever its files are copied, and any edit
//! invalidates them. An image with no box to hold the checksum gets a flag instead.

use crate::sample::{Object, Sample};

/// The name of the flag in JSON and XML.
pub(super) const FLAG: &str = "foveate_draft";

/// Edges are integers in units of 0.0001 px.
const UNITS_PER_PIXEL: f64 = 1e4;
/// The checksum moves each edge inwards by less than this many units.
const GRID: i64 = 100;
/// VOC widens boxes under one pixel, so boxes with a side below this many units hold no checksum.
const MIN_SIDE: i64 = 15_000;

/// Writes the checksum into the boxes of `sample`, whose objects index `classes`.
pub(super) fn embed_checksum(sample: &mut Sample, classes: &[String]) {
    for object in &mut sample.objects {
        object.bounds = to_pixels(snap_to_grid(object)).into();
    }
    let offsets = compute_offsets(sample, classes);
    for object in sample.objects.iter_mut().filter(|object| holds_checksum(object)) {
        object.bounds = to_pixels(add_offsets(object, offsets)).into();
    }
}

/// Whether `sample` is an unedited pseudo-label, where its `is_draft` is the flag that was read.
pub(super) fn is_unedited(sample: &Sample, classes: &[String]) -> bool {
    if !sample.objects.iter().any(holds_checksum) {
        return sample.is_draft && sample.regions.is_empty();
    }
    let offsets = compute_offsets(sample, classes);
    let mut objects = sample.objects.iter().filter(|object| holds_checksum(object));
    sample.regions.is_empty() && objects.all(|object| to_units(object) == add_offsets(object, offsets))
}

/// Whether the label file of `sample` must carry [`FLAG`].
pub(super) fn needs_flag(sample: &Sample) -> bool {
    sample.is_draft && !sample.objects.iter().any(holds_checksum)
}

/// The checksum, as the offset of each edge. It is never zero, so rounded labels never match it.
fn compute_offsets(sample: &Sample, classes: &[String]) -> [i64; 4] {
    let describe = |object: &Object| {
        // Formats change the case and the separators of class names.
        let name = classes[object.class].to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        (snap_to_grid(object), name, object.difficult || object.crowd)
    };
    let mut records: Vec<_> =
        sample.objects.iter().filter(|object| holds_checksum(object)).map(describe).collect();
    records.sort_unstable();
    let mut hasher = blake3::Hasher::new();
    for (edges, name, is_flagged) in records {
        hasher.update(edges.map(i64::to_le_bytes).as_flattened());
        hasher.update(name.as_bytes()).update(&[u8::from(is_flagged)]);
    }
    let digest = hasher.finalize();
    let words = digest.as_bytes().as_chunks::<4>().0;
    std::array::from_fn(|index| 1 + i64::from(u32::from_le_bytes(words[index])) % (GRID - 1))
}

fn holds_checksum(object: &Object) -> bool {
    let [x1, y1, x2, y2] = snap_to_grid(object);
    (x2 - x1).min(y2 - y1) >= MIN_SIDE
}

/// The edges rounded outwards to the grid, which removes any checksum.
fn snap_to_grid(object: &Object) -> [i64; 4] {
    let floor = |edge: i64| edge - edge.rem_euclid(GRID);
    let [x1, y1, x2, y2] = to_units(object);
    [floor(x1), floor(y1), -floor(-x2), -floor(-y2)]
}

fn add_offsets(object: &Object, [left, top, right, bottom]: [i64; 4]) -> [i64; 4] {
    let [x1, y1, x2, y2] = snap_to_grid(object);
    [x1 + left, y1 + top, x2 - right, y2 - bottom]
}

fn to_units(object: &Object) -> [i64; 4] {
    // The clamp keeps the arithmetic on absurd coordinates from overflowing.
    object.bounds.to_array().map(|edge| (edge * UNITS_PER_PIXEL).round().clamp(-1e15, 1e15) as i64)
}

fn to_pixels(edges: [i64; 4]) -> [f64; 4] {
    edges.map(|edge| edge as f64 / UNITS_PER_PIXEL)
}
