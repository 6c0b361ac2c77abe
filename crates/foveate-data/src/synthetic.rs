//! A generated dataset of coloured shapes, for tests and for a first training.

use std::fmt::Write;
use std::path::Path;

use image::RgbImage;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::files::write_atomic;
use crate::picture::Picture;
use crate::sample::Object;

/// The classes of the set. Colour says nothing of a shape's class.
pub const CLASSES: [&str; 3] = ["circle", "square", "triangle"];

/// The settings of a generated set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shapes {
    /// Training images. `val` and `test` each get a quarter as many more.
    pub images: usize,
    /// The side of each image, from 32 to 4,096 pixels.
    pub size: u32,
    /// The same seed gives the same files.
    pub seed: u64,
}

impl Default for Shapes {
    fn default() -> Self {
        Self { images: 160, size: 160, seed: 0 }
    }
}

impl Shapes {
    /// The image with this number, and its one to four shapes, which never overlap.
    pub fn picture(&self, number: usize) -> (Picture, Vec<Object>) {
        let rng = &mut ChaCha8Rng::seed_from_u64(self.seed);
        rng.set_stream(number as u64);
        let ground: [u8; 3] = std::array::from_fn(|_| rng.random_range(10..70));
        let mut image = RgbImage::from_fn(self.size, self.size, |_, _| {
            ground.map(|level| level + rng.random_range(0..16)).into()
        });
        let mut objects: Vec<Object> = Vec::new();
        for _ in 0..4 {
            let side = rng.random_range(self.size / 5..=self.size * 2 / 5);
            let [x, y] = [(); 2].map(|()| rng.random_range(0..=self.size - side));
            let bounds = BoundingBox::from_corner(x.into(), y.into(), side.into(), side.into());
            if objects.iter().all(|other| other.bounds.intersection(&bounds) == 0.0) {
                let class = rng.random_range(0..CLASSES.len() as u32) as usize;
                paint(&mut image, class, (x, y), side, std::array::from_fn(|_| rng.random_range(110..=255)));
                objects.push(Object::new(class, bounds));
            }
        }
        (image.into(), objects)
    }

    /// Writes the set in PASCAL VOC's layout, into a directory that is new or empty.
    pub fn write(&self, directory: impl AsRef<Path>) -> Result<()> {
        let directory = directory.as_ref();
        if self.images == 0 || !(32..=4096).contains(&self.size) {
            return Err(Error::Invalid("shapes need at least one image, of 32 to 4096 pixels".into()));
        }
        if directory.read_dir().is_ok_and(|mut files| files.next().is_some()) {
            return Err(Error::file(directory, "the directory is not empty"));
        }
        let held_out = self.images.div_ceil(4);
        let mut first = 0;
        for (split, count) in [("train", self.images), ("val", held_out), ("test", held_out)] {
            let numbers = (first..first + count).into_par_iter();
            let list: String =
                numbers.map(|number| self.write_one(directory, number)).collect::<Result<_>>()?;
            write_atomic(directory.join(format!("ImageSets/Main/{split}.txt")), list)?;
            first += count;
        }
        Ok(())
    }

    /// Writes an image and its labels, and gives its line of the split's list.
    fn write_one(&self, directory: &Path, number: usize) -> Result<String> {
        let ((image, objects), stem, size) = (self.picture(number), format!("{number:05}"), self.size);
        let mut xml = format!("<annotation>\n<filename>{stem}.jpg</filename>\n");
        let _ = writeln!(xml, "<size><width>{size}</width><height>{size}</height><depth>3</depth></size>");
        for Object { class, bounds, .. } in objects {
            // VOC counts pixels from 1, and includes the last.
            let (x1, y1, x2, y2) = (bounds.x1 + 1.0, bounds.y1 + 1.0, bounds.x2, bounds.y2);
            let corners = format!("<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>");
            let _ =
                writeln!(xml, "<object><name>{}</name><bndbox>{corners}</bndbox></object>", CLASSES[class]);
        }
        write_atomic(directory.join(format!("JPEGImages/{stem}.jpg")), image.to_jpeg(92)?)?;
        write_atomic(directory.join(format!("Annotations/{stem}.xml")), xml + "</annotation>\n")?;
        Ok(stem + "\n")
    }
}

fn paint(image: &mut RgbImage, class: usize, (left, top): (u32, u32), side: u32, colour: [u8; 3]) {
    // From -1 to 1 across the shape's box.
    let centred = |pixel: u32| (2 * pixel + 1) as f32 / side as f32 - 1.0;
    for (column, row) in (0..side).flat_map(|row| (0..side).map(move |column| (column, row))) {
        let (x, y) = (centred(column), centred(row));
        let is_inside = match CLASSES[class] {
            "circle" => x * x + y * y <= 1.0,
            "triangle" => 2.0 * x.abs() <= y + 1.0,
            _ => true,
        };
        if is_inside {
            image.put_pixel(left + column, top + row, colour.into());
        }
    }
}
