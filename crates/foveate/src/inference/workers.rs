//! Running a CPU's images side by side, one to a thread, which wastes less than sharing out each layer.

use std::sync::atomic::{AtomicUsize, Ordering};

use foveate_engine::{Inference, Input, Output};
use rayon::prelude::*;

use crate::error::Result;
use crate::preprocess::input::PreprocessedImage;

/// Each worker has activations of its own, and an input larger than this keeps all threads busy anyway.
const MAX_PIXELS: usize = 1 << 20;

/// Copies of a network that share its weights. They are made when they are first needed.
#[derive(Default)]
pub(crate) struct Workers(Vec<Inference>);

impl Workers {
    /// Runs as many of the first inputs as gain from it, and returns what `read` makes of each one's outputs.
    pub fn run<T: Send>(
        &mut self,
        network: &Inference,
        inputs: &[&PreprocessedImage],
        read: impl Fn(&PreprocessedImage, &[Output]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let threads = network.device().threads;
        // A last round that would leave half of the threads idle is better run by all of them together.
        let left_over = Some(inputs.len() % threads).filter(|&rest| 2 * rest <= threads).unwrap_or(0);
        let inputs = &inputs[..inputs.len() - left_over];
        if threads == 1 || inputs.is_empty() || inputs.iter().any(|input| input.shape().rows() > MAX_PIXELS) {
            return Ok(Vec::new());
        }
        self.0.extend((self.0.len()..threads).map_while(|_| network.worker()));
        let next = AtomicUsize::new(0);
        let work = |worker: &mut Inference| {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let run = |(turn, input): (usize, &&PreprocessedImage)| {
                Ok((turn, read(input, &worker.run(&[Input::u8(input.shape(), &input.pixels)])?)))
            };
            turns.map_while(|turn| Some((turn, inputs.get(turn)?))).map(run).collect::<Vec<_>>()
        };
        let mut results: Vec<_> =
            self.0.par_iter_mut().with_max_len(1).flat_map_iter(work).collect::<Result<_>>()?;
        results.sort_by_key(|&(turn, _)| turn);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
