//! The clipped policy and value losses, averaged over a batch's response tokens.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_ops::{Gradients, Weights};

use super::rollout::{Rollout, Token, join};
use crate::batch::{backpropagate, column, pieces};
use crate::job::Job;

#[derive(Default)]
pub struct Learned {
    pub loss: f64,
    pub tokens: usize,
    pub response_tokens: usize,
    /// Response tokens whose policy loss was the clipped one.
    pub clipped: f64,
    /// Of the response tokens' probabilities now to those when they were drawn.
    pub mean_ratio: f64,
}

pub fn add_gradient(
    job: &Job,
    weights: &Weights,
    batch: &[&Rollout],
    gradients: &mut Gradients,
) -> Result<Learned> {
    let (model, settings) = (&job.model, &job.settings.ppo);
    let response_tokens = batch.iter().map(|rollout| rollout.tokens.len()).sum();
    let mut learned = Learned { response_tokens, ..Learned::default() };
    for piece in pieces(batch, job.budget.tokens(), |rollout| rollout.length()) {
        let (answers, trunk) = join(piece.iter().copied())?;
        let mut tape = job.tape(weights);
        let states = model.states(&mut tape, &answers.forest, trunk.as_ref(), &answers.rows)?;
        let log_probs =
            model.vocabulary(settings.temperature as f32)?.log_probs(&mut tape, &states, &answers.targets)?;
        let values = model.head()?.forward(&mut tape, &states)?;

        let drawn =
            |field: fn(&Token) -> f64| column(piece.iter().flat_map(|rollout| &rollout.tokens).map(field));
        let loss = backpropagate(tape, [&log_probs, &values], gradients, |[log_probs, values]| {
            let ratios = (log_probs - drawn(|token| token.log_prob)?)?.exp()?;
            learned.mean_ratio += ratios.sum_all()?.to_scalar::<f64>()? / response_tokens as f64;
            let costs = drawn(|token| -token.advantage)?;
            let plain = (&ratios * &costs)?;
            let clipped = (ratios.clamp(1.0 - settings.clip, 1.0 + settings.clip)? * &costs)?;
            learned.clipped += clipped.gt(&plain)?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?;
            let policy_loss = plain.maximum(&clipped)?;

            let (old, targets) = (drawn(|token| token.value)?, drawn(|token| token.value_target)?);
            let near = values.clamp(&(&old - settings.value_clip)?, &(&old + settings.value_clip)?)?;
            let error = |values: &Tensor| (values - &targets)?.sqr();
            let value_loss = (error(values)?.maximum(&error(&near)?)? * 0.5)?;

            (policy_loss + value_loss * settings.value_weight)?.sum_all()? / response_tokens as f64
        })?;
        learned.loss += loss;
        learned.tokens += answers.forest.len();
    }
    Ok(learned)
}
