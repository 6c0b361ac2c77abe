use foveate_data::{ClassRules, Dataset, Format};

use crate::support::*;

pub const LABEL: &str = "Car 0.25 1 -1.5 10 5 30 25 1.6 1.8 3.6 -16.5 2.3 58.4 1.57\n\
                         Van 0 0 0 40 5 60 25 1 1 1 1 1 1 1\n\
                         DontCare -1 -1 -10 70 5 90 25 -1 -1 -1 -1000 -1000 -1000 -10\n";

fn set() -> TestDirectory {
    let directory = TestDirectory::new();
    directory
        .picture("training/image_2/000001.png")
        .picture("training/image_3/000001.png")
        .picture("testing/image_2/000001.png");
    directory
        .file("training/label_2/000001.txt", LABEL)
        .file("training/calib/000001.txt", format!("P0:{}", " 7.2e+02".repeat(12)));
    directory
}

#[test]
fn the_benchmarks_layout_is_one_split_with_its_fields_and_areas() {
    let directory = set();
    let data = directory.file("results/000001.txt", "Car -1 -1 0 1 2 3 4 1 1 1 1 1 1 1 0.9").open();
    assert_eq!((data.format, splits(&data)), (Format::Kitti, vec!["all: 000001".into()]));
    assert_eq!(boxes(&data), ["Car 10 5 30 25", "Van 40 5 60 25"]);
    let sample = &data.splits[0].samples[0];
    assert_eq!(sample.picture.path(), directory.path("training/image_2/000001.png"));
    assert_eq!((sample.objects[0].truncated, sample.objects[0].occluded), (0.25, 1));
    assert_eq!(sample.training_labels().ignored, [[70.0, 5.0, 90.0, 25.0].into()]);
}

#[test]
fn types_compare_without_case_and_labels_need_no_images() {
    let directory = TestDirectory::new();
    directory
        .file("label_2/0.txt", LABEL)
        .file("label_2/1.txt", LABEL.to_lowercase())
        .file("label_2/2.txt", "");
    let data = Dataset::open_labels(directory.root()).unwrap();
    assert_eq!((splits(&data), data.classes), (vec!["all: 0 1 2".into()], vec!["Car".into(), "Van".into()]));
    directory.assert_refused(&["no label has a usable image"]);
    directory.file("label_2/2.txt", "Car 1 2 3").assert_refused(&["2.txt:1", "4 fields"]);
}

#[test]
fn classes_are_kept_merged_and_renamed() {
    let apply = |rename: &[(&str, &str)], keep: &[&str]| {
        let rename = rename.iter().map(|&(old, new)| (old.into(), new.into())).collect();
        let mut data = set().open();
        data.apply_class_rules(&ClassRules { rename, keep: keep.iter().map(|&name| name.into()).collect() })
            .map(|()| data)
    };
    let merged = apply(&[("Van", "Car")], &[]).unwrap();
    assert_eq!(
        (boxes(&merged), merged.classes.len()),
        (vec!["Car 10 5 30 25".into(), "Car 40 5 60 25".into()], 1)
    );
    let kept = apply(&[("Car", "auto")], &["auto"]).unwrap();
    assert_eq!(boxes(&kept), ["auto 10 5 30 25"]);
    assert_eq!(kept.splits[0].samples[0].regions[1].name, "Van");
    assert_eq!(apply(&[], &["Van", "Car"]).unwrap().splits[0].samples[0].objects[0].class, 1);
    assert!(apply(&[], &["Bus"]).unwrap_err().to_string().contains("no class \"Bus\"; the set has Car, Van"));
    assert!(apply(&[("Bus", "Car")], &[]).is_err());
}

#[test]
fn a_models_classes_match_by_name() {
    let data = set().open();
    assert_eq!(
        data.match_classes(&["Van".into(), "Bus".into(), "Car".into()]).unwrap(),
        [Some(1), None, Some(0)]
    );
    assert!(data.match_classes(&["Bus".into()]).unwrap_err().to_string().contains("no class name in common"));
}
