//! The shapes of JSON. Their comments are the OpenAPI description's.

use foveate::data::draw::class_colour;
use foveate::json::Detections;
use foveate::{Detector, Found, Trace};
use serde::Serialize;
use utoipa::ToSchema;

use crate::visualizations::{Map, Visualizations};

/// What was found in an image, and where the model looked.
#[derive(Serialize, ToSchema)]
pub struct Explained<'a> {
    #[serde(flatten)]
    found: Detections<'a>,
    /// The upright image as a JPEG `data:` URL, of at most 4096 px a side.
    picture: String,
    /// Each spatial attention gate, in the network's order.
    maps: Vec<Map>,
    /// For a model that takes glimpses, how it came to each detection that it looked at again.
    traces: Vec<Path>,
}

/// The boxes that led to a detection.
#[derive(Serialize, ToSchema)]
struct Path {
    /// An index into `detections`.
    detection: usize,
    /// Where it started.
    proposal: [f32; 4],
    /// Where it looked next, in order.
    glimpses: Vec<[f32; 4]>,
}

impl<'a> Explained<'a> {
    pub fn new(image: &'a str, found: &Found, classes: &'a [String], visualizations: Visualizations) -> Self {
        let path = |trace: &Trace| {
            Some(Path {
                detection: found.detections.iter().position(|found| *found == trace.detection)?,
                proposal: trace.proposal.to_array(),
                glimpses: trace.glimpses.iter().map(|bounds| bounds.to_array()).collect(),
            })
        };
        let is_revised =
            |trace: &&Trace| !trace.glimpses.is_empty() || trace.proposal != trace.detection.bounds;
        let traces = visualizations.traces.iter().filter(is_revised).filter_map(path).collect();
        Self {
            found: Detections::new(image, found, &[], classes),
            picture: visualizations.picture,
            maps: visualizations.maps,
            traces,
        }
    }
}

/// The model that is served, and where it runs.
#[derive(Serialize, ToSchema)]
#[schema(as = ModelFacts)]
pub struct ModelInfo {
    arch: String,
    pub classes: Vec<String>,
    /// Each class's confidence threshold, for a request that names no `conf`.
    thresholds: Vec<f32>,
    /// Each class's red, green and blue in Foveate's drawings.
    #[schema(value_type = Vec<Vec<u32>>)]
    colours: Vec<[u8; 3]>,
    /// The width and height of the network's input.
    size: [u32; 2],
    /// Whether `/explain` can give `traces`.
    traces: bool,
    parameters: usize,
    /// The cost of one image.
    gflops: f64,
    /// `cpu` or `cuda`.
    device: String,
    precision: String,
    /// Foveate's version.
    version: &'static str,
}

impl ModelInfo {
    pub fn of(detector: &Detector) -> foveate::Result<Self> {
        let (model, count) = (detector.model(), detector.model().classes.len());
        Ok(Self {
            arch: model.arch().to_string(),
            classes: model.classes.clone(),
            thresholds: detector.thresholds.resolve_confidences(model),
            colours: (0..count).map(class_colour).collect(),
            size: model.preprocess.size,
            traces: model.has_traces(),
            parameters: model.parameters(),
            gflops: model.gflops()?,
            device: detector.device().kind.to_string(),
            precision: detector.precision().to_string(),
            version: env!("CARGO_PKG_VERSION"),
        })
    }
}

/// The server is ready.
#[derive(Serialize, ToSchema)]
pub struct Health {
    /// Always `ok`.
    pub status: &'static str,
}
