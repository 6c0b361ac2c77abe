use foveate_data::{Dataset, Format};
use serde_json::{Value, json};

use crate::support::*;

fn labels() -> Value {
    json!({
        "categories": [{"id": 90, "name": "dog"}, {"id": 0, "name": "cat"}],
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 7, "category_id": 0, "bbox": [10, 5, 20, 20]}],
    })
}

fn set(change: impl Fn(&mut Value)) -> TestDirectory {
    let (directory, mut labels) = (TestDirectory::new(), labels());
    change(&mut labels);
    directory.picture("images/a.jpg").file("annotations/labels.json", format!("{labels:#}"));
    directory
}

fn push(list: &mut Value, record: Value) {
    list.as_array_mut().unwrap().push(record);
}

#[test]
fn ids_are_keys_and_optional_fields_are_optional() {
    let directory = set(|_| ());
    for path in [directory.root(), &directory.path("annotations/labels.json")] {
        let data = Dataset::open(path).unwrap();
        assert_eq!(
            (data.format, boxes(&data), splits(&data)),
            (Format::Coco, vec![CAT.into()], vec!["all: 7".into()])
        );
        assert_eq!(data.splits[0].category_id_of_each(&data.classes), [0, 90]);
        assert_eq!(data.splits[0].coco_image_ids(), [json!(7)]);
    }
}

#[test]
fn image_ids_stay_as_written_and_annotation_ids_do_not_matter() {
    let directory = set(|labels| {
        labels["images"][0]["id"] = json!("007");
        let record =
            |x: &str| json!({"id": 0, "image_id": "007", "category_id": "0", "bbox": [x, 5, 20, 20]});
        labels["annotations"] = json!([record("10"), record("50")]);
    });
    assert_eq!(boxes(&directory.open()), [CAT, "cat 50 5 70 25"]);
    assert_eq!(directory.open().splits[0].coco_image_ids(), [json!("007")]);
}

#[test]
fn roboflows_parent_category_is_not_a_class() {
    for parent in ["pets", "cat"] {
        let directory = set(|labels| {
            let child = |id, name| json!({"id": id, "name": name, "supercategory": parent});
            labels["categories"] =
                json!([{"id": 0, "name": parent, "supercategory": "none"}, child(1, "ant"), child(2, "cat")]);
            labels["annotations"][0]["category_id"] = json!(2);
        });
        let data = directory.open();
        assert_eq!(
            (data.splits[0].category_id_of_each(&data.classes), boxes(&data)),
            (vec![1, 2], vec![CAT.into()])
        );
    }
}

#[test]
fn broken_references_name_their_record() {
    set(|labels| push(&mut labels["images"], json!({"id": 7, "file_name": "b.jpg"}))).assert_refused(&[
        "labels.json:",
        "images[1]",
        "repeated",
    ]);
    set(|labels| labels["annotations"][0]["image_id"] = json!(8))
        .assert_refused(&["annotations[0]", "no image"]);
    set(|labels| labels["annotations"][0]["category_id"] = json!(1))
        .assert_refused(&["annotations[0]", "no category"]);
    set(|labels| labels["annotations"][0]["bbox"] = json!([1, 2, 3]))
        .assert_refused(&["annotations[0]", "3 numbers"]);
    set(|_| ())
        .file("annotations/labels.json", "{\"images\": [\n{\"id\": NaN")
        .assert_refused(&["labels.json:2", "NaN"]);
}

#[test]
fn a_crowd_is_neither_object_nor_background_and_a_polygon_gives_a_box() {
    let directory = set(|labels| {
        labels["annotations"][0]["iscrowd"] = json!(1);
        push(
            &mut labels["annotations"],
            json!({"image_id": 7, "category_id": 0, "segmentation": [[50, 9, 70, 5, 60, 25]]}),
        );
    });
    let labels = directory.open().splits[0].samples[0].training_labels();
    assert_eq!(labels.ignored, [[10.0, 5.0, 30.0, 25.0].into()]);
    assert_eq!(
        labels.objects.iter().map(|object| object.bounds.to_array()).collect::<Vec<_>>(),
        [[50.0, 5.0, 70.0, 25.0]]
    );
}

#[test]
fn splits_match_classes_by_name_and_find_their_own_images() {
    let mut other = labels();
    other["categories"] = json!([{"id": 0, "name": "dog"}, {"id": 5, "name": "cat"}]);
    other["annotations"][0]["category_id"] = json!(5);
    let benchmark = [
        "annotations/instances_train2017.json",
        "annotations/instances_val2017.json",
        "train2017",
        "val2017",
    ];
    for [train, val, train_images, val_images] in
        [benchmark, ["train/_annotations.coco.json", "valid/_annotations.coco.json", "train", "valid"]]
    {
        let directory = TestDirectory::new();
        directory.file(train, labels().to_string()).file(val, other.to_string());
        directory.picture(&format!("{train_images}/a.jpg")).picture(&format!("{val_images}/a.jpg"));
        directory
            .file("annotations/captions.json", r#"{"images": [], "annotations": []}"#)
            .file("annotations/val_results.json", "[]");
        let data = directory.open();
        assert_eq!(
            (splits(&data), boxes(&data)),
            (vec!["train: 7".into(), "val: 7".into()], vec![CAT.into(); 2])
        );
        assert!(data.splits[1].samples[0].picture.path().starts_with(directory.path(val_images)));
        assert_eq!(data.splits[1].category_id_of_each(&data.classes), [5, 0]);
        assert_eq!(splits(&Dataset::open(directory.path(val)).unwrap()), ["val: 7"]);
        directory.file(val, "").assert_refused(&[val, "bad JSON"]);
    }
}
