//! Proximal policy optimization: a value head judges each token, and the KL is paid from the reward.

mod advantage;
mod settings;

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_models::{Response, Task};
use rlhf_ops::{Array, Gradients, Tape, Value, Weights};

use self::settings::KlPenalty;
pub use self::settings::PpoSettings;
use super::Learned;
use super::online::{Batch, Learner, Piece, Rollout, Token};
use crate::batch::backpropagate;
use crate::job::Job;
use crate::settings::Settings;

pub struct Ppo;

impl Learner for Ppo {
    type Memory = advantage::ScoresSeen;

    fn task(settings: &Settings) -> Task {
        Task::Language(Some(settings.ppo.value_head()))
    }

    fn needs_reference(_: &Settings) -> bool {
        true
    }

    /// The policy does not run again: generation left its hidden states.
    fn measure(
        job: &Job,
        (weights, reference): (&Weights, &Weights),
        (piece, responses): (&Piece, &[Response]),
        tokens: &mut [Token],
    ) -> Result<()> {
        let draws: Vec<_> = responses.iter().flat_map(|response| response.draws.iter().copied()).collect();
        let ours = Array::concat(responses.iter().map(|response| &response.states.last))?
            .context("a piece is never empty")?;
        let values =
            job.model.head()?.forward(&mut Tape::inference(weights), &Value::constant(ours.clone()))?;

        let theirs = piece.states(job, &mut Tape::inference(reference))?;
        let vocabulary = job.model.vocabulary(job.settings.online.temperature as f32)?;
        let differences = |shape: fn(f32) -> f32| -> Result<Vec<f32>> {
            let log_probs = vocabulary.filtered_log_probs(reference, theirs.array(), &draws)?;
            Ok(draws
                .iter()
                .zip(log_probs)
                .map(|(draw, theirs)| shape(draw.filtered_log_prob - theirs))
                .collect())
        };
        let kls = match job.settings.ppo.kl_penalty {
            KlPenalty::Difference => differences(|difference| difference)?,
            KlPenalty::Absolute => differences(f32::abs)?,
            KlPenalty::Squared => differences(|difference| 0.5 * difference * difference)?,
            KlPenalty::Full => vocabulary.divergence((weights, &ours), (reference, theirs.array()))?,
        };
        for ((token, value), kl) in tokens.iter_mut().zip(values.array().to_vec()?).zip(kls) {
            (token.value, token.kl) = (value.into(), kl.into());
        }
        Ok(())
    }

    fn estimate(settings: &Settings, kl_coef: f64, scores_seen: &mut Self::Memory, rollouts: &mut [Rollout]) {
        advantage::estimate(settings, kl_coef, scores_seen, rollouts);
    }

    /// The clipped policy and value losses, averaged over the batch's response tokens.
    fn learn(
        job: &Job,
        mut tape: Tape,
        (piece, batch): (&Piece, Batch),
        learned: &mut Learned,
        gradients: &mut Gradients,
    ) -> Result<f64> {
        let (settings, clip) = (&job.settings.ppo, job.settings.online.clip);
        let states = piece.states(job, &mut tape)?;
        let log_probs = piece.log_probs(job, &mut tape, &states)?;
        let values = job.model.head()?.forward(&mut tape, &states)?;
        backpropagate(tape, [&log_probs, &values], gradients, |[log_probs, values]| {
            let (_, policy_loss) = piece.policy_losses(log_probs, (clip, clip), learned)?;
            let (old, targets) =
                (piece.column(|token| token.value)?, piece.column(|token| token.value_target)?);
            let near = values.clamp(&(&old - settings.value_clip)?, &(&old + settings.value_clip)?)?;
            let error = |values: &Tensor| (values - &targets)?.sqr();
            let value_loss = (error(values)?.maximum(&error(&near)?)? * 0.5)?;
            (policy_loss + value_loss * settings.value_weight)?.sum_all()? / batch.learned_tokens as f64
        })
    }
}
