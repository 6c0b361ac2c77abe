//! Which images a run shows, how often, and to which of its processes.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::layout::Canvas;
use super::random::{Stream, random};
use super::settings::Augment;
use crate::sample::Sample;
use crate::tiles::Grid;

/// With repeats rounded, this leaves alone every class that is not eleven times rarer than the commonest.
const DEFAULT_RARE_FRACTION: f64 = 0.2;
/// What empty images get of a pass, in a set that is mostly made of them.
const DEFAULT_EMPTY_FRACTION: f64 = 0.3;
/// A slip in one label's class must not make its image much of the run.
const MAX_REPEATS: f64 = 10.0;

/// How unevenly images are drawn. With neither setting, a pass shows each image once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    /// Repeat-factor sampling (Gupta et al. 2019). A class that is in `f` times as many images as the commonest
    /// has them shown `sqrt(rare_share / f)` times in a pass, rounded, and from 1 to 10.
    pub rare_share: Option<f64>,
    /// The maximum fraction of a pass that images with no object take. Where there are more of them, they take turns.
    pub empty_share: Option<f64>,
}

impl Sampling {
    /// Whether nothing is set.
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// With the default for each unset setting, if these images need it.
    pub fn suited_to(self, samples: &[Sample]) -> Self {
        let repeats = repeats(samples, DEFAULT_RARE_FRACTION);
        let has_rare_class = repeats.iter().any(|&count| count > 1);
        let is_mostly_empty = 2 * repeats.iter().filter(|&&count| count == 0).count() > samples.len();
        Self {
            rare_share: self.rare_share.or(has_rare_class.then_some(DEFAULT_RARE_FRACTION)),
            empty_share: self.empty_share.or(is_mostly_empty.then_some(DEFAULT_EMPTY_FRACTION)),
        }
    }
}

/// How often a pass shows each image for its rarest class's sake: never, if it has no object.
fn repeats(samples: &[Sample], rare_share: f64) -> Vec<usize> {
    let classes_in = |sample: &Sample| sample.training_labels().objects.iter().map(|own| own.class).collect();
    let classes: Vec<BTreeSet<usize>> = samples.iter().map(classes_in).collect();
    let mut images = HashMap::<usize, f64>::new();
    classes.iter().flatten().for_each(|&class| *images.entry(class).or_default() += 1.0);
    let enough = rare_share * images.values().copied().fold(0.0, f64::max);
    let factor = |class: &usize| (enough / images[class]).sqrt().round().clamp(1.0, MAX_REPEATS) as usize;
    classes.iter().map(|own| own.iter().map(factor).max().unwrap_or(0)).collect()
}

/// One of several nearly equal parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Its number, from 0.
    pub index: usize,
    /// How many parts there are.
    pub count: usize,
}

impl Shard {
    /// The only part.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Its range of indices among `total` items.
    pub fn of(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }
}

/// The images of each pass over a set. Batches are cut from one endless sequence of shuffled passes, so each
/// is full.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampler {
    /// In every pass; those with a rare class several times.
    repeated: Vec<usize>,
    /// A pass takes the next `turn` of these.
    rotating: Vec<usize>,
    turn: usize,
    /// The part of each batch that it samples.
    pub shard: Shard,
}

/// A part of one batch.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchIndices {
    /// The index of its first slot in the whole batch.
    pub first_slot: usize,
    /// Each slot's main sample.
    pub samples: Vec<usize>,
    /// The samples that the other quarters of a mosaic are drawn from.
    pub partners: Vec<usize>,
}

impl Sampler {
    /// Each of `count` images once in a pass.
    pub fn even(count: usize) -> Self {
        Self { repeated: (0..count).collect(), rotating: Vec::new(), turn: 0, shard: Shard::WHOLE }
    }

    /// The passes that `sampling` asks for. `seed` decides the turns of the empty images.
    pub fn new(samples: &[Sample], sampling: Sampling, seed: u64) -> Self {
        let mut repeats = repeats(samples, sampling.rare_share.unwrap_or(0.0));
        let mut rotating: Vec<_> = (0..samples.len()).filter(|&sample| repeats[sample] == 0).collect();
        let (labelled, fraction) = (repeats.iter().sum::<usize>(), sampling.empty_share.unwrap_or(1.0));
        let mut turn = (labelled as f64 * fraction / (1.0 - fraction)).ceil() as usize;
        if labelled == 0 || turn >= rotating.len() {
            rotating.drain(..).for_each(|sample| repeats[sample] = 1);
            turn = 0;
        }
        // Neighbours in a set are often alike, as the frames of a video are.
        rotating.shuffle(&mut random(Stream::Turns, seed, 0, 0));
        let copies = |(sample, &count)| std::iter::repeat_n(sample, count);
        let repeated = repeats.iter().enumerate().flat_map(copies).collect();
        Self { repeated, rotating, turn, shard: Shard::WHOLE }
    }

    /// With a grid, the same sampler with each image once for each of its [window groups](Grid::list_training_windows).
    pub fn with_tiles(mut self, samples: &[Sample], grid: Option<Grid>) -> Self {
        if let Some(grid) = grid {
            let copies = |sample: usize| {
                std::iter::repeat_n(sample, grid.list_training_windows(&samples[sample]).len())
            };
            self.repeated = self.repeated.into_iter().flat_map(copies).collect();
        }
        self
    }

    /// The images in a pass.
    pub fn pass_length(&self) -> usize {
        self.repeated.len() + self.turn
    }

    /// The passes after which every image was shown, unless the empty ones are left out.
    pub fn passes_to_show_all(&self) -> usize {
        if self.turn == 0 { 1 } else { self.rotating.len().div_ceil(self.turn) }
    }

    fn pass(&self, number: u64) -> Vec<usize> {
        let turns = (number * self.turn as u64..).take(self.turn);
        let rotating_samples =
            turns.map(|index| self.rotating[(index % self.rotating.len() as u64) as usize]);
        self.repeated.iter().copied().chain(rotating_samples).collect()
    }

    /// Its shard of a batch. The shards of one batch, in order, are the whole batch.
    pub fn sample_batch(&self, request: &Request) -> BatchIndices {
        let (length, slots) = (self.pass_length() as u64, self.shard.of(request.size));
        let first = request.step * request.size as u64;
        let shuffled = |number: u64| {
            let mut order = self.pass(number);
            order.shuffle(&mut random(Stream::Order, request.seed, number, 0));
            order
        };
        let passes = (first / length..).flat_map(shuffled);
        BatchIndices {
            first_slot: slots.start,
            samples: passes.skip((first % length) as usize + slots.start).take(slots.len()).collect(),
            partners: self.pass(first / length),
        }
    }
}

/// Which batch to make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    /// The run's seed.
    pub seed: u64,
    /// The step's number, from 0.
    pub step: u64,
    /// Images in a batch, of which the [`Sampler`] may sample only a shard.
    pub size: usize,
    /// What each image is drawn on.
    pub canvas: Canvas,
    /// How images are varied.
    pub augment: Augment,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::augment::tests::request;
    use crate::boxes::BoundingBox;
    use crate::sample::Object;

    /// For each group, so many images with these classes.
    fn samples(groups: &[(usize, &[usize])]) -> Vec<Sample> {
        let sample = |classes: &[usize]| {
            let object = |&class: &usize| Object::new(class, BoundingBox::new(0.0, 0.0, 9.0, 9.0));
            Sample { objects: classes.iter().map(object).collect(), ..Sample::default() }
        };
        groups.iter().flat_map(|&(count, classes)| vec![sample(classes); count]).collect()
    }

    fn default_sampler(samples: &[Sample]) -> Sampler {
        Sampler::new(samples, Sampling::default().suited_to(samples), 4)
    }

    /// How often each image is a main sample in so many passes.
    fn count_samples(sampler: &Sampler, images: usize, passes: usize) -> Vec<usize> {
        let mut counts = vec![0; images];
        let sampled = (0..).flat_map(|step| sampler.sample_batch(&request(step)).samples);
        sampled.take(passes * sampler.pass_length()).for_each(|sample| counts[sample] += 1);
        counts
    }

    #[test]
    fn an_ordinary_set_is_shown_evenly_in_a_new_order_each_pass() {
        let samples = samples(&[(10, &[]), (40, &[0]), (4, &[0, 1]), (5, &[2])]);
        assert!(Sampling::default().suited_to(&samples).is_unset());
        let sampler = default_sampler(&samples);
        assert_eq!(sampler, Sampler::even(59));
        assert_eq!(count_samples(&sampler, 59, 1), [1; 59]);
        assert_ne!(sampler.sample_batch(&request(0)).samples, sampler.sample_batch(&request(59)).samples);
    }

    #[test]
    fn an_image_is_repeated_by_the_root_of_its_rarest_class() {
        let samples = samples(&[(1, &[3]), (2, &[1, 2]), (18, &[2]), (900, &[0])]);
        // Enough is 180 images: sqrt(180) is over the cap, sqrt(180 / 2) is 9.49, and sqrt(180 / 20) is 3.
        let expected = [vec![10, 9, 9], vec![3; 18], vec![1; 900]].concat();
        assert_eq!(count_samples(&default_sampler(&samples), 921, 1), expected);
        assert_eq!(Sampler::new(&samples, Sampling::default(), 4), Sampler::even(921), "unset is off");
    }

    #[test]
    fn empty_images_take_turns_until_all_were_shown() {
        let samples = samples(&[(20, &[0]), (90, &[])]);
        let sampler = default_sampler(&samples);
        assert_eq!((sampler.pass_length(), sampler.passes_to_show_all()), (29, 10));
        assert_eq!(count_samples(&sampler, 110, 10), [vec![10; 20], vec![1; 90]].concat());
        assert_eq!(
            sampler.sample_batch(&request(0)).partners.iter().filter(|&&sample| sample >= 20).count(),
            9
        );

        let with_fraction =
            |fraction| Sampler::new(&samples, Sampling { rare_share: None, empty_share: Some(fraction) }, 4);
        assert_eq!(with_fraction(1.0), Sampler::even(110));
        assert_eq!(count_samples(&with_fraction(0.0), 110, 1), [vec![1; 20], vec![0; 90]].concat());
        assert_eq!(default_sampler(&samples[20..]), Sampler::even(90));
    }
}
