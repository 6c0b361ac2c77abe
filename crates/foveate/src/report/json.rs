//! The JSON of detections, which the command line and the server share. Its comments are the OpenAPI description's.

use serde::Serialize;

use crate::detection::{Detection, Found};

/// What was found in an image: a line of `foveate detect --json`.
#[derive(Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Detections<'a> {
    /// The image's name, as the request gave it.
    pub image: &'a str,
    /// In a video, the frame's index.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(ignore))]
    pub frame: Option<u64>,
    /// In a video, the frame's time in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(ignore))]
    pub time: Option<f64>,
    /// Of the upright image.
    pub width: u32,
    /// Of the upright image.
    pub height: u32,
    /// Best first.
    pub detections: Vec<Object<'a>>,
}

/// A found object.
#[derive(Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Object<'a> {
    /// The name of its class.
    pub class: &'a str,
    /// From 0 to 1.
    pub score: f32,
    /// `[x1, y1, x2, y2]` in continuous, zero-based pixels of the upright image.
    pub r#box: [f32; 4],
    /// With tracking, its track ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(ignore))]
    pub track: Option<u64>,
}

impl<'a> Detections<'a> {
    /// `tracks` has the track ID of each detection, or is empty. `classes` are the model's.
    pub fn new(image: &'a str, found: &Found, tracks: &[u64], classes: &'a [String]) -> Self {
        let to_object = |(index, detection)| Object {
            track: tracks.get(index).copied(),
            ..Object::new(detection, classes)
        };
        let (detections, [width, height]) =
            (found.detections.iter().enumerate().map(to_object).collect(), found.size);
        Self { image, frame: None, time: None, width, height, detections }
    }
}

impl<'a> Object<'a> {
    /// `classes` are the model's.
    pub fn new(&Detection { class, score, bounds }: &Detection, classes: &'a [String]) -> Self {
        Self { class: &classes[class], score, r#box: bounds.to_array(), track: None }
    }
}
