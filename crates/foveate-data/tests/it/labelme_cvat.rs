use base64::prelude::{BASE64_STANDARD, Engine};
use foveate_data::Format;
use serde_json::json;

use crate::support::*;

#[test]
fn labelme_shapes_give_their_enclosing_box() {
    let shape =
        |kind: &str, points: &[[u8; 2]]| json!({"label": "cat", "shape_type": kind, "points": points});
    let shapes = [
        shape("rectangle", &[[30, 25], [10, 5]]),
        shape("rectangle", &[[10, 5], [30, 5], [30, 25], [10, 25]]),
        shape("polygon", &[[10, 9], [20, 5], [30, 25]]),
        shape("circle", &[[20, 15], [26, 23]]),
        shape("point", &[[1, 1]]),
        shape("line", &[[1, 1], [9, 9]]),
    ];
    let directory = TestDirectory::new();
    let labels = json!({"shapes": shapes, "imagePath": "..\\shots\\b.jpg", "imageData": null});
    let data = directory.picture("shots/b.jpg").file("json/a.json", labels.to_string()).open();
    assert_eq!((data.format, boxes(&data)), (Format::LabelMe, vec![CAT.to_owned(); 4]));
    assert_eq!(kinds(&data).iter().filter(|kind| **kind == "skipped").count(), 2);
}

#[test]
fn labelme_takes_the_image_beside_it_or_else_the_embedded_one() {
    let (directory, embedded) = (TestDirectory::new(), scene(1, SIZE.0, SIZE.1));
    let labels = json!({"shapes": [], "imagePath": "a.jpg", "imageData": BASE64_STANDARD.encode(png(embedded.clone()))});
    let load = || directory.open().splits[0].samples[0].load_image().unwrap().into_image();
    directory.file("a.json", labels.to_string());
    assert!(load() == embedded);
    let out = TestDirectory::new();
    directory.open().write(out.root(), Format::Voc).unwrap();
    assert!(out.path("JPEGImages/a.png").is_file());
    directory.picture("a.jpg");
    assert!(load() != embedded);
}

fn cvat(inside: &str) -> TestDirectory {
    let meta = "<meta><task><labels><label><name>dog</name></label><label><name>cat</name></label></labels>\
                <original_size><width>100</width><height>50</height></original_size></task></meta>";
    let directory = TestDirectory::new();
    directory.file("annotations.xml", format!("<annotations>{meta}\n{inside}</annotations>"));
    directory
}

#[test]
fn cvat_shapes_give_their_enclosing_box() {
    let directory = cvat(
        r#"<image id="0" name="day/a.jpg" width="100" height="50">
           <box label="cat" xtl="10" ytl="5" xbr="30" ybr="25"/>
           <box label="cat" xtl="45" ytl="5" xbr="55" ybr="25" rotation="90"/>
           <polygon label="dog" points="10,9;20,5;30,25"/>
           <ellipse label="dog" cx="50" cy="15" rx="5" ry="10" rotation="90"/>
           <polyline label="dog" points="1,1;9,9"/></image>"#,
    );
    let data = directory.picture("images/day/a.jpg").picture("images/night/a.jpg").open();
    assert_eq!(boxes(&data), [CAT, "cat 40 10 60 20", "dog 10 5 30 25", "dog 40 10 60 20"]);
    assert_eq!((data.format, kinds(&data), data.problems[0].line), (Format::Cvat, vec!["skipped"], Some(7)));
    assert_eq!(data.splits[0].samples[0].picture.path(), directory.path("images/day/a.jpg"));
    assert_eq!(data.classes, ["dog", "cat"]);
    cvat(r#"<image name="a.jpg"><box label="cat" xtl="1"/></image>"#)
        .assert_refused(&["annotations.xml:2", "no ytl"]);
}

#[test]
fn cvat_tracks_give_a_box_per_frame_until_they_leave() {
    let shape = |frame, outside| {
        format!(r#"<box frame="{frame}" outside="{outside}" xtl="10" ytl="5" xbr="30" ybr="25"/>"#)
    };
    let directory =
        cvat(&format!(r#"<track label="cat">{}{}{}</track>"#, shape(1, 0), shape(2, 0), shape(3, 1)));
    for frame in 0..4 {
        directory.picture(&format!("images/frame_00000{frame}.PNG"));
    }
    let data = directory.open();
    assert_eq!(
        data.splits[0].samples.iter().map(|sample| sample.objects.len()).collect::<Vec<_>>(),
        [0, 1, 1, 0]
    );
    assert_eq!(boxes(&data), [CAT, CAT]);
}
