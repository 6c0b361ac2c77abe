//! Non-maximum suppression (NMS).

use crate::detection::Detection;

/// Drops each detection whose IoU with a better, kept one of its class is over `iou_threshold`, and any whose box
/// or score is not finite. The rest come in the order of [`Detection::rank`].
pub fn batched_nms(mut candidates: Vec<Detection>, iou_threshold: f32) -> Vec<Detection> {
    candidates.retain(|candidate| candidate.score.is_finite() && candidate.bounds.is_finite());
    candidates.sort_unstable_by(|a, b| a.class.cmp(&b.class).then_with(|| a.rank(b)));
    let mut kept: Vec<Detection> = Vec::new();
    for class in candidates.chunk_by(|a, b| a.class == b.class) {
        let first = kept.len();
        for candidate in class {
            if !kept[first..].iter().any(|better| better.bounds.iou(&candidate.bounds) > iou_threshold) {
                kept.push(*candidate);
            }
        }
    }
    kept.sort_unstable_by(Detection::rank);
    kept
}

/// Keeps the best candidates and all confident ones. A barely trained model gives every cell and class a
/// low score, and NMS takes quadratic time.
pub(crate) fn select_top_k(candidates: &mut Vec<Detection>) {
    const BEST: usize = 3000;
    const CONFIDENT: f32 = 0.1;
    if candidates.len() > BEST {
        let min = candidates.select_nth_unstable_by(BEST, |a, b| b.score.total_cmp(&a.score)).1.score;
        candidates.retain(|candidate| candidate.score > min || candidate.score >= CONFIDENT);
    }
}

#[cfg(test)]
mod tests {
    use foveate_data::BoundingBox;

    use super::*;

    fn at(x: f32, class: usize, score: f32) -> Detection {
        Detection { class, score, bounds: BoundingBox::from_corner(x, 0.0, 12.0, 10.0) }
    }

    #[test]
    fn suppression_is_greedy_by_class_with_a_fixed_tie_order() {
        // Boxes 4 px apart overlap by exactly a half.
        let kept = vec![at(0.0, 0, 0.9), at(1.0, 1, 0.9), at(4.0, 0, 0.7), at(50.0, 0, 0.5)];
        let mut all = [kept.clone(), vec![at(2.0, 0, 0.8), at(51.0, 0, 0.5), at(f32::NAN, 0, 1.0)]].concat();
        for _ in 0..all.len() {
            all.rotate_left(1);
            assert_eq!(batched_nms(all.clone(), 0.5), kept);
        }
    }

    #[test]
    fn only_faint_candidates_are_thinned_out() {
        let mut all: Vec<_> = (0..9000).map(|x| at(x as f32, 0, if x < 5000 { 0.3 } else { 0.01 })).collect();
        select_top_k(&mut all);
        assert_eq!(all.len(), 5000);
    }
}
