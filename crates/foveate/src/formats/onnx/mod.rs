//! Exporting a model to ONNX.

mod check;
mod decoder;
mod network;
mod proto;
mod regions;
mod writer;

use std::path::Path;

use foveate_data::write_atomic;
use prost::Message;
use serde_json::json;

use self::decoder::Frame;
use self::proto::{Entry, FLOAT, OperatorSet, ValueInfo};
use self::writer::Writer;
use crate::detection::DEFAULT_CONFIDENCE;
use crate::device::Compute;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::extension::check_onnx_extension;
use crate::preprocess::{Preprocess, Resize};

/// An old operator set, which nearly every runtime reads.
const OPSET: i64 = 13;
/// Protobuf's limit.
const MAX_BYTES: usize = i32::MAX as usize;

const INPUT: &str = "images";

/// The IR version of the ONNX release that introduced `opset`, which is 13 to 18.
fn get_ir_version(opset: i64) -> i64 {
    if opset < 15 { 7 } else { 8 }
}

fn raw_output(index: usize) -> String {
    format!("output{index}")
}

/// How much of a model an ONNX file holds. Either form takes `images`, as `[batch, 3, height, width]` floats
/// of RGB from 0 to 255. A two-stage detector takes one image of any multiples of 32, its `proposals`, and its `size`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnnxForm {
    /// The network, decoding and NMS. It gives `boxes`, `scores`, `classes` and `pictures`, which have
    /// a row for each detection in the batch. For [`Resize::Follow`] the height and width are any multiples of 32.
    Detector,
    /// The network alone, at the model's size, with planar outputs.
    Raw,
}

impl OnnxForm {
    /// How an image becomes the input of a model's file in this form.
    pub fn preprocess(self, model: &Model) -> Preprocess {
        match (self, model.preprocess.resize) {
            (Self::Raw, Resize::Follow) => Preprocess { resize: Resize::Stretch, ..model.preprocess },
            _ => model.preprocess,
        }
    }
}

impl Model {
    /// Writes an ONNX file, after running its bytes on an independent runtime and comparing the results,
    /// up to NMS, with the model's. That runtime cannot pool regions, so their detectors go unchecked.
    ///
    /// `path` must end in `.onnx`, or have no extension. `confidence` is its confidence threshold; by default it is the one that detection uses.
    pub fn export_onnx(
        &self,
        path: impl AsRef<Path>,
        form: OnnxForm,
        confidence: Option<f32>,
        compute: &Compute,
    ) -> Result<()> {
        check_onnx_extension(path.as_ref())?;
        let bytes = self.to_onnx(form, confidence)?;
        if !self.arch().has_regions() {
            check::check(self, form, bytes.clone(), compute.open()?)
                .map_err(|cause| Error::file(path.as_ref(), format!("not written: {cause}")))?;
        }
        Ok(write_atomic(path, bytes)?)
    }

    fn to_onnx(&self, form: OnnxForm, confidence: Option<f32>) -> Result<Vec<u8>> {
        self.validate()?;
        if self.refinement_head.is_some() {
            return Err(Error::invalid(
                "an ONNX file cannot hold the model's second look; --no-refine exports the detector alone",
            ));
        }
        let (network, preprocess) = (self.network.fold_batch_norms()?, form.preprocess(self));
        let outline = preprocess.compute_layout(preprocess.size);
        let frame = Frame { size: outline.input_size, is_free: preprocess.resize == Resize::Follow };
        let input = outline.shape();
        let shapes = network.graph.shapes(&self.input_shapes(input, 1))?;
        let mut w = Writer::default();
        w.graph.name = self.arch().to_string();
        let (inputs, version, rows) = if let Some(head) = self.region_head() {
            (regions::write_inputs(&mut w, head)?, regions::OPSET, "regions")
        } else {
            w.graph.input.push(match frame.is_free {
                true => {
                    ValueInfo::ending_free(INPUT, FLOAT, &[3], &["height", "width", "batch"]).last_first()
                }
                false => ValueInfo::new(INPUT, FLOAT, "batch", &[3, input.h, input.w]),
            });
            (vec![INPUT.into()], OPSET, "batch")
        };
        let outputs = network::write(&mut w, &network, &shapes, &inputs);
        let shapes: Vec<_> = network.graph.outputs.iter().map(|output| shapes[output.0]).collect();

        let min = |class: usize| {
            confidence.or(self.thresholds.as_ref().map(|own| own[class])).unwrap_or(DEFAULT_CONFIDENCE)
        };
        let thresholds: Vec<_> = (0..self.classes.len()).map(min).collect();
        if form == OnnxForm::Detector && self.arch().has_regions() {
            regions::write_selection(
                &mut w,
                &inputs[1],
                &outputs,
                &thresholds,
                self.head.default_iou_threshold(),
            );
        } else if form == OnnxForm::Detector {
            decoder::write_candidates(&mut w, &self.head, &outputs, &shapes, frame);
            decoder::write_selection(&mut w, &thresholds, self.head.default_iou_threshold(), frame);
        } else {
            for (index, (name, shape)) in outputs.iter().zip(shapes).enumerate() {
                w.rename(name, &raw_output(index));
                w.graph.output.push(ValueInfo::new(
                    &raw_output(index),
                    FLOAT,
                    rows,
                    &[shape.c, shape.h, shape.w],
                ));
            }
        }

        let metadata = [
            ("classes", json!(self.classes)),
            ("preprocess", json!(preprocess)),
            ("head", json!(self.head)),
            ("thresholds", json!(thresholds)),
            ("overlap", json!(self.head.default_iou_threshold())),
        ];
        let file = proto::Model {
            ir_version: get_ir_version(version),
            producer_name: "Foveate".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: w.graph,
            opset_import: OperatorSet { domain: String::new(), version },
            metadata_props: metadata
                .map(|(key, value)| Entry { key: key.into(), value: value.to_string() })
                .into(),
        };
        if file.encoded_len() > MAX_BYTES {
            return Err(Error::invalid("the model is too large for an ONNX file, which holds up to 2 GB"));
        }
        Ok(file.encode_to_vec())
    }
}
