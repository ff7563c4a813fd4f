//! Each setting is declared once, as a field. That gives its flag, its key in a config or a preset, its
//! help, its place in the config's schema and its line in a run's config.toml.

mod general;
mod layer;
mod resolve;
pub mod value;

use clap::{Args, Command, CommandFactory, Parser};
use schemars::{JsonSchema, Schema};
use serde::Serialize;

pub use general::{Curve, OptimizerSettings, RunSettings};
pub use resolve::resolve;

use crate::method::{DpoSettings, MethodName, PpoSettings};
use crate::reward::RewardSettings;

/// Trains a language model on a file from rlhf-data, by PPO, DPO or as a process-reward model.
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
    #[command(flatten, next_help_heading = "DPO")]
    #[serde(flatten)]
    pub dpo: DpoSettings,
    #[command(flatten, next_help_heading = "PPO")]
    #[serde(flatten)]
    pub ppo: PpoSettings,
    #[command(flatten, next_help_heading = "Reward (PPO)")]
    #[serde(flatten)]
    pub reward: RewardSettings,
}

impl Settings {
    pub fn method(&self) -> MethodName {
        self.run.method.expect("`resolve` sets it")
    }

    /// The settings that the method uses, as a config that repeats the run.
    pub fn to_toml(&self) -> anyhow::Result<String> {
        let mut table = toml::Table::try_from(self)?;
        let used = used_by(self.method());
        table.retain(|name, _| used.iter().any(|used| used == name) && !["out", "threads"].contains(&name));
        Ok(toml::to_string(&table)?)
    }
}

/// The command line. Every flag can also be spelled with underscores, as TRL's are.
pub fn command() -> Command {
    Settings::command().mut_args(|arg| {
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
    [names::<RunSettings>(), names::<OptimizerSettings>(), method.own_settings()].concat()
}
