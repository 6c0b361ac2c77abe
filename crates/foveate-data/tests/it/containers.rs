//! Image files that hold other encodings, and headers that contradict their data.

use foveate_data::Picture;
use image::RgbImage;

use crate::support::*;

/// A YCbCr TIFF of one strip.
fn create_tiff((width, height): (u32, u32), compression: u32, strip: &[u8]) -> Vec<u8> {
    let length = strip.len() as u32;
    let longs = [
        (256, width),
        (257, height),
        (258, 8),
        (259, compression),
        (262, 6),
        (273, 8),
        (277, 3),
        (279, length),
    ];
    let entries = longs.map(|(tag, value)| [tag | 4 << 16, 1, value]);
    // No chroma subsampling: two shorts of 1.
    let entries = entries.iter().chain(&[[530 | 3 << 16, 2, 0x0001_0001]]).flatten();
    let directory: Vec<_> = entries.flat_map(|word: &u32| word.to_le_bytes()).collect();
    [b"II*\0", &(8 + length).to_le_bytes(), strip, &[9, 0], &directory, &[0; 4]].concat()
}

fn get_error(file: &[u8]) -> String {
    Picture::decode(file).map(|image| image.width()).unwrap_err().to_string()
}

#[test]
fn a_ycbcr_tiff_becomes_rgb() {
    let raw = create_tiff((2, 1), 1, &[76, 85, 255, 200, 128, 128]);
    assert_eq!(Picture::decode(&raw).unwrap().pixels(), [254, 0, 0, 200, 200, 200]);
    let original = scene(1, 32, 24);
    let decoded = Picture::decode(&create_tiff((32, 24), 7, &jpeg(&original, |_| ()))).unwrap();
    assert!(decoded.pixels().iter().zip(original.iter()).all(|(a, b)| a.abs_diff(*b) < 8));
}

#[test]
fn an_inner_image_must_agree_with_the_header() {
    for (width, height) in [(640, 640), (16, 640), (8, 16)] {
        let message = get_error(&create_tiff((16, 16), 7, &jpeg(&RgbImage::new(width, height), |_| ())));
        assert!(
            message.contains(&format!("states 16x16, but it holds a {width}x{height} JPEG")),
            "{message}"
        );
    }
    let canvas = b"VP8X\x0a\0\0\0\0\0\0\0\x0f\0\0\x0f\0\0";
    let frame = b"VP8 \x0a\0\0\0\x10\0\0\x9d\x01\x2a\x80\x3e\x80\x3e";
    let message = get_error(&[&b"RIFF\x28\0\0\0WEBP"[..], canvas, frame].concat());
    assert!(message.contains("states 16x16, but it holds a 16000x16000 frame"), "{message}");
}

#[test]
fn a_file_too_short_for_its_stated_size_is_rejected_before_allocation() {
    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, 32_768, 32_768);
    encoder.set_color(png::ColorType::Rgba);
    encoder.set_depth(png::BitDepth::Sixteen);
    encoder.write_header().unwrap().write_chunk(png::chunk::IDAT, &[0x78, 0x9c, 0, 0]).unwrap();

    let mut progressive = jpeg(&scene(1, 8, 8), |encoder| encoder.set_progressive(true));
    let frame = progressive.windows(2).position(|marker| marker == [0xff, 0xc2]).unwrap();
    progressive[frame + 5..frame + 9].copy_from_slice(&[0x80, 0, 0x80, 0]);
    for file in [png, progressive] {
        let message = get_error(&file);
        assert!(message.contains("cannot hold a 32768x32768 image"), "{message}");
    }
}
