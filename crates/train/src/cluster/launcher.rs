//! Starting and ending under `mpirun` or `srun`.

use std::process::ExitCode;
use std::{env, fs, panic, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rlhf_format::{UsageError, fall_silent, report_failure};
use rlhf_ops::cluster;

use super::{gather, is_leader, place};

/// Where Open MPI, MPICH and Intel MPI, MVAPICH, `srun` and `torchrun` say how many processes they started. An
/// inner launcher comes before an outer one.
const SIZES: [&str; 5] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"];

/// Joins the other processes, if a launcher started any. `command` is empty for training.
pub fn join(command: &str) -> Result<()> {
    let stated = SIZES.into_iter().find_map(|name| Some((name, env::var(name).ok()?.parse::<usize>().ok()?)));
    let Some((variable, size @ 2..)) = stated.filter(|_| command != "completions") else { return Ok(()) };
    let refusal = |cause: &str| {
        UsageError(format!(
            "this is one of {size} processes, which would each do all the work: {cause}. To mean that, unset {variable}"
        ))
    };
    ensure!(command.is_empty(), refusal(&format!("`{command}` is for one process")));
    let joined = cluster::join().map_err(|error| refusal(&format!("{error:#}")))?;
    ensure!(
        joined.size == size,
        refusal(
            "MPI cannot reach the others; start them with this MPI's own mpirun, or with srun --mpi=pmix"
        )
    );
    if !is_leader() {
        fall_silent();
    }
    // Unwinding would leave the others waiting.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    Ok(())
}

/// A failure ends the other processes too.
pub fn end(result: Result<()>) -> ExitCode {
    // Nobody leaves while another may yet fail, since not every MPI can end a process that is leaving.
    let result = result.and_then(|()| gather(()).map(drop));
    let rank = place().rank;
    let status = report_failure(if is_leader() {
        result
    } else {
        result.with_context(|| anyhow!("in process {rank}"))
    });
    if status > 0 {
        cluster::abort(status);
    }
    cluster::leave();
    status.into()
}

/// The cores that this process may use, divided among those that may use the same ones.
pub fn default_threads() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let allowed = status.lines().find(|line| line.starts_with("Cpus_allowed:")).map(String::from);
    let own = (fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(), allowed);
    let sharing = gather(own.clone())?.into_iter().filter(|other| *other == own).count();
    Ok((thread::available_parallelism().map_or(1, usize::from) / sharing).max(1))
}
