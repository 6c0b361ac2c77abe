//! From a graph to a program: lowering, gradients, fusion and memory planning.

mod fuse;
mod gates;
mod gradient;
mod layout;
mod lower;
mod plan;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::program::{Program, ProgramData};
use crate::shape::Precision;
pub use layout::Layout;
pub use lower::Request;

/// Compiles a graph, with the fusions that `device` wants.
pub fn compile(graph: &Graph, request: &Request, device: &dyn Device) -> Result<Program> {
    let precision = match request.precision {
        Precision::Int8 if request.trained.is_some() => {
            return Err(Error::Device("int8 cannot train".into()));
        }
        Precision::Int8 => device.info().precisions[0],
        float => float,
    };
    let mut lowering = lower::Lowering::new(graph, request, precision)?;
    let forward = lowering.forward();
    let backward = if request.trained.is_some() { lowering.backward() } else { Vec::new() };
    let mut program = ProgramData { forward, backward, ..lowering.program };
    fuse::fuse(&mut program, device);
    if request.trained.is_none() && device.folds_gates() {
        gates::fold(&mut program, device);
    }
    fuse::join(&mut program, device);
    plan::assign_offsets(&mut program, device.reuse_delay());
    Ok(Program(program))
}
