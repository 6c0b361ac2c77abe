//! A device that sums its gradients with the other ranks' before each update, and so before they are clipped.

use std::ops::Range;
use std::sync::Arc;

use foveate_cuda::{Cuda, Nccl};
use foveate_engine::program::{Instruction, Program, Tensor};
use foveate_engine::{
    self as engine, Device, DeviceInfo, Input, Output, ParameterBuffer, PlanId, Segment, Step, Training,
};

use super::{Link, Team};
use crate::device::{Capabilities, Compute};
use crate::error::{Error, Result};

impl Team {
    /// A new device for this rank to train on.
    pub(in crate::train) fn open(&self, compute: &Compute) -> Result<Box<dyn Device>> {
        let device = compute.open()?;
        if self.size() == 1 {
            return Ok(device);
        }
        let own = if Capabilities::of(&device.info()).runs_on_host {
            Own::Cpu(device)
        } else {
            Own::Gpu(Cuda::open()?.into())
        };
        Ok(Box::new(Linked { own, team: self.clone() }))
    }

    /// Checks that all ranks compute alike, and links their GPUs if NCCL can. Returns a few words on the result.
    pub(in crate::train) fn connect(&self, training: &Training) -> Result<Option<String>> {
        if self.size() == 1 {
            return Ok(None);
        }
        let ways = self.gather(&format!("{} in {}", training.device().kind, training.precision()))?;
        if let Some(rank) = ways.iter().position(|way| *way != ways[0]) {
            return Err(Error::invalid(format!(
                "rank 0 trains on {}, but rank {rank} on {}; name a --device and --precision that all have",
                ways[0], ways[rank]
            )));
        }
        let carrier = if Capabilities::of(&training.device()).runs_on_host {
            String::new()
        } else {
            self.start_nccl()?
        };
        Ok(Some(format!("{} ranks{carrier}", self.size())))
    }

    fn start_nccl(&self) -> Result<String> {
        // Joining waits for every rank, so none begins unless all can.
        let mut id = Nccl::new_id(self.rank());
        if let Some(why) = self.first_failure(&id)? {
            return Ok(why);
        }
        let leaders = self.bytes_from(0, id.as_mut().map(std::mem::take).unwrap_or_default())?;
        let mut joined = Err(engine::Error::Device("NCCL was not started".into()));
        if let Some(mut link) = self.link() {
            link.collective.watch(&mut || {
                joined = Nccl::join(&leaders, self.rank(), self.size());
                Ok(())
            })?;
        }
        if let Some(why) = self.first_failure(&joined)? {
            return Ok(why);
        }
        if let Some(mut link) = self.link() {
            link.nccl = joined.ok();
        }
        Ok(" on NCCL".into())
    }

    fn first_failure<T>(&self, own: &engine::Result<T>) -> Result<Option<String>> {
        let causes = self.gather(&own.as_ref().err().map(ToString::to_string))?;
        let blame = |(rank, cause): (usize, Option<String>)| {
            Some(format!(", whose gradients pass through the host (rank {rank}: {})", cause?))
        };
        Ok(causes.into_iter().enumerate().find_map(blame))
    }
}

enum Own {
    Cpu(Box<dyn Device>),
    Gpu(Box<Cuda>),
}

impl Own {
    fn get(&self) -> &dyn Device {
        match self {
            Self::Cpu(device) => device.as_ref(),
            Self::Gpu(device) => device.as_ref(),
        }
    }

    fn get_mut(&mut self) -> &mut dyn Device {
        match self {
            Self::Cpu(device) => device.as_mut(),
            Self::Gpu(device) => device.as_mut(),
        }
    }
}

struct Linked {
    own: Own,
    team: Team,
}

impl Linked {
    fn sum_gradients(&mut self, segments: &[Segment]) -> Result<()> {
        let trained = segments.iter().filter(|segment| segment.rate != 0.0);
        let places: Vec<Range<usize>> = trained.map(|own| own.offset..own.offset + own.count).collect();
        let (Some(first), Some(last), Some(mut link)) = (places.first(), places.last(), self.team.link())
        else {
            return Ok(());
        };
        let Link { collective, nccl } = &mut *link;
        if let (Own::Gpu(gpu), Some(nccl)) = (&mut self.own, nccl) {
            return collective.watch(&mut || Ok(gpu.sum_gradients(nccl, first.start..last.end)?));
        }
        let mut bank = self.own.get_mut().read(ParameterBuffer::Gradients)?;
        let mut packed = places.iter().map(|place| &bank[place.clone()]).collect::<Vec<_>>().concat();
        collective.sum(&mut packed)?;
        let mut sums = packed.as_slice();
        for place in places {
            let (own, rest) = sums.split_at(place.len());
            bank[place].copy_from_slice(own);
            sums = rest;
        }
        Ok(self.own.get_mut().write(ParameterBuffer::Gradients, bank)?)
    }
}

impl Device for Linked {
    fn update(&mut self, step: &Step, segments: &[Segment], gradient_scale: f32) -> engine::Result<()> {
        self.sum_gradients(segments).map_err(|cause| engine::Error::Device(cause.to_string()))?;
        self.own.get_mut().update(step, segments, gradient_scale)
    }

    fn info(&self) -> DeviceInfo {
        self.own.get().info()
    }

    fn fuses(&self, instruction: &Instruction, tensors: &[Tensor]) -> bool {
        self.own.get().fuses(instruction, tensors)
    }

    fn reuse_delay(&self) -> usize {
        self.own.get().reuse_delay()
    }

    fn joins(&self, chain: &[Instruction], tensors: &[Tensor]) -> usize {
        self.own.get().joins(chain, tensors)
    }

    fn write(&mut self, bank: ParameterBuffer, values: Vec<f32>) -> engine::Result<()> {
        self.own.get_mut().write(bank, values)
    }

    fn read(&mut self, bank: ParameterBuffer) -> engine::Result<Vec<f32>> {
        self.own.get_mut().read(bank)
    }

    fn load(&mut self, id: PlanId, program: Arc<Program>) -> engine::Result<()> {
        self.own.get_mut().load(id, program)
    }

    fn unload(&mut self, id: PlanId) {
        self.own.get_mut().unload(id);
    }

    fn forward(&mut self, id: PlanId, inputs: &[Input]) -> engine::Result<()> {
        self.own.get_mut().forward(id, inputs)
    }

    fn outputs(&mut self, id: PlanId) -> engine::Result<Vec<Output<'_>>> {
        self.own.get_mut().outputs(id)
    }

    fn backward(&mut self, id: PlanId) -> engine::Result<()> {
        self.own.get_mut().backward(id)
    }

    fn gradient_norm(&mut self) -> engine::Result<f32> {
        self.own.get_mut().gradient_norm()
    }
}
