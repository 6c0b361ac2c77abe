//! The inputs of evaluation: their validation, ranking and counting.

use foveate_data::{BoundingBox, Error, Object, Result, Sample};

/// One box that a detector found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    /// An index into the samples that are scored.
    pub sample: usize,
    /// An index into the dataset's classes; `Dataset::match_classes` finds it for a model's class.
    pub class: usize,
    /// The confidence score. Detections with equal scores keep their order.
    pub score: f64,
    /// The box, in pixels of the upright image.
    pub bounds: BoundingBox<f64>,
}

pub(crate) fn validate(classes: &[String], samples: &[Sample], detections: &[Detection]) -> Result<()> {
    if samples.iter().flat_map(|sample| &sample.objects).any(|object| object.class >= classes.len()) {
        return Err(Error::Invalid(format!("a label's class is not among the {} given", classes.len())));
    }
    for detection in detections {
        if detection.sample >= samples.len() || detection.class >= classes.len() {
            let (images, classes) = (samples.len(), classes.len());
            return Err(Error::Invalid(format!(
                "{detection:?} is beyond {images} images and {classes} classes"
            )));
        }
        if !detection.score.is_finite() || !detection.bounds.is_finite() {
            return Err(Error::Invalid(format!("{detection:?} is not finite")));
        }
    }
    Ok(())
}

/// Whether the ground truth of the detection's image covers the detection's class.
pub(crate) fn is_scored(samples: &[Sample], detection: &Detection) -> bool {
    samples[detection.sample].unlabelled_classes.binary_search(&detection.class).is_err()
}

/// The indices of the [scored](is_scored) detections in each of `count` groups, best first; ties keep their order.
pub(crate) fn rank_by_group(
    samples: &[Sample],
    detections: &[Detection],
    count: usize,
    group: impl Fn(&Detection) -> usize,
) -> Vec<Vec<usize>> {
    let mut groups = vec![Vec::new(); count];
    for (index, detection) in detections.iter().enumerate().filter(|(_, own)| is_scored(samples, own)) {
        groups[group(detection)].push(index);
    }
    for members in &mut groups {
        members.sort_by(|&a, &b| detections[b].score.total_cmp(&detections[a].score));
    }
    groups
}

/// Whether missing the object costs anything. Outside their own protocols, crowds and difficult boxes are alike.
pub(crate) fn counts_as_object(object: &Object) -> bool {
    !object.difficult && !object.crowd
}

/// How many objects of each class count.
pub(crate) fn count_objects(class_count: usize, samples: &[Sample]) -> Vec<usize> {
    let mut counts = vec![0; class_count];
    for object in samples.iter().flat_map(|sample| &sample.objects).filter(|object| counts_as_object(object))
    {
        counts[object.class] += 1;
    }
    counts
}
