//! The graph that a model is: its operations and parameters, for inputs of any size.
//!
//! Model files store these types through `serde`, so their serialised form may only be added to.

mod builder;
mod fold;
mod network;
mod op;
mod shapes;
mod split;

pub use builder::{Builder, Conv, Init};
pub use op::{Act, Axes, Op, ParamId, Reduction, Window};

pub use network::{Graph, Network, Node, Param, Role, Value};
