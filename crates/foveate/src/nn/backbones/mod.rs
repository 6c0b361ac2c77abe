//! The networks that turn an image into features. Their parameters are named `backbone.` and then as in
//! timm, where the weights come from there.

pub(crate) mod classic;
pub(crate) mod darknet;
pub(crate) mod mobile;
pub(crate) mod resnet;

use foveate_engine::{Builder, Value};

use crate::named_enum::named_enum;

named_enum! {
    /// A network that turns an image into features.
    Backbone {
        /// Sandler et al. 2018, through its 320-channel block.
        MobileNetV2 = "mobilenetv2",
        /// Tan and Le 2019, through its 320-channel block.
        EfficientNetB0 = "efficientnet-b0",
        /// EfficientNet-B0 without that block, which holds a fifth of its weights.
        EfficientNetB0Short = "efficientnet-b0-short",
        /// He et al. 2016, with 18 layers.
        ResNet18 = "resnet18",
        /// He et al. 2016, with 50 layers.
        ResNet50 = "resnet50",
        /// Redmon and Farhadi 2018. Its weights come from a Darknet file.
        Darknet53 = "darknet53",
        /// Simonyan and Zisserman 2015, with 16 layers.
        Vgg16 = "vgg16",
        /// AlexNet (Krizhevsky et al. 2012), with torchvision's widths. Its weights come from a file.
        CaffeNet = "caffenet",
    }
}

/// The result of one of a backbone's blocks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Block {
    pub value: Value,
    /// Input pixels to a cell's side.
    pub stride: usize,
    /// Whether the block adds its input to its result.
    pub is_residual: bool,
}

/// What a backbone declares, so that no neck or head assumes it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BackboneLayout {
    /// The strides of the feature maps that it outputs, finest first.
    pub output_strides: [usize; 3],
    /// The stride of the last stage that `freeze=early` freezes.
    pub early_stride: usize,
}

impl BackboneLayout {
    /// Also that of an imported model, whose backbone is unknown.
    pub const DEFAULT: Self = Self { output_strides: [8, 16, 32], early_stride: 8 };

    /// An input whose sides are multiples of this gives feature maps that align exactly.
    pub fn size_divisor(&self) -> u32 {
        self.output_strides[2] as u32
    }
}

/// A backbone in a graph.
pub(crate) struct Features {
    pub blocks: Vec<Block>,
    /// See [`BackboneLayout::output_strides`].
    pub strides: [usize; 3],
}

impl Features {
    /// The last feature map at each of its strides.
    pub fn levels(&self) -> [Value; 3] {
        self.strides
            .map(|stride| self.blocks[self.blocks.partition_point(|block| block.stride <= stride) - 1].value)
    }
}

const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

impl Backbone {
    /// The Hugging Face repository of its ImageNet weights, if there is one.
    pub fn repository(self) -> Option<&'static str> {
        match self {
            Self::MobileNetV2 => Some("timm/mobilenetv2_100.ra_in1k"),
            Self::EfficientNetB0 | Self::EfficientNetB0Short => Some("timm/efficientnet_b0.ra_in1k"),
            Self::ResNet18 => Some("timm/resnet18.a1_in1k"),
            Self::ResNet50 => Some("timm/resnet50.a1_in1k"),
            Self::Vgg16 => Some("timm/vgg16.tv_in1k"),
            Self::Darknet53 | Self::CaffeNet => None,
        }
    }

    /// Fast R-CNN freezes only the first layers of the two plain networks.
    pub(crate) fn layout(self) -> BackboneLayout {
        match self {
            Self::Vgg16 => BackboneLayout { early_stride: 2, ..BackboneLayout::DEFAULT },
            Self::CaffeNet => BackboneLayout { early_stride: 4, ..BackboneLayout::DEFAULT },
            _ => BackboneLayout::DEFAULT,
        }
    }

    /// Adds the input, its normalisation and the backbone.
    pub(crate) fn build(self, b: &mut Builder) -> Features {
        let x = match self {
            Self::Darknet53 => add_image_input(b, [0.0; 3], [1.0; 3]),
            _ => add_image_input(b, IMAGENET_MEAN, IMAGENET_DEVIATION),
        };
        let blocks = b.scope("backbone", |b| match self {
            Self::MobileNetV2 => mobile::mobilenet_v2(b, x),
            Self::EfficientNetB0 => mobile::efficientnet_b0(b, x, 7),
            Self::EfficientNetB0Short => mobile::efficientnet_b0(b, x, 6),
            Self::ResNet18 => resnet::resnet18(b, x),
            Self::ResNet50 => resnet::resnet50(b, x),
            Self::Darknet53 => darknet::darknet53(b, x),
            Self::Vgg16 => classic::vgg16(b, x),
            Self::CaffeNet => classic::caffenet(b, x),
        });
        Features { blocks, strides: self.layout().output_strides }
    }
}

/// An input of RGB from 0 to 255, normalised by a mean and deviation that are given from 0 to 1.
pub(crate) fn add_image_input(b: &mut Builder, mean: [f32; 3], deviation: [f32; 3]) -> Value {
    let x = b.input(3);
    let shift = [0, 1, 2].map(|channel| -mean[channel] / deviation[channel]);
    b.normalise("input", x, &deviation.map(|deviation| (255.0 * deviation).recip()), &shift)
}
