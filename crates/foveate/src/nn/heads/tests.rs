//! What every detector's loss and decoder must do, on outputs that no network made.

use foveate_data::{BoundingBox, PartiallyLabelledArea, TrainingLabels, TrainingObject};
use foveate_engine::{Output, Shape};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::anchor_free::AnchorFreeHead;
use super::loss::{Criterion, Loss, LossTerms};
use super::ssd::SsdHead;
use super::yolo::{YoloHead, YoloLevel};
use super::{FeatureMap, Head};
use crate::nn::spec::Arch;

const PIXELS: [u32; 2] = [96, 64];
pub(crate) const SIZE: [f32; 2] = [PIXELS[0] as f32, PIXELS[1] as f32];
const ONE_STAGE: [Arch; 3] = [Arch::AnchorFree, Arch::Ssd, Arch::Yolov3];

/// Random outputs for three classes and three images, of which the last has no object.
pub(crate) struct Batch {
    pub head: Head,
    pub labels: Vec<TrainingLabels>,
    shapes: Vec<Shape>,
    values: Vec<Vec<f32>>,
    gradients: Vec<Vec<f32>>,
}

fn object(class: usize, bounds: [f32; 4]) -> TrainingObject {
    TrainingObject { class, bounds: bounds.into(), difficult: false }
}

fn exclude_class(class: usize, bounds: [f32; 4]) -> PartiallyLabelledArea {
    PartiallyLabelledArea { bounds: bounds.into(), unlabelled_classes: [class].into() }
}

impl Batch {
    pub fn new(arch: Arch, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let anchors = [12.0, 24.0, 48.0]
            .map(|side| vec![[side, side], [side * 1.4, side * 0.7], [side * 0.7, side * 1.4]]);
        let head = match arch {
            Arch::AnchorFree => Head::AnchorFree(AnchorFreeHead { strides: vec![8.0, 16.0, 32.0] }),
            Arch::Ssd => Head::Ssd(SsdHead { priors: anchors.into() }),
            Arch::Yolov3 => Head::Yolo(YoloHead {
                levels: anchors.map(|anchors| YoloLevel { anchors, reach: 1.1 }).into(),
            }),
            Arch::FastRcnn | Arch::Aod => unreachable!("the region detectors have their own tests"),
        };
        let layouts = head.layouts();
        let shape = |(index, layout): (usize, &super::OutputLayout)| {
            let level = index * 3 / layouts.len();
            Shape::new(3, 8 >> level, 12 >> level, layout.channels(3))
        };
        let shapes: Vec<_> = layouts.iter().enumerate().map(shape).collect();
        let mut noise = |shape: &Shape| (0..shape.count()).map(|_| random.random_range(-1.0..1.0)).collect();
        let values: Vec<_> = shapes.iter().map(&mut noise).collect();
        let mut bounds = || {
            let [x, y, width, height] =
                [0.0..50.0, 0.0..20.0, 9.0..46.0, 9.0..44.0].map(|range| random.random_range(range));
            BoundingBox::from_corner(x, y, width, height)
        };
        let image = |count| TrainingLabels {
            objects: (0..count).map(|class| object(class, bounds().into())).collect(),
            ignored: vec![bounds()],
            partial: Vec::new(),
        };
        Self { head, labels: [3, 1, 0].map(image).into(), shapes, gradients: values.clone(), values }
    }

    pub fn maps(&self, image: usize) -> Vec<FeatureMap<'_>> {
        let outputs = self.shapes.iter().zip(&self.values);
        outputs
            .map(|(&shape, values)| FeatureMap::of(&Output { shape, values, gradient: &mut [] }, image))
            .collect()
    }

    fn with_outputs<T>(&mut self, work: impl FnOnce(&Head, &mut [Output], &[TrainingLabels]) -> T) -> T {
        let parts = self.shapes.iter().zip(&self.values).zip(&mut self.gradients);
        let mut outputs: Vec<_> =
            parts.map(|((&shape, values), gradient)| Output { shape, values, gradient }).collect();
        work(&self.head, &mut outputs, &self.labels)
    }

    fn loss(&mut self) -> Loss {
        self.gradients.iter_mut().for_each(|gradient| gradient.fill(f32::NAN));
        let loss = self.with_outputs(|head, outputs, labels| head.loss(outputs, labels, PIXELS)).unwrap();
        assert!(loss.total().is_finite() && self.gradients.concat().iter().all(|grad| grad.is_finite()));
        loss
    }
}

fn check_gradient(criterion: &impl Criterion, mut batch: Batch) {
    const STEP: f32 = 0.01;
    let (targets, _) = criterion.assign(&batch.maps(0), &batch.labels[0], SIZE);
    let evaluate = |batch: &Batch| {
        let maps = batch.maps(0);
        let mut gradients: Vec<_> = maps.iter().map(|map| vec![f32::NAN; map.values.len()]).collect();
        let mut slices: Vec<_> = gradients.iter_mut().map(Vec::as_mut_slice).collect();
        (criterion.apply(&maps, &targets, &mut slices, 0.5), gradients)
    };
    for (output, gradient) in evaluate(&batch).1.iter().enumerate() {
        for (index, &grad) in gradient.iter().enumerate() {
            let value = batch.values[output][index];
            let [below, above, at] = [-STEP, STEP, 0.0].map(|step| {
                batch.values[output][index] = value + step;
                let LossTerms { box_loss, object_loss, class_loss } = evaluate(&batch).0;
                [box_loss, object_loss, class_loss]
            });
            // GIoU has corners, where the gradient lies between those on either side.
            let between =
                |a: [f32; 3], b: [f32; 3]| (0..3).map(|part| b[part] - a[part]).sum::<f32>() * 0.5 / STEP;
            let (left, right) = (between(below, at), between(at, above));
            let range = left.min(right) - 0.006..left.max(right) + 0.006;
            assert!(range.contains(&grad), "output {output}, value {index}: {grad} is not in {range:?}");
        }
    }
}

#[test]
fn gradients_match_finite_differences() {
    for (arch, is_partial) in ONE_STAGE.into_iter().flat_map(|arch| [(arch, false), (arch, true)]) {
        let mut batch = Batch::new(arch, 1);
        if is_partial {
            batch.labels[0].objects.truncate(2);
            batch.labels[0].partial = vec![exclude_class(2, [0.0, 0.0, 64.0, 64.0])];
        }
        match batch.head.clone() {
            Head::AnchorFree(head) => check_gradient(&head, batch),
            Head::Ssd(head) => check_gradient(&head, batch),
            Head::Yolo(head) => check_gradient(&head, batch),
            Head::Region(_) => unreachable!("it is not among them"),
        }
    }
}

#[test]
fn an_unlabelled_class_is_suppressed_only_outside_its_area() {
    for arch in ONE_STAGE {
        let mut batch = Batch::new(arch, 3);
        batch.labels = vec![TrainingLabels::default(); 3];
        batch.labels[0].partial = vec![exclude_class(2, [0.0, 0.0, 32.0, 64.0])];
        let layouts = batch.head.layouts();
        // Counts the anchors whose logit of `class` the loss lowers, in and outside the area.
        let mut count_suppressed = |class: usize| {
            batch.loss();
            let mut counts = [0; 2];
            for ((map, gradient), layout) in batch.maps(0).iter().zip(&batch.gradients).zip(&layouts) {
                let width = map.channels / layout.anchors;
                for anchor in (0..map.cells() * layout.anchors).filter(|_| layout.class_bias.is_some()) {
                    let is_outside = map.cell_centre(anchor / layout.anchors, SIZE).0 > 32.0;
                    counts[usize::from(is_outside)] +=
                        usize::from(gradient[anchor * width + layout.leading + class] > 1e-9);
                }
            }
            counts
        };
        let ([unlabelled_inside, unlabelled_outside], labelled) = (count_suppressed(2), count_suppressed(0));
        assert_eq!(unlabelled_inside, 0, "{arch}");
        assert!(labelled[0] + labelled[1] > 0, "{arch}");
        // YOLO's negatives outside the area train objectness alone.
        assert_eq!(unlabelled_outside, labelled[1], "{arch}");
    }
}

#[test]
fn descending_the_loss_makes_the_decoder_find_the_objects() {
    for arch in ONE_STAGE {
        let mut batch = Batch::new(arch, 2);
        let objects = vec![object(2, [5.0, 6.0, 40.0, 50.0]), object(0, [50.0, 20.0, 90.0, 38.0])];
        batch.labels = vec![TrainingLabels { objects, ..TrainingLabels::default() }; 3];
        // This object lies between the centres of the finest cells.
        batch.labels[1].objects = vec![object(1, [60.5, 36.5, 67.5, 43.5])];
        for step in 0..800 {
            batch.loss();
            let pairs = batch.values.iter_mut().flatten().zip(batch.gradients.iter().flatten());
            pairs.for_each(|(value, gradient)| {
                *value -= (gradient * 100.0).clamp(-0.2, 0.2) * (1.0 - step as f32 / 800.0)
            });
        }
        for image in 0..2 {
            let found = batch.with_outputs(|head, outputs, _| head.detect(outputs, image, PIXELS, 0.6, 0.5));
            let objects = &batch.labels[image].objects;
            assert_eq!(found.len(), objects.len(), "{arch}: {found:?}");
            for ground_truth in objects {
                let fits = |found: &crate::Detection| {
                    found.class == ground_truth.class && found.bounds.iou(&ground_truth.bounds) > 0.8
                };
                assert!(found.iter().any(fits), "{arch}: {found:?}");
            }
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    for arch in ONE_STAGE {
        let [one, three] = [1, 3].map(|threads| {
            let mut batch = Batch::new(arch, 3);
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            (pool.install(|| batch.loss()), batch.gradients)
        });
        assert_eq!(one, three);
    }
}

#[test]
fn an_ignored_region_teaches_nothing_and_an_empty_image_does() {
    for arch in ONE_STAGE {
        let mut batch = Batch::new(arch, 4);
        batch.labels.fill(TrainingLabels::default());
        assert!(batch.loss().total() > 1.0);
        batch.labels.iter_mut().for_each(|labels| labels.ignored = vec![[-99.0, -99.0, 200.0, 200.0].into()]);
        assert!(batch.loss().total() < 1e-6);
        assert!(batch.gradients.concat().iter().all(|&gradient| gradient == 0.0));
    }
}

#[test]
fn odd_labels_and_extreme_outputs_give_a_finite_loss() {
    for arch in ONE_STAGE {
        let mut batch = Batch::new(arch, 5);
        let odd = [
            [5.0, 5.0, 5.0, 9.0],
            [9.0, 9.0, 2.0, 2.0],
            [200.0, -90.0, 300.0, -50.0],
            [f32::NAN; 4],
            [3.0, 3.0, 3.01, 3.01],
        ];
        batch.labels[0].objects.extend(odd.map(|bounds| object(0, bounds)));
        batch.labels[0].ignored.extend(odd.map(BoundingBox::from));
        batch.labels[1].objects = batch.labels[0].objects.repeat(500);
        batch.loss();
        batch.values.iter_mut().flatten().for_each(|value| *value *= 1e4);
        batch.loss();
        batch.labels[0].objects.push(object(3, [1.0, 1.0, 9.0, 9.0]));
        assert!(batch.with_outputs(|head, outputs, labels| head.loss(outputs, labels, PIXELS)).is_err());
    }
}

#[test]
fn a_threshold_drops_only_what_scores_under_it() {
    for arch in ONE_STAGE {
        let mut batch = Batch::new(arch, 6);
        let [mut all, best] =
            [0.0, 0.4].map(|min| batch.with_outputs(|head, outputs, _| head.decode(outputs, 1, PIXELS, min)));
        all.retain(|found| found.score >= 0.4);
        assert!(!best.is_empty() && all == best);
    }
}
