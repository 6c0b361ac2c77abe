//! Large JPEGs have paths of their own, which must give what the plain ones do.

use foveate_data::resize::{Filter, resize};
use foveate_data::{Band, Picture, Shrink};
use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};

use crate::support::*;

/// Just over the size from which an image is decoded in stripes, with detail at every scale.
fn large() -> RgbImage {
    RgbImage::from_fn(1733, 1157, |x, y| [(x * y / 97) as u8, (x / 3 + y) as u8, ((x ^ y) / 5) as u8].into())
}

fn plainly(bytes: &[u8]) -> DynamicImage {
    image::load_from_memory(bytes).unwrap()
}

fn differences<'a>(a: &'a [u8], b: &'a [u8]) -> impl Iterator<Item = u8> + 'a {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a.abs_diff(*b)).filter(|&difference| difference > 0)
}

#[track_caller]
fn check_shrinking(bytes: &[u8], whole: &Picture, [width, height]: [u32; 2], filter: Filter) {
    let shrunk =
        Shrink { band: Band::FULL, filter, keep_whole: true }.decode(bytes, |_| [width, height]).unwrap();
    assert!(shrunk.whole.as_ref() == Some(whole) && shrunk.size == [whole.width(), whole.height()]);
    assert_eq!(shrunk.picture.width(), width);
    let expected = resize(whole, width, height, filter).unwrap();
    let wrong: Vec<_> = differences(shrunk.picture.pixels(), expected.pixels()).collect();
    assert!(
        wrong.iter().all(|&by| by == 1) && wrong.len() <= expected.pixels().len() / 100 + 1,
        "{width}x{height} {filter:?}: {} levels differ, by up to {:?}",
        wrong.len(),
        wrong.iter().max()
    );
}

#[test]
fn every_orientation_is_turned_and_shrunk_as_it_is_decoded() {
    let image = large();
    for code in 1..=8 {
        let bytes = oriented_jpeg(&image, code);
        let mut expected = plainly(&bytes);
        expected.apply_orientation(Orientation::from_exif(code).unwrap());
        let expected = Picture::from(expected.into_rgb8());
        assert!(Picture::decode(&bytes).unwrap() == expected, "orientation {code}");
        check_shrinking(&bytes, &expected, [416, 300], Filter::Smooth);
    }
}

#[test]
fn any_size_filter_and_kind_of_jpeg_is_shrunk_alike() {
    for progressive in [false, true] {
        let bytes = jpeg(&large(), |encoder| {
            encoder.set_sampling_factor(jpeg_encoder::SamplingFactor::F_2_2);
            encoder.set_progressive(progressive);
        });
        let whole = Picture::from(plainly(&bytes).into_rgb8());
        let sizes: &[_] =
            if progressive { &[[64, 64]] } else { &[[3, 1], [200, 140], [1700, 1156], [64, 1200]] };
        for &size in sizes {
            check_shrinking(&bytes, &whole, size, Filter::Smooth);
        }
        check_shrinking(&bytes, &whole, [416, 416], Filter::Bilinear);
    }
}

#[test]
fn a_large_jpeg_that_is_cut_short_is_refused() {
    let (bytes, shrink) =
        (oriented_jpeg(&large(), 6), Shrink { band: Band::FULL, filter: Filter::Smooth, keep_whole: false });
    for end in [&[][..], &[0xff, 0xd9]] {
        let cut = [&bytes[..bytes.len() * 2 / 3], end].concat();
        for error in [shrink.decode(&cut, |_| [64, 64]).err(), Picture::decode(&cut).err()] {
            assert!(error.is_some_and(|error| error.to_string().contains("cut short")), "{end:?}");
        }
    }
}

#[test]
fn a_jpeg_written_in_strips_is_the_one_written_whole() {
    let image = large();
    let whole = jpeg(&image, |encoder| encoder.set_sampling_factor(jpeg_encoder::SamplingFactor::F_2_2));
    assert!(plainly(&Picture::from(image).to_jpeg(100).unwrap()) == plainly(&whole));
}
