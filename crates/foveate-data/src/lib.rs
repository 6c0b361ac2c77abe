//! Boxes, images and labelled datasets.
//!
//! [`Dataset::open`] finds a set's format, classes and splits from its directory alone. Every box is in
//! continuous, zero-based pixels of the upright image: other conventions stay inside a format's module.
//!
//! ```no_run
//! let data = foveate_data::Dataset::open("BCCD")?;
//! for sample in &data.split("train")?.samples {
//!     let image = sample.load_image()?;
//!     println!("{}: {} px wide, {} boxes", sample.id, image.width(), sample.objects.len());
//! }
//! # Ok::<(), foveate_data::Error>(())
//! ```

pub mod augment;
mod bounded_read;
mod boxes;
pub mod class_names;
mod classes;
mod copies;
mod dataset;
pub mod draw;
mod drawing_tag;
mod error;
pub mod files;
mod format;
mod formats;
mod image_scan;
pub mod json;
mod labelme_file;
mod leaks;
pub mod limits;
mod nested_copy;
mod picture;
mod problem;
pub mod resize;
mod sample;
mod shrink;
mod similar_classes;
mod splits;
mod staging;
mod summary;
pub mod synthetic;
mod terminal;
pub mod text;
pub mod tiles;

pub use boxes::BoundingBox;
pub use classes::ClassRules;
pub use dataset::{Dataset, Split};
pub use drawing_tag::tag_drawing;
pub use error::{Error, Result};
pub use files::{list_pictures, write_atomic};
pub use format::Format;
pub use formats::KittiLine;
pub use picture::{Band, Picture};
pub use problem::{Problem, ProblemKind, Severity};
pub use sample::{
    ImageSource, Object, PartiallyLabelledArea, Region, Sample, TrainingLabels, TrainingObject,
};
pub use shrink::{Shrink, Shrunk};
pub use splits::{SplitSettings, TrainingSplits};
pub use summary::{BoxSizes, Counts, Summary};
pub use terminal::terminal_safe;
