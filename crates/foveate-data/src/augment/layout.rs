//! Where images, and so their boxes, land on the canvas.

use rand::RngExt;

use super::random::uniform;
use super::settings::Augment;
use crate::boxes::BoundingBox;
use crate::resize::follow;
use crate::sample::{PartiallyLabelledArea, TrainingLabels, TrainingObject};
use crate::tiles::Window;

/// The network's input, and how an image fits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Canvas {
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// The size that an image has on it, before augmentation.
    pub fit: Fit,
}

/// How an image is sized for a [`Canvas`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It is stretched over the whole canvas.
    Stretch,
    /// It keeps its shape, and lies inside the canvas.
    Inside,
    /// It keeps its shape and has the canvas's area, as by [`follow`], so its ends may lie outside.
    Area,
}

impl Canvas {
    /// The width and height at which an image of this size fits.
    pub(super) fn fit(&self, (width, height): (u32, u32)) -> (f32, f32) {
        let canvas = (self.width as f32, self.height as f32);
        let scale = (canvas.0 / width as f32).min(canvas.1 / height as f32);
        match self.fit {
            Fit::Stretch => canvas,
            Fit::Inside => (width as f32 * scale, height as f32 * scale),
            Fit::Area => follow([self.width as u32, self.height as u32], [width, height])
                .map(|side| side as f32)
                .into(),
        }
    }

    pub(super) fn whole(&self) -> Vec<BoundingBox> {
        vec![BoundingBox::new(0.0, 0.0, self.width as f32, self.height as f32)]
    }

    /// The four windows of a mosaic, which meet at a random whole pixel.
    pub(super) fn quarters(&self, rng: &mut impl RngExt) -> Vec<BoundingBox> {
        let (width, height) = (self.width as f32, self.height as f32);
        let [x, y] = [width, height].map(|side| (side * uniform(rng, 0.3, 0.7)).round());
        [[0.0, 0.0, x, y], [x, 0.0, width, y], [0.0, y, x, height], [x, y, width, height]]
            .map(BoundingBox::from)
            .into()
    }
}

/// One image's destination on the canvas.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    /// Where the whole image lies, which may be beyond the canvas.
    pub destination: BoundingBox,
    /// The part of the canvas that the image may cover.
    pub window: BoundingBox,
    /// Whether it is mirrored along x, and along y.
    pub mirrored: [bool; 2],
}

impl Tile {
    pub fn draw(
        rng: &mut impl RngExt,
        augment: &Augment,
        scale: [f32; 2],
        fitted: (f32, f32),
        window: BoundingBox,
    ) -> Self {
        let scale = uniform(rng, scale[0].ln(), scale[1].ln()).exp();
        let stretch = (uniform(rng, -0.5, 0.5) * augment.aspect.ln()).exp();
        let (width, height) = (fitted.0 * scale * stretch, fitted.1 * scale / stretch);
        // A small image stays inside its window, and a large one covers it.
        let mut offset = |slack: f32| slack * (0.5 + augment.placement * uniform(rng, -0.5, 0.5));
        let (x, y) = (offset(window.width() - width), offset(window.height() - height));
        let destination = BoundingBox::from_corner(window.x1 + x, window.y1 + y, width, height);
        let probabilities = [augment.flip.unwrap_or(0.0), augment.flip_vertical];
        Self { destination, window, mirrored: probabilities.map(|fraction| rng.random::<f32>() < fraction) }
    }

    /// The destination of a whole image of this size, given this one of its `part`.
    pub fn around(self, part: Window, (width, height): (u32, u32)) -> Self {
        let (size, part) = ([width as f32, height as f32], part.bounds());
        let scale = [self.destination.width() / part.width(), self.destination.height() / part.height()];
        let [left, top] = [0, 1].map(|axis| {
            let edges = part.to_array();
            let before = if self.mirrored[axis] { size[axis] - edges[axis + 2] } else { edges[axis] };
            self.destination.to_array()[axis] - before * scale[axis]
        });
        Self {
            destination: BoundingBox::from_corner(left, top, size[0] * scale[0], size[1] * scale[1]),
            ..self
        }
    }

    /// Adds what shows of `labels`, whose boxes are in fractions of their image, to `canvas`.
    pub fn carry_labels(&self, labels: &TrainingLabels, augment: &Augment, canvas: &mut TrainingLabels) {
        for object in &labels.objects {
            let whole = self.carry(&object.bounds);
            let bounds = self.crop(&whole);
            let is_large = bounds.width().min(bounds.height()) > augment.min_side;
            if is_large && bounds.area() > augment.min_visible * whole.area() {
                canvas.objects.push(TrainingObject { bounds, ..*object });
            }
        }
        let ignored = labels.ignored.iter().map(|bounds| self.crop(&self.carry(bounds)));
        canvas.ignored.extend(ignored.filter(|bounds| !bounds.is_empty()));
        canvas.partial.extend(labels.partial.iter().map(|area| PartiallyLabelledArea {
            bounds: self.crop(&self.carry(&area.bounds)),
            ..area.clone()
        }));
    }

    fn carry(&self, bounds: &BoundingBox) -> BoundingBox {
        let mirror = |axis: usize, at: f32| if self.mirrored[axis] { 1.0 - at } else { at };
        BoundingBox::new(
            mirror(0, bounds.x1),
            mirror(1, bounds.y1),
            mirror(0, bounds.x2),
            mirror(1, bounds.y2),
        )
        .ordered()
        .scale(self.destination.width(), self.destination.height())
        .translate(self.destination.x1, self.destination.y1)
    }

    /// The part of `bounds` inside the window.
    pub fn crop(&self, bounds: &BoundingBox) -> BoundingBox {
        let BoundingBox { x1, y1, .. } = self.window;
        bounds.translate(-x1, -y1).clip(self.window.width(), self.window.height()).translate(x1, y1)
    }
}
