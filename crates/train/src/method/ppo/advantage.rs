//! From scores and KL to advantages and returns.

use serde::{Deserialize, Serialize};

use super::rollout::Rollout;
use super::settings::{PpoSettings, Scaling, Truncated};

/// A running mean and variance, by Welford's method.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    fn with(mut self, values: impl Iterator<Item = f64>) -> Self {
        for value in values {
            self.count += 1.0;
            let distance = value - self.mean;
            self.mean += distance / self.count;
            self.squares += distance * (value - self.mean);
        }
        self
    }

    /// Unbiased, and zero for one value.
    fn variance(self) -> f64 {
        self.squares / (self.count - 1.0).max(1.0)
    }
}

/// Fills in the advantages and returns of the rollouts that are learned from. `scores_seen` carries
/// the score scaling from round to round.
pub fn estimate(settings: &PpoSettings, kl_coef: f64, scores_seen: &mut Moments, rollouts: &mut [Rollout]) {
    let mut learned: Vec<_> = rollouts.iter_mut().filter(|rollout| rollout.is_learned).collect();
    let penalized = |rollout: &Rollout| match settings.truncated {
        Truncated::Penalize if !rollout.finished => rollout.score - settings.truncation_penalty,
        _ => rollout.score,
    };
    if settings.score_scaling == Scaling::Running
        || (settings.score_scaling == Scaling::First && scores_seen.count == 0.0)
    {
        *scores_seen = scores_seen.with(learned.iter().map(|rollout| penalized(rollout)));
    }
    // Scores that have never varied are left as they are.
    let deviation = Some(scores_seen.variance().sqrt()).filter(|&deviation| deviation > 1e-8).unwrap_or(1.0);
    let bound = if settings.score_clip > 0.0 { settings.score_clip } else { f64::INFINITY };

    for rollout in &mut learned {
        let mut score = (penalized(rollout) / deviation).clamp(-bound, bound);
        let (mut next_value, mut advantage) = (0.0, 0.0);
        for token in rollout.tokens.iter_mut().rev() {
            let reward = std::mem::take(&mut score) - kl_coef * token.kl;
            advantage = reward + settings.gamma * (next_value + settings.lambda * advantage) - token.value;
            (token.advantage, token.value_target) = (advantage, advantage + token.value);
            next_value = token.value;
        }
    }

    let spread = Moments::default()
        .with(learned.iter().flat_map(|rollout| &rollout.tokens).map(|token| token.advantage));
    let whitened_deviation = (spread.variance() + 1e-8).sqrt();
    for token in learned.iter_mut().flat_map(|rollout| &mut rollout.tokens) {
        token.advantage = (token.advantage - spread.mean) / whitened_deviation;
    }
}
