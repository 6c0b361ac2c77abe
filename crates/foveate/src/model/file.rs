//! The model file: safetensors, with all but the weights as JSON under the metadata key `foveate`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::iter::repeat;
use std::path::Path;

use foveate_data::{files, write_atomic};
use foveate_engine::{Graph, Network, Param, Role};
use half::f16;
use safetensors::{Dtype, SafeTensors, View};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::extension::check_model_extension;
use super::precision::Quantisation;
use super::tensors::{MAX_FILE_BYTES, floats};
use super::{Model, Origin};
use crate::error::{Error, Result};
use crate::named_enum::named_enum;
use crate::nn::heads::Head;
use crate::nn::heads::roi::refinement::RefinementHead;
use crate::preprocess::Preprocess;

/// The version of the files that this release writes. It reads every version up to this one.
pub const FORMAT_VERSION: u32 = 1;

/// The only key, since safetensors writes several in no fixed order.
const METADATA_KEY: &str = "foveate";
/// The network that takes the image. A network's tensors are named `NETWORK/PARAMETER`.
const DETECTOR: &str = "detector";
const SECOND_LOOK: &str = "second_look";
const ATTACHED: &str = "attached/";
/// With the name of a kernel: the least, the greatest and the mean values of its input, one after the other.
const CALIBRATION: &str = "calibration/";

named_enum! {
    /// The format in which a file holds its kernels. Biases and batch norms are always `f32`.
    Storage {
        /// Exact.
        F32 = "f32",
        /// Half the size.
        F16 = "f16",
    }
}

/// What a file holds beside its model, such as a checkpoint's optimiser state.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attachments {
    /// Named arrays, stored exactly.
    pub arrays: BTreeMap<String, Vec<f32>>,
    /// Anything else.
    pub state: serde_json::Value,
}

#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

#[derive(Serialize, Deserialize)]
struct Description {
    format_version: u32,
    /// See [`compute_checksum`]. Files of earlier releases have none.
    #[serde(default)]
    checksum: Option<String>,
    classes: Vec<String>,
    preprocess: Preprocess,
    head: Head,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    thresholds: Option<Vec<f32>>,
    #[serde(default)]
    origin: Origin,
    #[serde(rename = "second_look", default, skip_serializing_if = "Option::is_none")]
    refinement_head: Option<RefinementHead>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quantisation: Option<Quantisation>,
    networks: BTreeMap<String, Graph>,
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    state: serde_json::Value,
}

struct Array<'a> {
    dims: Vec<usize>,
    values: &'a [f32],
    storage: Storage,
}

impl View for Array<'_> {
    fn dtype(&self) -> Dtype {
        match self.storage {
            Storage::F32 => Dtype::F32,
            Storage::F16 => Dtype::F16,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.dims
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match self.storage {
            Storage::F32 if cfg!(target_endian = "little") => {
                Cow::Borrowed(bytemuck::cast_slice(self.values))
            }
            Storage::F32 => self.values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Storage::F16 => self.values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
        }
    }

    fn data_len(&self) -> usize {
        self.values.len() * self.dtype().bitsize() / 8
    }
}

impl Model {
    /// Reads a model file, or the model in a checkpoint.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::load_with_attachments(path)?.0)
    }

    /// Reads a model file, and what was saved with it.
    pub fn load_with_attachments(path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        let path = path.as_ref();
        parse(&files::read(path, MAX_FILE_BYTES)?).map_err(|cause| Error::file(path, cause))
    }

    /// Reads the contents of a model file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(parse(bytes)?.0)
    }

    /// Reads what [`serialise`](Self::serialise) gave.
    pub(crate) fn deserialise(bytes: &[u8]) -> Result<(Self, Attachments)> {
        parse(bytes)
    }

    /// Writes a model file, whole or not at all. Equal models give equal bytes.
    pub fn save(&self, path: impl AsRef<Path>, storage: Storage) -> Result<()> {
        self.save_with_attachments(path, storage, &Attachments::default())
    }

    /// Writes a model file that also holds `attachments`.
    pub fn save_with_attachments(
        &self,
        path: impl AsRef<Path>,
        storage: Storage,
        attachments: &Attachments,
    ) -> Result<()> {
        let path = path.as_ref();
        check_model_extension(path)?;
        let bytes = self.serialise(storage, attachments);
        Ok(write_atomic(path, bytes.map_err(|cause| Error::file(path, format!("not written: {cause}")))?)?)
    }

    /// The contents of a model file.
    pub fn to_bytes(&self, storage: Storage) -> Result<Vec<u8>> {
        self.serialise(storage, &Attachments::default())
    }

    pub(crate) fn serialise(&self, storage: Storage, attachments: &Attachments) -> Result<Vec<u8>> {
        self.validate()?;
        let quantisation = self.current_quantisation();
        let spreads = quantisation.iter().flat_map(|known| &known.calibration.0);
        let spreads: Vec<_> =
            spreads.map(|(name, spread)| (format!("{CALIBRATION}{name}"), spread.concat())).collect();
        let mut arrays = Vec::new();
        let networks = || [DETECTOR, SECOND_LOOK].into_iter().zip(self.networks());
        let params =
            networks().flat_map(|(name, own)| own.graph.params.iter().zip(&own.weights).zip(repeat(name)));
        for ((param, values), network) in params {
            let storage = if param.role == Role::Kernel { storage } else { Storage::F32 };
            if storage == Storage::F16 && values.iter().any(|value| value.abs() > f16::MAX.to_f32()) {
                return Err(Error::invalid(format!("the weights {:?} are too large for f16", param.name)));
            }
            arrays.push((tensor_name(network, param), Array { dims: param.dims.clone(), values, storage }));
        }
        let attached = attachments.arrays.iter().map(|(name, values)| (format!("{ATTACHED}{name}"), values));
        let others = attached.chain(spreads.iter().map(|(name, values)| (name.clone(), values)));
        arrays.extend(
            others.map(|(name, values)| {
                (name, Array { dims: vec![values.len()], values, storage: Storage::F32 })
            }),
        );
        let description = Description {
            format_version: FORMAT_VERSION,
            checksum: Some(compute_checksum(
                arrays.iter().map(|(name, array)| (name.as_str(), array.data())),
            )),
            classes: self.classes.clone(),
            preprocess: self.preprocess,
            head: self.head.clone(),
            thresholds: self.thresholds.clone(),
            origin: self.origin.clone(),
            refinement_head: self.refinement_head.clone(),
            quantisation: quantisation.cloned(),
            networks: networks().map(|(name, network)| (name.into(), network.graph.clone())).collect(),
            state: attachments.state.clone(),
        };
        let json = serde_json::to_string(&description).map_err(Error::invalid)?;
        safetensors::serialize(arrays, Some(HashMap::from([(METADATA_KEY.into(), json)])))
            .map_err(Error::invalid)
    }
}

fn tensor_name(network: &str, param: &Param) -> String {
    format!("{network}/{}", param.name)
}

/// The wrapping sum, in hexadecimal, of the XXH3 of each tensor's bytes, seeded with the XXH3 of its name. It does
/// not depend on the tensors' order in the file.
fn compute_checksum<'a>(tensors: impl Iterator<Item = (&'a str, impl AsRef<[u8]>)>) -> String {
    let hashes = tensors.map(|(name, data)| xxh3_64_with_seed(data.as_ref(), xxh3_64(name.as_bytes())));
    format!("{:016x}", hashes.fold(0, u64::wrapping_add))
}

fn parse(bytes: &[u8]) -> Result<(Model, Attachments)> {
    let unreadable = |cause| Error::invalid(format!("not a whole safetensors file ({cause})"));
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(unreadable)?;
    let tensors = SafeTensors::deserialize(bytes).map_err(unreadable)?;
    let json = header.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY));
    let json = json.ok_or_else(|| Error::invalid("a safetensors file, but not a Foveate model"))?;
    let Description {
        checksum,
        classes,
        preprocess,
        head,
        thresholds,
        origin,
        mut refinement_head,
        quantisation,
        mut networks,
        state,
        ..
    } = parse_description(json)?;
    if let Some(expected) = checksum {
        let actual = compute_checksum(tensors.iter().map(|(name, tensor)| (name, tensor.data())));
        if actual != expected {
            return Err(Error::invalid(format!(
                "the weights are corrupt: their checksum is {actual}, but the file was written with {expected}"
            )));
        }
    }

    let mut read_network = |name: &str| -> Result<Network> {
        let graph =
            networks.remove(name).ok_or_else(|| Error::invalid(format!("the model has no {name}")))?;
        graph.validate()?;
        let read = |param: &Param| match tensors.tensor(&tensor_name(name, param)) {
            Ok(tensor) if tensor.shape() == param.dims => floats(&tensor),
            _ => {
                Err(Error::invalid(format!("the weights {:?} are missing or of the wrong shape", param.name)))
            }
        };
        let weights = graph.params.iter().map(read).collect::<Result<_>>()?;
        Ok(Network { graph, weights })
    };
    let network = read_network(DETECTOR)?;
    if let Some(refinement) = &mut refinement_head {
        refinement.network = read_network(SECOND_LOOK)?;
    }
    let mut model =
        Model { network, refinement_head, quantisation, classes, head, preprocess, thresholds, origin };
    model.validate()?;

    let mut arrays = BTreeMap::new();
    for (name, tensor) in tensors.iter() {
        if let Some(name) = name.strip_prefix(ATTACHED) {
            arrays.insert(name.to_owned(), floats(&tensor)?);
        } else if let Some((name, known)) = name.strip_prefix(CALIBRATION).zip(model.quantisation.as_mut()) {
            let values = floats(&tensor)?;
            let third = |part: usize| values[values.len() * part / 3..values.len() * (part + 1) / 3].to_vec();
            known.calibration.0.insert(name.to_owned(), [0, 1, 2].map(third));
        }
    }
    Ok((model, Attachments { arrays, state }))
}

fn parse_description(json: &str) -> Result<Description> {
    let damaged = |cause| Error::invalid(format!("the model's description is damaged: {cause}"));
    let Version { format_version } = serde_json::from_str(json).map_err(damaged)?;
    if !(1..=FORMAT_VERSION).contains(&format_version) {
        return Err(Error::invalid(format!(
            "the model has format version {format_version}, and this release reads up to {FORMAT_VERSION}: \
             update Foveate"
        )));
    }
    serde_json::from_str(json).map_err(damaged)
}

/// The name of the model file in a run's directory.
pub const MODEL_FILE: &str = "model.safetensors";

impl Model {
    /// The model inside the library, which knows the twenty classes of PASCAL VOC.
    pub fn embedded() -> Result<Self> {
        Self::from_bytes(include_bytes!("../../assets/default.safetensors"))
    }

    /// Reads a model file, or the model of a run's directory.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { Self::load(path.join(MODEL_FILE)) } else { Self::load(path) }
    }
}
