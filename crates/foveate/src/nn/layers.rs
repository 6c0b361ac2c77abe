//! Layers that several networks share.

use foveate_engine::{Act, Builder, Conv, Init, Value};

/// How the kernels of a head's last convolutions start.
pub(crate) const OUTPUT_INIT: Init = Init::Normal(0.01);

/// Darknet's activation.
pub(crate) const LEAKY: Act = Act::Leaky(0.1);

const NORM_EPSILON: f32 = 1e-5;

/// A convolution, a batch norm and an activation, with the names of the first two.
pub(crate) fn named_conv_norm(b: &mut Builder, names: [&str; 2], x: Value, conv: Conv, act: Act) -> Value {
    let x = b.conv(names[0], x, conv);
    let x = b.batch_norm(names[1], x, NORM_EPSILON);
    b.act(x, act)
}

/// The convolution `NAME.conv`, the batch norm `NAME.bn`, and an activation.
pub(crate) fn conv_norm(b: &mut Builder, name: &str, x: Value, conv: Conv, act: Act) -> Value {
    b.scope(name, |b| named_conv_norm(b, ["conv", "bn"], x, conv, act))
}

/// A head's last convolution, tagged `classes` if it scores them.
pub(crate) fn output(
    b: &mut Builder,
    name: &str,
    x: Value,
    channels: usize,
    class_bias: Option<f32>,
) -> Value {
    let y = b.conv(name, x, Conv::new(channels, 1).bias(class_bias.unwrap_or(0.0)).init(OUTPUT_INIT));
    if class_bias.is_some() { b.tag(y, "classes") } else { y }
}

/// Sets every `period`-th bias of the convolution `conv`, from `first` on.
pub(crate) fn set_biases(b: &mut Builder, conv: Value, first: usize, period: usize, value: f32) {
    let bias = b.node(conv).op.params()[1];
    b.weights_mut(bias)[first..].iter_mut().step_by(period).for_each(|bias| *bias = value);
}
