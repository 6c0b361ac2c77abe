//! What the ranks exchange in a run, besides gradients.

use foveate_data::BoundingBox;
use foveate_engine::{Output, ParameterBuffer, Role, Training};
use foveate_eval::Detection;
use xxhash_rust::xxh3::Xxh3;

use super::Team;
use crate::error::Result;
use crate::evaluation::Predictions;
use crate::nn::heads::loss::Loss;

/// The banks that a model's weights come from.
const WEIGHT_BANKS: [ParameterBuffer; 2] = [ParameterBuffer::Weights, ParameterBuffer::Average];

impl Team {
    /// Makes `loss` and `average_return` those of the whole batch, and scales the outputs' gradients so that the
    /// sum of the ranks' is that loss's. A plain mean would favour the portions with few objects.
    pub(in crate::train) fn all_reduce_loss(
        &self,
        loss: &mut Loss,
        outputs: &mut [Output],
        average_return: &mut f32,
    ) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let (own_divisor, ranks) = (loss.divisor.max(1.0), self.size() as f32);
        let mut sums = vec![loss.divisor];
        sums.extend(loss.parts.iter().map(|part| part.1 * own_divisor));
        sums.extend(loss.metrics.iter().chain([&*average_return]).map(|metric| metric / ranks));
        self.sum(&mut sums)?;

        loss.divisor = sums[0];
        let (divisor, (parts, metrics)) = (sums[0].max(1.0), sums[1..].split_at(loss.parts.len()));
        loss.parts.iter_mut().zip(parts).for_each(|(part, sum)| part.1 = sum / divisor);
        loss.metrics
            .iter_mut()
            .chain([average_return])
            .zip(metrics)
            .for_each(|(metric, mean)| *metric = *mean);
        let fraction = own_divisor / divisor;
        outputs
            .iter_mut()
            .for_each(|output| output.gradient.iter_mut().for_each(|gradient| *gradient *= fraction));
        Ok(())
    }

    /// Sends every rank the running statistics of rank 0. They matter only outside training and once they freeze.
    pub(in crate::train) fn broadcast_statistics(&self, training: &mut Training) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        for bank in WEIGHT_BANKS {
            let mut arrays = training.read(bank)?;
            let params = training.graph().params.iter().zip(&mut arrays);
            let mut statistics: Vec<&mut f32> = params
                .filter(|(param, _)| param.role == Role::Statistic)
                .flat_map(|(_, values)| values)
                .collect();
            let bytes =
                self.bytes_from(0, statistics.iter().flat_map(|value| value.to_le_bytes()).collect())?;
            let words = bytes.as_chunks().0;
            statistics.iter_mut().zip(words).for_each(|(value, &word)| **value = f32::from_le_bytes(word));
            training.write(bank, &arrays)?;
        }
        Ok(())
    }

    /// Each rank's hash of its own weights and their average; none for a process on its own.
    pub(in crate::train) fn weight_hashes(&self, training: &mut Training) -> Result<Vec<String>> {
        if self.size() == 1 {
            return Ok(Vec::new());
        }
        let mut hash = Xxh3::new();
        for bank in WEIGHT_BANKS {
            training.read(bank)?.iter().for_each(|values| hash.update(bytemuck::cast_slice(values)));
        }
        self.gather(&format!("{:016x}", hash.digest()))
    }

    /// The predictions of all ranks, in order. Each keeps its own failures.
    pub(in crate::train) fn gather_predictions(&self, own: Predictions) -> Result<Predictions> {
        if self.size() == 1 {
            return Ok(own);
        }
        let row = |own: &Detection| (own.sample, own.class, own.score, own.bounds.to_array());
        let rows = self.gather(&Vec::from_iter(own.detections.iter().map(row)))?;
        let detection = |(sample, class, score, bounds): (_, _, _, [f64; 4])| Detection {
            sample,
            class,
            score,
            bounds: BoundingBox::from(bounds),
        };
        let detections = rows.into_iter().flatten().map(detection).collect();
        Ok(Predictions { indices: self.gather(&own.indices)?.concat(), detections, ..own })
    }
}
