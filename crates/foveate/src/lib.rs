//! An object detector to train on your own images, score, explain and ship.
//!
//! A [`Detector`] runs a [`Model`] on images, and scores it on labelled ones. [`train`] makes models.
//!
//! ```
//! use foveate::{Compute, Detector, Model, Picture};
//!
//! let mut detector = Detector::new(Model::embedded()?, &Compute::default())?;
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! for found in detector.detect(&Picture::open("samples/cat.jpg")?)? {
//!     let class = &detector.model().classes[found.class];
//!     println!("{class} {:.2} at {:?}", found.score, found.bounds.to_array());
//! }
//! # Ok::<(), foveate::Error>(())
//! ```

mod config;
mod detection;
mod device;
mod error;
mod evaluation;
mod formats;
mod inference;
mod model;
mod named_enum;
mod nn;
mod ops;
mod preprocess;
pub mod proposals;
mod pseudo_labels;
mod report;
pub mod track;
pub mod train;
pub mod video;
mod workflows;

pub use config::Sources;
pub use config::model::ModelSettings;
pub use detection::{DEFAULT_CONFIDENCE, Detection, Found, Thresholds};
pub use device::{Capabilities, Compute, DeviceChoice, PrecisionChoice};
pub use error::{Error, Result};
pub use evaluation::{Evaluation, SCORING_CONFIDENCE};
pub use formats::darknet::{Darknet, Imported};
pub use formats::onnx::OnnxForm;
pub use foveate_data::{self as data, BoundingBox, Dataset, Picture};
pub use foveate_engine::{Pooling, Precision};
pub use foveate_eval::{self as eval, Protocol, Scores};
pub use inference::detector::Detector;
pub use inference::explain::{AttentionMap, Balance, Explainer, Explanation};
pub use inference::loader::Loader;
pub use inference::two_stage::Trace;
pub use model::classes::numbered_classes;
pub use model::file::{Attachments, FORMAT_VERSION, MODEL_FILE, Storage};
pub use model::precision::{MAX_AUTOMATIC_LOSS, Quantisation};
pub use model::{Model, Origin, Part};
pub use nn::attention::{Attention, AttentionSpec, AttentionStart};
pub use nn::backbones::Backbone;
pub use nn::heads::Head;
pub use nn::heads::anchor_free::AnchorFreeHead;
pub use nn::heads::loss::Loss;
pub use nn::heads::roi::RegionHead;
pub use nn::heads::roi::refinement::RefinementHead;
pub use nn::heads::ssd::SsdHead;
pub use nn::heads::yolo::{YoloHead, YoloLevel};
pub use nn::roi_settings::{Baseline, GlimpseChanges, Glimpses, Policy, RegionChanges, Regions, Reward};
pub use nn::spec::{Arch, ModelSpec};
pub use ops::nms::batched_nms;
pub use preprocess::input::PreprocessedImage;
pub use preprocess::size::Size;
pub use preprocess::tiling::Tiling;
pub use preprocess::{Preprocess, Resize};
pub use pseudo_labels::Drafts;
pub use report::html::labels::write_label_page;
pub use report::{json, text};
pub use workflows::bench::{Bench, Timing};
pub use workflows::evaluate::{Scoring, ScoringEvent};
pub use workflows::export::ExportFormat;
pub use workflows::quantize::{Quantised, Quantiser};
pub use workflows::{ablate, doctor};

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/library.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/video.md")]
struct VideoManual;
