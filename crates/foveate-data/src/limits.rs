//! The largest inputs that Foveate accepts. Each is checked before memory is taken.

/// Pixels in one image.
pub const IMAGE_PIXELS: u64 = 1 << 30;
/// Bytes in an image file.
pub const IMAGE_BYTES: u64 = 4 << 30;
/// Bytes in a COCO annotation or result file.
pub const COCO_BYTES: u64 = 4 << 30;
/// Bytes in any other label file.
pub const LABEL_BYTES: u64 = 64 << 20;
/// Levels of nesting in JSON, XML or YAML.
pub const NESTING: usize = 128;
/// Classes in a dataset.
pub const CLASSES: usize = 65_535;
/// Boxes in one image.
pub const BOXES_PER_IMAGE: usize = 1_000_000;
