//! One file per reward, listed in [`RewardName`].

mod classifier;

use anyhow::Result;
use clap::{Args, ValueEnum};
use rlhf_format::UsageError;
use schemars::JsonSchema;
use serde::Serialize;

use self::classifier::Classifier;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct RewardSettings {
    /// What scores a response
    #[arg(long)]
    reward: Option<RewardName>,
    /// The reward's model: a hub id or a folder
    #[arg(long, value_name = "X")]
    reward_model: Option<String>,
    /// The class whose probability is the reward, by name or number
    #[arg(long, value_name = "LABEL")]
    reward_label: Option<String>,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum RewardName {
    /// A text classifier reads the prompt and the response
    Classifier,
}

pub trait Reward {
    /// Each text is a prompt with its response.
    fn score(&self, texts: &[String]) -> Result<Scores>;
}

pub struct Scores {
    pub values: Vec<f64>,
    /// How many texts lost their start to the reward model's context.
    pub cut_inputs: usize,
}

/// What a reward will be.
pub struct RewardOutline {
    pub description: String,
    pub bytes: usize,
}

impl RewardSettings {
    /// Checks and completes the settings. Reads no weights.
    pub fn plan(&mut self) -> Result<RewardOutline> {
        match self.name()? {
            RewardName::Classifier => Classifier::plan(self),
        }
    }

    pub fn load(&self) -> Result<Box<dyn Reward>> {
        Ok(match self.name()? {
            RewardName::Classifier => Box::new(Classifier::load(self)?),
        })
    }

    fn name(&self) -> Result<RewardName, UsageError> {
        let advice = "ppo needs a reward; add --reward classifier --reward-model X --reward-label LABEL";
        self.reward.ok_or_else(|| UsageError(advice.into()))
    }
}
