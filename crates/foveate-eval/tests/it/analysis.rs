use foveate_data::Sample;
use foveate_eval::{Detection, Protocol, analyse, analyse_at_thresholds, best_thresholds, map_interval};

use crate::{assert_close, names, ranked, row, square};

#[test]
fn the_best_threshold_lies_in_the_gap_after_the_best_f1() {
    let scored = [(0, 0.9), (8, 0.8), (1, 0.7), (9, 0.3), (7, 0.2)];
    let detections = scored.map(|(object_index, score)| Detection {
        sample: 0,
        class: 0,
        score,
        bounds: square(object_index),
    });
    let thresholds = best_thresholds(&names(&["a", "b"]), &[row(2)], &detections).unwrap();
    assert_close(thresholds[0].unwrap().score, 0.5);
    assert_close(thresholds[0].unwrap().f1, 0.8);
    assert_eq!(thresholds[1], None);
}

#[test]
fn each_error_is_counted_as_its_kind() {
    let mut samples = [row(7), row(0)];
    samples[0].objects[5].class = 1;
    let loose = square(4).translate(30.0, 0.0);
    let boxes = [square(20), square(5), square(0), square(0), loose, square(1), square(2), square(3)];
    let found = analyse(&names(&["a", "b"]), &samples, &ranked(boxes), Protocol::Voc12).unwrap();

    let counts: Vec<_> = found.errors.iter().map(|kind| (kind.name, kind.count)).collect();
    assert_eq!(
        counts,
        [("class", 1), ("location", 1), ("both", 0), ("duplicate", 1), ("background", 1), ("missed", 1)]
    );
    let cells: Vec<_> =
        found.confusion.iter().map(|cell| (cell.labelled, cell.detected, cell.count)).collect();
    assert_eq!(cells, [(None, Some(0), 3), (Some(0), None, 2), (Some(0), Some(0), 4), (Some(1), Some(0), 1)]);
    let [worst] = &found.worst_pictures[..] else { panic!("{:?}", found.worst_pictures) };
    assert_eq!(
        (worst.sample, worst.found, &worst.missed[..], &worst.wrong[..]),
        (0, 4, &[5, 4, 6][..], &[0, 1, 3, 4][..])
    );
    let mistakes: Vec<_> =
        found.label_mistakes.iter().map(|mistake| (mistake.bounds, mistake.object)).collect();
    assert_eq!(mistakes, [(square(20), None), (square(5), Some(5))]);
    assert_eq!(found.sizes.iter().map(|size| size.ap.is_some()).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn the_interval_is_a_binomials_when_each_image_is_found_or_not() {
    let samples: Vec<Sample> = vec![row(1); 400];
    let detections: Vec<_> =
        (0..200).map(|sample| Detection { sample, class: 0, score: 1.0, bounds: square(0) }).collect();
    let interval = map_interval(&names(&["a"]), &samples, &detections, Protocol::Voc12).unwrap();
    assert!((interval.low - 0.451).abs() < 0.012 && (interval.high - 0.549).abs() < 0.012, "{interval:?}");
}

#[test]
fn nothing_to_analyse_is_no_failure() {
    for protocol in Protocol::ALL {
        assert_eq!(analyse(&names(&["a"]), &[row(1)], &[], protocol).unwrap().errors[5].count, 1);
        assert!(
            analyse(&names(&["a"]), &[row(0)], &ranked([square(0)]), protocol)
                .unwrap()
                .label_mistakes
                .is_empty()
        );
        assert!(analyse(&[], &[], &[], protocol).unwrap().confusion.is_empty());
    }
}

#[test]
fn precision_and_recall_are_counted_at_the_given_threshold() {
    let detections = [(0, 0.9), (8, 0.5), (1, 0.04), (2, 0.03)].map(|(index, score)| Detection {
        sample: 0,
        class: 0,
        score,
        bounds: square(index),
    });
    let point_at = |threshold: f64| {
        let analysis =
            analyse_at_thresholds(&names(&["a"]), &[row(4)], &detections, Protocol::Voc12, &[threshold]);
        let point = analysis.unwrap().operating_points[0];
        (point.precision, point.recall)
    };
    assert_eq!(point_at(0.01), (Some(0.75), Some(0.75)));
    assert_eq!(point_at(0.5), (Some(0.5), Some(0.25)));
    assert_eq!(point_at(0.95), (None, Some(0.0)));
    assert!(analyse_at_thresholds(&names(&["a"]), &[], &[], Protocol::Voc12, &[]).is_err());
}

#[test]
fn only_a_confident_detection_of_a_precise_class_flags_a_label() {
    let count_flags = |false_positives: usize, scale: f64| {
        let mut detections = ranked((10..10 + false_positives).chain(0..4).map(square));
        detections.iter_mut().for_each(|detection| detection.score *= scale);
        analyse(&names(&["a"]), &[row(4)], &detections, Protocol::Voc12).unwrap().label_mistakes.len()
    };
    assert_eq!([count_flags(1, 1.0), count_flags(1, 0.04), count_flags(9, 1.0)], [1, 0, 0]);
}
