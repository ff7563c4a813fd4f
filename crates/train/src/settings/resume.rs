//! The settings of a run that goes on.

use std::path::Path;

use anyhow::{Result, bail};
use rlhf_format::{PreparedFile, UsageError};
use toml::{Table, Value};
use xxhash_rust::xxh3::xxh3_128;

use super::layer::Layer;
use super::resolve::resolve;
use super::{SUM, Settings};
use crate::run::CONFIG;
use crate::run::origin::linked_data;

/// What does not change the weights that a step gives, or is checked by its content.
const FREE: &str = "data model steps epochs rounds eval-every save-every keep-checkpoints \
    reward-url reward-key-env reward-timeout reward-retries reward-concurrency";

/// The run's own under the flags, with its data.
pub fn resolve_resumed(run: &Path, flags: Layer) -> Result<(Settings, PreparedFile)> {
    if let Some(name) = flags.names().find(|name| ["config", "out"].contains(name)) {
        bail!(UsageError(format!(
            "--resume goes on in the run's own folder with its own settings, so it takes no --{name}"
        )));
    }
    let link =
        Some(linked_data(run)).filter(|link| link.exists() && !flags.names().any(|name| name == "data"));
    resolve(flags, Layer::read(&run.join(CONFIG))?, link.as_deref())
}

/// The settings that a run must keep, in a form that holds no secret.
pub fn binding(mut settings: Table) -> Table {
    let is_folder = |value: &Value| value.as_str().is_some_and(|name| Path::new(name).is_absolute());
    settings.retain(|name, value| {
        !FREE.split(' ').any(|free| free == name) && !(name == "reward-model" && is_folder(value))
    });
    if let Some(command) = settings.get_mut("reward-command") {
        *command = format!("{:032x}", xxh3_128(command.to_string().as_bytes())).into();
    }
    let parts = settings.get_mut(SUM).and_then(Value::as_array_mut).into_iter().flatten();
    parts.filter_map(Value::as_table_mut).for_each(|part| *part = binding(std::mem::take(part)));
    settings
}

/// Fails if `settings`, once resolved, would give another result than the `earlier` [`binding`] ones.
pub fn check_unchanged(settings: &Settings, earlier: &Table) -> Result<()> {
    let now = binding(settings.to_table()?);
    let Some(name) = earlier.keys().chain(now.keys()).find(|&name| now.get(name) != earlier.get(name)) else {
        return Ok(());
    };
    let change = match (earlier.get(name), now.get(name)) {
        (Some(old), Some(new)) if name != "reward-command" && name != SUM => format!("was {old}, and {new}"),
        _ => "is not as it was, which".into(),
    };
    bail!(UsageError(format!(
        "--{name} {change} would change the result; leave it as it was, or start a new run with --model"
    )))
}
