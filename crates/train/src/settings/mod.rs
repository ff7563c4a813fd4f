//! Each setting is declared once, as a field. That gives its flag, its key in a config or a preset, its
//! help, its place in the config's schema and its line in a run's config.toml.

mod general;
mod layer;
mod lora;
mod resolve;
mod resume;
pub mod value;

use anyhow::{Result, ensure};
use clap::{Args, Command, CommandFactory, Parser};
use rlhf_format::{Completions, PreparedFile, UsageError};
use schemars::{JsonSchema, Schema};
use serde::Serialize;

pub use general::{Curve, OptimizerSettings, RunSettings};
pub use layer::Layer;
use lora::LoraSettings;
pub use resolve::resolve;
pub use resume::{binding, check_unchanged, resolve_resumed};

use crate::doctor::Doctor;
use crate::method::{DpoSettings, GreedySettings, GrpoSettings, MethodName, OnlineSettings, PpoSettings};
use crate::report::Compare;
use crate::reward::{RewardName, RewardSettings};

/// The key of a config that lists rewards to add up. It alone has no flag.
pub const SUM: &str = "rewards";

/// Trains a language model on a file from rlhf-data, by SFT, DPO, PPO or GRPO, or as a reward or process-reward model.
///
/// The file decides the method, the model and the preset. A preset, then --config, then flags override
/// the defaults shown here; --dry-run prints the result.
#[derive(Parser, Serialize, JsonSchema)]
#[command(name = "rlhf-train", version, args_override_self = true, arg_required_else_help = true)]
#[schemars(title = "rlhf-train config", description = "What --config takes. Every key is optional.")]
pub struct Settings {
    #[command(flatten, next_help_heading = "Run")]
    #[serde(flatten)]
    pub run: RunSettings,
    #[command(flatten, next_help_heading = "Optimizer")]
    #[serde(flatten)]
    pub optimizer: OptimizerSettings,
    #[command(flatten, next_help_heading = "LoRA")]
    #[serde(flatten)]
    pub lora: LoraSettings,
    #[command(flatten, next_help_heading = "SFT and DPO")]
    #[serde(flatten)]
    pub greedy: GreedySettings,
    #[command(flatten, next_help_heading = "DPO")]
    #[serde(flatten)]
    pub dpo: DpoSettings,
    #[command(flatten, next_help_heading = "PPO and GRPO")]
    #[serde(flatten)]
    pub online: OnlineSettings,
    #[command(flatten, next_help_heading = "PPO")]
    #[serde(flatten)]
    pub ppo: PpoSettings,
    #[command(flatten, next_help_heading = "GRPO")]
    #[serde(flatten)]
    pub grpo: GrpoSettings,
    #[command(flatten, next_help_heading = "Reward (PPO and GRPO)")]
    #[serde(flatten)]
    pub reward: RewardSettings,
    /// Rewards to add up, in place of one `reward`
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rewards: Vec<RewardSettings>,
}

impl Settings {
    pub fn method(&self) -> MethodName {
        self.run.method.expect("`resolve` sets it")
    }

    pub fn has_reward(&self) -> bool {
        self.reward.is_given() || !self.rewards.is_empty()
    }

    pub fn is_rewarded_by(&self, kind: RewardName) -> bool {
        self.rewards.iter().chain([&self.reward]).any(|part| part.is(kind))
    }

    fn default_to_model_of(&mut self, file: &PreparedFile) -> Result<()> {
        self.run.model = self.run.model.take().or_else(|| Some(file.manifest()?.model.clone()));
        let path = file.path().display();
        ensure!(
            self.run.model.is_some(),
            UsageError(format!("{path} has no manifest to name its model; add --model"))
        );
        Ok(())
    }

    /// For a command that trains nothing, and reads no held-out file beside its own.
    pub fn for_inference(&mut self, file: &PreparedFile) -> Result<()> {
        self.lora = LoraSettings::default();
        (self.run.eval_every, self.optimizer.unfrozen_layers) = (0, value::Layers::All);
        self.default_to_model_of(file)
    }

    /// The settings that the method uses, but for those that belong to one process.
    pub fn to_table(&self) -> Result<toml::Table> {
        let mut table = toml::Table::try_from(self)?;
        let used = used_by(self.method());
        table.retain(|name, _| {
            used.iter().any(|used| used == name) && !["out", "threads", "memory-gb"].contains(&name)
        });
        Ok(table)
    }

    /// Those, as a config that repeats the run.
    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(&self.to_table()?)?)
    }
}

/// Removes what may hold a password and shortens paths to their last names, in what is made to be shared.
pub fn make_public(settings: &mut toml::Table) {
    settings.retain(|name, _| !["reward-command", "reward-url"].contains(&name));
    for (name, value) in settings.iter_mut() {
        match (name.as_str(), value) {
            ("data" | "model" | "reward-model", toml::Value::String(path)) if path.starts_with('/') => {
                *path = last_name(path).into()
            }
            (SUM, toml::Value::Array(parts)) => {
                parts.iter_mut().filter_map(toml::Value::as_table_mut).for_each(make_public)
            }
            _ => {}
        }
    }
}

pub fn last_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

/// The command line.
pub fn command() -> Command {
    let others = crate::using::commands().map(with_underscores).into_iter().chain([
        Compare::command(),
        Doctor::command(),
        Completions::command(),
    ]);
    training_command().subcommands(others).args_conflicts_with_subcommands(true)
}

fn training_command() -> Command {
    with_underscores(Settings::command())
}

/// Every flag can also be spelled with underscores, as TRL's are.
fn with_underscores(command: Command) -> Command {
    command.mut_args(|arg| {
        let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        let underscored: Vec<_> =
            names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
        let takes_value = arg.get_action().takes_values();
        arg.aliases(underscored).allow_negative_numbers(takes_value)
    })
}

/// The JSON Schema of `--config`.
pub fn config_schema() -> Schema {
    let mut schema = schemars::schema_for!(Settings);
    schema.remove("required");
    schema.insert("additionalProperties".into(), false.into());
    schema
}

/// The names of the settings in one group.
pub fn names<Group: Args>() -> Vec<String> {
    let command = Group::augment_args(Command::new(""));
    command.get_arguments().filter_map(|arg| arg.get_long().map(String::from)).collect()
}

fn used_by(method: MethodName) -> Vec<String> {
    [names::<RunSettings>(), names::<OptimizerSettings>(), names::<LoraSettings>(), method.own_settings()]
        .concat()
}
