//! Bilinear sampling in fixed point: two rows are blended into one, and then two columns.

use std::ops::Range;

use super::colour::{ColourMatrix, LEVEL_BITS};
use super::layout::Tile;
use crate::picture::Picture;

const ONE: u16 = 1 << LEVEL_BITS;

/// The two source pixels behind one canvas pixel, along one axis.
#[derive(Clone, Copy)]
struct Tap {
    first: usize,
    /// The weight of the pixel after `first`, out of [`ONE`].
    weight: u16,
}

/// The taps of the canvas pixels in `span`, for an image of `length` pixels laid over `destination`.
fn taps(span: Range<usize>, destination: Range<f32>, length: usize, mirrored: bool) -> Vec<Tap> {
    let tap = |pixel: usize| {
        let fraction = (pixel as f32 + 0.5 - destination.start) / (destination.end - destination.start);
        let fraction = if mirrored { 1.0 - fraction } else { fraction };
        let at = (fraction * length as f32 - 0.5).clamp(0.0, (length - 1) as f32);
        Tap { first: at as usize, weight: (at.fract() * f32::from(ONE) + 0.5) as u16 }
    };
    span.map(tap).collect()
}

/// Draws what shows of `image` on a canvas whose rows have `canvas_width` pixels.
pub(super) fn paint(
    image: &Picture,
    tile: &Tile,
    colour: &ColourMatrix,
    canvas: &mut [u8],
    canvas_width: usize,
) {
    let (width, height) = (image.width() as usize, image.height() as usize);
    let [x1, y1, x2, y2] = tile.crop(&tile.destination).to_array().map(|edge| edge.round() as usize);
    let columns = taps(x1..x2, tile.destination.x1..tile.destination.x2, width, tile.mirrored[0]);
    let rows = taps(y1..y2, tile.destination.y1..tile.destination.y2, height, tile.mirrored[1]);
    let (Some(left), Some(right)) = (columns.first(), columns.last()) else { return };
    let used = left.first.min(right.first) * 3..(left.first.max(right.first) + 2).min(width) * 3;

    // The last column's neighbour has no weight, but is read.
    let mut blended = vec![0; (width + 1) * 3];
    let source_row = |row: usize| &image.pixels()[row.min(height - 1) * width * 3..][used.clone()];
    for (tap, row) in rows.iter().zip(canvas.chunks_exact_mut(canvas_width * 3).skip(y1)) {
        blend_rows(source_row(tap.first), source_row(tap.first + 1), tap.weight, &mut blended[used.clone()]);
        sample_row(&blended, &columns, colour, &mut row[x1 * 3..x2 * 3]);
    }
}

fn blend_rows(upper: &[u8], lower: &[u8], weight: u16, blended: &mut [u8]) {
    for ((level, &upper), &lower) in blended.iter_mut().zip(upper).zip(lower) {
        *level =
            ((u16::from(upper) * (ONE - weight) + u16::from(lower) * weight + ONE / 2) >> LEVEL_BITS) as u8;
    }
}

fn sample_row(source: &[u8], columns: &[Tap], colour: &ColourMatrix, row: &mut [u8]) {
    for (pixel, tap) in row.as_chunks_mut().0.iter_mut().zip(columns) {
        let pair = &source[tap.first * 3..][..6];
        let (near, far) = (i32::from(ONE - tap.weight), i32::from(tap.weight));
        let level = |channel: usize| i32::from(pair[channel]) * near + i32::from(pair[channel + 3]) * far;
        *pixel = colour.apply([level(0), level(1), level(2)]);
    }
}
