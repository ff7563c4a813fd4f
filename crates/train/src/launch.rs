//! Plans a run, says what it will be, and starts it.

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use rlhf_format::{PreparedFile, Split, UsageError, note, say};

use crate::job::Job;
use crate::method::{Method, Outline};
use crate::run::checkpoint::Checkpoint;
use crate::run::{CONFIG, RunFolder};
use crate::settings::{Settings, binding, check_unchanged};
use crate::trainer::Trainer;
use crate::{memory, schedule};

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
        return Ok(());
    }
    let least_bytes = memory::least(&job, &outline.needs);
    let trainer = Trainer::<M>::start(job, plan, outline.steps, resumed, checkpoint);
    trainer.and_then(Trainer::run).map_err(|error| memory::explain(error, least_bytes))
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
    say(&format!("device: {}", job.hardware.name));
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
