//! `Cpu::load` on programs that were compiled for another device.

use std::sync::Arc;

use foveate_cpu::Cpu;
use foveate_engine::program::{Instruction, Program, Tensor};
use foveate_engine::self_check::Case;
use foveate_engine::{
    Conv, Device, DeviceInfo, Input, Layout, Output, ParameterBuffer, PlanId, Precision, ReferenceDevice,
    Request, Result, Segment, Shape, Step, compile,
};

/// A compilation target that accepts every fusion, or joins every chain.
struct MockTarget {
    fuses_all: bool,
    joins_all: bool,
}

impl Device for MockTarget {
    fn info(&self) -> DeviceInfo {
        ReferenceDevice::default().info()
    }
    fn fuses(&self, _: &Instruction, _: &[Tensor]) -> bool {
        self.fuses_all
    }
    fn joins(&self, chain: &[Instruction], _: &[Tensor]) -> usize {
        if self.joins_all { chain.len() } else { 1 }
    }
    fn write(&mut self, _: ParameterBuffer, _: Vec<f32>) -> Result<()> {
        unreachable!()
    }
    fn read(&mut self, _: ParameterBuffer) -> Result<Vec<f32>> {
        unreachable!()
    }
    fn load(&mut self, _: PlanId, _: Arc<Program>) -> Result<()> {
        unreachable!()
    }
    fn unload(&mut self, _: PlanId) {}
    fn forward(&mut self, _: PlanId, _: &[Input]) -> Result<()> {
        unreachable!()
    }
    fn outputs(&mut self, _: PlanId) -> Result<Vec<Output<'_>>> {
        unreachable!()
    }
    fn backward(&mut self, _: PlanId) -> Result<()> {
        unreachable!()
    }
    fn update(&mut self, _: &Step, _: &[Segment], _: f32) -> Result<()> {
        unreachable!()
    }
    fn gradient_norm(&mut self) -> Result<f32> {
        unreachable!()
    }
}

#[test]
fn a_program_with_unsupported_fusions_or_joins_is_rejected() {
    let case = Case::conv(Shape::new(1, 6, 6, 8), Conv::new(8, 3));
    let (graph, trained) = (&case.network.graph, case.trained());
    let request = Request { inputs: &case.signature(), precision: Precision::F32, trained: Some(&trained) };
    for (fuses_all, joins_all) in [(false, false), (true, false), (false, true)] {
        let program = compile(graph, &request, &MockTarget { fuses_all, joins_all }).unwrap();
        let mut cpu = Cpu::new(1).unwrap();
        for buffer in ParameterBuffer::ALL {
            cpu.write(buffer, vec![0.0; Layout::of(graph).total]).unwrap();
        }
        let result = cpu.load(PlanId(1), Arc::new(program));
        assert_eq!(result.is_err(), fuses_all || joins_all, "fuses_all={fuses_all}, joins_all={joins_all}");
    }
}
