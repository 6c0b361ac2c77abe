//! Small sets on disk, and short ways to look at them.

use std::path::{Path, PathBuf};

use foveate_data::{Dataset, Picture};
use image::RgbImage;
use image::imageops::{FilterType, resize};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The size of the images that [`TestDirectory::picture`] writes.
pub const SIZE: (u32, u32) = (100, 50);
/// The box that most fixtures describe, each in its own format.
pub const CAT: &str = "cat 10 5 30 25";

pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
        self
    }

    /// Writes a PNG, whatever the extension, that differs with its name.
    pub fn picture(&self, name: &str) -> &Self {
        let seed = name.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        self.file(name, png(scene(seed, SIZE.0, SIZE.1)))
    }

    pub fn open(&self) -> Dataset {
        Dataset::open(self.root()).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Asserts that opening fails with a message that has each of `parts`.
    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        let message = Dataset::open(self.root()).map(|data| boxes(&data)).unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
    }
}

/// Smooth random blobs, with about a photograph's detail.
pub fn scene(seed: u64, width: u32, height: u32) -> RgbImage {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    resize(
        &RgbImage::from_fn(12, 12, |_, _| random.random::<[u8; 3]>().into()),
        width,
        height,
        FilterType::Triangle,
    )
}

pub fn png(image: RgbImage) -> Vec<u8> {
    Picture::from(image).to_png().unwrap()
}

/// A JPEG whose EXIF data has this orientation.
pub fn oriented_jpeg(image: &RgbImage, orientation: u8) -> Vec<u8> {
    let exif =
        [&b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat();
    jpeg(image, |encoder| encoder.add_app_segment(1, exif.clone()).unwrap())
}

pub fn jpeg(image: &RgbImage, set_up: impl Fn(&mut jpeg_encoder::Encoder<&mut Vec<u8>>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = jpeg_encoder::Encoder::new(&mut bytes, 100);
    set_up(&mut encoder);
    encoder.encode(image, image.width() as u16, image.height() as u16, jpeg_encoder::ColorType::Rgb).unwrap();
    bytes
}

/// Every box of the set as `class x1 y1 x2 y2`, to a thousandth of a pixel.
pub fn boxes(data: &Dataset) -> Vec<String> {
    let objects = data.splits.iter().flat_map(|split| &split.samples).flat_map(|sample| &sample.objects);
    let describe = |object: &foveate_data::Object| {
        let edges = object.bounds.to_array().map(|edge| ((edge * 1000.0).round() / 1000.0 + 0.0).to_string());
        format!("{} {}", data.classes[object.class], edges.join(" "))
    };
    objects.map(describe).collect()
}

/// Each split as `name: id id`.
pub fn splits(data: &Dataset) -> Vec<String> {
    let ids = |split: &foveate_data::Split| {
        split.samples.iter().map(|sample| &*sample.id).collect::<Vec<_>>().join(" ")
    };
    data.splits.iter().map(|split| format!("{}: {}", split.name, ids(split))).collect()
}

/// The kinds of the set's problems, sorted.
pub fn kinds(data: &Dataset) -> Vec<&'static str> {
    let mut kinds: Vec<_> = data.problems.iter().map(|problem| problem.kind.name()).collect();
    kinds.sort_unstable();
    kinds
}

/// A VOC object with these 1-based corners.
pub fn voc_object(name: &str, [xmin, ymin, xmax, ymax]: [i32; 4]) -> String {
    format!(
        "<object><name>{name}</name><bndbox><xmin>{xmin}</xmin><ymin>{ymin}</ymin>\
         <xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox></object>\n"
    )
}

pub fn voc_cat() -> String {
    voc_object("cat", [11, 6, 30, 25])
}

pub fn voc_file(inside: &str) -> String {
    format!("<annotation>\n{inside}</annotation>\n")
}

/// A VOC set of one image, whose XML file holds `inside`.
pub fn voc_set(inside: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.picture("JPEGImages/a.jpg").file("Annotations/a.xml", voc_file(inside));
    directory
}
