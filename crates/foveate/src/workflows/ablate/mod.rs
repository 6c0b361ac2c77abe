//! Comparing variants of a training: the same data and schedule, several seeds, and an interval on each
//! difference.
//!
//! An [`Ablation`] lives in a directory, with a run for each [`Trial`]. Trials may be done in any order, over
//! several sittings, and by several processes at once.

mod comparison;
mod tables;
mod trial;

use std::path::{Path, PathBuf};

use foveate_data::{files, limits, write_atomic};
use foveate_eval::Protocol;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::comparison::{Comparison, Row};
pub use self::trial::Trial;
use crate::config::overrides::Overrides;
use crate::config::training::Settings;
use crate::device::Compute;
use crate::error::{Error, Result};
use crate::train::run_directory::RunDirectory;
use crate::train::setup::dry_run;

/// The version of an ablation's own files. Later releases read every earlier one.
const VERSION: u64 = 1;
const MANIFEST_FILE: &str = "ablation.json";
/// The files that a finished ablation writes: its table twice, and a page with its curves.
pub const RESULT_FILES: [&str; 3] = ["ablation.md", "ablation.csv", "ablation.html"];

/// One way to train.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    /// What the tables call it.
    pub name: String,
    /// Its settings, with the first seed.
    pub settings: Settings,
}

impl Variant {
    /// A variant of `base` for each combination of the values of some keys. The first has each first value.
    pub fn grid(base: &Settings, axes: &[(String, Vec<String>)]) -> Result<Vec<Self>> {
        let mut combinations = vec![(Vec::new(), Overrides::default())];
        for (key, values) in axes {
            let extend = |(names, overrides): &(Vec<String>, Overrides), value: &String| {
                let (mut names, mut overrides) = (names.clone(), overrides.clone());
                names.push(format!("{key}={value}"));
                overrides.set(key, value).map(|()| (names, overrides))
            };
            let extended =
                combinations.iter().flat_map(|known| values.iter().map(move |value| extend(known, value)));
            combinations = extended.collect::<Result<_>>()?;
        }
        let variant = |(names, overrides): (Vec<String>, Overrides)| {
            Ok(Self { name: names.join(" "), settings: overrides.apply(base)? })
        };
        combinations.into_iter().map(variant).collect()
    }

    /// Distinct for distinct names, even where the safe form of the names is not.
    fn directory_name(&self) -> String {
        let safe = files::safe_name(&self.name).replace(' ', "_");
        let is_plain = safe.replace('_', " ") == self.name.replace('_', " ").to_lowercase();
        if is_plain {
            safe
        } else {
            format!("{safe}-{:08x}", xxhash_rust::xxh3::xxh3_64(self.name.as_bytes()) as u32)
        }
    }

    /// What decides a trial's result: not the hardware, nor where the data lies.
    fn essence(&self) -> Settings {
        Settings { data: Vec::new(), compute: Compute::default(), cache_mb: None, ..self.settings.clone() }
    }
}

/// What to compare.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Design {
    /// The first is the baseline.
    pub variants: Vec<Variant>,
    /// The trainings of each variant, with consecutive seeds.
    pub seeds: u64,
    /// The rules to score by; by default the data's.
    pub protocol: Option<Protocol>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    design: Design,
    /// The batch of every variant that names none: one that they all fit, so that their steps are equal.
    batch: usize,
    /// Every variant that the directory has held, with the fingerprint of its data.
    known: Vec<(Variant, String)>,
}

/// A comparison in its directory.
pub struct Ablation {
    directory: PathBuf,
    manifest: Manifest,
    _lock: Option<RunDirectory>,
}

impl Ablation {
    /// Checks that every variant can be trained and scored, and records the design in `directory`.
    ///
    /// A directory that holds the same ablation is taken up where it stopped, and may gain seeds and variants.
    /// It is an error if a variant's settings or data have changed.
    pub fn open(mut design: Design, directory: impl AsRef<Path>) -> Result<Self> {
        let (directory, variants) = (directory.as_ref(), &mut design.variants);
        let is_repeated =
            |index: usize| variants[..index].iter().any(|other| other.settings == variants[index].settings);
        if variants.is_empty() || design.seeds == 0 || (0..variants.len()).any(is_repeated) {
            return Err(Error::invalid("an ablation needs at least one seed, and variants that all differ"));
        }
        for variant in variants.iter_mut() {
            variant.settings.make_paths_absolute()?;
        }
        let rehearsals = dry_run(variants.iter().map(|variant| &variant.settings))?;
        variants.iter().try_for_each(|variant| trial::check_scorable(&variant.settings))?;

        let (lock, path) = (RunDirectory::lock(directory)?, directory.join(MANIFEST_FILE));
        let (batch, mut known) = match read_json::<Manifest>(&path)? {
            Some(earlier) => (earlier.batch, earlier.known),
            None if RESULT_FILES.iter().any(|name| directory.join(name).exists()) => {
                return Err(Error::file(
                    directory,
                    "holds tables that this ablation did not write; name another --out",
                ));
            }
            None => (rehearsals.iter().map(|rehearsal| rehearsal.batch).min().unwrap_or(1), Vec::new()),
        };
        for (variant, rehearsal) in variants.iter().zip(rehearsals) {
            let is_same = |(old, fingerprint): &(Variant, String)| {
                old.essence() == variant.essence() && *fingerprint == rehearsal.fingerprint
            };
            let is_unlike = |entry: &(Variant, String)| entry.0.name == variant.name && !is_same(entry);
            if known.iter().any(is_unlike) {
                let cause = format!(
                    "{} was trained here with other settings or data; name another --out",
                    variant.name
                );
                return Err(Error::file(directory, cause));
            }
            known.retain(|(old, _)| old.name != variant.name);
            known.push((variant.clone(), rehearsal.fingerprint));
        }
        let manifest = Manifest { version: VERSION, design, batch, known };
        write_json(&path, &manifest)?;
        Ok(Self { directory: directory.into(), manifest, _lock: Some(lock) })
    }

    /// The ablation that another process has opened in `directory`, to do some of its trials.
    pub fn join(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let manifest = read_json(&directory.join(MANIFEST_FILE))?
            .ok_or_else(|| Error::file(directory, "holds no ablation"))?;
        Ok(Self { directory: directory.into(), manifest, _lock: None })
    }

    /// Every training, seed by seed, so that an ablation that is cut short has done its variants alike.
    pub fn trials(&self) -> Vec<Trial> {
        let Design { variants, seeds, .. } = &self.manifest.design;
        (0..*seeds).flat_map(|seed| variants.iter().map(move |variant| self.trial(variant, seed))).collect()
    }

    fn trial(&self, variant: &Variant, offset: u64) -> Trial {
        let (seed, batch) =
            (variant.settings.seed + offset, variant.settings.batch.or(Some(self.manifest.batch)));
        Trial {
            name: format!("{}, seed {seed}", variant.name),
            directory: self.directory.join(variant.directory_name()).join(format!("seed-{seed}")),
            settings: Settings { seed, batch, ..variant.settings.clone() },
            protocol: self.manifest.design.protocol,
        }
    }

    /// Compares the trials, which must all be scored, and writes the [`RESULT_FILES`].
    pub fn conclude(&self) -> Result<Comparison> {
        let Design { variants, seeds, .. } = &self.manifest.design;
        let trials_of = |variant| (0..*seeds).map(|seed| self.trial(variant, seed)).collect();
        let comparison =
            Comparison::of(variants.iter().map(|variant| (variant.name.as_str(), trials_of(variant))))?;
        for (name, text) in
            RESULT_FILES.into_iter().zip([comparison.markdown(), comparison.csv()?, comparison.html()])
        {
            write_atomic(self.directory.join(name), text)?;
        }
        Ok(comparison)
    }
}

/// The contents of one of the ablation's files, if it exists.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    if !path.exists() {
        return Ok(None);
    }
    let damaged = |cause| Error::file(path, cause);
    let value: serde_json::Value =
        serde_json::from_slice(&files::read(path, limits::LABEL_BYTES)?).map_err(damaged)?;
    if value["version"].as_u64() > Some(VERSION) {
        return Err(Error::file(path, "the file is from a later release: update Foveate"));
    }
    serde_json::from_value(value).map(Some).map_err(damaged)
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    Ok(write_atomic(path, serde_json::to_vec(value).map_err(|cause| Error::file(path, cause))?)?)
}
