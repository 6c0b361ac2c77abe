use foveate_data::{BoundingBox, Dataset, Format, ImageSource, Object, Sample, Split};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::*;

const NAMES: [&str; 8] = ["cat", "7", "no", "<script>&\"'", "=1+1", "../up", "고양이", "#x:"];
const FILES: [&str; 6] = ["a/x.jpg", "b/x.png", "b/X.y.JPG", "classes.png", "my cat.jpg", "-=<&>.jpg"];

fn object() -> impl Strategy<Value = Object> {
    let bounds = (-5.0..90.0, -5.0..40.0, 1.5..40.0, 1.5..20.0);
    (0..NAMES.len(), bounds).prop_map(|(class, (x, y, width, height)): (_, (f64, f64, f64, f64))| {
        let edges = BoundingBox::from_corner(x, y, width, height).to_array();
        Object::new(class, edges.map(|edge| (edge * 100.0).round() / 100.0).into())
    })
}

fn with_objects(
    directory: &TestDirectory,
    objects: Vec<Vec<Object>>,
    layout: &[(&str, std::ops::Range<usize>)],
) -> Dataset {
    let sample = |(name, objects): (&str, _)| Sample {
        id: name.into(),
        picture: ImageSource::File(directory.picture(name).path(name)),
        width: SIZE.0,
        height: SIZE.1,
        objects,
        ..Sample::default()
    };
    let samples: Vec<_> = FILES.into_iter().zip(objects).map(sample).collect();
    let splits =
        layout.iter().map(|(name, range)| Split::new(*name, samples[range.clone()].to_vec())).collect();
    Dataset { classes: NAMES.map(String::from).into(), splits, ..voc_set(&voc_cat()).open() }
}

/// For each split, its images' bytes with their boxes, in an order that no format changes.
fn essence(data: &Dataset) -> Vec<(String, String, Vec<String>)> {
    let of = |split: &Split, sample: &Sample| {
        let alone = Dataset { splits: vec![Split::new("", vec![sample.clone()])], ..data.clone() };
        (split.name.clone(), blake3::hash(&sample.picture.read().unwrap()).to_string(), boxes(&alone))
    };
    let mut all: Vec<_> =
        data.splits.iter().flat_map(|split| split.samples.iter().map(|sample| of(split, sample))).collect();
    all.sort();
    all
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_format_gives_back_the_same_boxes(
        objects in prop::collection::vec(prop::collection::vec(object(), 0..4), FILES.len()),
        layout in prop::sample::select(vec![
            vec![("all", 0..6)],
            vec![("train", 0..4), ("val", 4..6)],
            vec![("train", 0..3), ("val", 3..5), ("trainval", 0..5), ("test", 5..6)],
        ]),
    ) {
        let source = TestDirectory::new();
        let data = with_objects(&source, objects, &layout);
        for format in Format::ALL {
            let out = TestDirectory::new();
            data.write(out.root(), format).unwrap();
            let back = out.open();
            prop_assert_eq!(back.format, format);
            prop_assert_eq!(essence(&back), essence(&data), "{}", format);
        }
    }
}

#[test]
fn what_a_format_cannot_hold_is_said() {
    let source = TestDirectory::new();
    let data = source.picture("image_2/0.png").file("label_2/0.txt", crate::kitti::LABEL).open();
    let write = |format| {
        let out = TestDirectory::new();
        (data.write(out.path("new"), format).unwrap(), Dataset::open(out.path("new")).unwrap())
    };
    let (notes, back) = write(Format::Kitti);
    assert_eq!((notes.len(), &back.splits[0].samples[0].objects), (0, &data.splits[0].samples[0].objects));
    assert_eq!(back.splits[0].samples[0].regions, data.splits[0].samples[0].regions);
    let lost = [
        "1 boxes lose their truncation and occlusion",
        "2 boxes lose their 3-D pose",
        "1 DontCare areas are left out",
    ];
    assert_eq!(write(Format::Yolo).0, lost);
}

#[test]
fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let (source, out) = (voc_set(&voc_cat()), TestDirectory::new());
    let data = source.open();
    assert!(data.write(source.root(), Format::Coco).unwrap_err().to_string().contains("already exists"));
    std::fs::remove_file(source.path("JPEGImages/a.jpg")).unwrap();
    assert!(data.write(out.path("new"), Format::Coco).is_err());
    assert_eq!(out.root().read_dir().unwrap().count(), 0);
}

#[test]
fn a_copy_inside_the_set_does_not_hide_later_edits() {
    for format in Format::ALL.into_iter().filter(|&format| format != Format::Voc) {
        let directory = voc_set(&voc_object("dog", [1, 1, 9, 9]));
        directory.file("ImageSets/Main/train.txt", "a").file("ImageSets/Main/trainval.txt", "a");
        directory.open().write(directory.path("copy"), format).unwrap();
        assert_eq!(
            boxes(&directory.file("Annotations/a.xml", voc_file(&voc_cat())).open()),
            [CAT, CAT],
            "{format}"
        );
    }
}
