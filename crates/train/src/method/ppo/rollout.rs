//! Sampling responses, and all that is worked out about them before learning.

use anyhow::{Context, Result};
use rlhf_format::PromptRow;
use rlhf_models::{Prompt, Response, Sampler, Trunk};
use rlhf_ops::{Array, Tape, Value, Weights};
use serde::{Deserialize, Serialize};

use super::settings::{KlPenalty, Truncated};
use crate::batch::{Answers, pieces};
use crate::job::Job;

#[derive(Serialize, Deserialize)]
pub struct Rollout {
    pub prompt_ids: Vec<u32>,
    pub response_ids: Vec<u32>,
    pub score: f64,
    pub finished: bool,
    pub is_learned: bool,
    pub tokens: Vec<Token>,
    /// The frozen layers' output, which every pass over the round starts from.
    #[serde(skip)]
    pub trunk: Option<Trunk>,
}

/// One token of a response, as it was when it was drawn.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Token {
    pub log_prob: f64,
    pub entropy: f64,
    pub value: f64,
    pub kl: f64,
    pub advantage: f64,
    pub value_target: f64,
}

impl Rollout {
    /// Its line of rollouts.jsonl.
    pub fn line(&self) -> serde_json::Value {
        let Self { prompt_ids, response_ids, score, finished, .. } = self;
        serde_json::json!({ "prompt_ids": prompt_ids, "response_ids": response_ids, "score": score, "finished": finished })
    }

    /// The tokens that go through the model.
    pub fn length(&self) -> usize {
        self.prompt_ids.len() + self.response_ids.len() - 1
    }
}

/// Some rollouts as one batch, with its frozen trunk's output.
pub fn join<'a>(rollouts: impl Iterator<Item = &'a Rollout>) -> Result<(Answers, Option<Trunk>)> {
    let (mut answers, mut trunks) = (Answers::default(), Vec::new());
    for rollout in rollouts {
        answers.push(&rollout.prompt_ids, &[&rollout.response_ids]);
        trunks.extend(&rollout.trunk);
    }
    Ok((answers, Trunk::concat(&trunks)?))
}

/// Draws `group` responses to each row, and keeps what `keep` makes of each. `purpose` names their
/// random streams.
pub fn sample<T>(
    job: &Job,
    weights: &Weights,
    (rows, group): (&[PromptRow], usize),
    (sampler, purpose): (Sampler, &str),
    keep: impl FnMut(Response) -> T,
) -> Result<Vec<T>> {
    let settings = &job.settings.ppo;
    let prompts = rows.iter().enumerate().map(|(index, row)| Prompt {
        tokens: &row.prompt_ids,
        new_tokens: settings.new_tokens.expect("`plan` sets it"),
        seeds: (0..group).map(|member| job.seed(purpose, index * group + member)).collect(),
    });
    job.model.generate(weights, sampler, &prompts.collect::<Vec<_>>(), keep)
}

/// A round's rollouts, without their scores and advantages.
pub fn collect(
    job: &Job,
    (weights, reference): (&Weights, &Weights),
    rows: &[PromptRow],
    round: usize,
) -> Result<Vec<Rollout>> {
    let settings = &job.settings.ppo;
    let drawing = (settings.rollout_sampler(job.greedy()), &*format!("round {round}"));
    let responses = sample(job, weights, (rows, settings.group_size), drawing, |response| response)?;
    let rollout = |(index, response): (usize, Response)| {
        let rollout = Rollout {
            prompt_ids: rows[index / settings.group_size].prompt_ids.clone(),
            response_ids: response.tokens(),
            score: 0.0,
            finished: response.finished,
            is_learned: response.finished || settings.truncated != Truncated::Mask,
            tokens: Vec::new(),
            trunk: response.states.trunk.clone(),
        };
        (rollout, response)
    };
    let drawn: Vec<_> = responses.into_iter().enumerate().map(rollout).collect();
    let mut tokens = Vec::new();
    for piece in pieces(&drawn, job.budget.tokens(), |(rollout, _)| rollout.length()) {
        tokens.extend(measure(job, weights, reference, piece)?);
    }

    let mut rollouts: Vec<_> = drawn.into_iter().map(|(rollout, _)| rollout).collect();
    let mut tokens = tokens.into_iter();
    for rollout in &mut rollouts {
        rollout.tokens = tokens.by_ref().take(rollout.response_ids.len()).collect();
    }
    Ok(rollouts)
}

/// Each token's value and KL. The policy does not run again: generation left its hidden states.
fn measure(
    job: &Job,
    weights: &Weights,
    reference: &Weights,
    piece: &[(Rollout, Response)],
) -> Result<Vec<Token>> {
    let (model, settings) = (&job.model, &job.settings.ppo);
    let draws: Vec<_> = piece.iter().flat_map(|(_, response)| response.draws.iter().copied()).collect();
    let ours = Array::concat(piece.iter().map(|(_, response)| &response.states.last))?
        .context("a piece is never empty")?;
    let values = model.head()?.forward(&mut Tape::inference(weights), &Value::constant(ours.clone()))?;

    let (answers, trunk) = join(piece.iter().map(|(rollout, _)| rollout))?;
    let theirs =
        model.states(&mut Tape::inference(reference), &answers.forest, trunk.as_ref(), &answers.rows)?;
    let vocabulary = model.vocabulary(settings.temperature as f32)?;
    let differences = |shape: fn(f32) -> f32| -> Result<Vec<f32>> {
        let log_probs = vocabulary.filtered_log_probs(reference, theirs.array(), &draws)?;
        Ok(draws.iter().zip(log_probs).map(|(draw, theirs)| shape(draw.filtered_log_prob - theirs)).collect())
    };
    let kls = match settings.kl_penalty {
        KlPenalty::Difference => differences(|difference| difference)?,
        KlPenalty::Absolute => differences(f32::abs)?,
        KlPenalty::Squared => differences(|difference| 0.5 * difference * difference)?,
        KlPenalty::Full => vocabulary.divergence((weights, &ours), (reference, theirs.array()))?,
    };

    let values = values.array().to_vec()?;
    let tokens = draws.iter().zip(values).zip(kls).map(|((draw, value), kl)| Token {
        log_prob: draw.log_prob.into(),
        entropy: draw.entropy.into(),
        value: value.into(),
        kl: kl.into(),
        ..Token::default()
    });
    Ok(tokens.collect())
}
