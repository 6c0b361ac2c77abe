//! How many ranks the launcher has started, from the environment.

use std::{env, fs, process};

/// The size of the job that this process is a rank of, if it is one.
pub fn get_world_size() -> Option<usize> {
    // Open MPI, MPICH and its kin, and `srun`. `SLURM_NTASKS` would not do: a batch script has it too.
    let variables: &[&str] = match is_in_interactive_slurm_task() {
        false => &["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"],
        // `srun --mpi=pmi2` gives the shell a `PMI_SIZE` too. Only MPICH's `mpiexec` sets `MPI_LOCALNRANKS`.
        true if env::var_os("MPI_LOCALNRANKS").is_some() => &["PMI_SIZE"],
        true => &["OMPI_COMM_WORLD_SIZE"],
    };
    variables.iter().find_map(|name| parse_variable(name))
}

fn parse_variable(name: &str) -> Option<usize> {
    env::var(name).ok()?.parse().ok()
}

/// Whether this process was started from the shell of `srun --pty`, whose other tasks do not run the command.
fn is_in_interactive_slurm_task() -> bool {
    if env::var_os("SLURM_PTY_PORT").is_none() || parse_variable("SLURM_PROCID").is_some_and(|rank| rank > 0)
    {
        return false;
    }
    // An `srun` that is started from that shell passes `SLURM_PTY_PORT` on, but gives its tasks no terminal.
    parse_variable("SLURM_TASK_PID").is_none_or(|task_pid| {
        let task_stdin = fs::read_link(format!("/proc/{task_pid}/fd/0")).ok();
        task_pid != process::id() as usize && task_stdin.is_none_or(|path| path.starts_with("/dev/pts"))
    })
}
