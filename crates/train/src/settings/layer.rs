//! Settings from one place, as the text that their flags would take.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rlhf_format::UsageError;
use serde_json::{Map, Value};

use super::{SUM, Settings, names, training_command};
use crate::reward::RewardSettings;

const LARGEST_CONFIG: u64 = 1 << 20;

/// Each group sets one thing, so a layer that has one of its settings replaces them all.
const ALTERNATIVES: [&[&str]; 2] = [&["steps", "epochs", "rounds"], &["eval-every", "eval-every-rounds"]];

#[derive(Clone, Default)]
pub struct Layer {
    flags: BTreeMap<String, OsString>,
    /// The parts of a sum.
    rewards: Vec<Layer>,
}

impl Layer {
    /// The flags that were typed.
    pub fn typed(matches: &ArgMatches) -> Self {
        let command = Settings::command();
        let given = command.get_arguments().filter_map(|arg| {
            let id = arg.get_id().as_str();
            let value = matches.try_get_raw(id).ok()??.next_back()?;
            (matches.value_source(id)? == ValueSource::CommandLine)
                .then_some((arg.get_long()?.into(), value.into()))
        });
        Self { flags: given.collect(), ..Self::default() }
    }

    /// What its `--config` holds.
    pub fn config(&self) -> Result<Self> {
        self.flags.get("config").map_or_else(|| Ok(Self::default()), |path| Self::read(path.as_ref()))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| {
            let mut decoded =
                DecodeReaderBytesBuilder::new().strip_bom(true).build(file.take(LARGEST_CONFIG + 1));
            decoded.read_to_string(&mut text)
        });
        read.with_context(|| format!("cannot read the config {}", path.display()))?;
        ensure!(text.len() as u64 <= LARGEST_CONFIG, "the config {} is over 1 MB", path.display());
        Self::parse(&text).map_err(|error| UsageError(format!("in {}: {error:#}", path.display())).into())
    }

    /// A JSON object, or TOML.
    pub fn parse(text: &str) -> Result<Self> {
        // A text of several lines must not depend on how the file's lines end.
        let text = &text.replace("\r\n", "\n");
        let members: Map<String, Value> = if text.trim_start().starts_with('{') {
            serde_json::from_str(text)?
        } else {
            // The library's own message quotes the line, which may hold a URL with a password.
            toml::from_str(text).map_err(|error| {
                let before = text.bytes().take(error.span().map_or(0, |span| span.start));
                anyhow!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
            })?
        };
        Self::of(members)
    }

    fn of(members: Map<String, Value>) -> Result<Self> {
        let mut layer = Self::default();
        for (key, value) in members {
            let text = match value {
                parts if key == SUM => {
                    layer.rewards = Self::parts(parts)?;
                    continue;
                }
                Value::String(text) => text,
                Value::Array(names) if key.starts_with("lora") && names.iter().all(Value::is_string) => {
                    Vec::from_iter(names.iter().filter_map(Value::as_str)).join(",")
                }
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => bail!("`{key}` must be a finite number, text, true or false; a config has no sections"),
            };
            ensure!(
                !key.is_empty() && !["config", "resume", "help", "version"].contains(&key.as_str()),
                "`{key}` is not a setting"
            );
            // Going through the command line's parser gives its aliases, checks and suggestions.
            let alone = Self { flags: [(key, text.into())].into(), ..Self::default() };
            for (name, value) in Self::typed(&alone.matches()?).flags {
                ensure!(!layer.flags.contains_key(&name), "`{name}` is set twice, under two spellings");
                layer.flags.insert(name, value);
            }
        }
        Ok(layer)
    }

    fn parts(list: Value) -> Result<Vec<Self>> {
        let tables = serde_json::from_value::<Vec<Map<String, Value>>>(list).ok();
        let tables = tables.filter(|tables| !tables.is_empty());
        let tables =
            tables.with_context(|| format!("`{SUM}` must be a list of tables, one [[{SUM}]] a reward"))?;
        let allowed = names::<RewardSettings>();
        let part = |table| {
            let part = Self::of(table)?;
            if let Some(other) = part.names().find(|&name| !allowed.iter().any(|allowed| allowed == name)) {
                bail!("`{other}` is not a reward's setting; move it above the first [[{SUM}]]");
            }
            ensure!(part.flags.contains_key("reward"), "each of `{SUM}` needs its `reward`");
            Ok(part)
        };
        tables.into_iter().map(part).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.flags.keys().map(String::as_str).chain((!self.rewards.is_empty()).then_some(SUM))
    }

    pub fn under(mut self, stronger: Self) -> Self {
        for group in
            ALTERNATIVES.into_iter().filter(|group| stronger.names().any(|name| group.contains(&name)))
        {
            self.flags.retain(|name, _| !group.contains(&name.as_str()));
        }
        // One reward's model, label or weight means nothing to another.
        let is_other =
            stronger.flags.get("reward").is_some_and(|kind| Some(kind) != self.flags.get("reward"));
        let has_reward = self.names().any(|name| name == "reward" || name == SUM);
        if !stronger.rewards.is_empty() || (is_other && has_reward) {
            let of_rewards = names::<RewardSettings>();
            self.flags.retain(|name, _| !of_rewards.contains(name));
            self.rewards = stronger.rewards;
        }
        self.flags.extend(stronger.flags);
        self
    }

    /// With the defaults for whatever it lacks.
    pub fn settings(&self) -> Result<Settings> {
        let rewards = self.rewards.iter().map(|part| Ok(part.settings()?.reward)).collect::<Result<_>>()?;
        Ok(Settings { rewards, ..Settings::from_arg_matches(&self.matches()?)? })
    }

    fn matches(&self) -> Result<ArgMatches> {
        let flags = self
            .flags
            .iter()
            .map(|(name, value)| OsString::from_iter([format!("--{name}=").into(), value.clone()]));
        let parser = training_command().no_binary_name(true).arg_required_else_help(false);
        parser.try_get_matches_from(flags).map_err(|error| {
            let message = error.to_string();
            let lines = message.lines().map(str::trim).filter(|line| !line.is_empty());
            let cause: Vec<_> = lines
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
                .collect();
            UsageError(cause.join("; ").trim_start_matches("error: ").into()).into()
        })
    }
}
