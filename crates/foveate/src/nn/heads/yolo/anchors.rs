//! Anchors by k-means over the training boxes, with IoU as the likeness (Redmon and Farhadi 2017).

use super::YoloHead;
use crate::ops::iou::shape_iou;

/// More boxes than this are sampled evenly.
const MAX_BOXES: usize = 20_000;
const MAX_ROUNDS: usize = 100;

impl YoloHead {
    /// Replaces the anchors by as many clusters of `sizes`; the smallest takes the smallest anchor's place.
    pub(crate) fn fit_anchors(&mut self, sizes: &[[f32; 2]]) {
        let mut sizes: Vec<_> =
            sizes.iter().copied().filter(|s| s.iter().all(|side| (0.5..1e5).contains(side))).collect();
        if sizes.is_empty() {
            return;
        }
        sizes.sort_by(by_area);
        let sizes: Vec<_> = sizes.iter().copied().step_by(sizes.len().div_ceil(MAX_BOXES)).collect();
        let mut anchors: Vec<_> = self.levels.iter_mut().flat_map(|level| &mut level.anchors).collect();
        anchors.sort_by(|a, b| by_area(a, b));
        let clusters = cluster(&sizes, anchors.len());
        anchors.into_iter().zip(clusters).for_each(|(anchor, cluster)| *anchor = cluster);
    }
}

fn by_area(a: &[f32; 2], b: &[f32; 2]) -> std::cmp::Ordering {
    (a[0] * a[1]).total_cmp(&(b[0] * b[1])).then(a[0].total_cmp(&b[0]))
}

/// The centres, smallest first, of sizes that are in that order too. They start at evenly spaced quantiles.
fn cluster(sizes: &[[f32; 2]], count: usize) -> Vec<[f32; 2]> {
    let mut centres: Vec<_> =
        (0..count).map(|index| sizes[(2 * index + 1) * sizes.len() / (2 * count)]).collect();
    for _ in 0..MAX_ROUNDS {
        let mut sums = vec![([0.0f64; 2], 0.0); count];
        for &size in sizes {
            let iou = centres.iter().map(|&centre| shape_iou(centre, size)).enumerate();
            let nearest = iou.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |best| best.0);
            let ([width, height], members) = sums[nearest];
            sums[nearest] = ([width + f64::from(size[0]), height + f64::from(size[1])], members + 1.0);
        }
        let mean = |(&old, (sum, members)): (&[f32; 2], ([f64; 2], f64))| {
            if members > 0.0 { sum.map(|sum| (sum / members) as f32) } else { old }
        };
        let moved: Vec<_> = centres.iter().zip(sums).map(mean).collect();
        if moved == centres {
            break;
        }
        centres = moved;
    }
    centres.sort_by(by_area);
    centres
}
