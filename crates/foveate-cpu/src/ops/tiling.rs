//! Cache sizes, and the splitting of ranges into tasks and tiles.

use std::ops::Range;

use crate::kernels::rows::Tile;

/// The `f32`s in a tile that should stay in the first-level cache.
pub(super) const TILE: usize = 4096;

/// Part `index` of `0..count` in `parts` even parts.
pub(super) fn partition(count: usize, index: usize, parts: usize) -> Range<usize> {
    count * index / parts..count * (index + 1) / parts
}

/// `range` in pieces of `size`, the last of which may be shorter.
pub(super) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// `range` in pieces that do not cross a multiple of `period`.
pub(super) fn runs(mut range: Range<usize>, period: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let run = range.start..range.end.min((range.start + 1).next_multiple_of(period.max(1)));
        range.start = run.end;
        (!run.is_empty()).then_some(run)
    })
}

/// The first `count` values of a tile's row.
///
/// # Safety
/// They must exist, and nothing else may touch them while the slice is in use.
pub(super) unsafe fn row_of<'a>(tile: Tile, row: usize, count: usize) -> &'a mut [f32] {
    // SAFETY: passed on to the caller.
    unsafe { std::slice::from_raw_parts_mut(tile.at(row, 0).data, count) }
}

/// The maximum number of words of depth in one pass of the register tile.
pub(super) const DEPTH: usize = 384;

/// A kernel of more words than this does not stay in the second-level cache between tiles.
pub(super) const LARGE_KERNEL: usize = 96 * 1024;

/// About how many multiply-adds cost as much as moving one value.
pub(super) const PRODUCTS_PER_VALUE: usize = 8;

/// A tile's row step for `count` words: whole cache lines, and an odd number of them, so that the rows spread
/// over the cache's sets.
pub(super) fn row_step(count: usize) -> usize {
    (count.div_ceil(16) | 1) * 16
}

/// `0..depth` in even pieces of at most [`DEPTH`] words; an empty depth is one piece.
pub(super) fn depth_chunks(depth: usize) -> impl Iterator<Item = Range<usize>> {
    let size = depth.div_ceil(depth.div_ceil(DEPTH).max(1)).max(1).next_multiple_of(16);
    chunks(0..depth.max(1), size).map(move |chunk| chunk.start..chunk.end.min(depth))
}
