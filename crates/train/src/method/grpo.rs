//! Group-relative policy optimization: a response is judged against the others to its prompt, and the KL
//! is a term of the loss.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use rlhf_format::UsageError;
use rlhf_models::{Response, Task};
use rlhf_ops::{Gradients, Tape, Weights};
use schemars::JsonSchema;
use serde::Serialize;

use super::Learned;
use super::online::{Batch, Learner, Piece, Rollout, Token};
use crate::batch::{Moments, backpropagate};
use crate::job::Job;
use crate::settings::Settings;
use crate::settings::value::positive;

/// Added to a deviation before dividing by it, as in TRL.
const SMALLEST_DEVIATION: f64 = 1e-4;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct GrpoSettings {
    /// What the sum of the tokens' losses is divided by
    #[arg(long, default_value = "dapo", visible_alias = "loss-type")]
    normalization: Normalization,
    /// What a response's score is set against
    #[arg(long, default_value = "mean")]
    baseline: Baseline,
    /// What that difference is divided by [default: group; none with dr-grpo or rloo]
    #[arg(long, visible_alias = "scale-rewards")]
    advantage_scaling: Option<AdvantageScaling>,
    /// How far a token's probability ratio may rise above 1; DAPO has 0.28 [default: --clip]
    #[arg(long, value_name = "X", value_parser = positive, visible_alias = "epsilon-high")]
    clip_high: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Normalization {
    /// Each response's own length
    Grpo,
    /// --new-tokens
    #[value(alias = "dr_grpo")]
    DrGrpo,
    /// The round's mean length
    Dapo,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Baseline {
    /// The mean of its group
    Mean,
    /// The mean of the others in its group
    Rloo,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum AdvantageScaling {
    /// The deviation of its group's scores
    Group,
    /// The deviation of the round's scores
    Batch,
    /// Nothing
    None,
}

pub struct Grpo;

impl Learner for Grpo {
    type Memory = ();

    fn task(_: &Settings) -> Task {
        Task::Language(None)
    }

    fn check(Settings { online, .. }: &Settings) -> Result<()> {
        ensure!(
            online.group_size > 1,
            UsageError("grpo compares a prompt's responses, so --group-size must be 2 or more".into())
        );
        ensure!(
            online.kl_coef > 0.0 || online.kl_target == 0.0,
            UsageError("--kl-target needs a --kl-coef above 0".into())
        );
        Ok(())
    }

    fn needs_reference(settings: &Settings) -> bool {
        settings.online.kl_coef > 0.0
    }

    fn measure(
        job: &Job,
        (_, reference): (&Weights, &Weights),
        (piece, _): (&Piece, &[Response]),
        tokens: &mut [Token],
    ) -> Result<()> {
        let mut tape = Tape::inference(reference);
        let states = piece.states(job, &mut tape)?;
        for (token, theirs) in
            tokens.iter_mut().zip(piece.log_probs(job, &mut tape, &states)?.array().to_vec()?)
        {
            token.reference_log_prob = theirs.into();
            let gap = token.reference_log_prob - token.log_prob;
            token.kl = gap.exp_m1() - gap;
        }
        Ok(())
    }

    /// A response that is masked still counts in its group's baseline.
    fn estimate(Settings { online, grpo, .. }: &Settings, _: f64, (): &mut (), rollouts: &mut [Rollout]) {
        let moments = |rollouts: &[Rollout]| {
            Moments::default().with(rollouts.iter().map(|rollout| rollout.penalized(online)))
        };
        let (of_round, size) = (moments(rollouts), online.group_size as f64);
        let learned =
            rollouts.iter().filter(|rollout| rollout.is_learned).map(|rollout| rollout.tokens.len());
        let mean_length = learned.sum::<usize>().max(1) as f64 / rollouts.len() as f64;
        let is_plain = grpo.normalization == Normalization::DrGrpo || grpo.baseline == Baseline::Rloo;
        let usual = if is_plain { AdvantageScaling::None } else { AdvantageScaling::Group };
        for group in rollouts.chunks_mut(online.group_size) {
            let of_group = moments(group);
            let divisor = match grpo.advantage_scaling.unwrap_or(usual) {
                AdvantageScaling::Group => of_group.variance().sqrt() + SMALLEST_DEVIATION,
                AdvantageScaling::Batch => of_round.variance().sqrt() + SMALLEST_DEVIATION,
                AdvantageScaling::None => 1.0,
            };
            let stretch = if grpo.baseline == Baseline::Rloo { size / (size - 1.0) } else { 1.0 };
            for rollout in group {
                let advantage = (rollout.penalized(online) - of_group.mean) * stretch / divisor;
                let length = match grpo.normalization {
                    Normalization::Grpo => rollout.tokens.len() as f64,
                    Normalization::DrGrpo => online.most_tokens() as f64,
                    Normalization::Dapo => mean_length,
                };
                rollout
                    .tokens
                    .iter_mut()
                    .for_each(|token| (token.advantage, token.share) = (advantage, length.recip()));
            }
        }
    }

    fn has_gradient(rollout: &Rollout, kl_coef: f64) -> bool {
        kl_coef > 0.0 || rollout.tokens[0].advantage != 0.0
    }

    fn learn(
        job: &Job,
        mut tape: Tape,
        (piece, batch): (&Piece, Batch),
        learned: &mut Learned,
        gradients: &mut Gradients,
    ) -> Result<f64> {
        let below = job.settings.online.clip;
        let states = piece.states(job, &mut tape)?;
        let log_probs = piece.log_probs(job, &mut tape, &states)?;
        backpropagate(tape, [&log_probs], gradients, |[log_probs]| {
            let bounds = (below, job.settings.grpo.clip_high.unwrap_or(below));
            let (ratios, mut losses) = piece.policy_losses(log_probs, bounds, learned)?;
            if batch.kl_coef > 0.0 {
                // Weighted by the ratio, this estimate of the KL has the KL's own gradient.
                let gaps = (piece.column(|token| token.reference_log_prob)? - log_probs)?;
                losses = (losses + ((((gaps.exp()? - gaps)? - 1.0)? * ratios)? * batch.kl_coef)?)?;
            }
            (losses * piece.column(|token| token.share)?)?.sum_all()? / batch.responses as f64
        })
    }
}
