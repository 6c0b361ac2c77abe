use tempfile::TempDir;

use super::*;
use crate::boxes::BoundingBox;
use crate::dataset::Dataset;
use crate::picture::{Band, Picture};
use crate::sample::Sample;
use crate::synthetic::Shapes;
use crate::tiles::Grid;

const CANVAS: Canvas = Canvas { width: 80, height: 48, fit: Fit::Stretch };

fn shapes() -> (TempDir, Vec<Sample>) {
    let directory = TempDir::new().unwrap();
    Shapes { images: 7, size: 96, seed: 3 }.write(directory.path()).unwrap();
    let samples = Dataset::open(directory.path()).unwrap().split("train").unwrap().samples.clone();
    (directory, samples)
}

fn cache(samples: &[Sample], budget: usize) -> ImageCache {
    let settings = ImageCacheSettings { canvas: CANVAS, band: Band::FULL, tiles: None, budget };
    ImageCache::load(samples.to_vec(), settings, |error| panic!("{error}")).unwrap()
}

fn batch(cache: &ImageCache, step: u64, augment: Augment) -> Batch {
    let mut batch = Batch::default();
    batch.fill(cache, &Request { seed: 1, step, size: 5, canvas: CANVAS, augment }).unwrap();
    batch
}

#[test]
fn threads_cache_and_history_change_no_bit() {
    let (_directory, samples) = shapes();
    let (cached, uncached) = (cache(&samples, usize::MAX), cache(&samples, 40_000));
    assert!(uncached.cached_bytes() <= 40_000 && cached.cached_bytes() > 40_000);
    let augment = Augment::default().suited_to(&[], &[], Band::FULL);
    let mut reused = batch(&cached, 8, augment);
    let expected = batch(&cached, 3, augment);
    assert_ne!(reused, expected);
    reused
        .fill_in_parallel(&uncached, &Request { seed: 1, step: 3, size: 5, canvas: CANVAS, augment })
        .unwrap();
    assert_eq!(reused, expected);
}

pub(super) fn request(step: u64) -> Request {
    Request { seed: 9, step, size: 5, canvas: CANVAS, augment: Augment::NONE }
}

#[test]
fn every_image_comes_once_a_pass() {
    let order: Vec<_> =
        (0..7).flat_map(|step| Sampler::even(7).sample_batch(&request(step)).samples).collect();
    assert_ne!(order[..7], order[7..14]);
    for pass in order.chunks(7) {
        assert!((0..7).all(|sample| pass.contains(&sample)), "{pass:?}");
    }
}

#[test]
fn the_portions_of_a_batch_are_the_batch() {
    let ((_directory, samples), augment) = (shapes(), Augment::default().suited_to(&[], &[], Band::FULL));
    let portions = [0, 1, 2].map(|index| {
        let mut sampler = Sampler::even(7);
        sampler.shard = Shard { index, count: 3 };
        batch(&cache(&samples, 0).with_sampler(sampler), 4, augment)
    });
    let whole = batch(&cache(&samples, 0), 4, augment);
    assert_eq!(portions.clone().map(|own| own.labels).concat(), whole.labels);
    assert!(portions.map(|own| own.pixels).concat() == whole.pixels);
}

#[test]
fn boxes_follow_their_shapes() {
    let (_directory, samples) = shapes();
    let cache = cache(&samples, usize::MAX);
    let geometry = Augment { flip: Some(0.5), flip_vertical: 0.5, ..Augment::default() };
    let augment = Augment {
        brightness: 0.0,
        contrast: 0.0,
        saturation: 0.0,
        min_visible: 0.0,
        min_side: 0.0,
        ..geometry
    };
    let mut bright = 0;
    for step in 0..12 {
        let batch = batch(&cache, step, augment);
        for (pixels, labels) in batch.pixels.chunks(80 * 48 * 3).zip(&batch.labels) {
            // Only shapes are brighter than the canvas's grey.
            for (index, _) in
                pixels.chunks(3).enumerate().filter(|(_, pixel)| pixel.iter().all(|&level| level > 140))
            {
                let around = BoundingBox::from_corner((index % 80) as f32, (index / 80) as f32, 1.0, 1.0);
                assert!(labels.objects.iter().any(|object| object.bounds.intersection(&around) > 0.0));
                bright += 1;
            }
        }
    }
    assert!(bright > 1000);
}

#[test]
fn sampling_matches_a_naive_bilinear() {
    let (image, _) = Shapes { images: 1, size: 37, seed: 5 }.picture(0);
    let identity = ColourMatrix::draw(&mut random(Stream::Slot, 0, 0, 0), &Augment::NONE, 0.0);
    let naive = |image: &Picture, x: f32, y: f32, channel: usize| {
        let (x, y) = (x.clamp(0.0, 36.0), y.clamp(0.0, 36.0));
        let tent = |at: f32, pixel: u32| (1.0 - (at - pixel as f32).abs()).max(0.0);
        let pixels = image.as_image().enumerate_pixels();
        pixels
            .map(|(column, row, pixel)| tent(x, column) * tent(y, row) * f32::from(pixel[channel]))
            .sum::<f32>()
    };
    for (destination, mirrored) in
        [([-9.3, -4.0, 61.0, 30.2], [false; 2]), ([2.0, 1.0, 21.0, 16.0], [true; 2])]
    {
        let tile = Tile { destination: destination.into(), window: [0.0, 0.0, 24.0, 18.0].into(), mirrored };
        let mut canvas = vec![GREY; 24 * 18 * 3];
        warp::paint(&image, &tile, &identity, &mut canvas, 24);
        for (index, &level) in canvas.iter().enumerate() {
            let fraction = |axis: usize, pixel: usize| {
                let fraction =
                    (pixel as f32 + 0.5 - destination[axis]) / (destination[axis + 2] - destination[axis]);
                if mirrored[axis] { 1.0 - fraction } else { fraction }
            };
            let (x, y) = (fraction(0, index / 3 % 24), fraction(1, index / 3 / 24));
            let is_covered = (0.0..1.0).contains(&x) && (0.0..1.0).contains(&y);
            let expected = if is_covered {
                naive(&image, x * 37.0 - 0.5, y * 37.0 - 0.5, index % 3)
            } else {
                GREY.into()
            };
            assert!((f32::from(level) - expected).abs() < 1.6, "byte {index}: {level} for {expected}");
        }
    }
}

#[test]
fn hue_and_saturation_leave_grey_alone() {
    let augment = Augment { hue: Some(180.0), saturation: 1.0, ..Augment::NONE };
    for seed in 0..50 {
        let matrix = ColourMatrix::draw(&mut random(Stream::Slot, seed, 0, 0), &augment, 100.0);
        assert_eq!(matrix.apply([200 << 8; 3]), [200; 3]);
    }
}

#[test]
fn sided_and_coloured_classes_are_respected() {
    let suited = |names: &str| {
        let Augment { flip, hue, .. } = Augment::default().suited_to(
            &names.split(',').map(String::from).collect::<Vec<_>>(),
            &[],
            Band::FULL,
        );
        (flip > Some(0.0), hue > Some(0.0))
    };
    assert_eq!(suited("cat,orange,bright,shredder"), (true, true));
    assert_eq!(suited("turnLeft,stop"), (false, true));
    assert_eq!(suited("0,1,2,3,4,5,6,7,8,9"), (false, true));
    assert_eq!(suited("red_light,Green light"), (true, false));
}

#[test]
fn a_damaged_image_is_named_and_left_out() {
    let (_directory, samples) = shapes();
    std::fs::write(samples[2].picture.path(), b"not an image").unwrap();
    let mut failures = Vec::new();
    let settings = ImageCacheSettings { canvas: CANVAS, band: Band::FULL, tiles: None, budget: 0 };
    let cache = ImageCache::load(samples, settings, |error| failures.push(error.to_string())).unwrap();
    assert_eq!((cache.len(), failures.len()), (6, 1));
    assert!(failures[0].contains("00002.jpg"), "{failures:?}");
}

#[test]
fn an_image_that_fits_by_area_has_the_scale_of_detection() {
    let canvas = Canvas { width: 480, height: 480, fit: Fit::Area };
    assert_eq!([(500, 375), (750, 1000)].map(|size| canvas.fit(size)), [(544.0, 416.0), (416.0, 544.0)]);
}

#[test]
fn tiles_show_an_images_own_pixels_under_its_boxes() {
    let (_directory, samples) = shapes();
    let (canvas, grid) = (Canvas { width: 32, height: 32, ..CANVAS }, Grid { tile: [32, 32], overlap: 0.4 });
    let settings = ImageCacheSettings { canvas, band: Band::FULL, tiles: Some(grid), budget: 0 };
    let cache = ImageCache::load(samples[..1].to_vec(), settings, drop).unwrap();
    let (image, objects) = (samples[0].load_image().unwrap(), samples[0].training_labels().objects);
    let windows = grid.windows([96, 96]);
    for flip in [0.0, 1.0] {
        let (mut batch, augment) = (Batch::default(), Augment { flip: Some(flip), ..Augment::NONE });
        batch.fill(&cache, &Request { seed: 1, step: 0, size: 60, canvas, augment }).unwrap();
        let mut exact = 0;
        for (pixels, labels) in batch.pixels.chunks_mut(32 * 32 * 3).zip(&batch.labels) {
            if flip > 0.0 {
                pixels.as_chunks_mut::<3>().0.chunks_mut(32).for_each(<[_]>::reverse);
            }
            let is_shown = |window: &&crate::tiles::Window| window.crop(&image).unwrap().pixels() == pixels;
            let Some(area) = windows.iter().find(is_shown).map(|window| window.bounds()) else { continue };
            for own in &labels.objects {
                let bounds = if flip > 0.0 { own.bounds.mirror(32.0) } else { own.bounds };
                let cut = |whole: BoundingBox| whole.translate(-area.x1, -area.y1).clip(32.0, 32.0);
                let is_same = |whole: BoundingBox| (cut(whole).area() - bounds.area()).abs() < 0.01;
                assert!(objects.iter().any(|object| is_same(object.bounds) && object.class == own.class));
            }
            exact += 1;
        }
        assert!((10..60).contains(&exact), "{exact} of the smallest tiles, beside larger ones");
    }
}
