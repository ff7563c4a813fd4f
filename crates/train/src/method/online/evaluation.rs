//! One response to each held-out prompt, and its reward.

use anyhow::Result;
use rlhf_format::PromptRow;
use rlhf_models::{Prompt, Response};
use rlhf_ops::Weights;

use super::rollout;
use crate::batch::mean;
use crate::cluster;
use crate::job::Job;
use crate::method::{Evaluation, Sample};
use crate::reward::{Exchange, Sum, accuracies};

/// Every evaluation draws the same random numbers, so that only the model differs.
pub fn evaluate(
    job: &Job,
    (weights, reference): (&Weights, &Weights),
    reward: &mut Sum,
    held_out: &[PromptRow],
) -> Result<Evaluation> {
    let of_own = |own: &[_]| {
        let keep = |response: Response| (response.tokens(), response.finished);
        job.budget.fit(|_| {
            job.model.generate(weights, job.settings.online.evaluation_sampler(job.greedy()), own, keep)
        })
    };
    let responses =
        cluster::map(&rollout::prompts(job, (held_out, 1), "evaluation"), Prompt::most_tokens, of_own)?;
    let drawn = responses.iter().map(|(tokens, finished)| (&tokens[..], *finished));
    let exchanges = Exchange::all(job, (held_out, 1), drawn)?;
    let scores = reward.score(job, reference, &exchanges)?;

    let sample = |(exchange, &score): (&Exchange, &f64)| Sample {
        prompt: Some(exchange.prompt.clone()),
        completion: exchange.response.clone(),
        reward: Some(score),
        target: exchange.row.target.clone(),
        ..Sample::default()
    };
    let samples = exchanges.iter().zip(&scores.values).map(sample).collect();
    let mut evaluation = Evaluation::new(job, samples, |_, rows| {
        let mut figures = vec![("reward", mean(scores.values[rows.clone()].iter().copied()))];
        if !job.data.has_control() {
            figures.extend(accuracies(job, &exchanges[rows.clone()]));
        }
        figures
            .push(("response_length", mean(responses[rows].iter().map(|(tokens, _)| tokens.len() as f64))));
        figures
    });
    evaluation.figures.splice(1..1, scores.figures());
    Ok(evaluation)
}
