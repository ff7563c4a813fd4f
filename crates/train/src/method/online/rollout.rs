//! Sampling responses, and all that is worked out about them before learning.

use anyhow::Result;
use rlhf_format::PromptRow;
use rlhf_models::{Prompt, Response, Sampler, Trunk};
use rlhf_ops::Weights;
use serde::{Deserialize, Serialize};

use super::settings::{OnlineSettings, Truncated};
use super::{Learner, Piece};
use crate::job::Job;

#[derive(Serialize, Deserialize)]
pub struct Rollout {
    pub prompt_ids: Vec<u32>,
    pub response_ids: Vec<u32>,
    pub score: f64,
    /// The parts of the score that belong to a token of their own, and not to the last.
    pub placed: Vec<(usize, f64)>,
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
    pub kl: f64,
    pub advantage: f64,
    /// PPO's.
    pub value: f64,
    pub value_target: f64,
    /// GRPO's. `share` is the token's weight in its response's loss.
    pub reference_log_prob: f64,
    pub share: f64,
}

impl Rollout {
    /// Its line of rollouts.jsonl.
    pub fn line(&self) -> serde_json::Value {
        let Self { prompt_ids, response_ids, score, placed, finished, .. } = self;
        serde_json::json!({ "prompt_ids": prompt_ids, "response_ids": response_ids, "score": score, "placed": placed, "finished": finished })
    }

    /// Its score, less any penalty for being cut off.
    pub fn penalized(&self, settings: &OnlineSettings) -> f64 {
        let is_penalized = settings.truncated == Truncated::Penalize && !self.finished;
        self.score - if is_penalized { settings.truncation_penalty } else { 0.0 }
    }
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
    let prompts = rows.iter().enumerate().map(|(index, row)| Prompt {
        tokens: &row.prompt_ids,
        new_tokens: job.settings.online.most_tokens(),
        seeds: (0..group).map(|member| job.seed(purpose, index * group + member)).collect(),
    });
    job.model.generate(weights, sampler, &prompts.collect::<Vec<_>>(), keep)
}

/// A round's rollouts, without their scores and advantages.
pub fn collect<L: Learner>(
    job: &Job,
    (weights, reference): (&Weights, Option<&Weights>),
    rows: &[PromptRow],
    round: usize,
) -> Result<Vec<Rollout>> {
    let settings = &job.settings.online;
    let drawing = (settings.rollout_sampler(job.greedy()), &*format!("round {round}"));
    let responses = sample(job, weights, (rows, settings.group_size), drawing, |response| response)?;
    let rollout = |(index, response): (usize, &Response)| Rollout {
        prompt_ids: rows[index / settings.group_size].prompt_ids.clone(),
        response_ids: response.tokens(),
        score: 0.0,
        placed: Vec::new(),
        finished: response.finished,
        is_learned: response.finished || settings.truncated != Truncated::Mask,
        tokens: Vec::new(),
        trunk: response.states.trunk.clone(),
    };
    let mut rollouts: Vec<_> = responses.iter().enumerate().map(rollout).collect();
    let draws = responses.iter().flat_map(|response| &response.draws);
    let mut tokens = Vec::from_iter(draws.map(|draw| Token {
        log_prob: draw.log_prob.into(),
        entropy: draw.entropy.into(),
        ..Token::default()
    }));
    if let Some(reference) = reference {
        let (mut first, mut first_token) = (0, 0);
        for piece in Piece::all(job, &Vec::from_iter(&rollouts)) {
            let piece = piece?;
            let own = &responses[first..][..piece.rollouts.len()];
            L::measure(job, (weights, reference), (&piece, own), &mut tokens[first_token..])?;
            (first, first_token) = (first + own.len(), first_token + piece.answers.targets.len());
        }
    }
    let mut tokens = tokens.into_iter();
    for rollout in &mut rollouts {
        rollout.tokens = tokens.by_ref().take(rollout.response_ids.len()).collect();
    }
    Ok(rollouts)
}
