use foveate_data::ProblemKind;
use image::RgbImage;
use image::imageops::{FilterType, brighten, crop_imm, flip_horizontal, replace, resize};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

/// A fixed camera's view of one to three objects, and their left and top edges.
fn create_frame(seed: u64) -> (RgbImage, Vec<[i32; 2]>) {
    let (mut image, mut random) = (scene(0, 160, 120), ChaCha8Rng::seed_from_u64(seed));
    let corners: Vec<_> =
        (0..=seed % 3).map(|_| [random.random_range(8..140), random.random_range(8..100)]).collect();
    for &[x, y] in &corners {
        replace(
            &mut image,
            &RgbImage::from_pixel(12, 12, random.random::<[u8; 3]>().into()),
            x.into(),
            y.into(),
        );
    }
    (image, corners)
}

fn add_sample(directory: &TestDirectory, name: &str, (image, corners): (RgbImage, Vec<[i32; 2]>)) {
    let objects: String =
        corners.iter().map(|&[x, y]| voc_object("part", [x + 1, y + 1, x + 12, y + 12])).collect();
    directory
        .file(&format!("{name}.jpg"), jpeg(&image, |_| ()))
        .file(&format!("{name}.xml"), voc_file(&objects));
}

#[test]
fn images_of_a_fixed_camera_leak_only_if_their_objects_agree() {
    let directory = TestDirectory::new();
    for seed in 0..120 {
        add_sample(
            &directory,
            &format!("{}/{seed}", if seed % 4 == 0 { "val" } else { "train" }),
            create_frame(seed),
        );
    }
    let transform = |seed, change_image: fn(&RgbImage) -> RgbImage, move_corner: fn([i32; 2]) -> [i32; 2]| {
        let (image, corners) = create_frame(seed);
        (change_image(&image), corners.into_iter().map(move_corner).collect())
    };
    let shift = |image: &RgbImage| crop_imm(image, 2, 0, 158, 120).to_image();
    let leaks = [
        ("bright", transform(3, |image| brighten(image, 15), |corner| corner)),
        ("clip_2", transform(201, shift, |[x, y]| [x - 2, y])),
        ("mirrored", transform(5, flip_horizontal, |[x, y]| [148 - x, y])),
        ("shifted", transform(2, shift, |[x, y]| [x - 2, y])),
        ("unlabelled", (resize(&create_frame(7).0, 120, 90, FilterType::Triangle), Vec::new())),
    ];
    add_sample(&directory, "train/clip_1", create_frame(201));
    let expected: Vec<_> = leaks.iter().map(|(name, _)| directory.path(&format!("val/{name}.jpg"))).collect();
    leaks.into_iter().for_each(|(name, frame)| add_sample(&directory, &format!("val/{name}"), frame));
    let mut data = directory.open();
    data.check_images();
    let found = data.problems.into_iter().filter(|problem| problem.kind == ProblemKind::Leak);
    assert_eq!(Vec::from_iter(found.map(|problem| problem.file)), expected);
}
