//! A network from the layers of a Darknet `.cfg` file.

use foveate_data::text::quoted;
use foveate_engine::{Act, Builder, Conv, Op, ParamId, Value, Window};

use super::cfg::Section;
use super::weights::stored_order;
use crate::error::Result;
use crate::nn::attention::{Site, mark_stages};
use crate::nn::backbones::{Block, add_image_input};
use crate::nn::heads::yolo::{YoloLevel, start_biases};
use crate::nn::layers::{LEAKY, OUTPUT_INIT};

/// Darknet's files do not hold it, and its forks differ; this is OpenCV's.
const NORM_EPSILON: f32 = 1e-6;
const MAX_CHANNELS: usize = 1 << 19;
const MAX_WINDOW: usize = 15;
const MAX_WEIGHTS: usize = 1 << 29;

/// The layers so far, numbered as Darknet numbers them.
pub(super) struct Layers<'a> {
    sections: &'a [Section<'a>],
    classes: usize,
    /// The number of the backbone's last layer.
    backbone_end: usize,
    input: Block,
    results: Vec<Block>,
    weight_count: usize,
    pub builder: Builder,
    /// Each convolutional layer's number, and its parameters in the order of a `.weights` file.
    pub stored: Vec<(usize, Vec<ParamId>)>,
    /// For each `[yolo]` layer, the number of the layer that it reads, that layer's result, and its decoder.
    pub outputs: Vec<(usize, Value, YoloLevel)>,
}

impl<'a> Layers<'a> {
    /// Builds all of `sections`, which follow `[net]`, with fresh weights.
    pub fn build(sections: &'a [Section<'a>], classes: usize) -> Result<Self> {
        let mut builder = Builder::new(0);
        let input =
            Block { value: add_image_input(&mut builder, [0.0; 3], [1.0; 3]), stride: 1, is_residual: false };
        let mut layers = Self {
            sections,
            classes,
            backbone_end: backbone_end(sections),
            input,
            results: Vec::new(),
            weight_count: 0,
            builder,
            stored: Vec::new(),
            outputs: Vec::new(),
        };
        for section in sections {
            let result = layers.layer(section, layers.last())?;
            layers.results.push(result);
        }
        layers.mark_sites();
        Ok(layers)
    }

    fn last(&self) -> Block {
        Block { is_residual: false, ..*self.results.last().unwrap_or(&self.input) }
    }

    fn layer(&mut self, section: &Section, x: Block) -> Result<Block> {
        match section.kind {
            "convolutional" | "conv" => self.convolution(section, x),
            "maxpool" | "max" => self.max_pool(section, x),
            "route" => self.route(section),
            "shortcut" => self.shortcut(section, x),
            "upsample" => {
                section.refuse(&[("scale", "1")])?;
                let factor = section.number("stride", Some(2), 1..=MAX_WINDOW)?;
                Ok(Block {
                    value: self.builder.upsample(x.value, factor),
                    stride: x.stride.div_ceil(factor),
                    ..x
                })
            }
            "dropout" => Ok(x),
            "yolo" => self.yolo(section, x),
            _ => Err(section.error(
                "",
                "is an unknown layer; the known ones are convolutional, maxpool, route, shortcut, upsample, \
                 dropout and yolo",
            )),
        }
    }

    fn convolution(&mut self, section: &Section, x: Block) -> Result<Block> {
        section.refuse(&[("dilation", "1"), ("antialiasing", "0"), ("binary", "0"), ("xnor", "0")])?;
        section.refuse(&[("flipped", "0"), ("coordconv", "0"), ("share_index", "")])?;
        let (number, inputs) = (self.results.len(), self.builder.channels(x.value));
        let filters = section.number("filters", Some(1), 1..=MAX_CHANNELS)?;
        let groups = section.number("groups", Some(1), 1..=MAX_CHANNELS)?;
        if !inputs.is_multiple_of(groups) || !filters.is_multiple_of(groups) {
            let cause = format!("{groups} groups do not divide {inputs} channels and {filters} filters");
            return Err(section.error("groups", cause));
        }
        let (size, stride) = (section.number("size", Some(1), 1..=MAX_WINDOW)?, stride(section)?);
        let pad =
            if section.flag("pad")? { size / 2 } else { section.number("padding", Some(0), 0..=size - 1)? };
        self.weight_count += (filters * size * size).saturating_mul(inputs / groups);
        if self.weight_count > MAX_WEIGHTS {
            return Err(section.error("filters", format!("takes the network over {MAX_WEIGHTS} weights")));
        }

        let (is_normalised, act) = (section.flag("batch_normalize")?, activation(section, Act::Sigmoid)?);
        let mut conv = Conv::new(filters / groups, size).stride(stride).pad(pad);
        if !is_normalised {
            conv = conv.bias(0.0);
        }
        if self.is_followed_by(number, "yolo") {
            conv = conv.init(OUTPUT_INIT);
        }
        let part = if number <= self.backbone_end { "backbone" } else { "head" };
        let (value, params) = self.builder.scope(&format!("{part}.{number}"), |b| {
            let mut parts = grouped(b, x.value, conv, groups);
            let mut y = if let [only] = *parts { only } else { b.concat(&parts) };
            if is_normalised {
                y = b.batch_norm("bn", y, NORM_EPSILON);
                parts.push(y);
            }
            (b.act(y, act), stored_order(parts.iter().map(|&part| b.node(part))))
        });
        self.stored.push((number, params));
        Ok(Block { value, stride: x.stride.saturating_mul(stride), ..x })
    }

    fn max_pool(&mut self, section: &Section, x: Block) -> Result<Block> {
        section.refuse(&[("maxpool_depth", "0"), ("antialiasing", "0")])?;
        let stride = stride(section)?;
        let size = section.number("size", Some(stride), 1..=MAX_WINDOW)?;
        let padding = section.number("padding", Some(size - 1), 0..=2 * (size - 1))?;
        let value =
            self.builder.max_pool(x.value, Window { size, stride, pad: [padding / 2, padding.div_ceil(2)] });
        Ok(Block { value, stride: x.stride.saturating_mul(stride), ..x })
    }

    /// The earlier layers that `key` lists.
    fn sources(&self, section: &Section, key: &str) -> Result<Vec<Block>> {
        let resolve = |reference: isize| {
            let base = if reference < 0 { self.results.len() } else { 0 };
            let layer = base.checked_add_signed(reference).and_then(|number| self.results.get(number));
            layer
                .copied()
                .ok_or_else(|| section.error(key, format!("layer {reference} does not come before it")))
        };
        let sources: Vec<_> = section.list(key)?.into_iter().map(resolve).collect::<Result<_>>()?;
        match sources.first() {
            None => Err(section.error(key, format!("has no {key}"))),
            Some(first) if sources.iter().any(|source| source.stride != first.stride) => {
                Err(section.error(key, "joins layers of different sizes"))
            }
            Some(_) => Ok(sources),
        }
    }

    fn route(&mut self, section: &Section) -> Result<Block> {
        let sources = self.sources(section, "layers")?;
        let groups = section.number("groups", Some(1), 1..=MAX_CHANNELS)?;
        let group = section.number("group_id", Some(0), 0..=groups - 1)?;
        let b = &mut self.builder;
        let mut parts = Vec::new();
        for source in &sources {
            let count = b.channels(source.value) / groups;
            if count * groups != b.channels(source.value) {
                return Err(section.error("groups", format!("{groups} groups do not divide the channels")));
            }
            parts.push(if groups == 1 { source.value } else { b.slice(source.value, group * count, count) });
        }
        let value = if let [only] = *parts { only } else { b.concat(&parts) };
        if b.channels(value) > MAX_CHANNELS {
            return Err(section.error("layers", format!("joins over {MAX_CHANNELS} channels")));
        }
        Ok(Block { value, stride: sources[0].stride, is_residual: false })
    }

    fn shortcut(&mut self, section: &Section, x: Block) -> Result<Block> {
        section.refuse(&[("weights_type", "none"), ("alpha", "1"), ("beta", "1")])?;
        let mut sum = x.value;
        for source in self.sources(section, "from")? {
            if source.stride != x.stride || self.builder.channels(source.value) != self.builder.channels(sum)
            {
                return Err(section.error("from", "adds layers of different shapes, which is not supported"));
            }
            sum = self.builder.add(sum, source.value);
        }
        Ok(Block {
            value: self.builder.act(sum, activation(section, Act::Identity)?),
            is_residual: true,
            ..x
        })
    }

    fn yolo(&mut self, section: &Section, x: Block) -> Result<Block> {
        section.refuse(&[("new_coords", "0")])?;
        let classes = section.number("classes", Some(20), 1..=foveate_data::limits::CLASSES)?;
        if classes != self.classes {
            let cause = format!("has {classes} classes, but the names file has {} names", self.classes);
            return Err(section.error("classes", cause));
        }
        let (sides, mask) = (section.list::<f32>("anchors")?, section.list::<usize>("mask")?);
        let anchors = match sides.as_chunks() {
            (all, []) if mask.is_empty() => Some(all.to_vec()),
            (all, []) => mask.iter().map(|&index| all.get(index).copied()).collect(),
            _ => None,
        };
        let anchors =
            anchors.ok_or_else(|| section.error("anchors", "anchors lacks a pair that is needed"))?;
        let level = YoloLevel { anchors, reach: section.number("scale_x_y", Some(1.0), 0.5..=4.0)? };

        let (node, requested) = (self.builder.node(x.value), level.layout().channels(classes));
        if !matches!(node.op, Op::Conv { depthwise: false, bias: Some(_), .. }) || node.channels != requested
        {
            let cause =
                format!("must follow a linear convolution of {requested} filters, without batch norm");
            return Err(section.error("", cause));
        }
        start_biases(&mut self.builder, x.value, classes, x.stride);
        self.builder.tag(x.value, "classes");
        self.outputs.push((self.results.len() - 1, x.value, level));
        Ok(x)
    }

    fn is_followed_by(&self, number: usize, kind: &str) -> bool {
        self.sections.get(number + 1).is_some_and(|next| next.kind == kind)
    }

    /// Marks the places of attention units, which on YOLOv3 itself are those of `--arch yolov3`.
    fn mark_sites(&mut self) {
        let is_dense = |section: &Section| section.text("groups").is_none_or(|groups| groups == "1");
        let convolutions = self.stored.iter().map(|stored| stored.0).filter(|&n| is_dense(&self.sections[n]));
        let (early, late): (Vec<_>, Vec<_>) = convolutions.partition(|&number| number <= self.backbone_end);
        let mut blocks: Vec<_> = self.results.iter().copied().take(self.backbone_end + 1).collect();
        // In a backbone without shortcuts, such as YOLOv3-tiny's, each convolution counts as a block.
        if !blocks.iter().any(|block| block.is_residual) {
            early.into_iter().for_each(|number| blocks[number].is_residual = true);
        }
        mark_stages(&mut self.builder, &blocks);
        for number in late {
            let is_output = self.outputs.iter().any(|output| output.1 == self.results[number].value);
            if !is_output && !self.is_followed_by(number, "upsample") {
                Site::Channel.mark(&mut self.builder, self.results[number].value);
            }
        }
    }
}

/// The backbone ends, before the first `[yolo]`, with the last shortcut or else just after the last pooling.
fn backbone_end(sections: &[Section]) -> usize {
    let trunk =
        sections.split(|section| ["yolo", "upsample"].contains(&section.kind)).next().unwrap_or_default();
    let pools =
        |section: &Section| section.kind.starts_with("max") || stride(section).is_ok_and(|stride| stride > 1);
    let last_shortcut = trunk.iter().rposition(|section| section.kind == "shortcut");
    let end = last_shortcut.or_else(|| Some(trunk.iter().rposition(pools)? + 1)).unwrap_or(0);
    end.min(trunk.len().saturating_sub(2))
}

/// One convolution for each group of the channels of `x`, or a single depth-wise one.
fn grouped(b: &mut Builder, x: Value, conv: Conv, groups: usize) -> Vec<Value> {
    let count = b.channels(x) / groups;
    if groups == 1 {
        return vec![b.conv("conv", x, conv)];
    }
    if count == 1 && conv.channels == Some(1) {
        return vec![b.conv("conv", x, Conv { channels: None, ..conv })];
    }
    let of_group = |group| {
        let part = b.slice(x, group * count, count);
        b.conv(&format!("conv.{group}"), part, conv)
    };
    (0..groups).map(of_group).collect()
}

fn stride(section: &Section) -> Result<usize> {
    let stride = section.number("stride", Some(1), 1..=MAX_WINDOW)?;
    section.refuse(&[("stride_x", &stride.to_string()), ("stride_y", &stride.to_string())])?;
    Ok(stride)
}

fn activation(section: &Section, default: Act) -> Result<Act> {
    match section.text("activation") {
        None => Ok(default),
        Some("linear") => Ok(Act::Identity),
        Some("leaky") => Ok(LEAKY),
        Some("relu") => Ok(Act::Relu),
        Some("relu6") => Ok(Act::Relu6),
        Some("logistic") => Ok(Act::Sigmoid),
        Some("swish") => Ok(Act::Silu),
        Some(other) => {
            Err(section.error("activation", format!("the activation {} is not supported", quoted(other))))
        }
    }
}
