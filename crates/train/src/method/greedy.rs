//! Greedy answers to held-out prompts, set beside the right ones.

use anyhow::Result;
use clap::Args;
use rlhf_models::Prompt;
use rlhf_ops::Weights;
use schemars::JsonSchema;
use serde::Serialize;

use super::Sample;
use crate::batch::mean;
use crate::cluster;
use crate::job::Job;
use crate::settings::value::count_or_zero;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct GreedySettings {
    /// The most tokens in evaluation's greedy answers; 0 generates none
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_or_zero)]
    eval_new_tokens: usize,
}

/// What generating them all at once would take.
pub fn cache_bytes(job: &Job) -> usize {
    let most = job.settings.greedy.eval_new_tokens;
    let rows: usize = job.data.held_out_parts().into_iter().map(|(_, rows)| rows.count()).sum();
    if most == 0 { 0 } else { job.cache_bytes(rows * (job.longest_row.1 + most)) }
}

/// `rows` are prompts with their right answers.
pub fn samples(job: &Job, weights: &Weights, rows: &[(&[u32], &[u32])]) -> Result<Vec<Sample>> {
    let most = job.settings.greedy.eval_new_tokens;
    let prompts = Vec::from_iter(rows.iter().filter(|_| most > 0).map(|&(tokens, _)| Prompt {
        tokens,
        new_tokens: most.min(job.model.room_after(tokens.len())),
        seeds: vec![0],
    }));
    let of_own = |own: &[_]| {
        job.budget.fit(|_| job.model.generate(weights, job.greedy(), own, |response| response.tokens()))
    };
    let mut answers = cluster::map(&prompts, Prompt::most_tokens, of_own)?.into_iter();
    let sample = |(prompt, target): &(&[u32], &[u32])| {
        Ok(Sample {
            prompt: Some(job.tokenizer.decode(prompt)?),
            completion: job.tokenizer.decode(&answers.next().unwrap_or_default())?,
            target: Some(job.tokenizer.decode(target)?),
            ..Sample::default()
        })
    };
    rows.iter().map(sample).collect()
}

/// Letter case aside. `None` if no answers are generated.
pub fn exact_match(job: &Job, samples: &[Sample]) -> Option<(&'static str, f64)> {
    let plain = |text: &str| text.trim().to_lowercase();
    let is_exact = |sample: &Sample| sample.target.as_deref().map(plain) == Some(plain(&sample.completion));
    (job.settings.greedy.eval_new_tokens > 0).then(|| ("exact_match", mean(samples.iter().map(is_exact))))
}
