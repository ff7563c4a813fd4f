//! How long a run of rounds is, and what it needs.

use anyhow::{Result, ensure};

use crate::job::Job;
use crate::memory::Needs;
use crate::method::Outline;
use crate::reward::SumPlan;
use crate::settings::Settings;

pub const DEFAULT_NEW_TOKENS: usize = 512;

/// Also completes the settings.
pub fn outline(job: &mut Job, reward: &SumPlan, has_reference: bool) -> Result<Outline> {
    let Settings { run, optimizer, online, .. } = &mut job.settings;
    optimizer.batch_size = optimizer.batch_size.min(online.rollouts);
    let (shape, (place, longest)) = (job.model.shape(), &job.longest_row);
    let room = job.model.room_after(*longest);
    let new_tokens = *online.new_tokens.get_or_insert(room.clamp(1, DEFAULT_NEW_TOKENS));
    ensure!(
        new_tokens <= room,
        "{place} has {longest} tokens, and with {new_tokens} new ones would not fit the model's context of {}; \
             lower --new-tokens, or prepare the data with a smaller --max-length",
        shape.context
    );

    let per_round = online.ppo_epochs * online.rollouts.div_ceil(optimizer.batch_size);
    if let Some(rounds) = online.eval_every_rounds.take() {
        run.eval_every = rounds.saturating_mul(per_round);
    }
    let by_epochs = run
        .epochs
        .map(|epochs| epochs.saturating_mul(job.data.rows()).div_ceil(online.rollouts / online.group_size));
    let by_rounds = by_epochs.into_iter().chain(online.rounds).map(|rounds| rounds.saturating_mul(per_round));
    let steps = by_rounds.chain(run.steps).min().unwrap_or(per_round);
    let (row_tokens, group) = (longest + new_tokens, online.group_size);
    let (groups_in_batch, generated) =
        (optimizer.batch_size.div_ceil(group), online.rollouts / group * (longest + group * new_tokens));
    let states_bytes = 2 * online.rollouts * row_tokens * shape.width * size_of::<f32>();
    Ok(Outline {
        steps,
        length_detail: format!(" in {} rounds of {} responses", steps.div_ceil(per_round), online.rollouts),
        reward: Some(reward.description()),
        reads_reference: reward.reads_reference(),
        needs: Needs {
            row_tokens,
            batch: job.data.largest_batch(groups_in_batch, group * new_tokens)?,
            has_reference,
            other_bytes: reward.bytes() + states_bytes,
            passing_bytes: job.cache_bytes(generated),
        },
    })
}
