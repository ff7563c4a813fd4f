//! Sampling responses, and all that is worked out about them before learning.

use anyhow::Result;
use rlhf_format::PromptRow;
use rlhf_models::{Prompt, Response, Trunk};
use rlhf_ops::Weights;
use serde::{Deserialize, Serialize};

use super::settings::{OnlineSettings, Truncated};
use super::{Learner, Piece, piece};
use crate::cluster;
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

/// For `group` responses to each row. `purpose` names their random streams.
pub fn prompts<'a>(job: &Job, (rows, group): (&'a [PromptRow], usize), purpose: &str) -> Vec<Prompt<'a>> {
    let prompt = |(index, row): (usize, &'a PromptRow)| Prompt {
        tokens: &row.prompt_ids,
        new_tokens: job.settings.online.most_tokens(),
        seeds: (0..group).map(|member| job.seed(purpose, index * group + member)).collect(),
    };
    rows.iter().enumerate().map(prompt).collect()
}

/// A round's rollouts, without their scores and advantages. Each process draws some, and gets them all.
pub fn collect<L: Learner>(
    job: &Job,
    models: (&Weights, Option<&Weights>),
    rows: &[PromptRow],
    round: usize,
) -> Result<Vec<Rollout>> {
    let group = job.settings.online.group_size;
    let of_own = |own: &[_]| {
        let mut rollouts = job.budget.fit(|_| draw::<L>(job, models, own))?.into_iter();
        Ok(own.iter().map(|_| Vec::from_iter(rollouts.by_ref().take(group))).collect())
    };
    let groups =
        cluster::map(&prompts(job, (rows, group), &format!("round {round}")), Prompt::most_tokens, of_own)?;
    let mut rollouts: Vec<Rollout> = groups.into_iter().flatten().collect();
    if cluster::place().size > 1 {
        let trunks =
            rollouts.iter().enumerate().filter_map(|(place, own)| Some((place, own.trunk.as_ref()?)));
        let own = trunks.map(|(place, trunk)| Ok((place, trunk.to_host()?))).collect::<Result<_>>()?;
        for (rollout, trunk) in rollouts.iter_mut().zip(cluster::merge(own)?) {
            if rollout.trunk.is_none() {
                rollout.trunk = Some(Trunk::from_host(trunk, job.device)?);
            }
        }
    }
    Ok(rollouts)
}

fn draw<L: Learner>(
    job: &Job,
    (weights, reference): (&Weights, Option<&Weights>),
    prompts: &[Prompt],
) -> Result<Vec<Rollout>> {
    let settings = &job.settings.online;
    let responses =
        job.model.generate(weights, settings.rollout_sampler(job.greedy()), prompts, |response| response)?;
    let rollout = |(index, response): (usize, &Response)| Rollout {
        prompt_ids: prompts[index / settings.group_size].tokens.into(),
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
        for piece in piece::cut(job, &Vec::from_iter(&rollouts)) {
            let piece = Piece::new(piece)?;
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
