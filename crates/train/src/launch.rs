//! Plans a run, says what it will be, and starts it.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use indicatif::HumanCount;
use rlhf_format::{PreparedFile, Split, UsageError, note, say};
use serde::{Deserialize, Serialize};

use crate::job::Job;
use crate::method::{Method, Outline};
use crate::run::checkpoint::Checkpoint;
use crate::run::{CONFIG, RunFolder};
use crate::settings::{OptimizerSettings, Settings, binding, check_unchanged};
use crate::trainer::Trainer;
use crate::{cluster, memory, schedule};

/// `resumed` is the folder of a run to go on with.
pub fn train<M: Method>(settings: Settings, file: PreparedFile, resumed: Option<RunFolder>) -> Result<()> {
    RunFolder::check(&settings)?;
    let (kind, task) = (settings.method().kind(), M::task(&settings));
    let mut job = Job::open(settings, file, kind, task)?;
    let (outline, plan) = M::plan(&mut job)?;
    job.settings.optimizer.warmup.get_or_insert(schedule::default_warmup(outline.steps));
    let bytes = memory::plan(&mut job, &outline.needs);
    let checkpoint = resumed
        .as_ref()
        .map(|folder| checkpoint_to_resume(folder, &job, outline.steps))
        .transpose()?
        .flatten();
    announce(&job, &outline);
    if job.settings.run.dry_run {
        say(&format!("memory: about {}", memory::in_gigabytes(bytes)));
        say("");
        job.settings.to_toml()?.lines().for_each(say);
    }
    memory::check(&job, bytes)?;
    if job.settings.run.dry_run {
        return cluster::gather(None::<Briefing>).map(drop);
    }
    let least_bytes = memory::least(&job, &outline.needs);
    let trainer = Trainer::<M>::start(job, plan, outline.steps, resumed, checkpoint);
    trainer.and_then(Trainer::run).map_err(|error| memory::explain(error, least_bytes))
}

/// Likewise in a process that does not lead.
pub fn follow<M: Method>(mut settings: Settings, file: PreparedFile, briefing: Briefing) -> Result<()> {
    let OptimizerSettings { piece_tokens, generation_mb, recompute, warmup, .. } = &mut settings.optimizer;
    (*piece_tokens, *generation_mb, *recompute, *warmup) = briefing.chosen;
    let (kind, task) = (settings.method().kind(), M::task(&settings));
    let mut job = Job::open(settings, file, kind, task)?;
    let (outline, plan) = M::plan(&mut job)?;
    let (own, leaders) = (binding(job.settings.to_table()?), &briefing.settings);
    if let Some(name) = own.keys().chain(leaders.keys()).find(|&name| own.get(name) != leaders.get(name)) {
        bail!(
            "its --{name} is not that of process 0; every process needs the same settings and kind of device"
        );
    }
    let checkpoint = briefing.checkpoint.map(|path| Checkpoint::open_checked(path.into())).transpose()?;
    Trainer::<M>::start(job, plan, outline.steps, None, checkpoint)?.run()
}

/// What the other processes wait for. The leader goes first, so that a mistake is reported once and a model
/// downloaded once.
#[derive(Serialize, Deserialize)]
pub struct Briefing {
    /// The settings that [`train`] may have chosen, some by the leader's free memory.
    chosen: (Option<usize>, Option<usize>, Option<bool>, Option<usize>),
    settings: toml::Table,
    checkpoint: Option<OsString>,
}

impl Briefing {
    pub fn send(job: &Job, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let OptimizerSettings { piece_tokens, generation_mb, recompute, warmup, .. } = job.settings.optimizer;
        let briefing = Self {
            chosen: (piece_tokens, generation_mb, recompute, warmup),
            settings: binding(job.settings.to_table()?),
            checkpoint: checkpoint.map(|checkpoint| checkpoint.path.clone().into()),
        };
        cluster::gather(Some(briefing)).map(drop)
    }

    /// `None` after a dry run.
    pub fn receive() -> Result<Option<Self>> {
        Ok(cluster::gather(None)?.swap_remove(0))
    }
}

fn checkpoint_to_resume(folder: &RunFolder, job: &Job, steps: usize) -> Result<Option<Checkpoint>> {
    let Some(checkpoint) = folder.newest_checkpoint()? else {
        let model = folder.model_path();
        ensure!(
            !model.exists(),
            "the run has no checkpoint to go on from; to train its model further, start a new run with --model {}",
            model.display()
        );
        let config = std::fs::read_to_string(folder.path().join(CONFIG))?;
        check_unchanged(&job.settings, &binding(toml::from_str(&config)?))?;
        note("the run has no checkpoint, so it starts from its first step");
        return Ok(None);
    };
    check_unchanged(&job.settings, &checkpoint.state.settings)?;
    let done = checkpoint.state.position.step;
    ensure!(
        done <= steps,
        UsageError(format!("the run has done {done} steps, so it cannot end after {steps}; raise --steps"))
    );
    Ok(Some(checkpoint))
}

fn announce(job: &Job, outline: &Outline) {
    let (run, (all, trained)) = (&job.settings.run, job.model.layout().counts());
    let [all, trained] = [all, trained].map(|count| HumanCount(count as u64));
    say(&format!("method: {} (preset {})", job.settings.method(), run.preset.as_deref().unwrap_or_default()));
    say(&format!("model:  {}, training {trained} of {all} weights", job.repo.name()));
    let processes = cluster::place().size;
    let each = if processes > 1 { format!(", in each of {processes} processes") } else { String::new() };
    say(&format!("device: {}{each}", job.hardware.name));
    outline.reward.iter().for_each(|reward| say(&format!("reward: {reward}")));
    let (batch, rows) = (job.settings.optimizer.batch_size, job.data.rows());
    say(&format!(
        "length: {} steps of batch {batch}{}, on {rows} rows",
        outline.steps, outline.length_detail
    ));
    if job.data.file.manifest().is_some_and(|manifest| manifest.split == Split::HeldOut) {
        note(
            "warning: --data names a held-out file, so the rows that were kept from training are trained on",
        );
    } else if run.eval_every > 0 && job.data.held_out.is_none() {
        note("no held-out file lies beside the data, so nothing is evaluated");
    }
}
