//! The figures and the paths in a run's report.

use std::fs;

use foveate::{BoundingBox, Dataset, Model};
use serde_json::Value;

use crate::support::TestDirectory;

/// The cells of the row of the class table that starts with `class`.
fn parse_class_row<'a>(page: &'a str, class: &str) -> Vec<&'a str> {
    let row = page.split_once(&format!("<tr><td>{class}</td><td>")).unwrap().1;
    row.split_once("</td></tr>").unwrap().0.split("</td><td>").collect()
}

#[test]
fn precision_and_recall_are_those_counted_from_detect_on_weak_models() {
    let (clamped, detection_counts): (Vec<_>, Vec<_>) =
        [2, 4, 8].map(assert_report_matches_detect).into_iter().unzip();
    assert!(
        clamped.contains(&true) && detection_counts.iter().any(|&count| count > 0),
        "{clamped:?} {detection_counts:?}"
    );
}

/// Trains for `epochs`. Returns whether a threshold was clamped, and how many detections were counted.
fn assert_report_matches_detect(epochs: usize) -> (bool, usize) {
    let directory = TestDirectory::new(64);
    directory.run(&format!("train shapes TINY --epochs {epochs} --lr 0.01 --out run"), 0);
    let data = Dataset::open(directory.path("shapes")).unwrap();
    let thresholds = Model::open(directory.path("run")).unwrap().thresholds.unwrap();

    let (lines, _) = directory.run("detect shapes --model run --device cpu --json", 0);
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (page, mut total_count) = (directory.text("run/report.html"), 0);
    for (class, name) in data.classes.iter().enumerate() {
        let (mut hit_count, mut detection_count, mut object_count) = (0, 0, 0);
        for sample in &data.split("val").unwrap().samples {
            let mut unmatched: Vec<_> =
                sample.objects.iter().filter(|object| object.class == class).collect();
            object_count += unmatched.len();
            let line =
                lines.iter().find(|line| sample.picture.path().ends_with(line["image"].as_str().unwrap()));
            for found in
                line.unwrap()["detections"].as_array().unwrap().iter().filter(|own| own["class"] == *name)
            {
                let bounds: BoundingBox<f64> = serde_json::from_value(found["box"].clone()).unwrap();
                let hit = unmatched.iter().position(|object| object.bounds.iou(&bounds) >= 0.5);
                hit_count += hit.map(|index| unmatched.remove(index)).iter().count();
                detection_count += 1;
            }
        }
        let ratio = |total: usize| {
            if total == 0 { "–".into() } else { format!("{:.3}", hit_count as f64 / total as f64) }
        };
        let expected = [ratio(detection_count), ratio(object_count), format!("{:.2}", thresholds[class])];
        assert_eq!(parse_class_row(&page, name)[2..], expected, "{name}");
        total_count += detection_count;
    }
    assert!(!page.contains("Likely mistakes"));
    (thresholds.contains(&0.1), total_count)
}

#[test]
fn pages_hold_no_absolute_path() {
    let directory = TestDirectory::new(8);
    fs::copy(directory.path("shapes/JPEGImages/00000.jpg"), directory.path("shapes/JPEGImages/00008.jpg"))
        .unwrap();
    directory.run("train shapes TINY --epochs 1 --out run", 0);
    let arguments = ["check".into(), directory.path("shapes"), "--out".into(), "page".into()];
    assert!(directory.command("").args(arguments).output().unwrap().status.success());
    let shapes = directory.path("shapes");
    let directory_name = shapes.parent().unwrap().file_name().unwrap().to_str().unwrap();
    for page in ["run/report.html", "page/index.html"].map(|name| directory.text(name)) {
        assert!(page.contains("00000.jpg in train") && !page.contains(directory_name));
    }
}
