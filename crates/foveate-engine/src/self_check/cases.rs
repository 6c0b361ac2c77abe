//! Small networks on odd shapes that between them use every kernel, prologue and epilogue.

use super::case::{Case, unit};
use crate::graph::{Act, Axes, Builder, Conv, Reduction, Value, Window};
use crate::shape::{DType, Shape};

/// A few cases that pass through most kernels, for a check before real work.
pub fn quick_cases() -> Vec<Case> {
    let mut network = Case::new("a small backbone on bytes", Shape::new(2, 19, 23, 3), |b, x| {
        let x = b.normalise("input", x, &[0.017, 0.018, 0.016], &[-2.1, -2.0, -1.8]);
        let x = unit(b, "stem", x, Conv::new(16, 3).stride(2), Act::Relu6);
        let y = unit(b, "expand", x, Conv::new(48, 1), Act::Relu6);
        let y = unit(b, "depthwise", y, Conv::depthwise(3), Act::Silu);
        let y = unit(b, "project", y, Conv::new(16, 1), Act::Identity);
        let y = gates(b, y);
        let x = b.add(x, y);
        vec![b.conv("head", x, Conv::new(10, 1).bias(0.0))]
    });
    network.dtype = DType::U8;
    vec![network]
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut cases = quick_cases();
    let shape = Shape::new;
    cases.extend(
        [
            (shape(2, 5, 7, 19), Conv::new(37, 1)),
            (shape(3, 17, 15, 24), Conv::new(144, 1)),
            (shape(1, 4, 5, 600), Conv::new(136, 1)),
            (shape(2, 7, 6, 8), Conv::new(16, 1).stride(2)),
            (shape(2, 6, 7, 5), Conv::new(9, 3)),
            (shape(2, 7, 5, 72), Conv::new(40, 3)),
            (shape(2, 9, 8, 16), Conv::new(24, 3).stride(2)),
            (shape(1, 8, 9, 8), Conv::new(8, 3).pad(0)),
            (shape(2, 11, 12, 3), Conv::new(8, 7).stride(2)),
            (shape(2, 9, 11, 19), Conv::depthwise(3)),
            (shape(3, 21, 26, 48), Conv::depthwise(3)),
            (shape(2, 12, 19, 40), Conv::depthwise(3).stride(2)),
            (shape(2, 7, 10, 24), Conv::depthwise(5)),
            (shape(2, 11, 8, 16), Conv::depthwise(5).stride(2)),
            (shape(2, 9, 10, 5), Conv::depthwise(2).stride(3).pad(0)),
            (shape(9, 1, 1, 32), Conv::depthwise(3)),
        ]
        .map(|(input, conv)| Case::conv(input, conv)),
    );
    for (input, hidden, stride, act) in [
        (shape(1, 10, 9, 24), 144, 1, Act::Relu6),
        (shape(1, 5, 7, 40), 330, 2, Act::Silu),
        (shape(2, 37, 21, 8), 80, 2, Act::Relu6),
    ] {
        cases.push(Case::after_layer(&format!("an inverted residual through {hidden}"), input, |b, x| {
            let x = b.act(x, Act::Silu);
            let y = unit(b, "expand", x, Conv::new(hidden, 1), act);
            let y = unit(b, "depthwise", y, Conv::depthwise(3).stride(stride), act);
            let y = unit(b, "project", y, Conv::new(input.c, 1), Act::Identity);
            if stride == 1 { b.add(x, y) } else { y }
        }));
    }
    for input in [shape(1, 9, 11, 40), shape(3, 5, 7, 24)] {
        cases.push(Case::after_layer("squeeze and excitation", input, |b, x| {
            let x = b.act(x, Act::Silu);
            let x = unit(b, "depthwise", x, Conv::depthwise(5), Act::Silu);
            let pooled = b.reduce(x, Reduction::Mean, Axes::Space);
            let gate = b.conv("excite", pooled, Conv::new(input.c, 1).bias(0.0));
            let gate = b.act(gate, Act::Sigmoid);
            let gated = b.mul(x, gate);
            b.conv("project", gated, Conv::new(16, 1))
        }));
    }
    for act in [Act::Relu, Act::Relu6, Act::Leaky(0.1), Act::Sigmoid, Act::Silu] {
        cases.push(Case::after_layer(&format!("{act:?}"), shape(2, 3, 5, 21), |b, x| {
            let x = b.scale(x, 4.0);
            b.act(x, act)
        }));
    }
    for window in [Window::same(3, 2), Window { size: 2, stride: 1, pad: [0, 1] }, Window::same(5, 1)] {
        let name = format!("{0}x{0} max pooling", window.size);
        cases.push(Case::after_layer(&name, shape(2, 7, 6, 11), |b, x| b.max_pool(x, window)));
    }
    for input in [shape(3, 5, 4, 19), shape(2, 9, 7, 64), shape(4, 1, 1, 8)] {
        cases.push(Case::after_layer("global pooling and gates", input, gates));
    }
    cases.extend([
        Case::after_layer("resizing", shape(2, 7, 5, 24), |b, x| {
            let small = b.conv("down", x, Conv::depthwise(3).stride(2).bias(0.0));
            let (up, down) = (b.resize_like(small, x), b.resize_like(x, small));
            let (up, down) = (b.add(up, x), b.resize_like(down, x));
            let product = b.mul(up, down);
            b.upsample(product, 2)
        }),
        Case::after_layer("joining and slicing", shape(2, 3, 5, 13), |b, x| {
            let (part, other) = (b.slice(x, 3, 7), unit(b, "other", x, Conv::new(24, 1), Act::Relu));
            let joined = b.concat(&[part, x, other]);
            b.conv("after", joined, Conv::new(8, 1))
        }),
        Case::after_layer("a frozen layer, then an activated residual", shape(2, 6, 5, 16), |b, x| {
            let y = unit(b, "frozen", x, Conv::new(16, 3), Act::Relu);
            let y = unit(b, "second", y, Conv::new(16, 1), Act::Identity);
            let sum = b.add(x, y);
            b.act(sum, Act::Relu)
        }),
        Case::after_layer("a layer used twice", shape(5, 1, 1, 12), |b, x| {
            let once = b.conv("shared", x, Conv::new(12, 1).bias(0.0));
            let mut again = b.node(once).clone();
            again.inputs = vec![b.act(once, Act::Sigmoid)];
            b.push(again)
        }),
        Case::new("a frozen start and two outputs", shape(2, 8, 8, 8), |b, x| {
            let x = unit(b, "frozen", x, Conv::depthwise(3), Act::Relu6);
            let first = unit(b, "first", x, Conv::depthwise(3).stride(2), Act::Relu6);
            vec![first, b.conv("second", first, Conv::new(7, 3).bias(0.0))]
        }),
    ]);
    cases.extend(super::regions::cases());
    cases
}

/// `x` gated by channel and then by pixel, each from both kinds of pooling.
fn gates(b: &mut Builder, x: Value) -> Value {
    [(Axes::Space, b.channels(x), 1), (Axes::Channels, 1, 3)].into_iter().fold(
        x,
        |x, (axes, channels, size)| {
            let pooled = [Reduction::Mean, Reduction::Max].map(|reduction| b.reduce(x, reduction, axes));
            let pooled = b.concat(&pooled);
            let gate = b.conv(&format!("gate.{axes:?}"), pooled, Conv::new(channels, size).bias(0.0));
            let gate = b.act(gate, Act::Sigmoid);
            b.mul(x, gate)
        },
    )
}
