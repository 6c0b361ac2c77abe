//! Labels whose images exist under another name or path.

use foveate_data::{Dataset, Severity};
use serde_json::json;

use crate::support::*;

const YOLO_CAT: &str = "0 0.2 0.3 0.2 0.4";
const CONFIGURATIONS: [(&str, &str); 2] =
    [("classes.txt", "cat"), ("data.yaml", "train: images\nnames: [cat]")];

fn create_coco_file(file_name: &str) -> String {
    let labels = json!({
        "categories": [{"id": 1, "name": "cat"}],
        "images": [{"id": 1, "file_name": file_name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 20]}],
    });
    labels.to_string()
}

#[track_caller]
fn assert_one_cat(data: &Dataset) {
    assert_eq!((boxes(data), kinds(data)), (vec![CAT.to_owned()], vec![]));
}

#[test]
fn other_spellings_of_a_name_are_paired() {
    let names = [
        ("red kite.png", "red%20kite"),
        ("red%20kite.png", "red kite"),
        ("cafe\u{301}.png", "caf\u{e9}"),
        ("IMG_1.png", "img_1"),
        ("a.png", "5d1e77c0-a"),
        ("a b.png", "5d1e77c0__a%20b"),
        ("a.png", "a.png"),
        ("a.mpo", "a"),
    ];
    for (image, label) in names {
        let image = format!("images/{image}");
        for (name, contents) in CONFIGURATIONS {
            assert_one_cat(
                &TestDirectory::new()
                    .picture(&image)
                    .file(&format!("labels/{label}.txt"), YOLO_CAT)
                    .file(name, contents)
                    .open(),
            );
        }
        let voc = TestDirectory::new();
        voc.picture(&image).file(&format!("Annotations/{label}.xml"), voc_file(&voc_cat()));
        assert_one_cat(&voc.file("ImageSets/Main/train.txt", &image).open());
        assert_one_cat(
            &TestDirectory::new()
                .picture(&image)
                .file("a.json", create_coco_file(&format!("{}.png", label.trim_end_matches(".png"))))
                .open(),
        );
    }
}

#[test]
fn an_exact_name_outranks_another_spelling_and_a_companion_file() {
    for (name, contents) in CONFIGURATIONS {
        let directory = TestDirectory::new();
        directory.picture("images/a.JPG").picture("images/a.MPO").file(name, contents);
        let data =
            directory.file("labels/a.txt", YOLO_CAT).file("labels/5d1e77c0-a.txt", "0 .5 .5 .1 .1").open();
        assert_eq!((boxes(&data), kinds(&data)), (vec![CAT.to_owned()], vec!["missing-picture"]));
    }
}

#[test]
fn a_label_directory_may_have_any_name() {
    for (labels, images) in
        [("voc_labels", "images"), ("ann", "data"), ("boxes/train", "photos/train"), ("xml", ".")]
    {
        let directory = TestDirectory::new();
        directory.picture(&format!("{images}/a.png")).file(&format!("{labels}/a.xml"), voc_file(&voc_cat()));
        assert_one_cat(&Dataset::open(directory.path(labels)).unwrap());
    }
    for (name, contents) in CONFIGURATIONS {
        let directory = TestDirectory::new();
        assert_one_cat(
            &directory
                .picture("images/a.png")
                .file("yolo_labels/a.txt", YOLO_CAT)
                .file(name, contents)
                .open(),
        );
    }
}

#[test]
fn a_list_finds_moved_images_but_not_namesakes() {
    let directory = TestDirectory::new();
    for id in ["a", "b"] {
        directory.picture(&format!("obj/{id}.png")).file(&format!("obj/{id}.txt"), YOLO_CAT);
    }
    directory
        .file("data.yaml", "train: train.txt\nval: val.txt\nnames: [cat]")
        .file("train.txt", "/content/train/a.png");
    let data = directory.file("val.txt", "C:\\set\\valid\\b.jpg").open();
    assert_eq!((splits(&data), kinds(&data)), (vec!["train: a".into(), "val: b".into()], vec![]));

    let data = directory.file("train.txt", "obj/a.png").file("val.txt", "obj/b.png\ndeleted/a.png").open();
    assert_eq!(
        (splits(&data), kinds(&data)),
        (vec!["train: a".into(), "val: b".into()], vec!["missing-picture"])
    );
}

#[test]
fn cvat_tracks_number_the_images_of_a_task_in_order() {
    let read = |size: usize| {
        let directory = TestDirectory::new();
        let track = r#"<track label="cat"><box frame="1" xtl="10" ytl="5" xbr="30" ybr="25"/></track>"#;
        directory.file(
            "annotations.xml",
            format!("<annotations><meta><task><size>{size}</size></task></meta>{track}</annotations>"),
        );
        directory.picture("images/IMG_7.jpg").picture("images/IMG_8.jpg").picture("images/IMG_9.jpg");
        Dataset::inspect(directory.root()).unwrap()
    };
    let data = read(3);
    let box_counts: Vec<_> = data.splits[0].samples.iter().map(|sample| sample.objects.len()).collect();
    assert_eq!((splits(&data), box_counts), (vec!["all: IMG_7 IMG_8 IMG_9".into()], vec![0, 1, 0]));
    assert_one_cat(&data);
    // With an image missing, the numbers could be off by one.
    assert_eq!(kinds(&read(4)), ["missing-picture"]);
}

#[test]
fn a_dataset_in_which_no_label_has_an_image_is_an_error() {
    let directory = TestDirectory::new();
    directory.picture("images/a.jpg").file("labels/b.txt", YOLO_CAT).file("classes.txt", "cat");
    directory.assert_refused(&["no label matches any image", "b.txt"]);

    let directory = TestDirectory::new();
    directory.picture("images/a.jpg").file("labels/b.xml", voc_file(&voc_cat()));
    let mut data = Dataset::open_labels(directory.root()).unwrap();
    data.check_images();
    let error = data.problems.iter().find(|problem| problem.severity == Severity::Error).unwrap();
    assert!(error.message.contains("no label matches any image"), "{error}");
}
