//! MPI as the transport between ranks. All calls come from the main thread.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use foveate::train::{Collective, Team};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::options::{UsageError, usage_error};
use crate::output::fail;

/// MPI counts in 32 bits.
const CHUNK: usize = 1 << 28;
/// Most failures strike all ranks. The others wait this long for rank 0 to report it and end the job.
const GRACE: Duration = Duration::from_secs(3);

/// Does `work` as one of `launched` ranks. A failure ends the whole job.
pub fn run(launched: usize, limit: Duration, work: impl FnOnce(Team) -> Result<()>) -> Result<()> {
    let watchdog = Watchdog::start(limit);
    let started = watchdog.during(|| mpi::initialize_with_threading(mpi::Threading::Funneled));
    // Dropping it waits for every rank, which a panic must not do.
    let universe = ManuallyDrop::new(started.context("MPI has been started before")?.0);
    let world = universe.world();
    if world.size() == 1 {
        return Err(usage_error(format!(
            "started as one of {launched} ranks, but MPI finds no other; use the mpirun of the MPI that Foveate \
             was built with, or `srun --mpi=pmix`, or add --alone and give each process its own --out"
        )));
    }
    let transport =
        Mpi { rank: world.rank() as usize, size: world.size() as usize, watchdog: watchdog.clone() };
    if let Err(error) = Team::new(transport).map_err(Into::into).and_then(work) {
        if world.rank() == 0 {
            fail(&error);
        } else {
            thread::sleep(GRACE);
            fail(format_args!("rank {}: {error}", world.rank()));
        }
        world.abort(if error.is::<UsageError>() { 2 } else { 1 });
    }
    watchdog.during(|| drop(ManuallyDrop::into_inner(universe)));
    Ok(())
}

struct Mpi {
    rank: usize,
    size: usize,
    watchdog: Watchdog,
}

// MPI's own handler ends the job on any error, so these calls have none to give.
impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum(&mut self, values: &mut [f32]) -> foveate::Result<()> {
        let world = SimpleCommunicator::world();
        for sums in values.chunks_mut(CHUNK) {
            let own = sums.to_vec();
            self.watchdog.during(|| world.all_reduce_into(&own[..], sums, SystemOperation::sum()));
        }
        Ok(())
    }

    fn broadcast(&mut self, root: usize, bytes: &mut Vec<u8>) -> foveate::Result<()> {
        let world = SimpleCommunicator::world();
        let (root, mut length) = (world.process_at_rank(root as i32), bytes.len() as u64);
        self.watchdog.during(|| {
            root.broadcast_into(&mut length);
            bytes.resize(length as usize, 0);
            bytes.chunks_mut(CHUNK).for_each(|chunk| root.broadcast_into(chunk));
        });
        Ok(())
    }

    fn watch(&mut self, exchange: &mut dyn FnMut() -> foveate::Result<()>) -> foveate::Result<()> {
        self.watchdog.during(exchange)
    }
}

/// Ends the process if it waits too long for the others. A launcher notices a rank that dies, but not one that
/// hangs or is cut off, and a call of MPI's or NCCL's cannot be interrupted.
#[derive(Clone, Default)]
struct Watchdog {
    waiting_since: Arc<Mutex<Option<Instant>>>,
}

impl Watchdog {
    fn start(limit: Duration) -> Self {
        let watchdog = Self::default();
        let waiting_since = Arc::clone(&watchdog.waiting_since);
        thread::spawn(move || {
            let since = || *waiting_since.lock().unwrap_or_else(PoisonError::into_inner);
            while since().is_none_or(|since| since.elapsed() < limit) {
                thread::sleep(Duration::from_millis(500));
            }
            fail(format_args!(
                "another rank has not answered for {} s (--rank-timeout); --resume goes on from the last checkpoint",
                limit.as_secs()
            ));
            std::process::exit(1);
        });
        watchdog
    }

    fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        let note = |since| *self.waiting_since.lock().unwrap_or_else(PoisonError::into_inner) = since;
        note(Some(Instant::now()));
        let result = wait();
        note(None);
        result
    }
}
