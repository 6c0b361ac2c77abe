//! Brightness, contrast, saturation and hue, as one affine map of a pixel.

use rand::RngExt;

use super::hue::hue_rotation;
use super::random::uniform;
use super::settings::Augment;

/// The fractions of red, green and blue in a pixel's brightness (ITU-R BT.601).
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

/// Fractional bits of the matrix.
const MATRIX_BITS: u32 = 10;

/// Fractional bits of the levels that [`ColourMatrix::apply`] takes.
pub(super) const LEVEL_BITS: u32 = 8;

/// A row for each output channel: three factors and an offset, in fixed point.
#[derive(Clone, Copy, Debug)]
pub(super) struct ColourMatrix([[i32; 4]; 3]);

impl ColourMatrix {
    /// A random change, in which contrast pivots on the image's `mean_level`.
    pub fn draw(rng: &mut impl RngExt, augment: &Augment, mean_level: f32) -> Self {
        let [brightness, contrast, saturation] = [augment.brightness, augment.contrast, augment.saturation]
            .map(|jitter| uniform(rng, 1.0 - jitter, 1.0 + jitter));
        let turn = hue_rotation(uniform(rng, -1.0, 1.0) * augment.hue.unwrap_or(0.0));
        let one = (1 << MATRIX_BITS) as f32;
        let offset = (brightness * (1.0 - contrast) * mean_level + 0.5) * one * (1 << LEVEL_BITS) as f32;
        Self(std::array::from_fn(|row| {
            let [red, green, blue] = std::array::from_fn(|column| {
                let mixed = saturation * turn[(column + 3 - row) % 3] + (1.0 - saturation) * LUMA[column];
                (brightness * contrast * mixed * one).round() as i32
            });
            [red, green, blue, offset as i32]
        }))
    }

    /// The new pixel. A row's factors sum to under 20 in magnitude, so 31 bits hold its sum.
    #[inline(always)]
    pub fn apply(&self, [red, green, blue]: [i32; 3]) -> [u8; 3] {
        let channel = |row: &[i32; 4]| {
            let sum = row[0] * red + row[1] * green + row[2] * blue + row[3];
            (sum >> (MATRIX_BITS + LEVEL_BITS)).clamp(0, 255) as u8
        };
        [channel(&self.0[0]), channel(&self.0[1]), channel(&self.0[2])]
    }
}
