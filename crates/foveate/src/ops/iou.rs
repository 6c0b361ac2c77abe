//! Variants of intersection over union (IoU) that the losses use.

use foveate_data::BoundingBox;

/// The IoU of two boxes of these widths and heights about one centre.
pub(crate) fn shape_iou(a: [f32; 2], b: [f32; 2]) -> f32 {
    let shared = a[0].min(b[0]) * a[1].min(b[1]);
    shared / (a[0] * a[1] + b[0] * b[1] - shared)
}

/// `1 - GIoU` (Rezatofighi et al. 2019), and its derivative by each edge of `prediction`. `ground_truth` has an area.
pub(crate) fn giou_loss(prediction: &BoundingBox, ground_truth: &BoundingBox) -> (f32, [f32; 4]) {
    let (own, other) = (prediction.to_array(), ground_truth.to_array());
    let side = |axis: usize| own[axis + 2] - own[axis];
    let shared_side =
        |axis: usize| (own[axis + 2].min(other[axis + 2]) - own[axis].max(other[axis])).max(0.0);
    let hull_side = |axis: usize| own[axis + 2].max(other[axis + 2]) - own[axis].min(other[axis]);
    let (shared, hull) = (shared_side(0) * shared_side(1), hull_side(0) * hull_side(1));
    let union = side(0) * side(1) + ground_truth.area() - shared;

    let gradients = std::array::from_fn(|edge| {
        // How each area grows as this edge moves outwards.
        let (across, outwards) = (1 - edge % 2, if edge < 2 { -1.0 } else { 1.0 });
        let is_inner = (other[edge] - own[edge]) * outwards > 0.0;
        let more_shared = if is_inner && shared > 0.0 { shared_side(across) } else { 0.0 };
        let more_hull = if is_inner { 0.0 } else { hull_side(across) };
        let more_union = side(across) - more_shared;
        let more_iou = (more_shared - shared / union * more_union) / union;
        -outwards * (more_iou + (more_union - union / hull * more_hull) / hull)
    });
    (2.0 - shared / union - union / hull, gradients)
}
