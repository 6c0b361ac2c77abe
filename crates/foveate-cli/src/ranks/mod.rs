//! Running as one of several processes that `mpirun` or `srun` has started.

mod launch;
#[cfg(feature = "mpi")]
mod mpi;

use anyhow::Result;
use foveate::train::Team;

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Under mpirun or srun")]
pub struct RankArgs {
    /// Train a model in each process, in place of one together; give each its own --out
    #[arg(long)]
    alone: bool,
    /// End the job when a rank has waited this long for the others
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..))]
    rank_timeout: u64,
}

impl RankArgs {
    /// Does `work` with the other processes of the job, if there are any.
    pub fn run(self, work: impl FnOnce(Team) -> Result<()>) -> Result<()> {
        match launch::get_world_size().filter(|&size| size > 1 && !self.alone) {
            None => work(Team::default()),
            #[cfg(feature = "mpi")]
            Some(size) => mpi::run(size, std::time::Duration::from_secs(self.rank_timeout), work),
            #[cfg(not(feature = "mpi"))]
            Some(size) => Err(crate::options::usage_error(format!(
                "started as one of {size} ranks, but built without MPI; install Foveate with `--features mpi` to \
                 train one model together, or add --alone and give each process its own --out"
            ))),
        }
    }
}
