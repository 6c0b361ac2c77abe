//! Scores detections as the benchmarks' own tools do.
//!
//! ```
//! use foveate_data::{BoundingBox, Object, Sample};
//! use foveate_eval::{Detection, Protocol, evaluate};
//!
//! let bounds = BoundingBox::new(10.0, 10.0, 50.0, 50.0);
//! let samples = [Sample { objects: vec![Object::new(0, bounds)], ..Sample::default() }];
//! let detections = [Detection { sample: 0, class: 0, score: 0.9, bounds }];
//! let scores = evaluate(&["cat".into()], &samples, &detections, Protocol::Voc12)?;
//! assert_eq!(scores.map, 1.0);
//! # Ok::<(), foveate_data::Error>(())
//! ```

mod analysis;
mod coco;
mod detection;
mod evaluation;
mod interval;
mod kitti;
mod matching;
mod precision_recall;
mod protocol;
mod results;
mod scores;
mod submission;
mod thresholds;
mod tide;
mod voc;

pub use analysis::{
    Analysis, Confusion, ImageErrors, LabelMistake, OperatingPoint, SizeScore, analyse, analyse_at_thresholds,
};
pub use detection::Detection;
pub use evaluation::evaluate;
pub use interval::{Interval, map_interval};
pub use kitti::is_unscored_by_kitti;
pub use protocol::Protocol;
pub use results::Results;
pub use scores::{ClassScore, CurvePoint, Scores};
pub use submission::Submission;
pub use thresholds::{Threshold, best_thresholds};
pub use tide::ErrorKind;
