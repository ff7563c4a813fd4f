//! Sampling responses, and all that is worked out about them before learning.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_format::PromptRow;
use rlhf_models::{Prompt, Response};
use rlhf_ops::{Tape, Value, Weights};
use serde::Serialize;

use super::settings::{KlPenalty, Truncated};
use crate::batch::{Answers, pieces};
use crate::job::Job;
use crate::reward::{Reward, Scores};

#[derive(Serialize)]
pub struct Rollout {
    pub prompt_ids: Vec<u32>,
    pub response_ids: Vec<u32>,
    pub score: f64,
    pub finished: bool,
    #[serde(skip)]
    pub is_learned: bool,
    #[serde(skip)]
    pub tokens: Vec<Token>,
    /// The frozen layers' output, which every pass over the round starts from.
    #[serde(skip)]
    trunk: Option<Tensor>,
}

/// One token of a response, as it was when it was drawn.
#[derive(Clone, Copy, Default)]
pub struct Token {
    pub log_prob: f64,
    pub entropy: f64,
    pub value: f64,
    pub kl: f64,
    pub advantage: f64,
    pub value_target: f64,
}

impl Rollout {
    /// The tokens that go through the model.
    pub fn length(&self) -> usize {
        self.prompt_ids.len() + self.response_ids.len() - 1
    }
}

/// Some rollouts as one batch, with its frozen trunk's output.
pub fn join<'a>(rollouts: impl Iterator<Item = &'a Rollout>) -> Result<(Answers, Option<Tensor>)> {
    let (mut answers, mut trunks) = (Answers::default(), Vec::new());
    for rollout in rollouts {
        answers.push(&rollout.prompt_ids, &[&rollout.response_ids]);
        trunks.extend(&rollout.trunk);
    }
    Ok((answers, (!trunks.is_empty()).then(|| Tensor::cat(&trunks, 0)).transpose()?))
}

/// Draws `group` responses to each row, and keeps what `keep` makes of each. `purpose` names their
/// random streams.
pub fn sample<T>(
    job: &Job,
    weights: &Weights,
    (rows, group): (&[PromptRow], usize),
    purpose: &str,
    keep: impl FnMut(Response) -> T,
) -> Result<Vec<T>> {
    let settings = &job.settings.ppo;
    let prompts = rows.iter().enumerate().map(|(index, row)| Prompt {
        tokens: &row.prompt_ids,
        new_tokens: settings.new_tokens.expect("`plan` sets it"),
        seeds: (0..group).map(|member| job.seed(purpose, index * group + member)).collect(),
    });
    job.model.generate(weights, settings.sampler(job.end_of_turn), &prompts.collect::<Vec<_>>(), keep)
}

/// Scores each prompt followed by its response.
pub fn score<'a>(
    job: &Job,
    reward: &dyn Reward,
    pairs: impl Iterator<Item = [&'a [u32]; 2]>,
) -> Result<Scores> {
    // Decoded together, because one character may span the seam.
    let texts: Vec<_> = pairs.map(|pair| job.tokenizer.decode(&pair.concat())).collect::<Result<_>>()?;
    let scores = reward.score(&texts)?;
    anyhow::ensure!(scores.values.iter().all(|score| score.is_finite()), "the reward is not a finite number");
    Ok(scores)
}

/// A round's rollouts without their advantages, and how many of them the reward saw only the end of.
pub fn collect(
    job: &Job,
    (weights, reference): (&Weights, &Weights),
    reward: &dyn Reward,
    rows: &[PromptRow],
    round: usize,
) -> Result<(Vec<Rollout>, usize)> {
    let settings = &job.settings.ppo;
    let responses =
        sample(job, weights, (rows, settings.group_size), &format!("round {round}"), |response| response)?;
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
    for piece in pieces(&drawn, job.settings.optimizer.piece_tokens, |(rollout, _)| rollout.length()) {
        tokens.extend(measure(job, weights, reference, piece)?);
    }

    let mut rollouts: Vec<_> = drawn.into_iter().map(|(rollout, _)| rollout).collect();
    let scores =
        score(job, reward, rollouts.iter().map(|rollout| [&rollout.prompt_ids[..], &rollout.response_ids]))?;
    let mut tokens = tokens.into_iter();
    for (rollout, score) in rollouts.iter_mut().zip(scores.values) {
        (rollout.score, rollout.tokens) = (score, tokens.by_ref().take(rollout.response_ids.len()).collect());
    }
    Ok((rollouts, scores.cut_inputs))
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
    let ours = Tensor::cat(&piece.iter().map(|(_, response)| &response.states.last).collect::<Vec<_>>(), 0)?;
    let values = model.head()?.forward(&mut Tape::inference(weights), &Value::constant(ours.clone()))?;

    let (answers, trunk) = join(piece.iter().map(|(rollout, _)| rollout))?;
    let theirs =
        model.states(&mut Tape::inference(reference), &answers.forest, trunk.as_ref(), &answers.rows)?;
    let vocabulary = model.vocabulary(settings.temperature as f32)?;
    let differences = |shape: fn(f32) -> f32| -> Result<Vec<f32>> {
        let log_probs = vocabulary.filtered_log_probs(reference, theirs.tensor(), &draws)?;
        Ok(draws.iter().zip(log_probs).map(|(draw, theirs)| shape(draw.filtered_log_prob - theirs)).collect())
    };
    let kls = match settings.kl_penalty {
        KlPenalty::Difference => differences(|difference| difference)?,
        KlPenalty::Absolute => differences(f32::abs)?,
        KlPenalty::Squared => differences(|difference| 0.5 * difference * difference)?,
        KlPenalty::Full => vocabulary.divergence((weights, &ours), (reference, theirs.tensor()))?,
    };

    let values = values.tensor().flatten_all()?.to_vec1::<f32>()?;
    let tokens = draws.iter().zip(values).zip(kls).map(|((draw, value), kl)| Token {
        log_prob: draw.log_prob.into(),
        entropy: draw.entropy.into(),
        value: value.into(),
        kl: kl.into(),
        ..Token::default()
    });
    Ok(tokens.collect())
}
