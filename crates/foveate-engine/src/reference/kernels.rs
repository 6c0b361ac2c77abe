//! Each kernel as the plainest loop that defines it.

use super::{Interpreter, regions};
use crate::graph::{Axes, Window};
use crate::program::{Filter, Instruction, Kernel, NORM_MOMENTUM, NormGrad, NormStats, QuantizationParams};
use crate::shape::Shape;

impl Interpreter<'_> {
    /// The values that reach the instruction's epilogue. Its other results are written here.
    pub(super) fn compute(&mut self, instruction: &Instruction) -> Vec<f64> {
        let shape = instruction.shape;
        let mut inputs: Vec<_> = instruction.inputs.iter().map(|prologue| self.load(prologue)).collect();
        let given: Vec<_> =
            instruction.inputs.iter().map(|prologue| self.program[prologue.tensor].shape).collect();
        let mut out = vec![0.0; shape.count()];
        match instruction.kernel {
            Kernel::Map => out = inputs.remove(0),
            Kernel::Conv(filter @ Filter { bytes: Some(grid), .. }) => {
                let (weight, corrections) = self.byte_operands(filter, grid, shape.c, &mut inputs[0]);
                out = corrections.repeat(shape.rows());
                for_each_product(filter, given[0], shape, |x, w, y| out[y] += inputs[0][x] * weight[w]);
            }
            Kernel::Conv(filter) => {
                let weight = self.operands(filter, &mut inputs);
                for_each_product(filter, given[0], shape, |x, w, y| out[y] += inputs[0][x] * weight[w]);
            }
            Kernel::ConvGrad { filter, weight_gradient } => {
                let weight = self.operands(filter, &mut inputs);
                for_each_product(filter, shape, given[0], |x, w, y| out[x] += inputs[0][y] * weight[w]);
                if let Some(tensor) = weight_gradient {
                    let mut sums = vec![0.0; weight.len()];
                    for_each_product(filter, shape, given[0], |x, w, y| {
                        sums[w] += inputs[0][y] * inputs[1][x]
                    });
                    self.set(tensor, &sums);
                }
            }
            Kernel::NormStats(norm) => self.norm_stats(&norm),
            Kernel::NormGrad(norm) => self.norm_grad(&norm),
            Kernel::Mul(axes) => {
                let gate = |i| axes.map_or(i, |axes| collapse(axes, shape, i).0);
                out = (0..out.len()).map(|i| inputs[0][i] * inputs[1][gate(i)]).collect();
            }
            Kernel::Sum(axes) => {
                for i in 0..given[0].count() {
                    out[collapse(axes, given[0], i).0] += inputs.iter().map(|x| x[i]).product::<f64>();
                }
            }
            Kernel::Max { axes, index } => {
                let mut best = ArgMax::new(out.len());
                for (i, &value) in inputs[0].iter().enumerate() {
                    let (to, position) = collapse(axes, given[0], i);
                    best.update(to, value, position);
                }
                index.into_iter().for_each(|index| self.set(index, &best.positions));
                out = best.values;
            }
            Kernel::Broadcast { axes, index } => {
                let argmax = index.map(|index| self.get(index));
                for (i, out) in out.iter_mut().enumerate() {
                    let (from, position) = collapse(axes, shape, i);
                    if argmax.as_ref().is_none_or(|argmax| argmax[from] == position as f64) {
                        *out = inputs[0][from];
                    }
                }
            }
            Kernel::MaxPool { window, index } => {
                let mut best = ArgMax::new(out.len());
                for_each_tap(window, given[0], shape, |from, tap, to| {
                    (0..shape.c)
                        .for_each(|c| best.update(to * shape.c + c, inputs[0][from * shape.c + c], tap));
                });
                index.into_iter().for_each(|index| self.set(index, &best.positions));
                out = best.values;
            }
            Kernel::MaxPoolGrad { window, index } => {
                let argmax = self.get(index);
                for_each_tap(window, shape, given[0], |from, tap, to| {
                    for c in (0..shape.c).filter(|c| argmax[to * shape.c + c] == tap as f64) {
                        out[from * shape.c + c] += inputs[0][to * shape.c + c];
                    }
                });
            }
            Kernel::PoolRegions { grid, index } => {
                let [values, argmax] = regions::pool(grid, given[0], &inputs, out.len());
                index.into_iter().for_each(|index| self.set(index, &argmax));
                out = values;
            }
            Kernel::PoolRegionsGrad { grid, index } => {
                out = regions::gradient(grid, shape, &inputs, index.map(|index| self.get(index)));
            }
            Kernel::Resize => out = (0..out.len()).map(|i| inputs[0][nearest(shape, given[0], i)]).collect(),
            Kernel::ResizeGrad => {
                inputs[0].iter().enumerate().for_each(|(i, dy)| out[nearest(given[0], shape, i)] += dy);
            }
            Kernel::Concat => {
                let row = |row| inputs.iter().zip(&given).flat_map(move |(x, s)| &x[row * s.c..][..s.c]);
                out = (0..shape.rows()).flat_map(row).copied().collect();
            }
            Kernel::Channels { offset } => {
                for (i, out) in out.iter_mut().enumerate() {
                    if let Some(c) = (i % shape.c).checked_add_signed(offset).filter(|&c| c < given[0].c) {
                        *out = inputs[0][i / shape.c * given[0].c + c];
                    }
                }
            }
        }
        out
    }

    /// A filter's weights. A dense product rounds them, and its inputs, to the program's precision.
    fn operands(&self, filter: Filter, inputs: &mut [Vec<f64>]) -> Vec<f64> {
        let mut weight = self.get(filter.weight);
        if !filter.depthwise {
            for value in inputs.iter_mut().flatten().chain(&mut weight) {
                *value = self.program.precision.dtype().round(*value as f32).into();
            }
        }
        weight
    }

    /// Rounds `x` and the weights to what their bytes stand for, and gives each filter's correction too.
    fn byte_operands(
        &self,
        filter: Filter,
        grid: QuantizationParams,
        filters: usize,
        x: &mut [f64],
    ) -> (Vec<f64>, Vec<f64>) {
        let [scales, zero_points, means] =
            [grid.scale, grid.zero_point, grid.mean].map(|tensor| self.get(tensor));
        for (x, (scale, zero_point)) in x.iter_mut().zip(scales.iter().zip(&zero_points).cycle()) {
            *x = ((*x / scale + zero_point).round().clamp(0.0, 255.0) - zero_point) * scale;
        }
        let (mut weights, mut corrections) = (self.get(filter.weight), vec![0.0; filters]);
        let depth = weights.len() / filters;
        for (filter, correction) in weights.chunks_mut(depth).zip(&mut corrections) {
            let scaled =
                filter.iter().zip(scales.iter().cycle()).map(|(weight, scale)| (weight * scale).abs());
            let unit = scaled.fold(f64::MIN_POSITIVE, f64::max) / 127.0;
            for (weight, (scale, mean)) in filter.iter_mut().zip(scales.iter().zip(&means).cycle()) {
                let rounded = (*weight * scale / unit).round() * unit / scale;
                *correction += (*weight - rounded) * mean;
                *weight = rounded;
            }
        }
        (weights, corrections)
    }

    fn norm_stats(&mut self, norm: &NormStats) {
        let [mut mean, mut variance] = norm.running.map(|tensor| self.get(tensor));
        if let Some([total, squares]) = norm.batch {
            let (count, momentum) = (norm.count as f64, f64::from(NORM_MOMENTUM));
            let batch_mean: Vec<_> = self.get(total).iter().map(|total| total / count).collect();
            let batch_variance = zip(&self.get(squares), &batch_mean, |s, m| (s / count - m * m).max(0.0));
            let unbias = count / (count - 1.0).max(1.0);
            self.set(norm.running[0], &zip(&mean, &batch_mean, |old, new| old + momentum * (new - old)));
            let moved = zip(&variance, &batch_variance, |old, new| old + momentum * (new * unbias - old));
            self.set(norm.running[1], &moved);
            (mean, variance) = (batch_mean, batch_variance);
        }
        let inverse: Vec<_> = variance.iter().map(|v| (v + f64::from(norm.epsilon)).sqrt().recip()).collect();
        let scale = zip(&self.get(norm.gamma), &inverse, |gamma, inverse| gamma * inverse);
        let shift = zip(&self.get(norm.beta), &zip(&mean, &scale, |m, s| m * s), |beta, ms| beta - ms);
        self.set(norm.mean, &mean);
        self.set(norm.inverse_deviation, &inverse);
        self.set(norm.scale, &scale);
        self.set(norm.shift, &shift);
    }

    fn norm_grad(&mut self, norm: &NormGrad) {
        let NormStats { count, mean, inverse_deviation, scale, .. } = norm.stats;
        let [total, product, mean, inverse, scale] =
            [norm.sums[0], norm.sums[1], mean, inverse_deviation, scale].map(|tensor| self.get(tensor));
        let channels = || 0..total.len();
        let gamma: Vec<_> = channels().map(|c| (product[c] - mean[c] * total[c]) * inverse[c]).collect();
        let blend: Vec<_> = channels().map(|c| -scale[c] * gamma[c] * inverse[c] / count as f64).collect();
        let shift: Vec<_> =
            channels().map(|c| -scale[c] * total[c] / count as f64 - mean[c] * blend[c]).collect();
        self.set(norm.gamma_gradient, &gamma);
        self.set(norm.beta_gradient, &total);
        self.set(norm.blend, &blend);
        self.set(norm.shift, &shift);
    }
}

/// Running maxima, and the first position at which each was seen.
struct ArgMax {
    values: Vec<f64>,
    positions: Vec<f64>,
}

impl ArgMax {
    fn new(count: usize) -> Self {
        Self { values: vec![f64::NEG_INFINITY; count], positions: vec![0.0; count] }
    }

    fn update(&mut self, to: usize, value: f64, position: usize) {
        // Devices compare in `f32`, where more values are equal.
        if value as f32 > self.values[to] as f32 {
            (self.values[to], self.positions[to]) = (value, position as f64);
        }
    }
}

fn zip(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
}

/// For element `i` of `shape`: its element of the collapsed tensor, and its position along the collapsed axes.
fn collapse(axes: Axes, shape: Shape, i: usize) -> (usize, usize) {
    let (row, c, pixels) = (i / shape.c, i % shape.c, shape.h * shape.w);
    match axes {
        Axes::Space => (row / pixels * shape.c + c, row % pixels),
        Axes::Channels => (row, c),
    }
}

/// The element of `original` that element `i` of `resized` copies.
fn nearest(resized: Shape, original: Shape, i: usize) -> usize {
    let row = i / resized.c;
    let (n, y, x) = (row / (resized.h * resized.w), row / resized.w % resized.h, row % resized.w);
    let (y, x) = (y * original.h / resized.h, x * original.w / resized.w);
    ((n * original.h + y) * original.w + x) * original.c + i % resized.c
}

/// Visits (input pixel, cell of the window, output pixel) for all cells that are not padding.
fn for_each_tap(window: Window, input: Shape, output: Shape, mut visit: impl FnMut(usize, usize, usize)) {
    for to in 0..output.rows() {
        let (n, y, x) = (to / (output.h * output.w), to / output.w % output.h, to % output.w);
        for tap in 0..window.size * window.size {
            let y = window.source(y, tap / window.size, input.h);
            let x = window.source(x, tap % window.size, input.w);
            if let (Some(y), Some(x)) = (y, x) {
                visit((n * input.h + y) * input.w + x, tap, to);
            }
        }
    }
}

/// Visits (input element, weight, output element) for every product of a convolution.
fn for_each_product(filter: Filter, input: Shape, output: Shape, mut visit: impl FnMut(usize, usize, usize)) {
    let taps = filter.window.size * filter.window.size;
    for_each_tap(filter.window, input, output, |from, tap, to| {
        for o in 0..output.c {
            if filter.depthwise {
                visit(from * input.c + o, tap * input.c + o, to * output.c + o);
            } else {
                for i in 0..input.c {
                    visit(from * input.c + i, (o * taps + tap) * input.c + i, to * output.c + o);
                }
            }
        }
    });
}
