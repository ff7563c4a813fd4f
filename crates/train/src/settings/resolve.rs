//! Weakest first: the method's defaults, the preset, the config, the flags.

use anyhow::{Result, bail, ensure};
use clap::{ArgMatches, ValueEnum};
use rlhf_format::{PreparedFile, UsageError};

use super::general::{Device, Dtype};
use super::layer::Layer;
use super::{Settings, used_by};
use crate::method::MethodName;

/// Each preset's name, the recipe whose files get it by default, and its settings.
const PRESETS: &[(&str, &str, &str)] = &[
    ("imdb", "imdb", include_str!("../../presets/imdb.toml")),
    ("sql-dpo", "sql", include_str!("../../presets/sql-dpo.toml")),
    ("prm", "stepwise", include_str!("../../presets/prm.toml")),
];
const NO_PRESET: &str = "none";

/// Settings that do one job in different methods, nearest in meaning first.
const COUNTERPARTS: &[&[&str]] = &[
    &["beta", "kl-coef", "kl-target"],
    &["rounds", "steps"],
    &["rollouts", "batch-size"],
    &["ppo-epochs", "epochs"],
    &["new-tokens", "eval-new-tokens"],
];

/// The settings, with the method, model and preset decided, and the file that they name.
pub fn resolve(arguments: &ArgMatches) -> Result<(Settings, PreparedFile)> {
    let flags = Layer::typed(arguments);
    let config = flags.settings()?.run.config.map(|path| Layer::read(&path)).transpose()?;
    let given = config.unwrap_or_default().under(flags);
    let asked = given.settings()?.run;
    ensure!(
        asked.device == Device::Cpu,
        UsageError("--device cuda: this build computes only on a CPU".into())
    );
    ensure!(asked.dtype == Dtype::F32, UsageError("--dtype bf16: this build computes only in f32".into()));
    let Some(path) = asked.data else {
        bail!(UsageError("name the file to train on with --data; `rlhf-data` makes one".into()));
    };
    let file = PreparedFile::open(&path)?;

    let recipe = file.manifest().map(|manifest| manifest.recipe.name.as_str());
    let by_recipe =
        PRESETS.iter().find(|(_, own, _)| Some(*own) == recipe).map_or(NO_PRESET, |preset| preset.0);
    let preset_name = asked.preset.as_deref().unwrap_or(by_recipe);
    let preset = preset(preset_name)?;
    let preset_method = preset.settings()?.run.method;
    let method = method(asked.method.or(preset_method), &file)?;
    if let Some(other) = preset_method.filter(|&other| other != method) {
        bail!(UsageError(format!(
            "the preset {preset_name} is for {other}, not {method}; --preset none uses none"
        )));
    }
    check_used(&given, method)?;

    let mut settings = Layer::parse(method.defaults())?.under(preset).under(given).settings()?;
    let Some(model) = asked.model.or_else(|| Some(file.manifest()?.model.clone())) else {
        bail!(UsageError(format!("{} has no manifest to name its model; add --model", path.display())));
    };
    settings.run.data = Some(std::path::absolute(path)?);
    (settings.run.model, settings.run.method) = (Some(model), Some(method));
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
    let fitting = MethodName::value_variants().iter().find(|method| kinds.contains(&method.kind()));
    let Some(&fitting) = fitting else {
        bail!("{path} holds {} rows, which no method here trains on", kinds[0])
    };
    let fault = match asked {
        Some(method) if kinds.contains(&method.kind()) => return Ok(method),
        None if kinds.len() == 1 => return Ok(fitting),
        Some(method) => format!("{method} needs {} rows, and {path} holds {} rows", method.kind(), kinds[0]),
        None => format!("{path} has no manifest, and its columns fit more than one method"),
    };
    bail!(UsageError(format!("{fault}; use --method {fitting}")))
}

fn check_used(given: &Layer, method: MethodName) -> Result<()> {
    let used = used_by(method);
    let is_used = |name: &str| used.iter().any(|used| used == name);
    let Some(unused) = given.0.keys().find(|name| !is_used(name)) else { return Ok(()) };
    let mut counterparts =
        COUNTERPARTS.iter().filter(|names| names.contains(&unused.as_str())).copied().flatten();
    let advice = match counterparts.find(|name| is_used(name)) {
        Some(right) => format!("use --{right}"),
        None => {
            let owners =
                MethodName::value_variants().iter().filter(|other| other.own_settings().contains(unused));
            format!("it belongs to {}", owners.map(ToString::to_string).collect::<Vec<_>>().join(" and "))
        }
    };
    bail!(UsageError(format!("{method} does not use --{unused}; {advice}")))
}
