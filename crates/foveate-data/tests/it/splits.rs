use std::collections::HashSet;
use std::ops::Range;

use foveate_data::synthetic::Shapes;
use foveate_data::{ClassRules, Dataset, ProblemKind, Sample, Split, SplitSettings};
use image::RgbImage;
use image::imageops::{FilterType, brighten, crop_imm, flip_horizontal, resize, rotate90};

use crate::support::*;

fn add(directory: &TestDirectory, name: &str, image: RgbImage) {
    directory.file(&format!("{name}.png"), png(image)).file(&format!("{name}.xml"), voc_file(&voc_cat()));
}

fn ids(split: &Split) -> Vec<&str> {
    split.samples.iter().map(|sample| &*sample.id).collect()
}

/// A frame of a video that pans by a pixel each time.
fn frame(video: u64, number: u32) -> RgbImage {
    crop_imm(&scene(video, 130, 64), number, 0, 96, 64).to_image()
}

#[test]
fn copies_across_splits_are_leaks_and_strangers_are_not() {
    let directory = TestDirectory::new();
    let original = |seed| scene(seed, 96, 64);
    (0..20).for_each(|seed| add(&directory, &format!("train/{seed}"), original(seed)));
    add(&directory, "train/clip_9", frame(50, 0));
    add(&directory, "train/b_jpg.rf.1f", original(60));
    let leaks = [
        ("b_jpg.rf.2e", original(61)),
        ("bright", brighten(&original(1), 20)),
        ("clip_10", frame(50, 3)),
        ("copy", original(2)),
        ("mirrored", flip_horizontal(&original(3))),
        ("small", resize(&original(4), 48, 48, FilterType::Triangle)),
        ("turned", rotate90(&original(5))),
    ];
    leaks.iter().for_each(|(name, image)| add(&directory, &format!("val/{name}"), image.clone()));
    (20..40).for_each(|seed| add(&directory, &format!("val/{seed}"), original(seed)));
    let mut data = directory.open();
    data.check_images();
    let found: Vec<_> = data.problems.iter().map(|problem| (problem.kind, problem.file.clone())).collect();
    assert_eq!(found, leaks.map(|(name, _)| (ProblemKind::Leak, directory.path(&format!("val/{name}.png")))));
}

#[test]
fn shapes_on_a_plain_ground_are_not_copies_of_each_other() {
    let directory = TestDirectory::new();
    Shapes { images: 120, size: 64, seed: 0 }.write(directory.root()).unwrap();
    let mut data = directory.open();
    data.check_images();
    assert_eq!(kinds(&data), [""; 0]);
}

#[test]
fn a_held_out_split_is_seeded_and_keeps_each_video_on_one_side() {
    let directory = TestDirectory::new();
    for (video, number) in (0..14).flat_map(|video| (0..3).map(move |number| (video, number))) {
        add(&directory, &format!("{video}_{number}"), frame(video, number * 2));
    }
    let data = directory.open();
    let split = |seed| data.training_splits(&SplitSettings { seed, ..SplitSettings::default() }).unwrap();
    let videos = |split: &Split| {
        ids(split).iter().map(|id| id.split('_').next().unwrap().to_owned()).collect::<HashSet<_>>()
    };
    for made in (0..4).map(split) {
        assert_eq!((made.train.samples.len(), made.val.samples.len(), made.is_held_out), (36, 6, true));
        assert!(videos(&made.train).is_disjoint(&videos(&made.val)) && made.problems.is_empty());
    }
    assert_eq!(ids(&split(0).val), ids(&split(0).val));
    assert_ne!(ids(&split(0).val), ids(&split(1).val));
}

#[test]
fn one_unbroken_video_is_cut_at_its_end_and_the_leak_is_named() {
    let directory = TestDirectory::new();
    (10..30).for_each(|number| add(&directory, &number.to_string(), frame(0, number)));
    let made = directory.open().training_splits(&SplitSettings::default()).unwrap();
    assert_eq!(ids(&made.val), ["27", "28", "29"]);
    assert!(made.problems.iter().any(|problem| problem.kind == ProblemKind::Leak));
}

#[test]
fn a_class_keeps_its_last_image_and_test_is_never_touched() {
    let directory = TestDirectory::new();
    (0..8).for_each(|seed| {
        add(
            &directory,
            &format!("{}/{seed}", ["train", "train", "val", "test"][seed as usize % 4]),
            scene(seed, 96, 64),
        )
    });
    let data = directory.file("train/0.xml", voc_file(&voc_object("rare", [1, 1, 9, 9]))).open();
    let own = data.training_splits(&SplitSettings::default()).unwrap();
    assert_eq!(
        (ids(&own.train), ids(&own.val), own.is_held_out),
        (vec!["0", "1", "4", "5"], vec!["2", "6"], false)
    );
    for seed in 0..8 {
        let halves = data.training_splits(&SplitSettings::halves(seed)).unwrap();
        assert_eq!((halves.train.samples.len(), halves.val.samples.len()), (3, 3));
        assert!(ids(&halves.train).contains(&"0"));
        assert!(![ids(&halves.train), ids(&halves.val)].concat().contains(&"3"));
    }
}

#[test]
fn sets_join_by_class_name() {
    let (first, second) = (TestDirectory::new(), voc_set(&(voc_object("ant", [1, 1, 9, 9]) + &voc_cat())));
    add(&first, "train/t", scene(1, 96, 64));
    add(&first, "test/u", scene(2, 96, 64));
    let joined = Dataset::join([first.open(), second.open()]).unwrap();
    assert_eq!(splits(&joined), ["train: t a", "test: u"]);
    assert_eq!(boxes(&joined), [CAT, "ant 0 0 9 9", CAT, CAT]);
    assert_eq!(joined.classes, ["cat", "ant"]);
}

#[test]
fn a_fingerprint_follows_content_and_not_place() {
    let fingerprint = |directory: &TestDirectory| {
        let data = directory.open();
        data.splits[0].fingerprint(&data.classes).unwrap()
    };
    let original = fingerprint(&voc_set(&voc_cat()));
    assert_eq!(fingerprint(&voc_set(&format!("\n\n{}", voc_cat()))), original);
    assert_ne!(fingerprint(&voc_set(&voc_cat().replace("30", "31"))), original);
    assert_ne!(fingerprint(&voc_set(&voc_cat().replace("cat", "dog"))), original);
    assert_ne!(
        fingerprint(voc_set(&voc_cat()).file("JPEGImages/a.jpg", png(scene(9, SIZE.0, SIZE.1)))),
        original
    );
}

/// The held-out indices are the first 15% of `0..count`, shuffled by rand 0.9.5 with rand_chacha 0.9.0, which
/// release 0.1.0 used. Its runs store no split, so if a later rand fails this test, the shuffle must be vendored.
#[test]
fn the_held_out_split_is_that_of_the_first_release() {
    let cases: [(u64, u64, &[u64]); 3] = [
        (40, 0, &[1, 6, 8, 9, 27, 28]),
        (40, 7, &[2, 18, 22, 25, 26, 27]),
        (
            150,
            0,
            &[
                19, 20, 25, 27, 28, 45, 54, 59, 64, 68, 71, 74, 86, 89, 99, 104, 117, 121, 131, 134, 135,
                140, 143,
            ],
        ),
    ];
    for (count, seed, expected) in cases {
        let directory = TestDirectory::new();
        (0..count).for_each(|index| add(&directory, &format!("{index:03}"), scene(index, 96, 64)));
        let splits =
            directory.open().training_splits(&SplitSettings { seed, ..SplitSettings::default() }).unwrap();
        assert_eq!(Vec::from_iter(ids(&splits.val).iter().map(|id| id.parse::<u64>().unwrap())), expected);
    }
}

/// A dataset of 20 distinct images with the ids `{number}00` to `{number}19`, and these splits of them.
fn create_dataset(number: u64, splits: &[(&str, Range<usize>)]) -> (TestDirectory, Dataset) {
    let directory = TestDirectory::new();
    (100 * number..100 * number + 20)
        .for_each(|seed| add(&directory, &seed.to_string(), scene(seed, 96, 64)));
    let mut data = directory.open();
    let samples = data.splits.remove(0).samples;
    data.splits =
        splits.iter().map(|(name, range)| Split::new(*name, samples[range.clone()].to_vec())).collect();
    (directory, data)
}

/// The sizes of the training and validation splits of the joined datasets, which must share no image.
fn count_joined(sets: &[&Dataset]) -> (usize, usize) {
    let joined = Dataset::join(sets.iter().copied().cloned()).unwrap();
    let splits = joined.training_splits(&SplitSettings::default()).unwrap();
    assert!(ids(&splits.val).iter().all(|id| !ids(&splits.train).contains(id)));
    (splits.train.samples.len(), splits.val.samples.len())
}

#[test]
fn every_joined_dataset_is_trained_and_validated_on() {
    let (_directory, first) = create_dataset(1, &[("train", 0..15), ("val", 15..20)]);
    let assert_adds = |splits: &[(&str, Range<usize>)], train_count: usize, val_count: usize| {
        let (_directory, second) = create_dataset(2, splits);
        assert_eq!(count_joined(&[&first, &second]), (15 + train_count, 5 + val_count), "{splits:?}");
        assert_eq!(count_joined(&[&second, &first, &second]), (15 + 2 * train_count, 5 + 2 * val_count));
    };
    assert_adds(&[("val", 16..20), ("trainval", 0..20)], 16, 4);
    assert_adds(&[("trainval", 0..20)], 17, 3);
    assert_adds(&[("all", 0..20)], 17, 3);
    assert_adds(&[("train", 0..20), ("val", 0..20)], 17, 3);
    assert_adds(&[("train", 0..14), ("test", 14..20)], 12, 2);
    assert_adds(&[("train", 0..20)], 20, 0);
    assert_adds(&[("val", 0..20)], 0, 20);

    let (_directory, mut second) = create_dataset(2, &[("train", 0..20)]);
    second.classes = vec!["dog".into()];
    assert_eq!(count_joined(&[&first, &second]), (32, 8), "no other dataset can validate the class");
    let (_directory, unsplit) = create_dataset(3, &[("all", 0..20)]);
    assert_eq!(count_joined(&[&unsplit, &unsplit, &unsplit]), (51, 9));
}

#[test]
fn draft_labels_are_never_validated_on() {
    let mark_drafts = |samples: &mut [Sample]| samples.iter_mut().for_each(|sample| sample.is_draft = true);
    let (_directory, labelled) = create_dataset(1, &[("all", 0..20)]);
    let (_directory, mut drafts) = create_dataset(2, &[("all", 0..20)]);
    mark_drafts(&mut drafts.splits[0].samples);
    assert_eq!(count_joined(&[&labelled, &drafts]), (37, 3));
    assert_eq!(count_joined(&[&drafts]), (20, 0));

    let mut redrafted = labelled.clone();
    mark_drafts(&mut redrafted.splits[0].samples);
    assert_eq!(count_joined(&[&labelled, &redrafted]), (34, 3), "drafts of held-out images are left out");

    let (_directory, mut split) = create_dataset(3, &[("train", 0..10), ("val", 10..15), ("test", 15..20)]);
    mark_drafts(&mut split.splits[1].samples[..2]);
    mark_drafts(&mut split.splits[2].samples);
    assert_eq!((count_joined(&[&split, &drafts]), &*split.default_split().unwrap().name), ((30, 3), "val"));
}

#[test]
fn joining_and_class_rules_track_the_classes_that_an_image_does_not_label() {
    let sets = [["Cat", "dog"], ["cat", "ant"]]
        .map(|names| voc_set(&names.map(|name| voc_object(name, [1, 1, 9, 9])).concat()));
    let list_unlabelled = |rename: &[(&str, &str)], keep: &[&str]| {
        let mut data = Dataset::join(sets.iter().map(TestDirectory::open)).unwrap();
        assert_eq!(data.classes, ["Cat", "dog", "ant"]);
        let rename = rename.iter().map(|&(old, new)| (old.into(), new.into())).collect();
        data.apply_class_rules(&ClassRules { rename, keep: keep.iter().map(|&name| name.into()).collect() })
            .unwrap();
        Vec::from_iter(data.splits[0].samples.iter().map(|sample| sample.unlabelled_classes.to_vec()))
    };
    assert_eq!(list_unlabelled(&[], &[]), [vec![2], vec![1]]);
    assert_eq!(list_unlabelled(&[("ant", "dog")], &[]), [[0; 0]; 2]);
    assert_eq!(list_unlabelled(&[], &["ant", "cat"]), [vec![0], vec![]]);
}
