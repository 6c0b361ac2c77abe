//! COCO's metrics and TIDE's errors against `hotcoco`, an independent port of pycocotools and tidecv.

use foveate_data::{BoundingBox, Object, Sample};
use foveate_eval::{Detection, Protocol, analyse, evaluate};
use hotcoco::{Annotation, COCO, COCOeval, Category, Image, IouType};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{assert_close, names};

const CLASSES: [&str; 3] = ["a", "b", "c"];

/// Overlapping boxes of all sizes on whole pixels, so that IoUs tie. The first image exceeds the cap of 100.
fn generate_scene(seed: u64, crowd_fraction: f64, score_levels: u32) -> (Vec<Sample>, Vec<Detection>) {
    let random = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut samples, mut detections) = (Vec::new(), Vec::new());
    for sample in 0..12 {
        let mut objects = Vec::new();
        for _ in 0..if sample == 0 { 300 } else { random.random_range(0..20) } {
            let [x, y] = [(); 2].map(|()| f64::from(random.random_range(0..600)));
            let [width, height] = [(); 2].map(|()| f64::from(8 * random.random_range(1..20)));
            let (class, bounds) = (random.random_range(0..3), BoundingBox::from_corner(x, y, width, height));
            objects.push(Object { crowd: random.random_bool(crowd_fraction), ..Object::new(class, bounds) });
            for _ in 0..random.random_range(0..4) {
                let [dx, dy] = [(); 2].map(|()| f64::from(random.random_range(-3_i32..=3).pow(3)));
                let class = if random.random_bool(0.8) { class } else { random.random_range(0..3) };
                let score = f64::from(random.random_range(1..=score_levels)) / f64::from(score_levels);
                detections.push(Detection { sample, class, score, bounds: bounds.translate(dx, dy) });
            }
        }
        samples.push(Sample { id: sample.to_string(), objects, ..Sample::default() });
    }
    (samples, detections)
}

fn build_reference(samples: &[Sample], detections: &[Detection]) -> COCOeval {
    let annotation = |sample: usize, class: usize, bounds: BoundingBox<f64>| Annotation {
        image_id: sample as u64,
        category_id: class as u64,
        bbox: Some(bounds.to_corner_and_size()),
        area: Some(bounds.area()),
        ..Annotation::default()
    };
    let dataset = |annotations: Vec<Annotation>| {
        COCO::from_dataset(hotcoco::Dataset {
            images: (0..samples.len() as u64).map(|id| Image { id, ..Image::default() }).collect(),
            categories: (0..)
                .zip(names(&CLASSES))
                .map(|(id, name)| Category { id, name, ..Category::default() })
                .collect(),
            annotations: annotations.into_iter().zip(1..).map(|(own, id)| Annotation { id, ..own }).collect(),
            ..hotcoco::Dataset::default()
        })
    };
    let objects = samples.iter().enumerate().flat_map(|(index, sample)| {
        sample
            .objects
            .iter()
            .map(move |own| Annotation { iscrowd: own.crowd, ..annotation(index, own.class, own.bounds) })
    });
    let found = detections
        .iter()
        .map(|own| Annotation { score: Some(own.score), ..annotation(own.sample, own.class, own.bounds) });
    COCOeval::new(dataset(objects.collect()), dataset(found.collect()), IouType::Bbox)
}

#[test]
fn coco_metrics_equal_the_reference_with_crowds_ties_and_the_cap() {
    for seed in 0..8 {
        let (samples, detections) = generate_scene(seed, 0.05, 20);
        let scores = evaluate(&names(&CLASSES), &samples, &detections, Protocol::Coco).unwrap();
        let mut reference = build_reference(&samples, &detections);
        reference.evaluate().unwrap();
        reference.accumulate();
        reference.summarize_lines();
        let expected = reference.stats().unwrap();
        assert!(expected.len() == 12 && expected.iter().all(|&value| value > 0.0), "{expected:?}");
        scores
            .metrics
            .iter()
            .zip(expected)
            .for_each(|((_, value), &expected)| assert_close(*value, expected));
    }
}

#[test]
fn error_counts_and_costs_equal_the_reference() {
    for seed in 0..4 {
        let (samples, detections) = generate_scene(seed, 0.0, 1 << 30);
        let analysis = analyse(&names(&CLASSES), &samples, &detections, Protocol::Coco).unwrap();
        let mut reference = build_reference(&samples, &detections);
        reference.params.max_dets = vec![detections.len()];
        reference.evaluate().unwrap();
        let expected = reference.tide_errors(0.5, 0.1).unwrap();
        for (kind, key) in analysis.errors.iter().zip(["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"]) {
            assert_eq!(kind.count, expected.counts[key], "{key}");
            assert_close(kind.cost, expected.delta_ap[key]);
        }
    }
}
