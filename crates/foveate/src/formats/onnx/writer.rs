//! Writing an ONNX graph, node by node.

use std::ops::Range;

use super::proto::{Attribute, FLOAT, Graph, INT64, Node, Tensor};

/// A graph being written. Values go by their names.
#[derive(Default)]
pub(super) struct Writer {
    pub graph: Graph,
}

impl Writer {
    pub fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.op_with(op_type, inputs, [])
    }

    pub fn op_with(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: impl Into<Vec<Attribute>>,
    ) -> String {
        let output = format!("{op_type}_{}", self.graph.node.len());
        let input = inputs.iter().map(|&input| input.into()).collect();
        self.graph.node.push(Node {
            input,
            output: output.clone(),
            op_type: op_type.into(),
            attribute: attributes.into(),
        });
        output
    }

    /// Renames a node's result.
    pub fn rename(&mut self, old: &str, new: &str) {
        let names =
            self.graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain([&mut node.output]));
        names.filter(|name| *name == old).for_each(|name| *name = new.into());
    }

    fn constant(&mut self, dims: &[usize], data_type: i32, raw_data: Vec<u8>) -> String {
        let name = format!("constant_{}", self.graph.initializer.len());
        let dims = dims.iter().map(|&dim| dim as i64).collect();
        self.graph.initializer.push(Tensor { dims, data_type, name: name.clone(), raw_data });
        name
    }

    pub fn floats(&mut self, dims: &[usize], values: &[f32]) -> String {
        self.constant(dims, FLOAT, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn ints(&mut self, dims: &[usize], values: &[i64]) -> String {
        self.constant(dims, INT64, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// An operation on `x` and a constant.
    pub fn with_floats(&mut self, op_type: &str, x: &str, dims: &[usize], values: &[f32]) -> String {
        let constant = self.floats(dims, values);
        self.op(op_type, &[x, &constant])
    }

    pub fn cast(&mut self, x: &str, data_type: i32) -> String {
        self.op_with("Cast", &[x], [Attribute::int("to", data_type as usize)])
    }

    pub fn clip(&mut self, x: &str, min: f32, max: f32) -> String {
        let [min, max] = [min, max].map(|bound| self.floats(&[], &[bound]));
        self.op("Clip", &[x, &min, &max])
    }

    pub fn slice(&mut self, x: &str, axis: usize, range: Range<usize>) -> String {
        let [start, end, axis] = [range.start, range.end, axis].map(|value| self.ints(&[1], &[value as i64]));
        self.op("Slice", &[x, &start, &end, &axis])
    }

    /// The elements at `indices` along an axis. Without `dims` it is one element, and the axis goes.
    pub fn gather(&mut self, x: &str, axis: usize, dims: &[usize], indices: &[i64]) -> String {
        let indices = self.ints(dims, indices);
        self.op_with("Gather", &[x, &indices], [Attribute::int("axis", axis)])
    }

    pub fn concat(&mut self, parts: &[impl AsRef<str>], axis: usize) -> String {
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        self.op_with("Concat", &parts, [Attribute::int("axis", axis)])
    }

    pub fn reshape(&mut self, x: &str, dims: &[i64]) -> String {
        let dims = self.ints(&[dims.len()], dims);
        self.op("Reshape", &[x, &dims])
    }

    /// A row of an image, a class and a box for each that has a margin of at least 0, and survives NMS.
    pub fn suppress(&mut self, boxes: &str, margins: &str, overlap: f32) -> String {
        let max = self.ints(&[1], &[i32::MAX.into()]);
        let [overlap, min] = [overlap, -1e-20].map(|value| self.floats(&[1], &[value]));
        self.op("NonMaxSuppression", &[boxes, margins, &max, &overlap, &min])
    }

    pub fn transpose(&mut self, x: &str, order: &[usize]) -> String {
        self.op_with("Transpose", &[x], [Attribute::ints("perm", order)])
    }
}
