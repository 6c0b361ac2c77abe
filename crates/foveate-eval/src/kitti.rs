//! The KITTI object devkit's protocol for 2-D boxes.

use foveate_data::{BoundingBox, Sample};
use rayon::prelude::*;

use crate::detection::{Detection, count_objects, counts_as_object, is_scored};
use crate::precision_recall::WeightedMap;
use crate::protocol::Protocol;
use crate::scores::{ClassScore, CurvePoint, Scores, make_monotonic, mean};

/// The recall steps between the 41 points of the curve.
const STEPS: usize = 40;

struct Class {
    name: &'static str,
    /// The type on which a detection counts as nothing.
    neighbour: Option<&'static str>,
    /// An overlap must exceed this.
    iou_threshold: f64,
}

const CLASSES: [Class; 3] = [
    Class { name: "Car", neighbour: Some("Van"), iou_threshold: 0.7 },
    Class { name: "Pedestrian", neighbour: Some("Person_sitting"), iou_threshold: 0.5 },
    Class { name: "Cyclist", neighbour: None, iou_threshold: 0.5 },
];

struct Level {
    name: &'static str,
    height: f64,
    occluded: i8,
    truncated: f64,
}

const LEVELS: [Level; 3] = [
    Level { name: "easy", height: 40.0, occluded: 0, truncated: 0.15 },
    Level { name: "moderate", height: 25.0, occluded: 1, truncated: 0.3 },
    Level { name: "hard", height: 25.0, occluded: 2, truncated: 0.5 },
];
/// The level that published rankings use.
const RANKED: &Level = &LEVELS[1];

pub(crate) fn evaluate(classes: &[String], samples: &[Sample], detections: &[Detection]) -> Scores {
    let unscored = |name: &String| ClassScore { name: name.clone(), ap: None, objects: 0, curve: Vec::new() };
    let mut class_scores: Vec<_> = classes.iter().map(unscored).collect();
    let (mut metrics, mut older_metrics, mut few, mut unseen) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (index, class) in scored_classes(classes, samples) {
        let name = class.map_or(classes[index].as_str(), |class| class.name);
        unseen.extend(detections.iter().all(|found| found.class != index).then_some(name));
        for level in &LEVELS {
            let frames = Rules { classes, index, class, level }.frames(samples, detections);
            let (objects, curve) = curve(&frames.iter().collect::<Vec<_>>());
            let (metric, ap) = (format!("{name}/{}", level.name), forty_point(&curve));
            older_metrics.push((format!("{metric}/AP11"), mean_at(&curve, (0..=STEPS).step_by(4))));
            few.extend((1..=STEPS).contains(&objects).then(|| metric.clone()));
            metrics.push((metric, ap));
            if level.name == RANKED.name {
                class_scores[index] = ClassScore {
                    ap: (objects > 0).then_some(ap),
                    objects,
                    curve,
                    ..unscored(&classes[index])
                };
            }
        }
    }
    let mut scores = Scores::new(Protocol::Kitti, class_scores);
    scores.metrics = [metrics, older_metrics].concat();
    if !few.is_empty() {
        scores.notes.push(format!(
            "with 40 objects or fewer, even perfect results score under 1: {}",
            few.join(", ")
        ));
    }
    if !unseen.is_empty() {
        scores.notes.push(format!("never detected, and so scored 0: {}", unseen.join(", ")));
    }
    scores
}

pub(crate) fn weighted_map(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
) -> WeightedMap<'static> {
    let frames_of =
        |(index, class)| Rules { classes, index, class, level: RANKED }.frames(samples, detections);
    let by_class: Vec<_> = scored_classes(classes, samples).into_iter().map(frames_of).collect();
    Box::new(move |weights| {
        mean(by_class.iter().filter_map(|frames| {
            let drawn =
                frames.iter().zip(weights).flat_map(|(frame, &weight)| std::iter::repeat_n(frame, weight));
            let (objects, curve) = curve(&drawn.collect::<Vec<_>>());
            (objects > 0).then(|| forty_point(&curve))
        }))
    })
}

fn forty_point(curve: &[CurvePoint]) -> f64 {
    mean_at(curve, 1..=STEPS)
}

fn mean_at(curve: &[CurvePoint], steps: impl Iterator<Item = usize>) -> f64 {
    mean(steps.map(|step| curve.get(step).map_or(0.0, |point| point.precision))).unwrap_or(0.0)
}

/// Whether KITTI labels the class `name`, but its benchmark does not score it.
pub fn is_unscored_by_kitti(name: &str) -> bool {
    ["Van", "Truck", "Person_sitting", "Tram", "Misc"].iter().any(|class| name.eq_ignore_ascii_case(class))
}

/// The classes to score, with the benchmark's rules for each. A set that merely borrows KITTI's file format
/// has its other classes scored too, as `Cyclist` is.
fn scored_classes(classes: &[String], samples: &[Sample]) -> Vec<(usize, Option<&'static Class>)> {
    let counts = count_objects(classes.len(), samples);
    let rules = |index: usize| CLASSES.iter().find(|class| classes[index].eq_ignore_ascii_case(class.name));
    let mut scored: Vec<_> =
        (0..classes.len()).filter(|&index| counts[index] > 0).map(|index| (index, rules(index))).collect();
    let is_benchmark =
        scored.iter().all(|&(index, class)| class.is_some() || is_unscored_by_kitti(&classes[index]));
    if is_benchmark && scored.iter().any(|(_, class)| class.is_some()) {
        scored.retain(|(_, class)| class.is_some());
    }
    scored
}

struct Rules<'a> {
    classes: &'a [String],
    index: usize,
    class: Option<&'a Class>,
    level: &'a Level,
}

impl Rules<'_> {
    fn frames(&self, samples: &[Sample], detections: &[Detection]) -> Vec<Frame> {
        let mut by_sample = vec![Vec::new(); samples.len()];
        let scored = detections.iter().filter(|detection| is_scored(samples, detection));
        scored.for_each(|detection| by_sample[detection.sample].push(detection));
        samples.par_iter().zip(&by_sample).map(|(sample, found)| Frame::new(sample, found, self)).collect()
    }
}

/// One image as one class and level see it.
struct Frame {
    truths: Vec<GroundTruth>,
    found: Vec<Candidate>,
}

struct GroundTruth {
    counted: bool,
    /// The detections that overlap it enough, in order, with their IoU.
    candidates: Vec<(usize, f64)>,
}

struct Candidate {
    score: f64,
    /// Too low to count, whatever its class.
    small: bool,
    in_dont_care: bool,
}

impl Frame {
    fn new(sample: &Sample, detections: &[&Detection], rules: &Rules) -> Self {
        let (level, iou_threshold) = (rules.level, rules.class.map_or(0.5, |class| class.iou_threshold));
        let is_small = |detection: &Detection| detection.bounds.height().abs() < level.height;
        let kept: Vec<_> =
            detections.iter().filter(|found| is_small(found) || found.class == rules.index).collect();
        let truth = |bounds: &BoundingBox<f64>, counted: bool| {
            let ious = kept.iter().map(|found| found.bounds.iou(bounds)).enumerate();
            GroundTruth { counted, candidates: ious.filter(|&(_, iou)| iou > iou_threshold).collect() }
        };
        let is_neighbour = |name: &str| {
            rules
                .class
                .and_then(|class| class.neighbour)
                .is_some_and(|other| name.eq_ignore_ascii_case(other))
        };
        let relevant = sample
            .objects
            .iter()
            .filter(|object| object.class == rules.index || is_neighbour(&rules.classes[object.class]));
        let mut truths: Vec<_> = relevant
            .map(|object| {
                let is_visible = object.occluded <= level.occluded && object.truncated <= level.truncated;
                let is_plain = object.class == rules.index && counts_as_object(object);
                truth(&object.bounds, is_plain && is_visible && object.bounds.height() > level.height)
            })
            .collect();
        truths.extend(
            sample
                .regions
                .iter()
                .filter(|region| is_neighbour(&region.name))
                .map(|region| truth(&region.bounds, false)),
        );
        let dont_care = || sample.regions.iter().filter(|region| region.is_dont_care());
        let found = kept.iter().map(|found| Candidate {
            score: found.score,
            small: is_small(found),
            in_dont_care: dont_care()
                .any(|region| found.bounds.fraction_inside(&region.bounds) > iou_threshold),
        });
        Self { truths, found: found.collect() }
    }

    /// Lets each box take its free candidate of highest `merit` among those that score `threshold` or more.
    /// Returns the scores of the true positives, and the number of false ones.
    fn assign(&self, threshold: f64, merit: impl Fn(&Candidate, f64) -> f64) -> (Vec<f64>, usize) {
        let mut is_free: Vec<_> = self.found.iter().map(|found| found.score >= threshold).collect();
        let mut hits = Vec::new();
        for truth in &self.truths {
            let free = truth.candidates.iter().filter(|&&(index, _)| is_free[index]);
            let merits = free.map(|&(index, iou)| (index, merit(&self.found[index], iou)));
            if let Some((index, _)) = merits.reduce(|best, next| if next.1 > best.1 { next } else { best }) {
                is_free[index] = false;
                hits.extend((truth.counted && !self.found[index].small).then_some(self.found[index].score));
            }
        }
        let left = self
            .found
            .iter()
            .zip(is_free)
            .filter(|(found, is_free)| *is_free && !found.small && !found.in_dont_care);
        (hits, left.count())
    }
}

/// How many objects count, and up to 41 points about a fortieth of recall apart.
fn curve(frames: &[&Frame]) -> (usize, Vec<CurvePoint>) {
    let objects = frames.iter().flat_map(|frame| &frame.truths).filter(|truth| truth.counted).count();
    let point_at = |score: f64| {
        let outcomes =
            frames.iter().map(|frame| frame.assign(score, |found, iou| if found.small { 0.0 } else { iou }));
        let (right, wrong) =
            outcomes.fold((0, 0), |(right, wrong), (hits, misses)| (right + hits.len(), wrong + misses));
        CurvePoint {
            recall: right as f64 / objects as f64,
            precision: right as f64 / (right + wrong).max(1) as f64,
            score,
        }
    };
    let mut points: Vec<_> = thresholds(frames, objects).into_par_iter().map(point_at).collect();
    make_monotonic(&mut points);
    (objects, points)
}

fn thresholds(frames: &[&Frame], objects: usize) -> Vec<f64> {
    let mut scores: Vec<_> =
        frames.iter().flat_map(|frame| frame.assign(f64::MIN, |found, _| found.score).0).collect();
    scores.sort_by(|a, b| b.total_cmp(a));
    let (mut chosen, mut recall) = (Vec::new(), 0.0);
    for (index, &score) in scores.iter().enumerate() {
        let (here, next) = ((index + 1) as f64 / objects as f64, (index + 2) as f64 / objects as f64);
        if index + 1 == scores.len() || next - recall >= recall - here {
            chosen.push(score);
            recall += 1.0 / STEPS as f64;
        }
    }
    chosen
}
