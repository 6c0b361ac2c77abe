//! Flags that several commands share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use foveate::train::{Overrides, Settings};
use foveate::{
    Arch, Attention, Backbone, Capabilities, Compute, Detector, DeviceChoice, Model, ModelSettings,
    PrecisionChoice, Size, Sources, Tiling, numbered_classes,
};
use foveate_data::limits;
use serde::Serialize;

/// A mistake in the call itself, for which the exit code is 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Blames the call for an error.
pub fn usage_error(cause: impl fmt::Display) -> anyhow::Error {
    UsageError(cause.to_string()).into()
}

/// Parses one of `names`, which the help lists.
pub fn enum_parser<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = foveate::Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse::<T>())
}

/// Parses a whole number from 1 to `max`.
pub fn count_parser(max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max as u64)
}

/// Parses a number from 0 to 1.
pub fn parse_fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction)).ok_or("not a number from 0 to 1")
}

/// Parses `KEY=VALUE`.
pub fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into())).ok_or("not KEY=VALUE")
}

/// Sets a key if its flag was given.
pub fn put(overrides: &mut Overrides, key: &str, flag: Option<impl Serialize>) -> Result<()> {
    flag.map_or(Ok(()), |value| overrides.put(key, value)).map_err(usage_error)
}

/// Where a network runs.
#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Hardware")]
pub struct ComputeArgs {
    /// Where to run [default: auto, a working GPU or else the CPU]
    #[arg(long, value_parser = enum_parser::<DeviceChoice>(DeviceChoice::NAMES))]
    device: Option<DeviceChoice>,
    /// CPU threads [default: every core]
    #[arg(long, value_name = "N", value_parser = count_parser(1024))]
    threads: Option<usize>,
    /// The format of activations [default: auto]
    #[arg(long, value_parser = enum_parser::<PrecisionChoice>(PrecisionChoice::NAMES))]
    precision: Option<PrecisionChoice>,
}

impl ComputeArgs {
    /// The settings that the flags ask for, with the threads limited to match.
    pub fn compute(&self) -> Compute {
        let default = Compute::default();
        limit_threads(Compute {
            device: self.device.unwrap_or(default.device),
            threads: self.threads,
            precision: self.precision.unwrap_or(default.precision),
        })
    }
}

/// Makes decoding, augmentation and losses keep to the device's number of threads.
pub fn limit_threads(compute: Compute) -> Compute {
    if let Some(threads) = compute.threads {
        // This fails only if the pool has started, in which case it stays as it is.
        let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    }
    compute
}

/// Whether a detector takes a refinement head at its uncertain boxes.
#[derive(Args, Clone, Copy)]
struct RefineArgs {
    /// Rescore and move uncertain boxes by a refinement head, which `train --refine` adds [default: if the model has one]
    #[arg(long, overrides_with = "no_refine")]
    refine: bool,
    /// Leave out the model's refinement head
    #[arg(long)]
    no_refine: bool,
}

impl RefineArgs {
    fn requested(self) -> Option<bool> {
        (self.refine || self.no_refine).then_some(self.refine)
    }
}

/// Whether large images are cut into tiles, and how.
#[derive(Args, Clone, Copy)]
struct TileArgs {
    /// Also search overlapping tiles, for small objects in large images [default: as the model was trained]
    #[arg(long)]
    tile: bool,
    /// Look at whole images only, even if the model was trained on tiles
    #[arg(long, conflicts_with_all = ["tile", "tile_size", "tile_overlap"])]
    no_tile: bool,
    /// The longer side of the smallest tiles, in the image's pixels; implies --tile [default: the input's]
    #[arg(long, value_name = "PX")]
    tile_size: Option<u32>,
    /// The fraction of a tile that its neighbour also shows; implies --tile [default: 0.4]
    #[arg(long, value_name = "X")]
    tile_overlap: Option<f64>,
}

impl TileArgs {
    /// The settings that the flags name.
    fn settings(self) -> Result<ModelSettings> {
        let Self { tile, no_tile, tile_size, tile_overlap } = self;
        let overlap = tile_overlap.unwrap_or(Tiling::default().overlap);
        Tiling { size: tile_size, overlap }.validate().map_err(usage_error)?;
        let is_named = tile || no_tile || tile_size.is_some() || tile_overlap.is_some();
        Ok(ModelSettings {
            tile: is_named.then_some(!no_tile),
            tile_size,
            tile_overlap,
            ..Default::default()
        })
    }
}

/// A trained model to run.
#[derive(Args)]
pub struct StoredModel {
    /// A model file, or a run's directory [default: the embedded model]
    #[arg(long, value_name = "M")]
    pub model: Option<PathBuf>,
    /// The input's longer side (for a model that follows each image's shape, its side if square), or exactly WIDTHxHEIGHT [default: the model's]
    #[arg(long, value_name = "PX")]
    size: Option<Size>,
    #[command(flatten)]
    tiles: TileArgs,
    /// For fast-rcnn and aod: the output of `propose --json` or `detect --json`, in place of selective search
    #[arg(long, value_name = "FILE")]
    proposals: Option<PathBuf>,
    /// For fast-rcnn and aod: keep the features of labelled images here, for other models on the same backbone
    #[arg(long, value_name = "DIR")]
    feature_cache: Option<PathBuf>,
    #[command(flatten)]
    refine: RefineArgs,
    #[command(flatten)]
    compute: ComputeArgs,
}

impl StoredModel {
    /// The model, and where to run it.
    pub fn load(&self) -> Result<(Model, Compute)> {
        let compute = self.compute.compute();
        let settings = ModelSettings { from: self.model.clone(), size: self.size, ..self.tiles.settings()? };
        let model = settings.build(None, 0)?;
        match self.refine.requested() {
            Some(true) if model.refinement_head.is_none() => bail!(
                "the model has no second look; `foveate train DATA{} --refine` gives an anchor-free model one",
                self.model
                    .as_ref()
                    .map(|path| format!(" --from {}", crate::output::display_path(path)))
                    .unwrap_or_default()
            ),
            Some(false) => Ok((model.without_refinement_head(), compute)),
            _ => Ok((model, compute)),
        }
    }

    /// Where to run it.
    pub fn compute(&self) -> Compute {
        self.compute.compute()
    }

    /// The model on its device, which is named if it is a GPU.
    pub fn detector(&self) -> Result<Detector> {
        let (model, compute) = self.load()?;
        crate::output::note_unused_gpu(&compute);
        let sources =
            Sources { proposals: self.proposals.clone(), feature_cache: self.feature_cache.clone() };
        let detector = Detector::new(model, &compute)?.with_sources(&sources)?;
        let device = detector.device();
        if !Capabilities::of(&device).runs_on_host {
            crate::output::note(format_args!("Running on {} in {}", device.name, detector.precision()));
        }
        Ok(detector)
    }
}

/// How a model is built, and every other setting.
#[derive(Args)]
#[command(next_help_heading = "Model and settings")]
pub struct SettingsArgs {
    /// Build a new detector of this kind [default: the embedded model]
    #[arg(long, value_parser = enum_parser::<Arch>(Arch::NAMES))]
    arch: Option<Arch>,
    /// The new detector's backbone
    #[arg(long, value_parser = enum_parser::<Backbone>(Backbone::NAMES))]
    backbone: Option<Backbone>,
    /// Attention units to add
    #[arg(long, value_parser = enum_parser::<Attention>(Attention::NAMES))]
    attention: Option<Attention>,
    #[command(flatten)]
    refine: RefineArgs,
    /// The input's longer side (for a model that follows each image's shape, its side if square), or exactly WIDTHxHEIGHT
    #[arg(long, value_name = "PX")]
    size: Option<Size>,
    #[command(flatten)]
    tiles: TileArgs,
    /// A TOML file of settings, such as a run's config.toml
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// One setting, such as optimiser.rate=0.002; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    compute: ComputeArgs,
}

impl SettingsArgs {
    /// The files, then `--set`, then the other flags.
    pub fn overrides(&self) -> Result<Overrides> {
        let mut overrides = Overrides::default();
        self.config.iter().try_for_each(|path| overrides.read(path)).map_err(usage_error)?;
        self.set.iter().try_for_each(|(key, value)| overrides.set(key, value)).map_err(usage_error)?;
        put(&mut overrides, "arch", self.arch)?;
        put(&mut overrides, "backbone", self.backbone)?;
        put(&mut overrides, "attention", self.attention)?;
        put(&mut overrides, "refine", self.refine.requested())?;
        put(&mut overrides, "size", self.size)?;
        let tiles = self.tiles.settings()?;
        put(&mut overrides, "tile", tiles.tile)?;
        put(&mut overrides, "tile_size", tiles.tile_size)?;
        put(&mut overrides, "tile_overlap", tiles.tile_overlap)?;
        put(&mut overrides, "compute.device", self.compute.device)?;
        put(&mut overrides, "compute.threads", self.compute.threads)?;
        put(&mut overrides, "compute.precision", self.compute.precision)?;
        Ok(overrides)
    }
}

/// The defaults with `overrides`, and the threads limited to match.
pub fn resolve_settings(overrides: &Overrides) -> Result<Settings> {
    let settings = overrides.apply(&Settings::default()).map_err(usage_error)?;
    limit_threads(settings.compute);
    Ok(settings)
}

/// A model that needs no data: stored, embedded, or new with random weights.
#[derive(Args)]
pub struct AnyModel {
    /// A model file, or a run's directory [default: the embedded model]
    #[arg(value_name = "M")]
    model: Option<PathBuf>,
    /// The number of classes [default: the model's, or 20 for a new one]
    #[arg(long, value_name = "N", value_parser = count_parser(limits::CLASSES))]
    classes: Option<usize>,
    #[command(flatten)]
    settings: SettingsArgs,
}

impl AnyModel {
    /// The model, and the settings that came with it.
    pub fn build(&self) -> Result<(Model, Settings)> {
        let mut settings = resolve_settings(&self.settings.overrides()?)?;
        settings.model.from = self.model.clone().or(settings.model.from);
        let model = settings.model.build(self.classes.map(numbered_classes).as_deref(), settings.seed)?;
        Ok((model, settings))
    }
}
