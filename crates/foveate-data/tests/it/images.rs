use std::io::Cursor;

use foveate_data::{Band, Picture, SplitSettings};
use image::{DynamicImage, ImageBuffer, ImageFormat, Luma, RgbImage, RgbaImage};

use crate::support::*;

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn pixels(bytes: &[u8]) -> Vec<u8> {
    Picture::decode(bytes).unwrap().pixels().to_vec()
}

/// Where a white block at (8, 0, 16, 8) of a stored 32x16 image is, upright, for orientations 1 to 8.
const BLOCK: [[u32; 4]; 8] = [
    [8, 0, 16, 8],
    [16, 0, 24, 8],
    [16, 8, 24, 16],
    [8, 8, 16, 16],
    [0, 8, 8, 16],
    [8, 8, 16, 16],
    [8, 16, 16, 24],
    [0, 16, 8, 24],
];

fn block_image(orientation: u8) -> Vec<u8> {
    let image =
        RgbImage::from_fn(32, 16, |x, y| [if (8..16).contains(&x) && y < 8 { 255 } else { 0 }; 3].into());
    oriented_jpeg(&image, orientation)
}

#[test]
fn every_exif_orientation_is_turned_upright() {
    for (orientation, [x1, y1, x2, y2]) in (1..).zip(BLOCK) {
        let directory = TestDirectory::new();
        let path = directory.file("a.jpg", block_image(orientation)).path("a.jpg");
        let image = Picture::open(&path).unwrap();
        let size = if orientation < 5 { (32, 16) } else { (16, 32) };
        assert_eq!([Picture::size_of(&path).unwrap(), image.as_image().dimensions()], [size; 2]);
        for (x, y, pixel) in image.as_image().enumerate_pixels() {
            assert_eq!(
                pixel[0] > 128,
                (x1..x2).contains(&x) && (y1..y2).contains(&y),
                "{orientation} at {x}, {y}"
            );
        }
    }
}

#[test]
fn labels_turn_only_if_they_state_the_stored_size_and_fit_it() {
    let read = |orientation: u8, (width, height): (u32, u32), corners| {
        let size = format!("<size><width>{width}</width><height>{height}</height></size>");
        let directory = voc_set(&(size + &voc_object("cat", corners)));
        boxes(&directory.file("JPEGImages/a.jpg", block_image(orientation)).open())
    };
    for (orientation, [x1, y1, x2, y2]) in (1..).zip(BLOCK).skip(4) {
        assert_eq!(read(orientation, (32, 16), [9, 1, 16, 8]), [format!("cat {x1} {y1} {x2} {y2}")]);
    }
    assert_eq!(read(6, (16, 32), [9, 1, 16, 8]), ["cat 8 0 16 8"]);
    assert_eq!(read(6, (32, 16), [1, 21, 8, 30]), ["cat 0 20 8 30"]);
    assert_eq!(read(3, (32, 16), [9, 1, 16, 8]), ["cat 8 0 16 8"]);
}

#[test]
fn grey_palette_and_cmyk_become_rgb() {
    assert_eq!(pixels(&encode(ImageBuffer::from_pixel(1, 1, Luma([77_u8])), ImageFormat::Png)), [77; 3]);

    let mut palette = Vec::new();
    let mut encoder = png::Encoder::new(&mut palette, 2, 1);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(&[9, 8, 7, 1, 2, 3][..]);
    encoder.set_trns(&[255, 0][..]);
    encoder.write_header().unwrap().write_image_data(&[0, 1]).unwrap();
    assert_eq!(pixels(&palette), [9, 8, 7, 255, 255, 255]);

    for kind in [jpeg_encoder::ColorType::Cmyk, jpeg_encoder::ColorType::CmykAsYcck] {
        let mut cyan = Vec::new();
        jpeg_encoder::Encoder::new(&mut cyan, 100).encode(&[255, 0, 0, 0].repeat(256), 16, 16, kind).unwrap();
        let found = pixels(&cyan);
        assert!(
            found[..3].iter().zip([0, 255, 255]).all(|(a, b)| a.abs_diff(b) < 4),
            "{kind:?}: {:?}",
            &found[..3]
        );
    }
}

#[test]
fn tiff_may_have_a_palette_or_be_grey_with_alpha() {
    // Both files were written by Pillow.
    let colours = [[9, 8, 7], [1, 2, 3], [250, 128, 0]];
    assert_eq!(
        pixels(include_bytes!("palette.tif")),
        [0, 1, 2, 2, 1, 0].map(|index| colours[index]).concat()
    );
    assert_eq!(pixels(include_bytes!("grey-alpha.tif")), [77, 77, 77, 255, 255, 255, 153, 153, 153]);
}

#[test]
fn transparency_goes_over_white() {
    let image = RgbaImage::from_raw(3, 1, vec![10, 20, 30, 255, 10, 20, 30, 0, 0, 0, 0, 102]).unwrap();
    assert_eq!(pixels(&encode(image, ImageFormat::Png)), [10, 20, 30, 255, 255, 255, 153, 153, 153]);
}

fn deep(levels: [u16; 3]) -> Vec<u8> {
    encode(ImageBuffer::from_fn(SIZE.0, SIZE.1, |x, _| Luma([levels[x as usize % 3]])), ImageFormat::Png)
}

#[test]
fn sixteen_bits_scale_from_the_full_range_or_the_sets_narrow_band() {
    assert_eq!(pixels(&deep([0, 257 * 100, 65535]))[..9], [0, 0, 0, 100, 100, 100, 255, 255, 255]);
    let band_of = |levels| {
        let directory = voc_set(&voc_cat());
        directory
            .file("JPEGImages/a.jpg", deep(levels))
            .open()
            .training_splits(&SplitSettings::default())
            .unwrap()
            .band
    };
    assert_eq!(band_of([300, 20_000, 60_000]), Band::FULL);
    let band = band_of([7000, 7100, 7255]);
    assert_eq!(band, Band { low: 7000, high: 7255 });
    let stretched = Picture::decode_in_band(&deep([7000, 7100, 9000]), band).unwrap();
    assert_eq!(stretched.pixels()[..9], [0, 0, 0, 100, 100, 100, 255, 255, 255]);
    let shallow = png(scene(1, 8, 8));
    assert_eq!(Picture::decode_in_band(&shallow, band).unwrap().pixels(), pixels(&shallow));
}

#[test]
fn the_decoder_goes_by_content() {
    let (directory, image) = (TestDirectory::new(), scene(1, 20, 10));
    for format in [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp, ImageFormat::Tiff] {
        let path = directory.file("a.JPG", encode(image.clone(), format)).path("a.JPG");
        assert_eq!(Picture::open(&path).unwrap().into_image(), image, "{format:?}");
        assert_eq!(Picture::size_of(&path).unwrap(), (20, 10));
    }
}

#[test]
fn a_jpeg_needs_all_its_data_but_not_its_end_marker() {
    for variant in 0..24 {
        let whole = jpeg(&scene(variant, 64 + variant as u32, 48), |encoder| {
            encoder.set_progressive(variant % 2 == 1);
            encoder.set_restart_interval(if variant % 3 == 2 { 2 } else { 0 });
            // An embedded thumbnail has an end marker of its own.
            encoder.add_app_segment(2, vec![0xff, 0xd8, 0xff, 0xd9]).unwrap();
        });
        let (expected, data) = (pixels(&whole), &whole[..whole.len() - 2]);
        assert!(pixels(data) == expected, "no end marker, {variant}");
        assert!(
            pixels(&[&whole, &b"trailing \xff\xda bytes"[..]].concat()) == expected,
            "trailing bytes, {variant}"
        );
        for tenths in [6, 7, 8, 9] {
            let error =
                Picture::decode(&whole[..whole.len() * tenths / 10]).map(|_| (variant, tenths)).unwrap_err();
            assert!(error.to_string().contains("cut short"), "{error}");
        }
    }
}

#[test]
fn an_end_marker_does_not_hide_missing_data_and_grey_is_no_fault() {
    let whole = jpeg(&scene(1, 64, 64), |_| ());
    assert!(Picture::decode(&[&whole[..whole.len() * 2 / 3], &[0xff, 0xd9]].concat()).is_err());
    for progressive in [false, true] {
        let grey = jpeg(&RgbImage::from_pixel(20, 20, [128; 3].into()), |encoder| {
            encoder.set_progressive(progressive)
        });
        assert_eq!(pixels(&grey), [128; 1200]);
    }
}

#[test]
fn unusable_images_are_named_and_the_others_are_kept() {
    let directory = voc_set(&voc_cat());
    let whole = jpeg(&scene(1, SIZE.0, SIZE.1), |_| ());
    let bad: [(&str, &[u8], &str); 4] = [
        ("cut.jpg", &whole[..whole.len() / 2], "cut short"),
        ("empty.jpg", b"", "empty"),
        ("page.jpg", b"<html>", "not a JPEG"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "heif-convert"),
    ];
    for (name, bytes, _) in bad {
        directory.file(&format!("JPEGImages/{name}"), bytes);
    }
    let ready = directory.open().training_splits(&SplitSettings::default()).unwrap();
    assert_eq!(ready.train.samples.len(), 1);
    for (name, _, cause) in bad {
        let is_named =
            |problem: &foveate_data::Problem| problem.file.ends_with(name) && problem.message.contains(cause);
        assert!(ready.problems.iter().any(is_named), "{name}: {:?}", ready.problems);
    }
}

#[test]
fn too_many_pixels_are_refused_from_the_header() {
    let mut bytes = jpeg(&scene(1, 8, 8), |_| ());
    let frame = bytes.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    bytes[frame + 5..frame + 9].copy_from_slice(&[0xea, 0x60, 0xea, 0x60]);
    let message = Picture::decode(&bytes).unwrap_err().to_string();
    assert!(message.contains("60000x60000") && message.contains("1073741824"), "{message}");

    // An aerial image of 626 megapixels is within the limit.
    bytes[frame + 5..frame + 9].copy_from_slice(&[0x61, 0xbc, 0x61, 0xbc]);
    assert_eq!(
        Picture::size_of(TestDirectory::new().file("a.jpg", bytes).path("a.jpg")).unwrap(),
        (25_020, 25_020)
    );
}
