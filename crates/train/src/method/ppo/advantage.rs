//! From scores and KL to advantages and returns.

use serde::{Deserialize, Serialize};

use super::settings::Scaling;
use crate::batch::Moments;
use crate::method::online::Rollout;
use crate::reward::RewardName;
use crate::settings::Settings;

/// What is carried from round to round.
#[derive(Default, Serialize, Deserialize)]
pub struct ScoresSeen {
    all: Moments,
    placed: Moments,
    for_scaling: Moments,
}

/// Fills in the advantages and returns of the rollouts that are learned from.
pub fn estimate(all_settings: &Settings, kl_coef: f64, seen: &mut ScoresSeen, rollouts: &mut [Rollout]) {
    let Settings { ppo: settings, online, .. } = all_settings;
    let mut learned: Vec<_> = rollouts.iter_mut().filter(|rollout| rollout.is_learned).collect();
    let penalized = |rollout: &Rollout| rollout.penalized(online);
    if settings.score_scaling == Scaling::Running
        || (settings.score_scaling == Scaling::First && seen.for_scaling.count == 0.0)
    {
        seen.for_scaling = seen.for_scaling.with(learned.iter().map(|rollout| penalized(rollout)));
    }
    seen.all = seen.all.with(learned.iter().map(|rollout| penalized(rollout)));
    seen.placed =
        seen.placed.with(learned.iter().flat_map(|rollout| &rollout.placed).map(|&(_, amount)| amount));
    // Until the value head has learned an offset, it would pass for the merit of the tokens just before it.
    let is_offset =
        || [RewardName::Model, RewardName::Prm].into_iter().any(|kind| all_settings.is_rewarded_by(kind));
    let is_centered = settings.center_scores.unwrap_or_else(is_offset);
    let [center, center_of_placed] =
        [seen.all, seen.placed].map(|seen| if is_centered { seen.mean } else { 0.0 });
    // Scores that have never varied are left as they are.
    let deviation =
        Some(seen.for_scaling.variance().sqrt()).filter(|&deviation| deviation > 1e-8).unwrap_or(1.0);
    let bound = if settings.score_clip > 0.0 { settings.score_clip } else { f64::INFINITY };

    for rollout in &mut learned {
        let (whole, mut scores) = (penalized(rollout) - center, vec![0.0; rollout.tokens.len()]);
        let scaled = (whole / deviation).clamp(-bound, bound);
        // Scaling and clipping change every part of a score alike.
        let factor = if whole == 0.0 { deviation.recip() } else { scaled / whole };
        rollout
            .placed
            .iter()
            .for_each(|&(token, amount)| scores[token] += (amount - center_of_placed) * factor);
        scores[rollout.tokens.len() - 1] += scaled - scores.iter().sum::<f64>();
        let (mut next_value, mut advantage) = (0.0, 0.0);
        for (token, score) in rollout.tokens.iter_mut().zip(scores).rev() {
            let reward = score - kl_coef * token.kl;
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
