//! The variants' results, averaged over their seeds and set against the baseline's.

use std::collections::BTreeMap;
use std::time::Duration;

use foveate_eval::Protocol;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::trial::{ClassRecord, Record, Trial};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::report::html::chart::{Line, over_recall};
use crate::report::summary::Epoch;
use crate::workflows::bench::Bench;

/// The result of an ablation.
#[derive(Debug, Clone, Serialize)]
pub struct Comparison {
    /// The rules that were scored by.
    pub protocol: Protocol,
    /// The split that was scored.
    pub split: String,
    /// Its images.
    pub pictures: usize,
    /// The device and precision that [`Row::milliseconds`] is from.
    pub timed_on: String,
    /// The baseline first.
    pub variants: Vec<Row>,
}

/// One variant's result. Scores are means over its seeds, from 0 to 1.
#[derive(Debug, Clone, Serialize)]
pub struct Row {
    /// The variant.
    pub name: String,
    /// Each class's AP.
    pub classes: BTreeMap<String, f64>,
    /// The protocol's own figures.
    pub metrics: BTreeMap<String, f64>,
    /// The mean of `maps`.
    pub map: f64,
    /// Each seed's mAP.
    pub maps: Vec<f64>,
    /// Their standard deviation, if there are several.
    pub deviation: Option<f64>,
    /// `map` less the baseline's.
    pub difference: Option<f64>,
    /// The 95% interval of the difference, by Welch's t, if there are several seeds.
    pub interval: Option<[f64; 2]>,
    /// The network's time for one image.
    pub milliseconds: f64,
    /// The size of the weights as `f32`.
    pub megabytes: f64,
    /// The cost of one image.
    pub gflops: f64,
    /// The time of one training.
    pub training_minutes: f64,
    /// Each chart's title with this variant's line.
    #[serde(skip)]
    pub(super) over_epochs: Vec<(String, Line)>,
    #[serde(skip)]
    pub(super) over_recall: Vec<(String, Line)>,
}

impl Comparison {
    pub(super) fn of<'a>(variants: impl Iterator<Item = (&'a str, Vec<Trial>)>) -> Result<Self> {
        let mut comparison: Option<Self> = None;
        for (name, trials) in variants {
            let unfinished = |trial: &Trial| Error::file(&trial.directory, "the trial is not finished");
            let records: Vec<_> = trials
                .iter()
                .map(|trial| trial.record()?.ok_or_else(|| unfinished(trial)))
                .collect::<Result<_>>()?;
            let model = Model::open(&trials[0].directory)?;
            let bench = Bench { batch: 1, runs: 10, time: Duration::from_millis(300) };
            let timing = bench.infer(model.clone(), &trials[0].inference())?;
            let comparison = comparison.get_or_insert_with(|| Self {
                protocol: records[0].protocol,
                split: records[0].split.clone(),
                pictures: records[0].pictures,
                timed_on: format!("{} ({}) in {}", timing.device, timing.device_name, timing.precision),
                variants: Vec::new(),
            });
            let row = Row::of(name, &records, &model, timing.median_ms, comparison.variants.first())?;
            comparison.variants.push(row);
        }
        comparison.ok_or_else(|| Error::invalid("the ablation has no variant"))
    }
}

impl Row {
    fn of(
        name: &str,
        records: &[Record],
        model: &Model,
        milliseconds: f64,
        baseline: Option<&Self>,
    ) -> Result<Self> {
        let maps: Vec<_> = records.iter().map(|record| record.map).collect();
        let map = maps.iter().mean();
        let classes = grouped(
            records.iter().flat_map(|record| &record.classes).map(|class| (class.name.clone(), class)),
        );
        let curve = |own: &[&ClassRecord]| {
            over_recall(
                (0..=100).map(|percent| own.iter().filter_map(|class| class.precisions.get(percent)).mean()),
            )
        };
        let line = |value: &dyn Fn(&Epoch) -> Option<f64>| {
            let epochs = records.iter().flat_map(|record| &record.history);
            let points = means(epochs.filter_map(|epoch| Some((epoch.number, value(epoch)?))));
            points.into_iter().map(|(number, value)| (number as f64, value)).collect()
        };
        let losses = model.head.loss_names().iter().enumerate();
        let losses = losses
            .map(|(part, name)| (format!("Loss: {name}"), line(&|epoch| epoch.losses.get(part).copied())));
        Ok(Self {
            name: name.into(),
            classes: classes
                .iter()
                .map(|(name, own)| (name.clone(), own.iter().map(|class| class.ap).mean()))
                .collect(),
            metrics: means(records.iter().flat_map(|record| record.metrics.iter().cloned())),
            map,
            deviation: (maps.len() > 1).then(|| maps.iter().std_dev()),
            difference: baseline.map(|baseline| map - baseline.map),
            interval: baseline.and_then(|baseline| welch_interval(&maps, &baseline.maps)),
            maps,
            milliseconds,
            megabytes: model.bytes_f32() as f64 / 1e6,
            gflops: model.gflops()?,
            training_minutes: records
                .iter()
                .filter_map(|record| record.history.last())
                .map(|last| last.seconds / 60.0)
                .mean(),
            over_epochs: losses.chain([("Validation mAP".into(), line(&|epoch| epoch.map))]).collect(),
            over_recall: classes.iter().map(|(name, own)| (name.clone(), curve(own))).collect(),
        })
    }
}

fn grouped<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    pairs.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

fn means<K: Ord>(pairs: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    grouped(pairs).into_iter().map(|(key, values)| (key, values.mean())).collect()
}

/// The 95% interval of the difference of two means. Runs of one seed soon part ways, so they are not paired.
fn welch_interval(own: &[f64], baseline: &[f64]) -> Option<[f64; 2]> {
    if own.len().min(baseline.len()) < 2 {
        return None;
    }
    let parts =
        [own, baseline].map(|values| (values.variance() / values.len() as f64, values.len() as f64 - 1.0));
    let variance = parts[0].0 + parts[1].0;
    let freedom =
        variance * variance / parts.iter().map(|(part, freedom)| part * part / freedom).sum::<f64>();
    // With no spread at all, the degrees of freedom are not a number.
    let reach = StudentsT::new(0.0, 1.0, freedom).map_or(0.0, |t| t.inverse_cdf(0.975) * variance.sqrt());
    let difference = own.mean() - baseline.mean();
    Some([difference - reach, difference + reach])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_scipys() {
        // scipy.stats.ttest_ind(own, baseline, equal_var=False).confidence_interval()
        let [low, high] = welch_interval(&[0.62, 0.64, 0.635], &[0.61, 0.615, 0.6, 0.612]).unwrap();
        assert!((low - 0.00128743).abs() < 1e-7 && (high - 0.04354590).abs() < 1e-7, "{low} to {high}");
        assert_eq!(welch_interval(&[1.0, 1.0], &[0.5, 0.5]), Some([0.5, 0.5]));
        assert_eq!(welch_interval(&[1.0], &[0.5]), None);
    }
}
