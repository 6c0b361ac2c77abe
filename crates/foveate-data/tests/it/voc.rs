use foveate_data::{Dataset, Format};

use crate::support::*;

#[test]
fn corners_count_from_one_in_any_order_and_keep_their_fraction() {
    let padded = "<object><bndbox><ymax> 25.0 </ymax><xmax>\n48.5\n</xmax><ymin>6</ymin><xmin>0</xmin></bndbox>\
                  <pose/><difficult/><name> a &amp; b </name></object>";
    let data = voc_set(&(voc_object("cat", [30, 25, 11, 6]) + padded)).open();
    assert_eq!(boxes(&data), [CAT, "a & b -1 5 48.5 25"]);
    assert_eq!((data.format, kinds(&data)), (Format::Voc, vec![]));
    assert_eq!(data.classes, ["a & b", "cat"]);
}

#[test]
fn only_an_objects_own_box_and_flag_count() {
    let part = voc_object("head", [1, 1, 5, 5]).replace("object>", "part>");
    let object = voc_cat().replace("<name>", &format!("{part}<difficult>1</difficult><name>"));
    let data = voc_set(&(object + &voc_object("dog", [1, 1, 9, 9]))).open();
    assert_eq!(boxes(&data), [CAT, "dog 0 0 9 9"]);
    assert_eq!(
        data.splits[0].samples[0].objects.iter().map(|object| object.difficult).collect::<Vec<_>>(),
        [true, false]
    );
}

#[test]
fn all_errors_are_listed_at_once_with_their_lines() {
    let bad = [
        voc_object("", [1, 1, 9, 9]),
        "<object><name>a</name></object>\n".into(),
        voc_cat().replace("30", "NaN"),
    ];
    let directory = voc_set(&bad.concat());
    directory
        .picture("JPEGImages/b.jpg")
        .file("Annotations/b.xml", "")
        .file("Annotations/c.xml", "<annotation>\n<object>");
    directory.assert_refused(&[
        "5 errors",
        "a.xml:2: the object has no <name>",
        "a.xml:3",
        "a.xml:4",
        "finite",
        "b.xml",
        "c.xml:2",
    ]);
}

#[test]
fn faulty_boxes_are_named_scored_as_written_and_mended_for_training() {
    let corners = [[91, 41, 120, 60], [7, 7, 7, 7], [201, 1, 220, 9], [11, 6, 30, 25], [11, 6, 30, 25]];
    let data = voc_set(&corners.map(|corners| voc_object("cat", corners)).concat()).open();
    let found: Vec<_> =
        data.problems.iter().map(|problem| (problem.kind.name(), problem.line.unwrap())).collect();
    assert_eq!(found, [("clipped-box", 2), ("empty-box", 3), ("outside-box", 4), ("duplicate-box", 6)]);
    assert_eq!((boxes(&data).len(), &*boxes(&data)[0]), (5, "cat 90 40 120 60"));
    let mended = data.splits[0].samples[0].training_labels().objects;
    let mended: Vec<_> = mended.iter().map(|object| object.bounds.to_array()).collect();
    assert_eq!(mended, [[90.0, 40.0, 100.0, 50.0], [10.0, 5.0, 30.0, 25.0]]);
}

#[test]
fn a_stated_size_is_the_images_or_zero() {
    let with_size = |side: u32| {
        voc_set(&format!("<size><width>{side}</width><height>{side}</height></size>{}", voc_cat()))
    };
    let sample = &with_size(0).open().splits[0].samples[0];
    assert_eq!((sample.width, sample.height), SIZE);
    with_size(64).assert_refused(&["a.xml:2", "64x64", "100x50"]);
}

#[test]
fn pairing_is_by_stem_and_only_then_by_filename() {
    let named = |name: &str| voc_file(&format!("<filename>{name}</filename>{}", voc_cat()));
    let directory = TestDirectory::new();
    directory.picture("a.jpg").picture("b.jpg").picture("c.jpg").picture("d.jpg");
    directory
        .file("a.xml", named("b.jpg"))
        .file("b.xml", voc_file(""))
        .file("old.xml", named("C:\\shots\\c.jpg"));
    let data = directory.file("gone.xml", named("b.jpg")).open();
    let samples = data.splits[0].samples.iter();
    let pairs: Vec<_> =
        samples.map(|sample| (sample.picture.path().to_owned(), sample.objects.len())).collect();
    assert_eq!(
        pairs,
        [("a.jpg", 1), ("b.jpg", 0), ("c.jpg", 1), ("d.jpg", 0)]
            .map(|(name, count)| (directory.path(name), count))
    );
    assert_eq!(kinds(&data), ["missing-label", "missing-picture"]);
}

#[test]
fn splits_come_from_lists_and_masks_are_not_images() {
    let directory = TestDirectory::new();
    for id in ["a", "b", "c", "d"] {
        directory.picture(&format!("JPEGImages/{id}.jpg")).picture(&format!("SegmentationClass/{id}.png"));
        directory.file(&format!("Annotations/{id}.xml"), voc_file(&voc_cat()));
    }
    directory.file("ImageSets/Main/train.txt", "b\na\nb\nlost\n").file("ImageSets/Main/val.txt", "c.jpg");
    directory.file("ImageSets/Main/cat_train.txt", "a 1").file("train.txt", "JPEGImages/a.jpg");
    let data = directory.open();
    assert_eq!(splits(&data), ["train: b a", "val: c"]);
    assert_eq!(kinds(&data), ["missing-picture", "repeated-picture", "unlisted"]);
    assert_eq!(data.default_split().unwrap().name, "val");
    assert!(data.split("test").unwrap_err().to_string().contains("the set has train, val"));
}

#[test]
fn splits_come_from_directories_however_they_are_spelled() {
    for layout in
        [["SPLIT/", "SPLIT/"], ["SPLIT/images/", "SPLIT/labels/"], ["images/SPLIT/", "annotations/SPLIT/"]]
    {
        let directory = TestDirectory::new();
        for (split, name) in [("Training", "cat"), ("validation", "ant"), ("test2017", "cat")] {
            let [images, labels] = layout.map(|directory| directory.replace("SPLIT", split));
            directory
                .picture(&format!("{images}a.jpg"))
                .file(&format!("{labels}a.xml"), voc_file(&voc_object(name, [11, 6, 30, 25])));
        }
        let data = directory.open();
        assert_eq!(splits(&data), ["train: a", "val: a", "test: a"]);
        assert_eq!(
            (boxes(&data), kinds(&data)),
            (vec![CAT.into(), "ant 10 5 30 25".into(), CAT.into()], vec!["untrained-class"])
        );
        assert!(data.splits[1].samples[0].picture.path().to_string_lossy().contains("validation"));
    }
}

#[test]
fn the_directory_of_labels_stands_for_the_set() {
    let directory = voc_set(&voc_cat());
    directory.file("labels/a.txt", "0 .5 .5 1 1").file("classes.txt", "dog");
    assert_eq!((boxes(&directory.open()), kinds(&directory.open())), (vec![CAT.into()], vec!["skipped"]));
    assert_eq!(boxes(&Dataset::open(directory.path("labels")).unwrap()), ["dog 0 0 100 50"]);
}

#[test]
fn only_the_benchmark_is_voc2007() {
    let is_benchmark = |directory: &str, class| {
        voc_set(&format!("<folder>{directory}</folder>{}", voc_object(class, [1, 1, 9, 9]))).open().is_voc2007
    };
    assert_eq!(
        [is_benchmark("VOC2007", "cat"), is_benchmark("VOC2007", "helmet"), is_benchmark("VOC2012", "cat")],
        [true, false, false]
    );
}
