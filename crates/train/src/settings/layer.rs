//! Settings from one place, as the text that their flags would take.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rlhf_format::UsageError;
use serde_json::{Map, Value};

use super::{Settings, command};

const LARGEST_CONFIG: u64 = 1 << 20;

/// Each of these sets a run's length, so a layer that has one replaces all three.
const LENGTHS: [&str; 3] = ["steps", "epochs", "rounds"];

#[derive(Clone, Default)]
pub struct Layer(pub BTreeMap<String, OsString>);

impl Layer {
    /// The flags that were typed.
    pub fn typed(matches: &ArgMatches) -> Self {
        let command = command();
        let given = command.get_arguments().filter_map(|arg| {
            let id = arg.get_id().as_str();
            let value = matches.get_raw(id)?.next_back()?;
            (matches.value_source(id)? == ValueSource::CommandLine)
                .then_some((arg.get_long()?.into(), value.into()))
        });
        Self(given.collect())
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
        let members: Map<String, Value> = if text.trim_start().starts_with('{') {
            serde_json::from_str(text)?
        } else {
            toml::from_str(text)?
        };
        let mut layer = Self::default();
        for (key, value) in members {
            let text = match value {
                Value::String(text) => text,
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => bail!("`{key}` must be a finite number, text, true or false; a config has no sections"),
            };
            ensure!(
                !key.is_empty() && !["config", "help", "version"].contains(&key.as_str()),
                "`{key}` is not a setting"
            );
            // Going through the command line's parser gives its aliases, checks and suggestions.
            for (name, value) in Self::typed(&Self([(key, text.into())].into()).matches()?).0 {
                ensure!(!layer.0.contains_key(&name), "`{name}` is set twice, under two spellings");
                layer.0.insert(name, value);
            }
        }
        Ok(layer)
    }

    pub fn under(mut self, stronger: Self) -> Self {
        if LENGTHS.iter().any(|&name| stronger.0.contains_key(name)) {
            self.0.retain(|name, _| !LENGTHS.contains(&name.as_str()));
        }
        self.0.extend(stronger.0);
        self
    }

    /// With the defaults for whatever it lacks.
    pub fn settings(&self) -> Result<Settings> {
        Ok(Settings::from_arg_matches(&self.matches()?)?)
    }

    fn matches(&self) -> Result<ArgMatches> {
        let flags = self
            .0
            .iter()
            .map(|(name, value)| OsString::from_iter([format!("--{name}=").into(), value.clone()]));
        let parser = command().no_binary_name(true).arg_required_else_help(false);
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
