//! Several ranks that train one model, with threads for processes and channels for a network.

use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use foveate::train::{
    Collective, Freeze, OptimiserKind, Outcome, Overrides, Progress, Run, Settings, Stage, Team,
};
use foveate::{Arch, Error, Model, PrecisionChoice, Result, Storage};

use crate::support::TestDirectory;

/// A channel to and from every rank.
struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Collective for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<()> {
        let own: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        values.fill(0.0);
        for root in 0..self.size() {
            let mut bytes = own.clone();
            self.broadcast(root, &mut bytes)?;
            assert_eq!(bytes.len(), own.len());
            values
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(sum, &word)| *sum += f32::from_le_bytes(word));
        }
        Ok(())
    }

    fn broadcast(&mut self, root: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let lost = || Error::invalid("a rank is lost");
        if root == self.rank {
            self.to.iter().try_for_each(|to| to.send(bytes.clone())).map_err(|_| lost())?;
        }
        *bytes = self.from[root].recv().map_err(|_| lost())?;
        Ok(())
    }
}

/// Each rank's result, if rank 0 gets its run from `lead`. `observe` also hears which rank it is on.
fn job(
    size: usize,
    lead: impl Fn(&Team) -> Result<Run> + Sync,
    observe: impl Fn(usize, Progress) -> ControlFlow<()> + Sync,
) -> Vec<Result<Outcome>> {
    let mut ranks: Vec<_> =
        (0..size).map(|rank| Channels { rank, to: Vec::new(), from: Vec::new() }).collect();
    for (sender, receiver) in (0..size).flat_map(|sender| (0..size).map(move |receiver| (sender, receiver))) {
        let (to, from) = channel();
        ranks[sender].to.push(to);
        ranks[receiver].from.push(from);
    }
    let work = |channels| {
        let team = Team::new(channels)?;
        let run = if team.rank() == 0 { lead(&team) } else { Run::follow(&team) };
        run?.train(|progress| observe(team.rank(), progress))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|own| scope.spawn(|| work(own))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| Err(Error::invalid("died"))))
            .collect()
    })
}

/// Rank 0's outcome, once it is checked that all ranks agree on it.
fn agreed(outcomes: Vec<Result<Outcome>>) -> Outcome {
    let mut outcomes: Vec<_> = outcomes.into_iter().map(Result::unwrap).collect();
    for own in &outcomes[1..] {
        assert!(own.model == outcomes[0].model && own.scores == outcomes[0].scores);
        assert_eq!(own.rank_hashes, vec![outcomes[0].rank_hashes[0].clone(); outcomes.len()]);
    }
    outcomes.remove(0)
}

fn train(directory: &TestDirectory, size: usize, settings: &Settings, run: &str) -> Outcome {
    agreed(job(
        size,
        |team| Run::start_in(team, settings.clone(), directory.path(run)),
        |_, _| ControlFlow::Continue(()),
    ))
}

fn resume(directory: &TestDirectory, size: usize, run: &str) -> Outcome {
    let lead = |team: &Team| Run::resume_in(team, directory.path(run), &Overrides::default());
    agreed(job(size, lead, |_, _| ControlFlow::Continue(())))
}

#[test]
fn uneven_portions_take_the_steps_of_one_process() {
    let directory = TestDirectory::with_trained_model();
    // Batch norms see only their own rank's images, so they are folded away.
    let mut start = Model::open(directory.path("trained.safetensors")).unwrap();
    start.network = start.network.fold_batch_norms().unwrap();
    start.save(directory.path("tiny.safetensors"), Storage::F32).unwrap();
    let mut settings = Settings { epochs: Some(1), batch: Some(25), ..directory.settings() };
    // Adam would hide a gradient of the wrong size. The second limit clips every step, and the first none.
    for (clip, rate) in [(1e6, 0.002), (0.1, 0.05)] {
        settings.compute.precision = PrecisionChoice::F32;
        let optimiser = &mut settings.optimiser;
        (optimiser.kind, optimiser.clip, optimiser.rate) = (OptimiserKind::Sgd, clip, Some(rate));
        let [one, three] = [1, 3].map(|size| train(&directory, size, &settings, &format!("{size}-{clip}")));
        let distance = |a: &Model, b: &Model| {
            let pairs = a.network.weights.concat().into_iter().zip(b.network.weights.concat());
            pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
        };
        assert!(distance(&one.model, &three.model) < 0.002 * distance(&one.model, &start));
        assert!((one.history[0].losses[1] - three.history[0].losses[1]).abs() < 1e-4);
        let [one, three] = [one, three].map(|own| own.scores.unwrap());
        assert!(one.map > 0.3 && (one.map - three.map).abs() < 1e-3, "{} and {}", one.map, three.map);
    }
}

#[test]
fn any_rank_stops_all_and_resuming_changes_no_bit() {
    let directory = TestDirectory::new(16);
    let stages =
        [Freeze::None, Freeze::Backbone].map(|freeze| Stage { freeze: Some(freeze), ..Stage::default() });
    let settings = Settings { epochs: Some(3), stages: stages.into(), ..directory.settings() };
    let whole = train(&directory, 2, &settings, "whole");
    let stop = |rank, progress: Progress| match (rank, progress.step) {
        (1, 3) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    assert!(
        !agreed(job(2, |team| Run::start_in(team, settings.clone(), directory.path("broken")), stop))
            .is_finished
    );
    assert_eq!(resume(&directory, 2, "broken").rank_hashes, whole.rank_hashes);
    assert!(directory.read("broken/model.safetensors") == directory.read("whole/model.safetensors"));
}

#[test]
fn a_lost_rank_ends_the_job_which_resumes_on_more_ranks_than_validation_images() {
    let directory = TestDirectory::new(8);
    let settings = Settings { epochs: Some(4), ..directory.settings() };
    let die = |rank, progress: Progress| match (rank, progress.step) {
        (1, 2) => std::panic::resume_unwind(Box::new(())),
        _ => ControlFlow::Continue(()),
    };
    let outcomes = job(2, |team| Run::start_in(team, settings.clone(), directory.path("run")), die);
    assert!(outcomes[0].as_ref().unwrap_err().to_string().contains("a rank is lost"));
    assert_eq!(resume(&directory, 3, "run").history.len(), 4);
}

#[test]
fn all_ranks_end_a_timed_run_at_one_step() {
    let directory = TestDirectory::new(8);
    let settings =
        Settings { epochs: Some(1_000_000), time: Some(Duration::from_secs(1)), ..directory.settings() };
    assert!(train(&directory, 2, &settings, "run").is_finished);
}

#[test]
fn region_detectors_train_on_several_ranks() {
    let directory = TestDirectory::new(4);
    let mut settings = Settings { epochs: Some(2), ..directory.settings() };
    (settings.model.from, settings.model.arch, settings.model.pretrained) =
        (None, Some(Arch::Aod), Some(false));
    assert!(train(&directory, 2, &settings, "run").is_finished);
}

#[test]
fn a_refinement_head_trains_on_several_ranks() {
    let directory = TestDirectory::with_trained_model();
    let mut settings = Settings { epochs: Some(1), ..directory.settings() };
    (settings.model.from, settings.model.refine) = (Some(directory.path("trained.safetensors")), Some(true));
    settings.validation.enabled = false;
    assert!(train(&directory, 2, &settings, "run").model.refinement_head.is_some());
}

#[test]
fn a_batch_must_give_each_rank_an_image() {
    let directory = TestDirectory::new(8);
    let lead = |team: &Team| {
        Run::start_in(team, Settings { batch: Some(2), ..directory.settings() }, directory.path("run"))
    };
    let outcomes = job(3, lead, |_, _| ControlFlow::Continue(()));
    assert!(outcomes[0].as_ref().unwrap_err().to_string().contains("cannot be shared among 3 ranks"));
    assert!(outcomes.iter().all(Result::is_err) && !directory.path("run").exists());
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_plain_binary_among_several_ranks_says_what_to_do() {
    let directory = TestDirectory::new(8);
    let run = |flags: &str, variable: &str| {
        directory
            .command(&format!("train shapes TINY --epochs 1 {flags}"))
            .env(variable, "2")
            .output()
            .unwrap()
    };
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let refused = run("", variable);
        assert_eq!(refused.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&refused.stderr).contains("--features mpi"));
    }
    assert!(!directory.path("runs").exists());
    assert!(run("--alone", "PMI_SIZE").status.success() && run("", "SLURM_NTASKS").status.success());
}

#[test]
fn all_ranks_stop_early_at_one_epoch() {
    let directory = TestDirectory::new(16);
    let settings = Settings { epochs: Some(500), early_stop: Some(2), ..directory.settings() };
    let outcome = train(&directory, 2, &settings, "run");
    assert!(outcome.is_finished && outcome.has_stopped_early && outcome.history.len() < 500);
}

#[test]
#[cfg(all(target_os = "linux", not(feature = "mpi")))]
fn a_command_in_the_shell_of_srun_pty_is_not_a_rank() {
    use std::process::{Command, Stdio};

    let directory = TestDirectory::new(8);
    let mut task_without_terminal = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let task_pid = task_without_terminal.id().to_string();
    for (variables, is_rank) in [
        (&[("SLURM_PROCID", "0")][..], false),
        (&[("PMI_SIZE", "4")], false),
        (&[("PMI_SIZE", "2"), ("MPI_LOCALNRANKS", "2")], true),
        (&[("OMPI_COMM_WORLD_SIZE", "2")], true),
        (&[("SLURM_PROCID", "1")], true),
        (&[("SLURM_PROCID", "0"), ("SLURM_TASK_PID", task_pid.as_str())], true),
    ] {
        let mut command = directory.command("train shapes TINY --epochs 1");
        command.envs([("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PTY_PORT", "40000")]);
        let output = command.envs(variables.iter().copied()).output().unwrap();
        assert_eq!(output.status.code(), Some(if is_rank { 2 } else { 0 }), "{variables:?}");
    }
    task_without_terminal.wait().unwrap();
}
