//! Images with boxes, held in the page itself.

use base64::prelude::{BASE64_STANDARD, Engine};
use foveate_data::draw::{Mark, annotate_in};
use foveate_data::resize::{Filter, resize};
use foveate_data::tiles::Window;
use foveate_data::{BoundingBox, Picture, Sample};
use maud::{Html, html};
use rayon::prelude::*;

use crate::error::Result;
use crate::model::Model;

/// The most pixels of an image in the page.
const AREA: f32 = 480.0 * 360.0;
const JPEG_QUALITY: u8 = 78;

/// A box to draw.
pub(super) struct Outline {
    pub bounds: BoundingBox<f64>,
    pub class: usize,
    pub score: Option<f64>,
    pub colour: [u8; 3],
}

impl Outline {
    pub fn of(found: &foveate_eval::Detection, colour: [u8; 3]) -> Self {
        Self { bounds: found.bounds, class: found.class, score: Some(found.score), colour }
    }
}

/// An image, its boxes, and what to say after its name.
pub(super) struct GalleryItem<'a> {
    pub sample: &'a Sample,
    /// The part to show, if not the whole. The outlines are then in its pixels.
    pub tile: Option<Window>,
    pub outlines: Vec<Outline>,
    pub caption: String,
}

/// An image that can no longer be read is left out.
pub(super) fn gallery(items: &[GalleryItem], model: &Model) -> Result<Html> {
    let encode = |item: &GalleryItem| {
        let image = item.sample.load_image_in_band(model.preprocess.band).ok();
        image.map(|image| to_data_url(item, image, model)).transpose()
    };
    let sources: Vec<_> = items.par_iter().map(encode).collect::<Result<_>>()?;
    Ok(html! {
        div.grid {
            @for (item, source) in items.iter().zip(sources).filter_map(|(item, source)| Some((item, source?))) {
                @let name = item.sample.picture.path().file_name().unwrap_or_default().to_string_lossy();
                figure { img src=(source) alt=(name); figcaption { (name) ": " (item.caption) } }
            }
        }
    })
}

fn to_data_url(item: &GalleryItem, image: Picture, model: &Model) -> Result<String> {
    let image = match item.tile {
        Some(tile) => tile.crop(&image)?,
        None => image,
    };
    let (width, height) = (image.width() as f32, image.height() as f32);
    let scale = (AREA / (width * height)).sqrt().min(2.0);
    let [width, height] =
        [width, height].map(|side| ((side * scale).round() as u32).clamp(1, u16::MAX.into()));
    let mark = |outline: &Outline| Mark {
        bounds: outline.bounds.to_f32().scale(scale, scale),
        class: outline.class,
        name: &model.classes[outline.class],
        score: outline.score.map(|score| score as f32),
    };
    let marks: Vec<_> = item.outlines.iter().map(mark).collect();
    let drawn = annotate_in(resize(&image, width, height, Filter::Smooth)?, &marks, |index| {
        item.outlines[index].colour
    });
    Ok(format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(drawn.to_jpeg(JPEG_QUALITY)?)))
}
