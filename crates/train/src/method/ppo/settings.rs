use clap::{Args, ValueEnum};
use rlhf_models::ValueHead;
use schemars::JsonSchema;
use serde::Serialize;

use crate::settings::value::{Switch, not_negative, positive, zero_to_one};

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct PpoSettings {
    /// How a token's KL is measured
    #[arg(long, default_value = "difference")]
    pub kl_penalty: KlPenalty,
    /// The discount for each token
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = zero_to_one)]
    pub gamma: f64,
    /// The decay in generalized advantage estimation
    #[arg(long, value_name = "X", default_value_t = 0.95, value_parser = zero_to_one)]
    pub lambda: f64,
    /// How far a value may move from the rollout's
    #[arg(long, value_name = "X", default_value_t = 0.2, value_parser = positive)]
    pub value_clip: f64,
    /// The weight of the value loss
    #[arg(long, value_name = "X", default_value_t = 0.1, value_parser = not_negative)]
    pub value_weight: f64,
    /// The value head's shape
    #[arg(long, default_value = "linear")]
    pub value_head: ValueHeadName,
    /// Take the mean of all scores so far from each [default: with --reward model or prm]
    #[arg(long, optional_switch())]
    pub center_scores: Option<bool>,
    /// What scores are divided by
    #[arg(long, default_value = "none")]
    pub score_scaling: Scaling,
    /// Clip the scaled scores to plus and minus this; 0 for never
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    pub score_clip: f64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum KlPenalty {
    /// The log-probability less the reference's
    Difference,
    /// The size of that difference
    Absolute,
    /// Half its square
    Squared,
    /// The KL divergence over the whole vocabulary
    Full,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ValueHeadName {
    Linear,
    TwoLayer,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scaling {
    /// Nothing
    None,
    /// The deviation of all scores so far
    Running,
    /// The deviation of the first round's scores
    First,
}

impl PpoSettings {
    pub fn value_head(&self) -> ValueHead {
        match self.value_head {
            ValueHeadName::Linear => ValueHead::Linear,
            ValueHeadName::TwoLayer => ValueHead::TwoLayer,
        }
    }
}
