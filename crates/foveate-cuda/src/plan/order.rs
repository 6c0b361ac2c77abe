//! Which launches must wait for which. All others may run side by side.

use super::launch::Launch;
use super::spans::Span;

/// Makes each launch wait for the earlier ones that touch its memory, but for those that it follows anyway.
pub fn link(launches: &mut [Launch]) {
    let mut ancestors: Vec<Vec<bool>> = Vec::with_capacity(launches.len());
    for later in 0..launches.len() {
        let mut follows = vec![false; later];
        for earlier in (0..later).rev() {
            if !follows[earlier] && conflict(&launches[earlier], &launches[later]) {
                launches[later].after.push(earlier);
                follows[earlier] = true;
                follows.iter_mut().zip(&ancestors[earlier]).for_each(|(own, inherited)| *own |= inherited);
            }
        }
        ancestors.push(follows);
    }
}

pub fn conflict(a: &Launch, b: &Launch) -> bool {
    let meet = |a: &[Span], b: &[Span]| a.iter().any(|a| b.iter().any(|b| a.overlaps(b)));
    meet(&a.writes, &b.reads) || meet(&a.reads, &b.writes) || meet(&a.writes, &b.writes)
}
