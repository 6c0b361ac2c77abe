use std::collections::HashSet;

use foveate_data::BoundingBox;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

fn at(x: f64, y: f64, score: f32) -> Detection {
    Detection { class: 0, score, bounds: BoundingBox::from_centre(x as f32, y as f32, 40.0, 80.0) }
}

fn steady(frames: u32) -> impl Iterator<Item = f64> {
    (0..frames).map(|frame| f64::from(frame) / 30.0)
}

/// The identities that each object gets, when `scene` gives their boxes at a time. The boxes are jittered
/// by up to 2 px, and shuffled.
fn identities<const N: usize>(
    times: impl IntoIterator<Item = f64>,
    seed: u64,
    scene: impl Fn(f64) -> [Option<Detection>; N],
) -> [HashSet<Option<u64>>; N] {
    let (mut tracker, mut random) = (Tracker::new(vec![0.5; 2]), ChaCha8Rng::seed_from_u64(seed));
    let mut ids = std::array::from_fn(|_| HashSet::new());
    for time in times {
        let mut seen: Vec<_> =
            (0..N).zip(scene(time)).filter_map(|(index, own)| Some((index, own?))).collect();
        seen.shuffle(&mut random);
        let jitter = |&(_, found): &(usize, Detection)| Detection {
            bounds: found.bounds.to_array().map(|edge| edge + random.random_range(-2.0..2.0)).into(),
            ..found
        };
        let boxes: Vec<_> = seen.iter().map(jitter).collect();
        for ((object, _), id) in seen.iter().zip(tracker.update(time, &boxes)) {
            ids[*object].insert(id);
        }
    }
    ids
}

#[track_caller]
fn assert_one_each<const N: usize>(ids: [HashSet<Option<u64>>; N]) {
    let distinct: HashSet<_> = ids.iter().flatten().flatten().collect();
    assert!(ids.iter().all(|own| own.len() == 1) && distinct.len() == N, "{ids:?}");
}

#[test]
fn objects_that_cross_keep_their_identities_though_one_is_hidden() {
    for seed in 0..20 {
        assert_one_each(identities(steady(120), seed, |time| {
            let (front, back) = (at(120.0 * time, 100.0, 0.9), at(480.0 - 120.0 * time, 100.0, 0.9));
            let score = 0.9 - 1.5 * front.bounds.iou(&back.bounds);
            [Some(front), (score > 0.1).then_some(Detection { score, ..back })]
        }));
    }
}

#[test]
fn an_object_is_found_again_where_its_speed_took_it() {
    // It moves more than two widths while it is hidden.
    let hidden_for = |seconds: f64| {
        identities(steady(150), 0, |time| {
            [(!(1.0..1.0 + seconds).contains(&time)).then(|| at(120.0 * time, 50.0, 0.9))]
        })
    };
    assert_one_each(hidden_for(0.8));
    assert_eq!(hidden_for(1.5), [[Some(1), Some(2)].into()], "it is forgotten after a second");
}

#[test]
fn faint_boxes_continue_an_object_and_never_start_one() {
    // It turns while it is low-scoring for three seconds, so prediction alone would lose it.
    let ids = identities(steady(150), 0, |time| {
        let score = if (1.0..4.0).contains(&time) { 0.2 } else { 0.9 };
        [Some(at(80.0 * time.sin(), 80.0 * time.cos(), score)), Some(at(500.0, 500.0, 0.3))]
    });
    assert_eq!(ids, [[Some(1)].into(), [None].into()]);
}

#[test]
fn motion_goes_by_time_so_frames_may_be_dropped() {
    let times =
        steady(200).enumerate().filter(|(frame, _)| frame < &20 || frame % 25 < 2).map(|(_, time)| time);
    assert_one_each(identities(times, 0, |time| {
        [0.0, 90.0, 180.0].map(|start| Some(at(start + 120.0 * time, 0.0, 0.9)))
    }));
}

#[test]
fn classes_do_not_share_an_identity() {
    assert_one_each(identities(steady(30), 0, |_| {
        [0, 1].map(|class| Some(Detection { class, ..at(0.0, 0.0, 0.9) }))
    }));
}

#[test]
fn the_assignment_is_the_best_of_all() {
    fn best(gains: &[Vec<f64>], taken: u32) -> f64 {
        let Some((row, rest)) = gains.split_first() else { return 0.0 };
        let free = (0..row.len()).filter(|column| taken >> column & 1 == 0);
        free.map(|column| row[column] + best(rest, taken | 1 << column)).fold(best(rest, taken), f64::max)
    }
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..300 {
        let (rows, columns) = (random.random_range(0..6), random.random_range(0..6));
        let mut row = || (0..columns).map(|_| random.random_range(-0.7..1.0_f64).max(0.0)).collect();
        let gains: Vec<Vec<f64>> = (0..rows).map(|_| row()).collect();
        let pairs = assign::best_pairs(rows, columns, |row, column| gains[row][column]);
        let (own_rows, own_columns): (HashSet<_>, HashSet<_>) = pairs.iter().copied().unzip();
        assert!(own_rows.len() == pairs.len() && own_columns.len() == pairs.len(), "{pairs:?}");
        let sum: f64 = pairs.iter().map(|&(row, column)| gains[row][column]).sum();
        assert!((sum - best(&gains, 0)).abs() < 1e-9, "{gains:?}");
    }
}
