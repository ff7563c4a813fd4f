//! The settings that PPO and GRPO share.

use clap::{Args, ValueEnum};
use rlhf_format::UsageError;
use rlhf_models::Sampler;
use rlhf_ops::vocabulary::Filter;
use schemars::JsonSchema;
use serde::Serialize;

use crate::settings::value::{Switch, count, count_or_zero, not_negative, positive, positive_to_one};

const MOST_ROLLOUTS: usize = 1 << 20;
const MOST_PASSES: usize = 1000;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct OnlineSettings {
    /// Stop after this many rounds of generating and learning
    #[arg(long, value_name = "N", value_parser = count)]
    pub rounds: Option<usize>,
    /// Responses per round
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count)]
    pub rollouts: usize,
    /// Responses per prompt [default: 1 for PPO, 8 for GRPO]
    #[arg(long, value_name = "N", default_value_t = 1, hide_default_value = true, value_parser = count, visible_alias = "num-generations")]
    pub group_size: usize,
    /// Passes over each round's responses [default: 4 for PPO, 1 for GRPO]
    #[arg(long, value_name = "N", default_value_t = 4, hide_default_value = true, value_parser = count)]
    pub ppo_epochs: usize,
    /// The most tokens in a response [default: 512, or what the context leaves]
    #[arg(long, value_name = "N", value_parser = count, visible_alias = "max-new-tokens")]
    pub new_tokens: Option<usize>,
    /// Go on past the end-of-text token, so that every response has the full length
    #[arg(long, switch = false)]
    pub ignore_eos: bool,
    /// What becomes of a response that is cut off at --new-tokens
    #[arg(long, default_value = "keep")]
    pub truncated: Truncated,
    /// What `--truncated penalize` takes from the score
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = not_negative)]
    pub truncation_penalty: f64,
    /// Divides the logits, in sampling and in the loss
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = positive)]
    pub temperature: f64,
    /// Sample from only this many of the likeliest tokens; 0 for all
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count_or_zero)]
    pub top_k: usize,
    /// Sample from only the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = positive_to_one)]
    pub top_p: f64,
    /// The temperature in evaluation; 0 takes the likeliest token [default: as in rollouts]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    pub eval_temperature: Option<f64>,
    /// Top-k in evaluation [default: as in rollouts]
    #[arg(long, value_name = "N", value_parser = count_or_zero)]
    pub eval_top_k: Option<usize>,
    /// Top-p in evaluation [default: as in rollouts]
    #[arg(long, value_name = "X", value_parser = positive_to_one)]
    pub eval_top_p: Option<f64>,
    /// Evaluate every so many rounds, in place of --eval-every
    #[arg(long, value_name = "N", value_parser = count, conflicts_with = "eval_every")]
    pub eval_every_rounds: Option<usize>,
    /// The weight of the penalty for leaving the starting model [default: 0.05 for PPO, 0.04 for GRPO]
    #[arg(long, value_name = "X", default_value_t = 0.05, hide_default_value = true, value_parser = not_negative)]
    pub kl_coef: f64,
    /// Adapt that weight so that a response's KL nears this; 0 keeps it fixed
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    pub kl_target: f64,
    /// The responses over which that weight adapts
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = count)]
    pub kl_horizon: usize,
    /// How far a token's probability ratio may move from 1
    #[arg(long, value_name = "X", default_value_t = 0.2, value_parser = positive)]
    pub clip: f64,
    /// Skip a batch whose mean probability ratio is over this; 0 for never
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    pub max_ratio: f64,
    /// Write every response's ids and score to rollouts.jsonl
    #[arg(long, switch = false)]
    pub save_rollouts: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Truncated {
    /// Learn from it as from any other
    Keep,
    /// Leave it out of the loss
    Mask,
    /// Lower its score
    Penalize,
}

impl OnlineSettings {
    pub fn check(&self) -> Result<(), UsageError> {
        let Self { rollouts, group_size, .. } = *self;
        Err(UsageError(if rollouts > MOST_ROLLOUTS || self.ppo_epochs > MOST_PASSES {
            format!("the limits are {MOST_ROLLOUTS} for --rollouts and {MOST_PASSES} for --ppo-epochs")
        } else if rollouts % group_size != 0 {
            format!("--rollouts {rollouts} is not a multiple of --group-size {group_size}")
        } else if self.ignore_eos && self.truncated != Truncated::Keep {
            "with --ignore-eos every response is cut off, so --truncated must be keep".into()
        } else if self.kl_target > 0.0 && rollouts >= 5 * self.kl_horizon {
            format!(
                "--kl-horizon must be over a fifth of --rollouts {rollouts}, or the KL weight could turn negative"
            )
        } else {
            return Ok(());
        }))
    }

    pub fn rollout_sampler<'a>(&self, greedy: Sampler<'a>) -> Sampler<'a> {
        self.sampler(greedy, self.temperature, self.top_k, self.top_p)
    }

    pub fn evaluation_sampler<'a>(&self, greedy: Sampler<'a>) -> Sampler<'a> {
        let (top_k, top_p) = (self.eval_top_k.unwrap_or(self.top_k), self.eval_top_p.unwrap_or(self.top_p));
        match self.eval_temperature.unwrap_or(self.temperature) {
            temperature if (temperature as f32).is_normal() => {
                self.sampler(greedy, temperature, top_k, top_p)
            }
            _ => self.greedy_sampler(greedy),
        }
    }

    pub fn greedy_sampler<'a>(&self, greedy: Sampler<'a>) -> Sampler<'a> {
        self.sampler(greedy, 1.0, 1, 1.0)
    }

    fn sampler<'a>(&self, greedy: Sampler<'a>, temperature: f64, top_k: usize, top_p: f64) -> Sampler<'a> {
        Sampler {
            temperature: temperature as f32,
            filter: Filter {
                top_k: (top_k > 0).then_some(top_k),
                top_p: (top_p < 1.0).then_some(top_p as f32),
            },
            stops: if self.ignore_eos { &[] } else { greedy.stops },
            ..greedy
        }
    }

    /// Once the run is planned.
    pub fn most_tokens(&self) -> usize {
        self.new_tokens.expect("`plan` sets it")
    }
}
