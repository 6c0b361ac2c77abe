//! Evaluation under any protocol.

use foveate_data::{Result, Sample};

use crate::detection::{Detection, validate};
use crate::protocol::Protocol;
use crate::scores::Scores;
use crate::{coco, kitti, voc};

/// Scores `detections` against the labels of `samples`, whose objects index `classes`.
///
/// A detection of one of its image's [unlabelled classes](Sample::unlabelled_classes) is ignored.
///
/// Fails if an index is out of range or a number is not finite.
pub fn evaluate(
    classes: &[String],
    samples: &[Sample],
    detections: &[Detection],
    protocol: Protocol,
) -> Result<Scores> {
    validate(classes, samples, detections)?;
    match protocol {
        Protocol::Voc07 | Protocol::Voc12 => Ok(voc::evaluate(classes, samples, detections, protocol)),
        Protocol::Coco => Ok(coco::evaluate(classes, samples, detections)),
        Protocol::Kitti => Ok(kitti::evaluate(classes, samples, detections)),
    }
}
