//! Boxes with readable labels, drawn on an image.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef, ScaleFont, point};
use image::RgbImage;

use crate::boxes::BoundingBox;
use crate::picture::Picture;

/// The Latin, Greek and Cyrillic letters of DejaVu Sans. Its licence is beside the file.
static FONT: LazyLock<FontRef> = LazyLock::new(|| {
    FontRef::try_from_slice(include_bytes!("../assets/label-font.ttf")).expect("the embedded font is valid")
});

/// A label is cut to this many letters.
const MAX_LETTERS: usize = 40;

/// One box to draw.
#[derive(Clone, Copy, Debug)]
pub struct Mark<'a> {
    /// Where, in the image's pixels.
    pub bounds: BoundingBox,
    /// The class's index, which picks the colour.
    pub class: usize,
    /// The class's name. If the font lacks its letters, the label shows `#` and the index.
    pub name: &'a str,
    /// The score to show after the name.
    pub score: Option<f32>,
}

/// The colour of a class. Neighbouring classes are a golden angle apart in hue.
pub fn class_colour(class: usize) -> [u8; 3] {
    let hue = (0.58 + class as f64 * 0.381_966).fract() * 6.0;
    [5.0, 3.0, 1.0].map(|shift: f64| {
        let sector = (hue + shift) % 6.0;
        (240.0 * (1.0 - 0.85 * sector.min(4.0 - sector).clamp(0.0, 1.0))) as u8
    })
}

/// Draws the marks, the first on top. Lines and letters grow with the image.
pub fn annotate(image: Picture, marks: &[Mark]) -> Picture {
    annotate_in(image, marks, |index| class_colour(marks[index].class))
}

/// Like [`annotate`], in the colour that `colour` gives for each mark's index.
pub fn annotate_in(original: Picture, marks: &[Mark], colour: impl Fn(usize) -> [u8; 3]) -> Picture {
    let mut image = original.into_image();
    let (width, height) = (image.width() as f32, image.height() as f32);
    let side = (width * height).sqrt();
    let (line, letter) = ((side / 280.0).round().max(1.0), (side / 36.0).round().max(12.0));
    for (index, mark) in marks.iter().enumerate().rev() {
        outline(&mut image, &mark.bounds.clip(width, height), line, colour(index));
    }
    // Labels come after all lines, so that no line crosses a word.
    for (index, mark) in marks.iter().enumerate().rev() {
        label(&mut image, mark, letter, colour(index));
    }
    image.into()
}

fn outline(image: &mut RgbImage, bounds: &BoundingBox, line: f32, colour: [u8; 3]) {
    let BoundingBox { x1, y1, x2, y2 } = *bounds;
    for side in
        [[x1, y1, x2, y1 + line], [x1, y2 - line, x2, y2], [x1, y1, x1 + line, y2], [x2 - line, y1, x2, y2]]
    {
        fill(image, &side.into(), colour);
    }
}

fn fill(image: &mut RgbImage, area: &BoundingBox, colour: [u8; 3]) {
    let area = area.clip(image.width() as f32, image.height() as f32);
    let [x1, y1, x2, y2] = area.to_array().map(|edge| edge.round() as u32);
    for y in y1..y2 {
        (x1..x2).for_each(|x| image.put_pixel(x, y, colour.into()));
    }
}

fn label_text(mark: &Mark) -> String {
    let name: String = mark.name.chars().take(MAX_LETTERS).filter(|letter| !letter.is_control()).collect();
    let is_drawable = name.chars().all(|letter| FONT.glyph_id(letter).0 != 0);
    let name = if is_drawable { name } else { format!("#{}", mark.class) };
    mark.score.map_or(name.clone(), |score| format!("{name} {score:.2}"))
}

/// Writes the label on a tab above the box, or inside the box where the image ends.
fn label(image: &mut RgbImage, mark: &Mark, size: f32, colour: [u8; 3]) {
    let (font, text, margin) = (FONT.as_scaled(size), label_text(mark), (size / 5.0).round());
    let advance = |letter| font.h_advance(font.glyph_id(letter));
    let (width, height) = (text.chars().map(advance).sum::<f32>() + 2.0 * margin, size + margin);
    let left = mark.bounds.x1.min(image.width() as f32 - width).max(0.0).round();
    let top =
        if mark.bounds.y1 >= height { mark.bounds.y1 - height } else { mark.bounds.y1.max(0.0) }.round();
    fill(image, &BoundingBox::from_corner(left, top, width, height), colour);

    let [red, green, blue] = colour.map(f32::from);
    let ink = if 0.299 * red + 0.587 * green + 0.114 * blue > 135.0 { 0.0 } else { 255.0 };
    let mut pen = point(left + margin, (top + margin / 2.0 + font.ascent()).round());
    for letter in text.chars() {
        if let Some(glyph) = font.outline_glyph(font.glyph_id(letter).with_scale_and_position(size, pen)) {
            let corner = glyph.px_bounds().min;
            glyph.draw(|x, y, cover| {
                let (x, y) = (x.wrapping_add_signed(corner.x as i32), y.wrapping_add_signed(corner.y as i32));
                if let Some(pixel) = image.get_pixel_mut_checked(x, y) {
                    pixel.0 = pixel.0.map(|level| (f32::from(level) * (1.0 - cover) + ink * cover) as u8);
                }
            });
        }
        pen.x += advance(letter);
    }
}
