//! Cases that pool from regions.

use super::case::Case;
use crate::graph::Conv;
use crate::regions::{Pooling, Region, RegionGrid};
use crate::shape::Shape;

pub(super) fn cases() -> Vec<Case> {
    // Ordinary, whole, one pixel, partly outside, wholly outside, and collapsed.
    let boxes = [
        [5.2, 3.1, 21.7, 18.3],
        [0.0, 0.0, 35.0, 26.0],
        [12.1, 9.3, 13.1, 10.3],
        [-9.0, 13.4, 17.2, 50.0],
        [80.0, 70.0, 95.0, 99.0],
        [20.3, 15.1, 8.0, 15.1],
    ];
    let region = |(number, edges)| Region { sample: number % 2, edges, limits: [35.0, 26.0] }.to_row();
    let regions: Vec<f32> = boxes.into_iter().enumerate().flat_map(region).collect();
    let mut cases = Vec::new();
    for (pooling, side, channels) in
        [(Pooling::Max, 3, 11), (Pooling::Max, 2, 80), (Pooling::Align, 3, 11), (Pooling::Align, 2, 32)]
    {
        let name = format!("{pooling:?} pooling of {channels} channels from regions");
        let case = Case::new(&name, Shape::new(2, 7, 9, 4), |b, x| {
            let map = b.conv("before", x, Conv::new(channels, 1).bias(0.0));
            let (regions, grid) = (b.input(Region::CHANNELS), RegionGrid { side, stride: 4, pooling });
            let pool = |size: usize| {
                let moves = (size > 0).then(|| {
                    let moves = b.slice(regions, 1, size);
                    let moves = b.scale(moves, 1.0 / 64.0);
                    b.detach(moves)
                });
                b.pool_regions(map, regions, moves, grid)
            };
            [0, 2, 4].map(pool).into()
        });
        cases.push(Case { regions: regions.clone(), ..case });
    }
    let gather = Case::new("gathering rows", Shape::new(4, 1, 1, 4), |b, x| {
        let (x, rows) = (b.conv("before", x, Conv::new(24, 1).bias(0.0)), b.input(Region::CHANNELS));
        let (x, other) = (b.gather(x, rows), b.conv("other", x, Conv::new(24, 1)));
        let other = b.gather(other, rows);
        vec![b.maximum(x, other)]
    });
    cases.push(Case { regions: [3, 0, 0, 0, 2, 3].map(|row| Region::row(row).to_row()).concat(), ..gather });
    cases
}
