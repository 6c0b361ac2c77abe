//! What there is to see of an image besides its boxes: itself as the model got it, attention and glimpses.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use foveate::data::resize::{Filter, resize};
use foveate::{
    AttentionMap, Compute, Detector, Error, Explainer, Picture, PreprocessedImage, Result, Thresholds, Trace,
};
use rayon::prelude::*;
use serde::Serialize;
use utoipa::ToSchema;

/// The longest side of the image that is sent back, and of a map.
const PICTURE_SIDE: u32 = 4096;
const MAP_SIDE: u32 = 800;
const JPEG_QUALITY: u8 = 90;

pub struct Visualizations {
    pub picture: String,
    pub maps: Vec<Map>,
    pub traces: Vec<Trace>,
}

/// One spatial attention gate.
#[derive(Serialize, ToSchema)]
pub struct Map {
    /// The layer that it follows.
    layer: String,
    /// Its columns and rows.
    cells: [usize; 2],
    /// Its minimum and maximum gain.
    gain: [f32; 2],
    /// A JPEG `data:` URL: orange is above the median gain, and blue below.
    drawing: String,
}

pub struct Visualizer {
    compute: Compute,
    /// Made at first use, since it holds the weights once more. A model with no attention has none.
    explainer: Option<Option<Explainer>>,
}

impl Visualizer {
    pub fn new(compute: Compute) -> Self {
        Self { compute, explainer: None }
    }

    pub fn visualize(
        &mut self,
        detector: &mut Detector,
        image: &Picture,
        input: &PreprocessedImage,
        thresholds: Thresholds,
    ) -> Result<Visualizations> {
        if self.explainer.is_none() {
            self.explainer = Some(match Explainer::new(detector.model(), &self.compute) {
                Err(Error::Invalid(_)) => None,
                explainer => Some(explainer?),
            });
        }
        let explainer = self.explainer.as_mut().and_then(Option::as_mut);
        Ok(Visualizations {
            maps: explainer.map_or(Ok(Vec::new()), |explainer| maps(explainer, image))?,
            traces: if detector.model().has_traces() {
                detector.trace(input, thresholds)?
            } else {
                Vec::new()
            },
            picture: data_url(&*shrunk(image, PICTURE_SIDE)?)?,
        })
    }
}

fn maps(explainer: &mut Explainer, image: &Picture) -> Result<Vec<Map>> {
    let (explanation, ground) = (explainer.explain(image)?, shrunk(image, MAP_SIDE)?);
    let draw = |map: &AttentionMap| explainer.draw(&ground, &explanation.input, map);
    let drawings: Vec<_> = explanation.maps.iter().map(draw).collect::<Result<_>>()?;
    let describe = |(map, drawing): (&AttentionMap, Picture)| {
        Ok(Map {
            layer: map.layer.clone(),
            cells: map.cells,
            gain: map.range(),
            drawing: data_url(&drawing)?,
        })
    };
    explanation.maps.par_iter().zip(drawings).map(describe).collect()
}

fn shrunk(image: &Picture, side: u32) -> Result<Cow<'_, Picture>> {
    let scale = f64::from(side) / f64::from(image.width().max(image.height()));
    if scale >= 1.0 {
        return Ok(Cow::Borrowed(image));
    }
    let [width, height] =
        [image.width(), image.height()].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
    Ok(Cow::Owned(resize(image, width, height, Filter::Smooth)?))
}

fn data_url(image: &Picture) -> Result<String> {
    let mut url = String::from("data:image/jpeg;base64,");
    BASE64_STANDARD.encode_string(image.to_jpeg(JPEG_QUALITY)?, &mut url);
    Ok(url)
}
