//! The memory that a run will need, worked out from shapes, and how to do with less.

use anyhow::{Error, Result, ensure};
use rlhf_ops::cuda::OutOfMemory;
use rlhf_ops::vocabulary::Vocabulary;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::cluster;
use crate::job::Job;
use crate::settings::OptimizerSettings;

const FLOAT: usize = size_of::<f32>();
/// The program, its tokenizers and the shuffle's pool.
const HOST_BYTES: usize = 150 << 20;
/// A split is chosen with this much to spare, for the estimate's error.
const MARGIN: f64 = 1.15;
const MOST_HALVINGS: usize = 10;
const ADVICE: &str = "lower that with --lora-rank N, --unfrozen-layers N, --recompute, fewer --piece-tokens, --new-tokens or --rollouts, \
    --dtype bf16 on a GPU, or shorter rows (--max-length in rlhf-data)";

/// What a method adds to the weights and the optimizer.
#[derive(Default)]
pub struct Needs {
    /// The most tokens in one row of a batch.
    pub row_tokens: usize,
    /// From [`Data::largest_batch`](crate::data::Data::largest_batch).
    pub batch: (usize, f64),
    /// Whether it holds the starting model too.
    pub has_reference: bool,
    /// Held throughout, such as a reward model.
    pub other_bytes: usize,
    /// Held between steps, such as generation's cache.
    pub passing_bytes: usize,
}

/// One way to do the work.
#[derive(Clone, Copy)]
struct Split {
    tokens: usize,
    cache_mb: usize,
    recomputes: bool,
}

/// The ways that the settings leave open, fastest first.
fn splits(job: &Job) -> Vec<Split> {
    let OptimizerSettings { piece_tokens, generation_mb, recompute, .. } = job.settings.optimizer;
    let choices = [false, true].into_iter().filter(|&choice| recompute.is_none_or(|given| given == choice));
    let halved = |recomputes| {
        (0..=MOST_HALVINGS).map(move |times| Split {
            tokens: piece_tokens.unwrap_or((job.budget.tokens() >> times).max(1)),
            cache_mb: generation_mb.unwrap_or((job.budget.cache_bytes() >> (20 + times)).max(1)),
            recomputes,
        })
    };
    choices.flat_map(halved).collect()
}

/// Fills in the settings that decide how much is worked on at once, and gives the bytes that the run needs.
pub fn plan(job: &mut Job, needs: &Needs) -> usize {
    let (splits, room) = (splits(job), available(job) as f64 / MARGIN);
    let bytes = |split: &&Split| estimate(job, needs, **split);
    let fitting = splits.iter().find(|split| bytes(split) as f64 <= room);
    let split = *fitting.or(splits.iter().min_by_key(bytes)).expect("there is always one");
    job.budget.set((split.tokens, split.cache_mb << 20));
    let settings = &mut job.settings.optimizer;
    (settings.piece_tokens, settings.generation_mb, settings.recompute) =
        (Some(split.tokens), Some(split.cache_mb), Some(split.recomputes));
    estimate(job, needs, split)
}

/// Refuses a run that needs more `bytes` than there are.
pub fn check(job: &Job, bytes: usize) -> Result<()> {
    let free = available(job);
    let advice = if job.settings.run.resume.is_some() {
        "a run keeps its batch split, so free some memory"
    } else {
        ADVICE
    };
    ensure!(
        bytes <= free,
        "this run needs about {}, and {} is free; {advice}. --memory-gb says that there is more",
        in_gigabytes(bytes),
        in_gigabytes(free)
    );
    Ok(())
}

/// With one row at a time.
pub fn least(job: &Job, needs: &Needs) -> usize {
    estimate(
        job,
        needs,
        Split { tokens: 1, cache_mb: 0, recomputes: job.settings.optimizer.recompute == Some(true) },
    )
}

pub fn in_gigabytes(bytes: usize) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}

/// What the run's device has for it, with what it holds already.
fn available(job: &Job) -> usize {
    let stated = job.settings.run.memory_gb.map(|gigabytes| (gigabytes * 1e9) as usize);
    stated.or(job.hardware.gpu_bytes).or_else(on_host).unwrap_or(usize::MAX)
}

fn on_host() -> Option<usize> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    let process = system.process(own)?;
    // A control group's own count of free memory leaves out cached files, which give way.
    let in_group =
        process.cgroup_limits().map_or(u64::MAX, |group| group.total_memory.saturating_sub(group.rss));
    (system.available_memory().min(in_group) / cluster::place().local_size as u64 + process.memory())
        .try_into()
        .ok()
}

/// On the run's device.
fn estimate(job: &Job, needs: &Needs, split: Split) -> usize {
    let (shape, layout, narrow) = (job.model.shape(), job.model.layout(), job.hardware.precision.bytes());
    // Each process has the weights, their gradient and the reference. Adam's moments and any master weights are shared out.
    let (in_each, processes) =
        (narrow + FLOAT + narrow * usize::from(needs.has_reference), cluster::place().size);
    let shared_out = if narrow < FLOAT { 3 * FLOAT } else { 2 * FLOAT };
    let trained = in_each * layout.trained_len() + shared_out * layout.trained_len().div_ceil(processes);
    let weights = trained + narrow * layout.frozen_len();
    let (batch_tokens, scored_share) = needs.batch;
    let tokens = batch_tokens.div_ceil(processes).min(split.tokens).max(needs.row_tokens);
    // Each trained layer keeps its activations or only its input, and one more layer's worth is in flight.
    let per_layer = 2 * shape.width * FLOAT + job.model.narrow_activations() * narrow;
    let layers = job.model.trained_layers();
    let kept = if split.recomputes { layers * shape.width * FLOAT + per_layer } else { layers * per_layer };
    let activations = tokens * (kept + per_layer);
    let scored = job.model.vocabulary(1.0).map_or(0, |_| (tokens as f64 * scored_share).ceil() as usize);
    let logits = (scored * shape.vocabulary).min(Vocabulary::default_chunk(job.hardware.gpu_bytes));
    let (base, per_logit) =
        if job.hardware.gpu_bytes.is_some() { (0, FLOAT + narrow) } else { (HOST_BYTES, FLOAT) };
    base + needs.other_bytes
        + weights
        + (activations + logits * per_logit).max(needs.passing_bytes.min(split.cache_mb << 20))
}

/// Adds to an error that is the GPU running out of memory what the run needs, and what would lower that.
pub fn explain(error: Error, least_bytes: usize) -> Error {
    let Some(shortage) = error.downcast_ref::<OutOfMemory>() else { return error };
    let needed = least_bytes.max(shortage.wanted_bytes);
    error.context(format!("this run needs about {} even one row at a time; {ADVICE}", in_gigabytes(needed)))
}
