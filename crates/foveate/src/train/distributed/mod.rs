//! The processes, or ranks, that train one model together.
//!
//! Each rank takes its portion of every batch and of the validation images. All apply the same summed gradient,
//! so their weights stay equal. What cannot be computed alike on each, such as the clock and the batch norms'
//! running statistics, is rank 0's. That rank can therefore write a checkpoint without asking the others.

pub(crate) mod device;
pub(crate) mod steps;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foveate_cuda::Nccl;
use foveate_data::augment::Shard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// A transport between ranks, such as MPI. Every rank makes the same calls in the same order.
///
/// If a rank is lost, a call must fail or end the process. It must not wait for ever.
pub trait Collective: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Replaces each value with its sum over the ranks, which has the same bits on all.
    fn sum(&mut self, values: &mut [f32]) -> Result<()>;

    /// Replaces `bytes` with those of the rank `root`, whatever their length.
    fn broadcast(&mut self, root: usize, bytes: &mut Vec<u8>) -> Result<()>;

    /// Runs `exchange`, which waits for the other ranks by other means, under any time limit that its own calls have.
    fn watch(&mut self, exchange: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        exchange()
    }
}

/// A rank's place among those that train one model. The default is a process on its own.
#[derive(Clone)]
pub struct Team {
    portion: Shard,
    /// The ranks on this machine, and those of them that may run on the same cores as this one.
    neighbours: [usize; 2],
    link: Option<Arc<Mutex<Link>>>,
}

struct Link {
    collective: Box<dyn Collective>,
    /// Carries the gradients, if every rank has it.
    nccl: Option<Nccl>,
}

impl Default for Team {
    fn default() -> Self {
        Self { portion: Shard::WHOLE, neighbours: [1, 1], link: None }
    }
}

impl Team {
    /// Joins the other ranks, each of which must do the same. Call it before any GPU is opened: the ranks on one
    /// machine take its GPUs in turn.
    pub fn new(collective: impl Collective + 'static) -> Result<Self> {
        let portion = Shard { index: collective.rank(), count: collective.size() };
        if portion.count == 1 {
            return Ok(Self::default());
        }
        let link = Some(Arc::new(Mutex::new(Link { collective: Box::new(collective), nccl: None })));
        let team = Self { portion, link, ..Self::default() };
        let own = (sysinfo::System::host_name().ok(), allowed_cores());
        let places = team.gather(&own)?;
        let on_machine = |places: &[(_, _)]| places.iter().filter(|place| place.0 == own.0).count();
        foveate_cuda::select_gpu(on_machine(&places[..portion.index]));
        Ok(Self {
            neighbours: [on_machine(&places), places.iter().filter(|&place| *place == own).count()],
            ..team
        })
    }

    /// This rank's number. Rank 0 starts or resumes the run and writes its directory, and the others follow it.
    pub fn rank(&self) -> usize {
        self.portion.index
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.portion.count
    }

    /// The threads that this rank can keep busy without taking a core from another.
    pub fn cores(&self) -> usize {
        (std::thread::available_parallelism().map_or(1, usize::from) / self.neighbours[1]).max(1)
    }

    /// The ranks that share this machine's memory.
    pub(super) fn on_this_machine(&self) -> usize {
        self.neighbours[0]
    }

    pub(super) fn portion(&self) -> Shard {
        self.portion
    }

    fn link(&self) -> Option<MutexGuard<'_, Link>> {
        Some(self.link.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        self.link().map_or(Ok(()), |mut link| link.collective.sum(values))
    }

    /// The bytes of the rank `root`.
    pub(super) fn bytes_from(&self, root: usize, mut own: Vec<u8>) -> Result<Vec<u8>> {
        self.link().map_or(Ok(()), |mut link| link.collective.broadcast(root, &mut own))?;
        Ok(own)
    }

    /// The value of the rank `root`.
    pub(super) fn value_from<T: Serialize + DeserializeOwned>(&self, root: usize, own: &T) -> Result<T> {
        let own = if root == self.rank() { serde_json::to_vec(own) } else { Ok(Vec::new()) };
        let bytes = self.bytes_from(root, own.map_err(Error::invalid)?)?;
        serde_json::from_slice(&bytes)
            .map_err(|cause| Error::invalid(format!("rank {root} is out of step: {cause}")))
    }

    /// Every rank's value, in order.
    fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        (0..self.size()).map(|root| self.value_from(root, own)).collect()
    }

    /// Whether any rank says so.
    pub(super) fn any(&self, own: bool) -> Result<bool> {
        let mut count = [f32::from(u8::from(own))];
        self.sum(&mut count).map(|()| count[0] > 0.0)
    }
}

/// On Linux, the list of cores that a launcher has bound this process to.
fn allowed_cores() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).map(String::from)
}
