//! What particular labelling tools add to a format.

use foveate_data::{Dataset, Format};
use serde_json::{Value, json};

use crate::support::*;

/// A COCO dataset with the single image `a.jpg` and one annotation that has `fields`.
fn create_coco_dataset(mut fields: Value) -> TestDirectory {
    (fields["image_id"], fields["category_id"]) = (json!(1), json!(1));
    let labels = json!({
        "categories": [{"id": 1, "name": "cat"}],
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [fields],
    });
    let directory = TestDirectory::new();
    directory.picture("a.jpg").file("labels.json", labels.to_string());
    directory
}

#[test]
fn voc_objects_may_be_wrapped_and_hold_several_boxes() {
    let two_boxes = voc_cat()
        .replace("</object>", &voc_object("cat", [1, 1, 9, 9]).replace("<object><name>cat</name>", ""));
    assert_eq!(boxes(&voc_set(&format!("<objects>{two_boxes}</objects>")).open()), [CAT, "cat 0 0 9 9"]);
}

#[test]
fn rotated_boxes_give_their_enclosing_box() {
    let attribute =
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object>";
    let cvat = voc_object("cat", [11, 21, 50, 30]).replace("</object>", attribute);
    let rolabelimg = "<object><name>cat</name><robndbox><cx>30</cx><cy>25</cy><w>40</w><h>10</h>\
                      <angle>0.5235988</angle></robndbox></object>";
    assert_eq!(
        boxes(&voc_set(&(cvat + rolabelimg)).open()),
        ["cat 25 5 35 45", "cat 10.179 10.67 49.821 39.33"]
    );
    let coco = create_coco_dataset(json!({"bbox": [10, 20, 40, 10], "attributes": {"rotation": 270.0}}));
    assert_eq!(boxes(&coco.open()), ["cat 25 5 35 45"]);
}

#[test]
fn a_coco_mask_gives_a_box_and_an_invalid_bbox_is_named() {
    let read = |counts: Value| {
        boxes(&create_coco_dataset(json!({"segmentation": {"size": [50, 100], "counts": counts}})).open())
    };
    assert_eq!(read(json!([505, 20, 30, 10, 40, 20, 4375])), ["cat 10 5 13 25"]);
    // The same mask as pycocotools compresses it.
    assert_eq!(read(json!("i?d0n0F::_W4")), ["cat 10 5 13 25"]);
    assert_eq!(read(json!([545.0, "10", 4445])), ["cat 10 0 12 50"]);
    create_coco_dataset(json!({"segmentation": {"size": [0, 0], "counts": [1, 1]}}))
        .assert_refused(&["covers 2 pixels"]);
    create_coco_dataset(json!({"bbox": {"x": 1}}))
        .assert_refused(&["annotations[0]: bbox", "[x, y, width, height]"]);
}

#[test]
fn fractions_in_a_pixel_format_are_an_error() {
    create_coco_dataset(json!({"bbox": [0.1, 0.2, 0.3, 0.4]})).assert_refused(&["labels.json", "fractions"]);
    let fractions = voc_cat()
        .replace(">11<", ">0.1<")
        .replace(">6<", ">0.2<")
        .replace(">30<", ">0.5<")
        .replace(">25<", ">0.7<");
    voc_set(&fractions).assert_refused(&["a.xml:2", "fractions"]);
    assert_eq!(boxes(&voc_set(&(voc_cat() + &fractions)).open()).len(), 2);
}

#[test]
fn labelme_groups_are_one_object_and_reserved_labels_are_no_class() {
    let shape = |label, group_id: Option<u8>, points: [[u8; 2]; 2]| json!({"label": label, "group_id": group_id, "points": points});
    let shapes = [
        shape("cat", Some(0), [[10, 5], [15, 9]]),
        shape("dog", Some(0), [[1, 1], [9, 9]]),
        shape("__ignore__", None, [[60, 10], [90, 40]]),
        shape("cat", Some(0), [[20, 20], [30, 25]]),
        shape("cat", None, [[40, 5], [50, 9]]),
        shape("cat", None, [[40, 15], [50, 19]]),
        shape("_background_", None, [[0, 0], [99, 49]]),
    ];
    let (directory, copy) = (TestDirectory::new(), TestDirectory::new());
    let data = directory.picture("a.jpg").file("a.json", json!({"shapes": shapes}).to_string()).open();
    data.write(copy.root(), Format::LabelMe).unwrap();
    for data in [data, copy.open()] {
        assert_eq!(boxes(&data), [CAT, "dog 1 1 9 9", "cat 40 5 50 9", "cat 40 15 50 19"]);
        assert_eq!(data.splits[0].samples[0].training_labels().ignored, [[60.0, 10.0, 90.0, 40.0].into()]);
    }
}

#[test]
fn exif_orientation_is_decided_once_for_a_label_file() {
    let read = |contributor: &str, second_box: [u8; 4]| {
        let image = |id: u8| json!({"id": id, "file_name": format!("{id}.jpg"), "width": 100, "height": 50});
        let annotation = |id: u8, bbox| json!({"image_id": id, "category_id": 1, "bbox": bbox});
        let labels = json!({
            "info": {"contributor": contributor},
            "categories": [{"id": 1, "name": "cat"}],
            "images": [image(1), image(2)],
            "annotations": [annotation(1, [10, 5, 20, 20]), annotation(2, second_box)],
        });
        let (directory, jpeg) = (TestDirectory::new(), oriented_jpeg(&scene(1, 100, 50), 6));
        directory.file("1.jpg", &jpeg).file("2.jpg", &jpeg).file("labels.json", labels.to_string());
        boxes(&directory.open()).remove(0)
    };
    assert_eq!(read("Label Studio", [10, 5, 20, 20]), CAT);
    assert_eq!(read("", [10, 70, 20, 20]), CAT);
    assert_eq!(read("", [70, 10, 20, 20]), "cat 25 10 45 30");
}

#[test]
fn lists_per_class_give_the_splits() {
    let directory = TestDirectory::new();
    for id in ["a", "b c", "d"] {
        directory
            .picture(&format!("JPEGImages/{id}.jpg"))
            .file(&format!("Annotations/{id}.xml"), voc_file(&voc_cat()));
    }
    directory
        .file("ImageSets/Main/cat_train.txt", "a.jpg 1\nb c.jpg -1")
        .file("ImageSets/Main/cat_val.txt", "d.jpg 1");
    let data = directory
        .file("ImageSets/Main/big_dog_train.txt", "a -1")
        .file("ImageSets/Main/big_dog_val.txt", "b c 1\nd  1")
        .open();
    assert_eq!((splits(&data), kinds(&data)), (vec!["train: a b c".into(), "val: d".into()], vec![]));
}

#[test]
fn classes_that_look_alike_are_reported() {
    let read = |names: [&str; 2]| -> Dataset {
        voc_set(&names.map(|name| voc_object(name, [1, 1, 9, 9])).concat()).open()
    };
    for names in [
        ["a b", "a\u{a0}b"],
        ["Car", "car"],
        ["caf\u{e9}", "cafe\u{301}"],
        ["ab", "a\u{200b}b"],
        ["a_b", "a  b"],
    ] {
        assert_eq!(kinds(&read(names)), ["similar-classes"], "{names:?}");
    }
    assert!(read(["a b", "a\u{a0}b"]).problems[0].message.contains("\"a\\u{a0}b\""));
    for names in [["a", "A"], ["-10", "10"], ["1-2", "12"]] {
        assert_eq!(kinds(&read(names)), [""; 0], "{names:?}");
    }
}
