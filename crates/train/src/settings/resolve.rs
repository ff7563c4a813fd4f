//! Weakest first: the method's defaults, the preset, the config, the flags.

use std::path::Path;

use anyhow::{Result, bail};
use clap::ValueEnum;
use rlhf_format::{PreparedFile, UsageError};

use super::general::OptimizerName;
use super::layer::Layer;
use super::{Settings, used_by};
use crate::method::MethodName;

/// Each preset's name, its recipe and its settings. A recipe's first is the default for its files.
const PRESETS: &[(&str, &str, &str)] = &[
    ("imdb", "imdb", include_str!("../../presets/imdb.toml")),
    ("sql-dpo", "sql", include_str!("../../presets/sql-dpo.toml")),
    ("prm", "stepwise", include_str!("../../presets/prm.toml")),
    ("gsm8k", "gsm8k", include_str!("../../presets/gsm8k.toml")),
    ("sql-dpo-sft", "sql", include_str!("../../presets/sql-dpo-sft.toml")),
    ("imdb-t5", "imdb", include_str!("../../presets/imdb-t5.toml")),
    ("imdb-zero-shot", "imdb", include_str!("../../presets/imdb-zero-shot.toml")),
    ("imdb-control", "imdb", include_str!("../../presets/imdb-control.toml")),
    ("bbh-answer", "bbh", include_str!("../../presets/bbh-answer.toml")),
    ("bbh-self-judge", "bbh", include_str!("../../presets/bbh-self-judge.toml")),
];
const NO_PRESET: &str = "none";

/// Settings that do one job in different methods, nearest in meaning first.
const COUNTERPARTS: &[&[&str]] = &[
    &["beta", "kl-coef", "kl-target"],
    &["loss", "normalization"],
    &["rounds", "steps"],
    &["rollouts", "batch-size"],
    &["ppo-epochs", "epochs"],
    &["eval-every-rounds", "eval-every"],
    &["new-tokens", "eval-new-tokens"],
];

/// The settings, with the method, model and preset decided, and the file that they name, or else that at `copy`.
pub fn resolve(flags: Layer, config: Layer, copy: Option<&Path>) -> Result<(Settings, PreparedFile)> {
    let given = config.under(flags.clone());
    let asked = given.settings()?.run;
    let Some(path) = asked.data else {
        bail!(UsageError("name the file to train on with --data; `rlhf-data` makes one".into()));
    };
    let file = PreparedFile::open(copy.unwrap_or(&path))?;

    let recipe = file.manifest().map(|manifest| manifest.recipe.name.as_str());
    let by_recipe =
        PRESETS.iter().find(|(_, own, _)| Some(*own) == recipe).map_or(NO_PRESET, |preset| preset.0);
    let preset_name = asked.preset.as_deref().unwrap_or(by_recipe);
    let preset = preset(preset_name)?;
    let preset_method = preset.settings()?.run.method;
    let method = method(asked.method.or(preset_method), &file)?;
    // Another method on the same rows takes those of the preset's settings that it uses.
    if let Some(other) = preset_method.filter(|other| other.kind() != method.kind()) {
        bail!(UsageError(format!(
            "the preset {preset_name} is for {other}, not {method}; --preset none uses none"
        )));
    }
    check_used(&given, method)?;

    let chosen = preset.under(given);
    let mut settings =
        Layer::parse(&method.defaults(chosen.settings()?.lora.is_on()))?.under(chosen).settings()?;
    check_optimizer(&flags, settings.optimizer.optimizer)?;
    settings.run.model = asked.model;
    settings.default_to_model_of(&file)?;
    settings.run.data = Some(std::path::absolute(path)?);
    settings.run.method = Some(method);
    settings.run.preset = Some(preset_name.into());
    Ok((settings, file))
}

fn preset(name: &str) -> Result<Layer> {
    match PRESETS.iter().find(|preset| preset.0 == name) {
        Some((_, _, text)) => Layer::parse(text),
        None if name == NO_PRESET => Ok(Layer::default()),
        None => {
            let names: Vec<_> = PRESETS.iter().map(|preset| preset.0).collect();
            bail!(UsageError(format!(
                "there is no preset {name}; choose {} or {NO_PRESET}",
                names.join(", ")
            )))
        }
    }
}

fn method(asked: Option<MethodName>, file: &PreparedFile) -> Result<MethodName> {
    let (kinds, path) = (file.kinds(), file.path().display());
    let fitting =
        Vec::from_iter(MethodName::value_variants().iter().filter(|method| kinds.contains(&method.kind())));
    let fault = match asked {
        Some(method) if kinds.contains(&method.kind()) => return Ok(method),
        None if kinds.len() == 1 => return Ok(*fitting[0]),
        Some(method) => format!("{method} needs {} rows, and {path} holds {} rows", method.kind(), kinds[0]),
        None => format!("{path} has no manifest, and its columns fit more than one method"),
    };
    let names = Vec::from_iter(fitting.iter().map(ToString::to_string)).join(" or ");
    bail!(UsageError(format!("{fault}; use --method {names}")))
}

fn check_used(given: &Layer, method: MethodName) -> Result<()> {
    let used = used_by(method);
    let is_used = |name: &str| used.iter().any(|used| used == name);
    let Some(unused) = given.names().find(|name| !is_used(name)) else { return Ok(()) };
    let mut counterparts = COUNTERPARTS.iter().filter(|names| names.contains(&unused)).copied().flatten();
    let advice = match counterparts.find(|name| is_used(name)) {
        Some(right) => format!("use --{right}"),
        None => {
            let owners = MethodName::value_variants()
                .iter()
                .filter(|other| other.own_settings().contains(&unused.into()));
            format!("it belongs to {}", owners.map(ToString::to_string).collect::<Vec<_>>().join(" and "))
        }
    };
    bail!(UsageError(format!("{method} does not use --{unused}; {advice}")))
}

/// Only flags count, because a run's config.toml holds every optimizer's settings.
fn check_optimizer(flags: &Layer, optimizer: OptimizerName) -> Result<()> {
    let (unused, owner): (&[&str], _) = match optimizer {
        OptimizerName::Rmsprop => (&["adam-beta1", "adam-beta2"], "adam or adamw"),
        OptimizerName::Adam | OptimizerName::Adamw => (&["rmsprop-alpha"], "rmsprop"),
    };
    match flags.names().find(|name| unused.contains(name)) {
        Some(name) => bail!(UsageError(format!("--{name} is for --optimizer {owner}"))),
        None => Ok(()),
    }
}
