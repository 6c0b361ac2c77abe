//! Covering a large image with overlapping windows of several sizes.

use crate::boxes::BoundingBox;
use crate::error::Result;
use crate::picture::Picture;
use crate::sample::Sample;

/// Tiles of a size are used only if the image has over this many times the pixels of one. Otherwise the whole
/// image shows nearly as much.
const MIN_GAIN: f64 = 1.5;
/// An image is trained on with one empty window for this many that show an object.
const FULL_PER_EMPTY: usize = 3;

/// A part of an image, in whole pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Its left and top.
    pub corner: [u32; 2],
    /// Its width and height.
    pub size: [u32; 2],
}

impl Window {
    /// The same as a box.
    pub fn bounds(&self) -> BoundingBox {
        let [[x, y], [width, height]] = [self.corner, self.size].map(|pair| pair.map(|value| value as f32));
        BoundingBox::from_corner(x, y, width, height)
    }

    /// A copy of this part of `image`. It is an error if the window reaches outside.
    pub fn crop(&self, image: &Picture) -> Result<Picture> {
        let [[left, top], [width, height]] = [self.corner, self.size].map(|pair| pair.map(|at| at as usize));
        let mut pixels = Vec::with_capacity(width * height * 3);
        for row in image.pixels().chunks(image.width() as usize * 3).skip(top).take(height) {
            pixels.extend_from_slice(row.get(left * 3..(left + width) * 3).unwrap_or_default());
        }
        Picture::from_rgb(self.size[0], self.size[1], pixels)
    }
}

/// How images are cut up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    /// The width and height of the smallest tiles.
    pub tile: [u32; 2],
    /// The minimum fraction of a tile's side that its neighbour also shows, from 0 to below 1.
    pub overlap: f64,
}

impl Grid {
    /// The whole image, and then its tiles from the largest to the smallest. Each size is twice the next, so an
    /// object that is too large for one size's overlap lies whole in a larger tile, where it is still not small.
    pub fn windows(&self, image: [u32; 2]) -> Vec<Window> {
        let area = |size: [u32; 2]| f64::from(size[0]) * f64::from(size[1]);
        let doubled = |tile: &[u32; 2]| Some(tile.map(|side| side.saturating_mul(2)));
        let sizes: Vec<_> = std::iter::successors(Some(self.tile), doubled)
            .map(|tile| [0, 1].map(|axis| tile[axis].max(1).min(image[axis])))
            .take(u32::BITS as usize)
            .take_while(|&size| MIN_GAIN * area(size) < area(image))
            .collect();
        let mut windows = vec![Window { corner: [0; 2], size: image }];
        for size in sizes.into_iter().rev() {
            let [lefts, tops] = [0, 1].map(|axis| self.starts(image[axis], size[axis]));
            for top in tops {
                windows.extend(lefts.iter().map(|&left| Window { corner: [left, top], size }));
            }
        }
        windows
    }

    /// Where the fewest tiles of `side` start that cover `length`, evenly spread.
    fn starts(&self, length: u32, side: u32) -> Vec<u32> {
        let stride = ((f64::from(side) * (1.0 - self.overlap)).round() as u64).max(1);
        let slack = u64::from(length - side);
        let steps = slack.div_ceil(stride);
        (0..=steps).map(|step| (step * slack / steps.max(1)) as u32).collect()
    }

    /// What an epoch shows of an image: one window, drawn at random, from each list.
    ///
    /// The whole image and each tile with an object have a list of their own. The empty tiles share a few, since
    /// in a sparse image they would take nearly all of the time.
    pub fn list_training_windows(&self, sample: &Sample) -> Vec<Vec<Window>> {
        let objects = sample.training_labels().objects;
        let is_full = |window: &Window| {
            window.size == [sample.width, sample.height]
                || objects.iter().any(|object| object.bounds.fraction_inside(&window.bounds()) > 0.5)
        };
        let (full, empty): (Vec<_>, Vec<_>) =
            self.windows([sample.width, sample.height]).into_iter().partition(is_full);
        let shared = empty.chunks(empty.len().div_ceil(full.len().div_ceil(FULL_PER_EMPTY)).max(1));
        full.chunks(1).chain(shared).map(<[_]>::to_vec).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::sample::Object;

    const GRID: Grid = Grid { tile: [100, 100], overlap: 0.4 };

    #[test]
    fn every_object_lies_whole_in_a_window_of_about_its_own_size() {
        let rng = &mut ChaCha8Rng::seed_from_u64(0);
        for _ in 0..300 {
            let image = [(); 2].map(|()| rng.random_range(1..2000));
            let (windows, side) = (GRID.windows(image), rng.random_range(1..=image[0].min(image[1])));
            let corner = image.map(|length| rng.random_range(0..=length - side));
            let object = Window { corner, size: [side; 2] }.bounds();
            assert!(
                windows.iter().all(|window| window.bounds().fraction_inside(&windows[0].bounds()) == 1.0)
            );
            let closest =
                windows.iter().rfind(|window| object.fraction_inside(&window.bounds()) == 1.0).unwrap();
            assert!(
                closest.bounds().area() <= 1.5 * (5 * side).max(100).pow(2) as f32,
                "{image:?} {object:?}"
            );
        }
        assert_eq!([[120, 120], [160, 100], [1, 1]].map(|size| GRID.windows(size).len()), [1, 3, 1]);
    }

    #[test]
    fn a_sparse_image_teaches_its_objects_and_a_little_of_its_ground() {
        let objects = vec![Object::new(0, BoundingBox::new(5.0, 5.0, 15.0, 15.0))];
        let window_groups =
            GRID.list_training_windows(&Sample { width: 1000, height: 1000, objects, ..Sample::default() });
        // The whole image and the corner tile of each of four sizes, and two draws from all the others.
        assert_eq!(window_groups.len(), 5 + 2);
        assert_eq!(window_groups.concat().len(), GRID.windows([1000, 1000]).len());
    }
}
