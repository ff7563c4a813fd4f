//! The settings of one reward: the run's only one, or a part of its sum.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use rlhf_format::UsageError;
use schemars::JsonSchema;
use serde::Serialize;

use super::RewardName;
use crate::settings::value::{count, count_or_zero, finite};

const DEFAULT_TIMEOUT: usize = 600;

/// Each is optional, so that one which the chosen reward would ignore can be refused.
#[derive(Args, Default, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct RewardSettings {
    /// What scores a response
    #[arg(long)]
    pub(super) reward: Option<RewardName>,
    /// A hub id or a folder. For a judge also `self`, the frozen starting model and the default, or the
    /// model's name at --reward-url
    #[arg(long, value_name = "X")]
    pub(super) reward_model: Option<String>,
    /// The classifier's class, by name or number, or {target} for each row's own [default: positive]
    #[arg(long, value_name = "LABEL")]
    pub(super) reward_label: Option<String>,
    /// What is read from a classifier or a judge [default: probability; verdict at --reward-url]
    #[arg(long)]
    pub(super) reward_output: Option<Output>,
    /// The judge's question, with {prompt}, {response}, {text} for both, and {target}; \n, \t and \\ are
    /// unescaped
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) reward_template: Option<String>,
    /// The most tokens in a judge's verdict [default: 16]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) reward_new_tokens: Option<usize>,
    /// Where a response is split into steps for a process-reward model; \n, \t and \\ are unescaped
    /// [default: the separator that it was trained with]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) step_delimiter: Option<String>,
    /// What a response earns of its steps' chances of being right [default: min]
    #[arg(long)]
    pub(super) step_aggregation: Option<Aggregation>,
    /// The shell command that starts your reward
    #[arg(long, value_name = "COMMAND")]
    pub(super) reward_command: Option<String>,
    /// Your reward's address, or a judge's OpenAI-compatible one
    #[arg(long, value_name = "URL")]
    pub(super) reward_url: Option<String>,
    /// The environment variable that holds that server's key [default: RLHF_REWARD_KEY, if it is set]
    #[arg(long, value_name = "NAME")]
    pub(super) reward_key_env: Option<String>,
    /// How long a command or a server may take to answer [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = count)]
    pub(super) reward_timeout: Option<usize>,
    /// How often to ask again when a server is busy, failing or out of reach [default: 6]
    #[arg(long, value_name = "N", value_parser = count_or_zero)]
    pub(super) reward_retries: Option<usize>,
    /// How many questions a judge's server gets at once [default: 8]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(super) reward_concurrency: Option<usize>,
    /// The reward is weight × (value + offset) [default: 1]
    #[arg(long, value_name = "X", value_parser = finite)]
    pub(super) reward_weight: Option<f64>,
    /// Added to the value before it is weighted [default: 0]
    #[arg(long, value_name = "X", value_parser = finite)]
    pub(super) reward_offset: Option<f64>,
    /// Log the value's mean under this name [default: reward_KIND in a sum]
    #[arg(long, value_name = "NAME")]
    pub(super) reward_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    /// Of the classifier's label, or of the judge's Yes against No
    Probability,
    /// Of the classifier's label
    Logit,
    /// 1 if the judge's reply contains "yes" in any case, else 0
    Verdict,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Aggregation {
    /// The lowest, which PPO places on that step
    Min,
    /// All of them multiplied
    Product,
    /// Their mean, which easy steps can raise
    Mean,
    /// The last step's
    Last,
}

impl RewardSettings {
    pub fn is_given(&self) -> bool {
        !self.given().is_ok_and(|names| names.is_empty()) || self.reward.is_some()
    }

    pub fn is(&self, kind: RewardName) -> bool {
        self.reward == Some(kind)
    }

    /// The names of the settings that have a value.
    pub(super) fn given(&self) -> Result<Vec<String>> {
        Ok(toml::Table::try_from(self)?.into_iter().map(|(name, _)| name).collect())
    }

    /// Refuses any setting but `used`, which are named without `reward-`, and those of every reward.
    pub(super) fn allow(&self, user: &str, used: &[&str]) -> Result<()> {
        let is_used = |name: &str| used.contains(&name) || ["weight", "offset", "name"].contains(&name);
        let is_unused = |name: &String| name != "reward" && !is_used(name.trim_start_matches("reward-"));
        if let Some(unused) = self.given()?.into_iter().find(is_unused) {
            bail!(UsageError(format!("{user} does not use --{unused}")));
        }
        Ok(())
    }

    pub(super) fn timeout(&mut self) -> Duration {
        Duration::from_secs(*self.reward_timeout.get_or_insert(DEFAULT_TIMEOUT) as u64)
    }
}

/// A setting that `user` cannot do without.
pub fn needed(value: &Option<String>, user: &str, flag: &str) -> Result<String, UsageError> {
    let value = value.clone().filter(|value| !value.trim().is_empty());
    value.ok_or_else(|| UsageError(format!("{user} needs --{flag}")))
}
