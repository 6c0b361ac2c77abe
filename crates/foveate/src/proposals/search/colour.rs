//! An image in the colour spaces that selective search looks at.

use std::sync::LazyLock;

use foveate_data::Picture;

/// A way to describe a pixel. Every channel runs from 0 to 255.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Space {
    Hsv,
    Lab,
    /// The fractions of red and green, and the intensity.
    Rgi,
    Hue,
    Intensity,
}

/// An image as one array per channel.
pub(super) struct Planes {
    pub width: usize,
    pub height: usize,
    pub channels: Vec<Vec<f32>>,
}

impl Planes {
    pub fn new(image: &Picture, space: Space) -> Self {
        let pixels = image.pixels().as_chunks::<3>().0;
        let channels = match space {
            Space::Hsv => split(pixels, hsv),
            Space::Lab => {
                let tables = &*LAB;
                split(pixels, |pixel| tables.convert(pixel))
            }
            Space::Rgi => split(pixels, rgi),
            Space::Hue => split(pixels, |pixel| [hsv(pixel)[0]]),
            Space::Intensity => split(pixels, |pixel| [rgi(pixel)[2]]),
        };
        Self { width: image.width() as usize, height: image.height() as usize, channels }
    }

    /// Blurred by a Gaussian with a deviation of 0.8 pixels.
    pub fn smoothed(&self) -> Self {
        let smooth = |plane: &Vec<f32>| {
            let row = |y: usize| &plane[y.clamp(2, self.height + 1) * self.width - 2 * self.width..];
            let (mut result, mut line) = (vec![0.0; plane.len()], vec![0.0; self.width + 4]);
            for (y, target) in result.chunks_exact_mut(self.width).enumerate() {
                blend(&mut line[2..self.width + 2], std::array::from_fn(|tap| row(y + tap)));
                let (first, last) = (line[2], line[self.width + 1]);
                line[..2].fill(first);
                line[self.width + 2..].fill(last);
                blend(target, std::array::from_fn(|tap| &line[tap..]));
            }
            result
        };
        Self { channels: self.channels.iter().map(smooth).collect(), ..*self }
    }
}

fn blend(target: &mut [f32], taps: [&[f32]; 5]) {
    let [a, b, c, d, e] = taps.map(|tap| &tap[..target.len()]);
    for (i, value) in target.iter_mut().enumerate() {
        *value = 0.4991 * c[i] + 0.2285 * (b[i] + d[i]) + 0.021_95 * (a[i] + e[i]);
    }
}

fn split<const N: usize>(pixels: &[[u8; 3]], convert: impl Fn([u8; 3]) -> [f32; N]) -> Vec<Vec<f32>> {
    let mut planes: [_; N] = std::array::from_fn(|_| vec![0.0; pixels.len()]);
    let mut slices = planes.each_mut().map(|plane| &mut plane[..pixels.len()]);
    for (index, &pixel) in pixels.iter().enumerate() {
        slices.iter_mut().zip(convert(pixel)).for_each(|(plane, value)| plane[index] = value);
    }
    planes.into()
}

#[inline(always)]
fn hsv(pixel: [u8; 3]) -> [f32; 3] {
    let [r, g, b] = pixel.map(i32::from);
    let max = r.max(g).max(b);
    let range = max - r.min(g).min(b);
    let from_red = g - b + if g < b { 6 * range } else { 0 };
    let from_other = if g == max { b - r + 2 * range } else { r - g + 4 * range };
    let sixths = if r == max { from_red } else { from_other };
    [42.5 * sixths as f32 / range.max(1) as f32, 255.0 * range as f32 / max.max(1) as f32, max as f32]
}

#[inline(always)]
fn rgi(pixel: [u8; 3]) -> [f32; 3] {
    let [r, g, b] = pixel.map(f32::from);
    let fraction = 255.0 / (r + g + b).max(1.0);
    [r * fraction, g * fraction, 0.299 * r + 0.587 * g + 0.114 * b]
}

const ROOT_STEPS: usize = 8192;

/// The curves of CIE Lab under daylight.
struct Lab {
    linear: [f32; 256],
    root: Box<[f32; ROOT_STEPS]>,
}

static LAB: LazyLock<Lab> = LazyLock::new(|| {
    let linear = |level: usize| match level as f64 / 255.0 {
        dark @ ..0.04045 => dark / 12.92,
        level => ((level + 0.055) / 1.055).powf(2.4),
    };
    let root = |step: usize| match step as f64 / (ROOT_STEPS - 1) as f64 {
        dark @ ..0.008_856 => 7.787 * dark + 16.0 / 116.0,
        light => light.cbrt(),
    };
    Lab {
        linear: std::array::from_fn(|level| (linear(level) * (ROOT_STEPS - 1) as f64) as f32),
        root: Box::new(std::array::from_fn(|step| root(step) as f32)),
    }
});

impl Lab {
    #[inline(always)]
    fn convert(&self, pixel: [u8; 3]) -> [f32; 3] {
        const XYZ: [[f32; 3]; 3] =
            [[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]];
        let [r, g, b] = pixel.map(|level| self.linear[usize::from(level)]);
        let root =
            |row: [f32; 3]| self.root[(row[0] * r + row[1] * g + row[2] * b + 0.5) as usize % ROOT_STEPS];
        let [x, y, z] = [root(XYZ[0]), root(XYZ[1]), root(XYZ[2])];
        [2.55 * (116.0 * y - 16.0), 128.0 + 500.0 * (x - y), 128.0 + 200.0 * (y - z)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_match_opencv() {
        let near = |found: [f32; 3], requested: [f32; 3]| {
            found.iter().zip(requested).all(|(a, b)| (a - b).abs() < 1.0)
        };
        assert!(near(LAB.convert([255, 0, 0]), [136.0, 208.0, 195.0]));
        assert!(near(LAB.convert([255; 3]), [255.0, 128.0, 128.0]));
        assert!(near(hsv([0, 0, 200]), [170.0, 255.0, 200.0]));
    }
}
