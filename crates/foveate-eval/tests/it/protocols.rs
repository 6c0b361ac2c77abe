use foveate_data::{BoundingBox, Object, Region, Sample};
use foveate_eval::{Detection, Protocol, Scores, evaluate};

use crate::{assert_close, names, ranked, row, square};

fn score(sample: &Sample, detections: &[Detection], protocol: Protocol) -> Scores {
    evaluate(&names(&["Car", "Van"]), std::slice::from_ref(sample), detections, protocol).unwrap()
}

#[test]
fn each_protocol_averages_precision_its_own_way() {
    // Right, wrong, right: precision 1 up to recall 1/3, and 2/3 up to 2/3.
    let map = |protocol| score(&row(3), &ranked([0, 9, 1].map(square)), protocol).map;
    assert_close(map(Protocol::Voc12), (1.0 + 2.0 / 3.0) / 3.0);
    assert_close(map(Protocol::Voc07), (4.0 + 3.0 * 2.0 / 3.0) / 11.0);
    assert_close(map(Protocol::Coco), (34.0 + 33.0 * 2.0 / 3.0) / 101.0);
    assert_close(map(Protocol::Kitti), 2.0 / 3.0 / 40.0);
}

#[test]
fn voc07_has_the_devkits_recall_steps() {
    let map = |found| score(&row(10), &ranked((0..found).map(square)), Protocol::Voc07).map;
    assert_close(map(3), 3.0 / 11.0);
    assert_close(map(6), 7.0 / 11.0);
    assert_close(map(7), 8.0 / 11.0);
}

#[test]
fn voc_matches_at_exactly_a_half_and_has_no_second_choice() {
    assert_close(score(&row(1), &ranked([BoundingBox::new(0.0, 0.0, 25.0, 50.0)]), Protocol::Voc12).map, 1.0);
    let mut pair = row(1);
    pair.objects.push(Object::new(0, square(0).translate(5.0, 0.0)));
    let twice = ranked([square(0); 2]);
    assert_close(score(&pair, &twice, Protocol::Voc12).map, 0.5);
    assert_close(score(&pair, &twice, Protocol::Coco).metric("AP50").unwrap(), 1.0);
}

#[test]
fn difficult_boxes_and_crowds_count_as_nothing() {
    let inside = BoundingBox::new(200.0, 0.0, 210.0, 10.0);
    let mut sample = row(3);
    (sample.objects[1].difficult, sample.objects[2].crowd) = (true, true);
    for protocol in [Protocol::Voc07, Protocol::Voc12, Protocol::Coco] {
        assert_close(score(&sample, &ranked([square(1), inside, inside, square(0)]), protocol).map, 1.0);
    }
}

#[test]
fn a_class_with_no_object_is_left_out_and_no_detection_scores_zero() {
    for protocol in Protocol::ALL {
        let scores = score(&row(2), &[], protocol);
        assert_eq!((scores.map, scores.classes[0].ap, scores.classes[1].ap), (0.0, Some(0.0), None));
        assert!(scores.notes[0].ends_with("Van"));
        assert_eq!(serde_json::to_value(&scores).unwrap()["classes"], serde_json::json!({"Car": 0.0}));
        assert_eq!(evaluate(&[], &[], &[], protocol).unwrap().map, 0.0);
    }
}

#[test]
fn coco_sizes_come_from_the_masks_area() {
    let mut sample = row(1);
    sample.objects[0].area = Some(100.0);
    // An IoU of 0.72 passes five of the ten thresholds.
    let scores = score(&sample, &ranked([BoundingBox::new(0.0, 0.0, 36.0, 50.0)]), Protocol::Coco);
    for (name, expected) in
        [("AP", 0.5), ("AP50", 1.0), ("AP75", 0.0), ("APs", 0.5), ("APm", -1.0), ("AR1", 0.5)]
    {
        assert_close(scores.metric(name).unwrap(), expected);
    }
    assert_eq!(scores.metrics.len(), 12);
}

#[test]
fn coco_breaks_ties_by_image_id() {
    let samples = [("10", 0), ("9", 1)].map(|(id, count)| Sample { id: id.into(), ..row(count) });
    let detections = [0, 1].map(|sample| Detection { sample, class: 0, score: 0.5, bounds: square(0) });
    assert_close(evaluate(&names(&["a"]), &samples, &detections, Protocol::Coco).unwrap().map, 1.0);
}

#[test]
fn cocos_cap_stays_in_its_figures_and_is_said_where_it_bites() {
    let scores = score(&row(400), &ranked((0..400).map(square)), Protocol::Coco);
    assert_close(scores.map, 26.0 / 101.0);
    assert_close(scores.metric("AP_uncapped").unwrap(), 1.0);
    assert_close(score(&row(400), &ranked((0..400).map(square)), Protocol::Voc12).map, 1.0);
}

#[test]
fn kitti_pardons_vans_dont_care_areas_and_small_boxes() {
    let small = BoundingBox::from_corner(9000.0, 0.0, 50.0, 24.0);
    let detections =
        ranked([square(80), square(81), square(82), small].into_iter().chain((0..80).map(square)));
    let mut sample = row(80);
    assert_close(score(&sample, &detections, Protocol::Kitti).map, 80.0 / 83.0);
    sample.objects.push(Object::new(1, square(80)));
    sample.regions = [("DontCare", 81), ("van", 82)]
        .map(|(name, object_index)| Region { name: name.into(), bounds: square(object_index) })
        .into();
    assert_close(score(&sample, &detections, Protocol::Kitti).map, 1.0);
}

#[test]
fn kitti_levels_include_the_easier_ones_and_overlap_is_strict() {
    let mut sample = row(160);
    sample.objects[80..].iter_mut().for_each(|object| object.occluded = 2);
    let scores = score(&sample, &ranked((0..80).map(square)), Protocol::Kitti);
    for (name, expected) in
        [("Car/easy", 1.0), ("Car/moderate", 1.0), ("Car/hard", 0.5), ("Car/hard/AP11", 6.0 / 11.0)]
    {
        assert_close(scores.metric(name).unwrap(), expected);
    }
    let at_the_limit = (0..80)
        .map(|object_index| BoundingBox { x2: square(object_index).x1 + 35.0, ..square(object_index) });
    assert_close(score(&sample, &ranked(at_the_limit), Protocol::Kitti).map, 0.0);
}

#[test]
fn nonsense_is_an_error_and_not_a_panic() {
    let sound = ranked([square(0)])[0];
    for bad in [
        Detection { sample: 1, ..sound },
        Detection { class: 1, ..sound },
        Detection { score: f64::NAN, ..sound },
    ] {
        assert!(evaluate(&names(&["a"]), &[row(1)], &[bad], Protocol::Coco).is_err());
    }
}

#[test]
fn coco_scores_images_of_ten_thousand_boxes() {
    let samples = vec![row(10_000); 4];
    let in_image =
        |sample| ranked((0..10_000).map(square)).into_iter().map(move |own| Detection { sample, ..own });
    let detections: Vec<_> = (0..4).flat_map(in_image).collect();
    let scores = evaluate(&names(&["a"]), &samples, &detections, Protocol::Coco).unwrap();
    assert_close(scores.map, 2.0 / 101.0);
    assert_close(scores.uncapped_map(), 1.0);
}

#[test]
fn detections_of_a_class_that_an_image_does_not_label_are_ignored() {
    let samples = [Sample { unlabelled_classes: [0].into(), ..row(0) }, row(80)];
    let mut detections = ranked([90, 91].into_iter().chain(0..80).map(square));
    detections[2..].iter_mut().for_each(|detection| detection.sample = 1);
    for protocol in Protocol::ALL {
        assert_close(evaluate(&names(&["Car"]), &samples, &detections, protocol).unwrap().map, 1.0);
        let analysis = foveate_eval::analyse(&names(&["Car"]), &samples, &detections, protocol).unwrap();
        assert_eq!(analysis.thresholds[0].unwrap().precision, 1.0);
        assert!(analysis.worst_pictures.is_empty() && analysis.errors.iter().all(|kind| kind.count == 0));
    }
}
