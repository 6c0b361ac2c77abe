//! `check`, `convert`, and `eval` on result files.

use std::fs;

use serde_json::json;

use crate::support::TestDirectory;

#[test]
fn check_counts_and_exits_one_only_for_errors() {
    let directory = TestDirectory::new(8);
    let clean = directory.json("check shapes");
    assert_eq!(
        (&clean["format"], &clean["classes"]),
        (&json!("voc"), &json!(["circle", "square", "triangle"]))
    );
    assert_eq!((&clean["splits"]["train"]["images"], &clean["problems"]), (&json!(8), &json!([])));

    fs::copy(directory.path("shapes/JPEGImages/00000.jpg"), directory.path("shapes/JPEGImages/00008.jpg"))
        .unwrap();
    assert_eq!(directory.json("check shapes")["problems"][0]["kind"], "leak");

    fs::write(directory.path("shapes/Annotations/00001.xml"), "<annotation>\n<object/></annotation>")
        .unwrap();
    let (stdout, stderr) = directory.run("check shapes --json", 1);
    let problem = &serde_json::from_str::<serde_json::Value>(&stdout).unwrap()["problems"][0];
    assert_eq!((&problem["kind"], &problem["line"]), (&json!("bad-label"), &json!(2)));
    assert!(stderr.contains("00001.xml:2"), "{stderr}");
}

#[test]
fn the_page_of_labels_keeps_names_as_text_and_overwrites_nothing() {
    let directory = TestDirectory::new(8);
    directory.edit_labels("circle", "&lt;script&gt;&#x9b;");
    let (stdout, _) = directory.run("check shapes --out page --draw 5", 0);
    let page = directory.text("page/index.html");
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !stdout.contains('\u{9b}'));
    assert_eq!(
        (page.matches("<img").count(), fs::read_dir(directory.path("page/pictures")).unwrap().count()),
        (5, 5)
    );
    directory.assert_fails("check shapes --out page", 1, "already exists");
}

#[test]
fn convert_keeps_the_counts_and_applies_class_rules() {
    let directory = TestDirectory::new(8);
    let original = directory.json("check shapes");
    for format in ["coco", "yolo", "kitti", "labelme", "cvat"] {
        directory.run(&format!("convert shapes {format} --to {format}"), 0);
        let copy = directory.json(&format!("check {format}"));
        assert_eq!((&copy["format"], &copy["splits"]), (&json!(format), &original["splits"]));
    }
    directory.run("convert shapes round --to kitti --rename circle=round --keep round", 0);
    let kept = directory.json("check round");
    assert_eq!(kept["classes"], json!(["round"]));
    assert_eq!(kept["splits"]["train"]["boxes"], original["splits"]["train"]["boxes_by_class"][0]);
    directory.assert_fails("convert shapes coco --to voc", 1, "already exists");
}

#[test]
fn a_submission_scores_as_its_model_did_without_the_images() {
    let directory = TestDirectory::with_trained_model();
    let model = "--model trained.safetensors --device cpu";
    let protocols = ["voc07", "voc12", "coco", "kitti"];
    let map =
        |arguments: String| directory.json(&format!("eval shapes {arguments}"))["map"].as_f64().unwrap();
    let expected =
        protocols.map(|protocol| map(format!("{model} --protocol {protocol} --submission {protocol}")));
    directory.run(
        &format!("eval shapes {model} --protocol kitti --unlabelled shapes/JPEGImages --submission all"),
        0,
    );
    assert_eq!(
        fs::read_dir(directory.path("all")).unwrap().count(),
        fs::read_dir(directory.path("shapes/JPEGImages")).unwrap().count()
    );

    fs::remove_dir_all(directory.path("shapes/JPEGImages")).unwrap();
    for (protocol, expected) in protocols.into_iter().zip(expected) {
        let found = map(format!("--detections {protocol} --protocol {protocol}"));
        assert!((found - expected).abs() < 1e-6, "{protocol}: {found} against {expected}");
    }
    assert!(expected[1] > 0.3, "{expected:?}");
    directory.assert_fails("eval shapes --detections voc12 --split val", 1, "is in the split test, not val");
    directory.assert_fails(&format!("eval shapes {model}"), 1, "no usable image");
    directory.run(&format!("eval shapes {model} --detections coco"), 2);
}
