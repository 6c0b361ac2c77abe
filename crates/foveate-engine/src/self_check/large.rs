//! Cases large enough for the paths that a GPU takes on real networks: its library of convolutions, and
//! blocks that loop over many tiles.

use super::case::Case;
use crate::graph::Conv;
use crate::shape::Shape;

/// Cases that take the reference device about a second together, and so are not among [`super::cases`].
pub fn large_cases() -> Vec<Case> {
    let cases = [
        (Shape::new(2, 11, 13, 64), Conv::new(128, 3)),
        (Shape::new(3, 20, 17, 96), Conv::new(80, 3).stride(2)),
        (Shape::new(3, 151, 150, 16), Conv::new(24, 1)),
        (Shape::new(2, 75, 77, 24), Conv::new(128, 1)),
        (Shape::new(4, 101, 99, 32), Conv::depthwise(3)),
        (Shape::new(4, 101, 99, 32), Conv::depthwise(3).stride(2)),
    ];
    cases.map(|(input, conv)| Case::conv(input, conv)).into()
}
