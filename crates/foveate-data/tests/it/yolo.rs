use foveate_data::{Dataset, Format};

use crate::support::*;

const LINE: &str = "0 0.2 0.3 0.2 0.4";

fn set(label: &str, yaml: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.picture("images/train/a.jpg").file("labels/train/a.txt", label).file("data.yaml", yaml);
    directory
}

fn labelled(label: &str) -> TestDirectory {
    set(label, "train: images/train\nnames: [cat]")
}

#[test]
fn every_spelling_of_a_line_gives_the_same_box() {
    let lines = [
        LINE,
        "0 0,2 0,3 0,2 0,4",
        "0,0.2,0.3,0.2,0.4",
        "0, 0.2, 0.3, 0.2, 0.4",
        "0;0,2;0,3;0,2;0,4",
        "0.0 2e-01 .3 0.2 4E-1",
        "0 0.1 0.1 0.3 0.1 0.2 0.5",
        "0 0.2 0.1 0.3 0.3 0.2 0.5 0.1 0.3",
    ];
    let data = labelled(&lines.join("\n")).open();
    assert_eq!((data.format, boxes(&data)), (Format::Yolo, vec![CAT.to_owned(); lines.len()]));
}

#[test]
fn key_points_follow_a_box_if_the_set_has_them() {
    let directory = set(
        &format!("{LINE} .9 .9 2\n{LINE} .9 .9 .8 .8"),
        "train: images/train\nnames: [cat]\nkpt_shape: [1, 3]",
    );
    assert_eq!(boxes(&directory.open()), [CAT, CAT]);
}

#[test]
fn ambiguous_lines_are_refused() {
    let cases = [
        ("0 .2 .3 .2", "4 fields"),
        ("0 .2 .3 .2 .4 .9", "6 fields"),
        ("0,0,2,0,3,0,2,0,4", "decimal mark"),
        ("0 20 15 20 20", "pixels"),
        ("0 nan .3 .2 .4", "finite"),
        ("1 .2 .3 .2 .4", "class 1 has no name"),
        ("0.5 .2 .3 .2 .4", "not a class index"),
        ("cat .2 .3 .2 .4", "not a number"),
    ];
    for (line, cause) in cases {
        labelled(&format!("{LINE}\n{line}")).assert_refused(&["a.txt:2", cause]);
    }
}

#[test]
fn a_set_whose_only_label_is_damaged_names_the_line() {
    let directory = TestDirectory::new();
    directory
        .picture("a.jpg")
        .file("classes.txt", "cat")
        .file("a.txt", "0 .2 .3")
        .assert_refused(&["a.txt:1", "3 fields"]);
}

#[test]
fn labels_lie_apart_or_beside_but_must_agree() {
    for yaml in [true, false] {
        let directory = TestDirectory::new();
        directory.file(
            if yaml { "data.yaml" } else { "obj.names" },
            if yaml { "train: my_images\nnames: [cat]" } else { "cat" },
        );
        directory.picture("my_images/images/a.jpg").file("my_images/labels/a.txt", LINE);
        directory.picture("my_images/images/b.jpg").file("my_images/images/b.txt", LINE);
        assert_eq!(boxes(&directory.open()), [CAT, CAT]);
        assert_eq!(boxes(&directory.file("my_images/labels/b.txt", LINE).open()), [CAT, CAT]);
        directory
            .file("my_images/labels/b.txt", "0 .5 .5 .1 .1")
            .assert_refused(&["labels/b.txt", "images/b.txt"]);
    }
}

#[test]
fn empty_missing_and_orphaned_labels_are_counted_apart() {
    let directory = labelled(LINE);
    directory.picture("images/train/b.jpg").picture("images/train/c.jpg");
    directory
        .file("labels/train/b.txt", "\n")
        .file("labels/train/d.txt", LINE)
        .file("labels/train/classes.txt", "cat");
    for _with_and_without_yaml in 0..2 {
        let data = directory.open();
        assert_eq!(splits(&data), ["train: a b c"]);
        assert_eq!(kinds(&data), ["empty-label", "missing-label", "missing-picture"]);
        std::fs::remove_file(directory.path("data.yaml")).ok();
    }
}

#[test]
fn training_needs_some_label_and_a_label_one_image() {
    let directory = TestDirectory::new();
    directory.picture("train/images/a.jpg").picture("valid/images/b.jpg").file("valid/labels/b.txt", LINE);
    directory.file("classes.txt", "cat").assert_refused(&["train/images", "no training image has a label"]);
    directory
        .file("data.yaml", "train: train/images\nnames: [cat]")
        .assert_refused(&["no training image has a label"]);
    labelled(LINE).picture("images/train/a.png").assert_refused(&["a.txt", "a.jpg", "a.png"]);
}

#[test]
fn names_stay_as_written_and_in_index_order() {
    for names in ["[zebra, no, 007, null, 1.50]", "\n  4: 1.50\n  1: no\n  0: zebra\n  3: null\n  '2': 007"] {
        let directory = set(LINE, &format!("train: images/train\nnc: 5\nnames: {names}"));
        assert_eq!(directory.open().classes, ["zebra", "no", "007", "null", "1.50"]);
    }
    set(LINE, "train: images/train\nnc: 2\nnames: [cat]").assert_refused(&["data.yaml:2", "nc"]);
    set(LINE, "train: images/train\nnames: {1: cat}").assert_refused(&["a.txt:1", "class 0 has no name"]);
    TestDirectory::new().picture("a.jpg").file("a.txt", LINE).assert_refused(&["no class names"]);
    let directory = set(LINE, "train: images/train\nnames: [cat, dog]");
    directory
        .file("labels/train/classes.txt", "dog\ncat")
        .assert_refused(&["classes.txt", "\"dog\" is class 0 here"]);
}

#[test]
fn splits_with_their_own_lists_match_by_name() {
    let directory = TestDirectory::new();
    directory.picture("train/a.jpg").file("train/a.txt", LINE).file("train/classes.txt", "cat\ndog");
    directory.picture("val/a.jpg").file("val/a.txt", "1 0.2 0.3 0.2 0.4").file("val/classes.txt", "dog\ncat");
    assert_eq!(boxes(&directory.open()), [CAT, CAT]);
}

#[test]
fn paths_resolve_from_the_file_without_their_stale_start() {
    let spellings = [
        "train: ../images/train",
        "path: /home/someone/sets/pets\ntrain: images/train",
        "train: C:\\sets\\pets\\images\\train",
        "train: [./images/train/]\ntest:\ndownload: exit 1",
        "path: images\ntrain: train",
        "train: lists/train.txt",
    ];
    for spelling in spellings {
        let directory = set(LINE, &format!("{spelling}\nnames: [cat]"));
        directory.file("lists/train.txt", "/content/pets/images/train/a.jpg\n");
        assert_eq!(boxes(&Dataset::open(directory.path("data.yaml")).unwrap()), [CAT], "{spelling}");
    }
    set(LINE, "train: lost/shots\nnames: [cat]").assert_refused(&["data.yaml", "tried", "lost/shots"]);
}

#[test]
fn a_roboflow_export_has_its_unlisted_test_split() {
    let directory = TestDirectory::new();
    for split in ["train", "valid", "test"] {
        directory
            .picture(&format!("set/{split}/images/{split}.jpg"))
            .file(&format!("set/{split}/labels/{split}.txt"), LINE);
    }
    directory.picture("train/images/stranger.jpg");
    directory.file("set/data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['cat']");
    assert_eq!(
        splits(&Dataset::open(directory.path("set")).unwrap()),
        ["train: train", "val: valid", "test: test"]
    );
}

#[test]
fn darknet_lists_give_the_splits() {
    let directory = TestDirectory::new();
    directory.picture("obj/a.jpg").file("obj/a.txt", LINE).picture("obj/b.jpg").file("obj/b.txt", LINE);
    directory
        .file("obj.names", "cat\n")
        .file("train.txt", "data/obj/a.jpg\n")
        .file("valid.txt", "data/obj/b.jpg\n");
    assert_eq!(splits(&directory.open()), ["train: a", "val: b"]);
    directory.file(
        "obj.data",
        "classes = 1\ntrain = data/valid.txt\nvalid = data/train.txt\nnames = data/obj.names\n",
    );
    assert_eq!(
        (splits(&directory.open()), kinds(&directory.open())),
        (vec!["train: b".into(), "val: a".into()], vec![])
    );
}

#[test]
fn key_points_scores_and_track_ids_are_recognised_from_the_dataset() {
    let tails = [
        "0.91",
        "3",
        "0.91 1",
        "0.91 17",
        "17 0.91",
        ".2 .2 2",
        ".2 .2 2 0 0 0",
        ".2 .2 1 .25 .4 1",
        ".15 .2 2 .25 .4 2 0.91 4",
        // Without flags, the points lie in the box and would cross as a polygon.
        ".12 .2 .28 .45 .28 .2 .12 .45",
        ".12 .2 .93 .28 .45 .88 .28 .2 .71 .12 .45 .99",
    ];
    for tail in tails {
        assert_eq!(boxes(&labelled(&format!("{LINE} {tail}")).open()), [CAT], "{tail}");
    }
    assert_eq!(boxes(&labelled(&format!("{LINE} 3\n{LINE}")).open()), [CAT, CAT]);
}

#[test]
fn polygons_stay_polygons_with_a_score_or_a_track_id() {
    for tail in ["", "0.91", "17", "0.91 17"] {
        let lines = format!("0 .1 .1 .3 .1 .2 .5 {tail}\n0 .2 .1 .3 .3 .2 .5 .1 .3 {tail}");
        assert_eq!(boxes(&labelled(&lines).open()), [CAT, CAT], "{tail}");
    }
    // This rotated box would also fit as a box with two key points.
    assert_eq!(boxes(&labelled("0 .5 .4 .6 .5 .5 .6 .4 .5").open()), ["cat 40 20 60 30"]);
}

#[test]
fn a_line_with_two_readings_names_the_key_that_decides() {
    let line = "0 .5 .5 .6 .4 .5 .3";
    labelled(line).assert_refused(&["a.txt:1", "kpt_shape", "task: segment"]);
    let read = |key| boxes(&set(line, &format!("train: images/train\nnames: [cat]\n{key}")).open());
    assert_eq!(
        [read("task: segment"), read("kpt_shape: [1, 2]")],
        [["cat 50 15 60 25"], ["cat 20 15 80 35"]]
    );
    for line in [&format!("{LINE} -0.7"), "0 .91 .2 .3 .2 .4"] {
        labelled(line).assert_refused(&["a.txt:1", "6 fields", "confidence score"]);
    }
}

#[test]
fn split_keys_may_be_spelled_as_cvat_writes_them() {
    for [train, val, test] in
        [["Train", "Validation", "Test"], ["training", "VAL", "Testing"], ["day1", "val_2", "test"]]
    {
        let directory = TestDirectory::new();
        let mut yaml =
            String::from("names:\n  0: cat\npath: .\ntrain_ratio: 0.8\ntest_notes: none\nlimit: .inf\n");
        for (subset, id) in [(train, "a"), (val, "b"), (test, "c")] {
            directory
                .picture(&format!("images/{subset}/{id}.png"))
                .file(&format!("labels/{subset}/{id}.txt"), LINE);
            directory.file(&format!("{subset}.txt"), format!("data/images/{subset}/{id}.png"));
            yaml += &format!("{subset}: {subset}.txt\n");
        }
        let data = directory.file("set.yaml", yaml).open();
        assert_eq!((splits(&data).join(", "), kinds(&data)), ("train: a, val: b, test: c".into(), vec![]));
    }
}

#[test]
fn no_break_spaces_are_yaml_syntax_except_within_a_name() {
    let yaml = "path:\u{a0}.\ntrain:\u{a0}images/train\nnames:\n\u{a0}\u{a0}-\u{a0}big\u{a0}cat";
    assert_eq!(set(LINE, yaml).open().classes, ["big\u{a0}cat"]);
}

#[test]
fn the_path_key_may_be_relative_to_a_datasets_directory() {
    for name in ["pets.yaml", "project/pets.yaml"] {
        let directory = TestDirectory::new();
        directory.picture("datasets/pets/images/train/a.jpg").file("datasets/pets/labels/train/a.txt", LINE);
        directory.file(name, "path: pets\ntrain: images/train\nnames: [cat]");
        assert_eq!(boxes(&Dataset::open(directory.path(name)).unwrap()), [CAT]);
    }
}

#[test]
fn labelled_images_in_no_split_are_reported() {
    let directory = set(LINE, "train: images/train\nval: images/train\nnames: [cat]");
    let data =
        directory.picture("images/val/b.jpg").file("labels/val/b.txt", LINE).picture("logo.png").open();
    assert_eq!(
        (kinds(&data), &data.problems[0].file),
        (vec!["unlisted"], &directory.path("images/val/b.jpg"))
    );
    assert!(data.problems[0].message.contains("(1 such in all)"));
}
