//! What a model's attention units do with an image.

use foveate_data::Picture;
use foveate_engine::{Inference, Input, Network, Output, Value};

use crate::device::Compute;
use crate::error::{Error, Result};
use crate::model::{Model, first_stage};
use crate::nn::attention::{BALANCE_TAG, MAP_TAG};
use crate::preprocess::Preprocess;
use crate::preprocess::input::PreprocessedImage;

/// One spatial gate, for one image.
#[derive(Debug, Clone, PartialEq)]
pub struct AttentionMap {
    /// The layer that the unit follows.
    pub layer: String,
    /// Its columns and rows, which cover the network's input.
    pub cells: [usize; 2],
    /// Row by row, the factor by which it multiplies the features.
    pub gains: Vec<f32>,
}

/// How one ACA weighs its two branches, for one image.
#[derive(Debug, Clone, PartialEq)]
pub struct Balance {
    /// The layer that the unit follows.
    pub layer: String,
    /// The weight of the branch on each channel's maximum; that on its average has the rest of 1.
    pub maximum: f32,
}

/// What every ASA and ACA did with an image, in the network's order.
#[derive(Debug, Clone, PartialEq)]
pub struct Explanation {
    /// The input that they saw.
    pub input: PreprocessedImage,
    /// Each spatial gate, of ASA or CBAM.
    pub maps: Vec<AttentionMap>,
    /// Each ACA.
    pub balances: Vec<Balance>,
}

/// A model on a device, ready to show its attention.
pub struct Explainer {
    inference: Inference,
    preprocess: Preprocess,
    /// The layer before each unit whose gate is an output. The spatial gates come first.
    layers: Vec<String>,
    maps: usize,
    /// What turns a sigmoid into a gain.
    gain: f32,
}

impl Explainer {
    /// Fails if the model has no unit with a map or a balance.
    pub fn new(model: &Model, compute: &Compute) -> Result<Self> {
        model.validate()?;
        let mut network = first_stage(model)?.into_owned();
        let nodes = &network.graph.nodes;
        let [maps, balances] = [MAP_TAG, BALANCE_TAG].map(|tag| {
            (0..nodes.len())
                .filter(|&node| nodes[node].tags.iter().any(|own| own == tag))
                .map(Value)
                .collect::<Vec<_>>()
        });
        network.graph.outputs = [&maps[..], &balances].concat();
        if network.graph.outputs.is_empty() {
            return Err(Error::invalid(format!(
                "the model's attention is {}, so it has no map or balance to show; train one with --attention aca-asa",
                model.origin.attention.kind
            )));
        }
        let device = compute.open()?;
        let precision = compute.inference_precision(&device.info());
        Ok(Self {
            inference: Inference::new(&network, device, precision)?,
            preprocess: model.preprocess,
            layers: network.graph.outputs.iter().map(|&gate| layer_before(&network, gate)).collect(),
            maps: maps.len(),
            gain: model.origin.attention.start.gain(),
        })
    }

    /// Runs the network as far as its last unit.
    pub fn explain(&mut self, image: &Picture) -> Result<Explanation> {
        let input = self.preprocess.prepare(image)?;
        let outputs = self.inference.run(&[Input::u8(input.shape(), &input.pixels)])?;
        let mut gates = self.layers.iter().cloned().zip(outputs);
        let map = |(layer, gate): (String, Output)| AttentionMap {
            layer,
            cells: [gate.shape.w, gate.shape.h],
            gains: gate.values.iter().map(|value| value * self.gain).collect(),
        };
        let maps = gates.by_ref().take(self.maps).map(map).collect();
        let balances = gates.map(|(layer, gate)| Balance { layer, maximum: gate.values[0] }).collect();
        Ok(Explanation { input, maps, balances })
    }

    /// A map over its image in grey: clear at its median gain, blue below and orange above. Gains within
    /// 0.05 of the median are always faint, so that noise does not look like attention.
    pub fn draw(&self, image: &Picture, input: &PreprocessedImage, map: &AttentionMap) -> Result<Picture> {
        const LOW: [f32; 3] = [20.0, 70.0, 220.0];
        const HIGH: [f32; 3] = [255.0, 130.0, 0.0];
        let ([min, max], image_bounds) = (map.range(), input.image_bounds);
        let middle = *map.gains.clone().select_nth_unstable_by(map.gains.len() / 2, f32::total_cmp).1;
        let [below, above] = [middle - min, max - middle].map(|reach| reach.max(0.1));
        let (width, height) = (image.width(), image.height());
        let cells_per_pixel = [0, 1].map(|axis| map.cells[axis] as f32 / input.input_size[axis] as f32);
        let mut pixels = Vec::with_capacity(image.pixels().len());
        for (x, y, pixel) in image.as_image().enumerate_pixels() {
            let x = image_bounds.x1 + (x as f32 + 0.5) / width as f32 * image_bounds.width();
            let y = image_bounds.y1 + (y as f32 + 0.5) / height as f32 * image_bounds.height();
            let excess = map.sample([x * cells_per_pixel[0], y * cells_per_pixel[1]]) - middle;
            let grey = pixel.0.map(f32::from).iter().sum::<f32>() / 3.0;
            let (tint, strength) = if excess < 0.0 { (LOW, -excess / below) } else { (HIGH, excess / above) };
            pixels.extend(tint.map(|tint| (grey + (tint - grey) * 0.65 * strength).round() as u8));
        }
        Ok(Picture::from_rgb(width, height, pixels)?)
    }
}

/// The name of the last layer before a gate that is not part of a unit.
fn layer_before(network: &Network, gate: Value) -> String {
    let graph = &network.graph;
    let params = graph.nodes[..gate.0].iter().rev().flat_map(|node| node.op.params());
    let mut names = params.map(|id| graph.params[id.0].name.as_str());
    let name = names.find(|name| !name.starts_with("attention.")).unwrap_or_default();
    // Without the batch norm's own name, and its parameter's.
    name.rsplitn(3, '.').last().unwrap_or(name).into()
}

impl AttentionMap {
    /// Its minimum and maximum gain.
    pub fn range(&self) -> [f32; 2] {
        self.gains.iter().fold([f32::MAX, f32::MIN], |[min, max], &gain| [min.min(gain), max.max(gain)])
    }

    /// The gain at a point given in cells, blended from the four nearest.
    fn sample(&self, point: [f32; 2]) -> f32 {
        let [(left, right, across), (top, bottom, down)] = [0, 1].map(|axis| {
            let at = (point[axis] - 0.5).clamp(0.0, (self.cells[axis] - 1) as f32);
            (at as usize, at.ceil() as usize, at.fract())
        });
        let in_row = |row: usize| {
            let gains = &self.gains[row * self.cells[0]..];
            gains[left] + (gains[right] - gains[left]) * across
        };
        in_row(top) + (in_row(bottom) - in_row(top)) * down
    }
}
