//! The list of methods, with the rows, defaults and settings of each.

use std::fmt;

use clap::ValueEnum;
use rlhf_format::Kind;
use schemars::JsonSchema;
use serde::Serialize;

use super::{DpoSettings, GreedySettings, GrpoSettings, OnlineSettings, PpoSettings};
use crate::reward::RewardSettings;
use crate::settings::{SUM, names};

/// The first of each kind of rows is the default for them.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MethodName {
    /// Reinforcement learning with a value head
    Ppo,
    /// Reinforcement learning that compares a prompt's responses
    Grpo,
    /// Learning from preferences directly
    Dpo,
    /// A reward model, from preferences
    Reward,
    /// A process-reward model, from labelled steps
    Prm,
    /// Supervised fine-tuning
    Sft,
}

impl MethodName {
    /// The rows that it trains on.
    pub fn kind(self) -> Kind {
        match self {
            Self::Ppo | Self::Grpo => Kind::Prompts,
            Self::Dpo | Self::Reward => Kind::Preference,
            Self::Prm => Kind::Stepwise,
            Self::Sft => Kind::Sft,
        }
    }

    /// Where it differs from the declared defaults, in TOML.
    pub fn defaults(self, has_adapters: bool) -> String {
        let ((digit, exponent), others) = match self {
            Self::Ppo => ((1, -6), ""),
            Self::Grpo => ((1, -6), "group-size = 8\nppo-epochs = 1\nbatch-size = 64\nkl-coef = 0.04"),
            Self::Dpo => ((5, -7), ""),
            Self::Reward | Self::Prm | Self::Sft => ((1, -5), ""),
        };
        format!("epochs = 1\nlr = {digit}e{}\n{others}", exponent + i32::from(has_adapters))
    }

    /// The settings that it uses beyond the general ones.
    pub fn own_settings(self) -> Vec<String> {
        let online =
            |own| [own, names::<OnlineSettings>(), names::<RewardSettings>(), vec![SUM.into()]].concat();
        match self {
            Self::Ppo => online(names::<PpoSettings>()),
            Self::Grpo => online(names::<GrpoSettings>()),
            Self::Dpo => [names::<DpoSettings>(), names::<GreedySettings>()].concat(),
            Self::Sft => names::<GreedySettings>(),
            Self::Reward | Self::Prm => Vec::new(),
        }
    }
}

impl fmt::Display for MethodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
