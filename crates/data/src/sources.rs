//! What a command reads: the inputs on its command line, or the parts of a `--mix` file.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_format::{UsageError, folder_of};
use rlhf_source::{Input, Request, Selection, Wanted, hub_input, locate};
use serde::Deserialize;

use crate::cli::Common;
use crate::recipe::{Plan, Recipe};
use crate::split::Rule;

const HEAVIEST: f64 = 1000.0;

/// Inputs that are read alike and counted together.
pub struct Source {
    pub name: String,
    pub inputs: Vec<Input>,
    pub selection: Arc<Selection>,
    pub limit: Option<u64>,
    pub weight: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mix {
    #[serde(alias = "sources")]
    source: Vec<Part>,
}

/// What it leaves out is as the flags say.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Part {
    input: String,
    name: Option<String>,
    split: Option<String>,
    #[serde(default, alias = "column")]
    columns: BTreeMap<String, String>,
    #[serde(rename = "where")]
    condition: Option<String>,
    #[serde(alias = "prompt_template")]
    prompt_template: Option<String>,
    limit: Option<NonZeroU64>,
    weight: Option<f64>,
}

/// The sources to train on, and the one to hold out.
pub fn sources<R: Recipe>(plan: &Plan, common: &Common) -> Result<(Vec<Source>, Option<Source>)> {
    let source = |part: &Part, inputs: Vec<Input>| {
        let named: Vec<_> = common.column.iter().cloned().chain(part.columns.clone()).collect();
        let prompt_template = part.prompt_template.as_deref().or(common.prompt_template.as_deref());
        ensure!(
            prompt_template.is_none() || R::ROLES.iter().any(|role| role.name == "prompt"),
            UsageError(format!("{} makes its own prompts, and takes no --prompt-template", R::COMMAND))
        );
        let selection = Selection::new(Request {
            roles: R::ROLES,
            named: &named,
            condition: part.condition.as_deref().or(common.condition.as_deref()),
            prompt_template,
            others: plan.keep.iter().map(|name| (name.clone(), "--keep")).collect(),
            reads_all: common.dropped.is_some(),
        })?;
        let name =
            part.name.clone().unwrap_or_else(|| Vec::from_iter(inputs.iter().map(Input::name)).join(", "));
        let limit = part.limit.or(common.limit).map(u64::from);
        Ok(Source { name, inputs, selection: Arc::new(selection), limit, weight: part.weight.unwrap_or(1.0) })
    };
    let all = |names: &[String], split| {
        names.iter().map(|name| locate(name, plan.task, split)).collect::<Result<Vec<_>>>()
    };
    let wanted = |split| Option::map_or(split, Wanted::Usual(plan.splits), Wanted::Split);
    let split = common.split.as_deref();
    let own_dataset = Vec::from_iter(R::DATASET.filter(|_| common.reads_own_dataset()).map(hub_input));

    let flags = Part::default();
    let training = match (&common.mix, &common.input[..]) {
        (Some(path), _) => {
            let parts = read_mix(path).with_context(|| format!("cannot read the mix {}", path.display()))?;
            let located = |part: &Part| {
                let is_hub = part.input.starts_with("hf://") || part.input == "-";
                let name = if is_hub { part.input.clone() } else { beside(path, &part.input) };
                let split = part.split.as_deref().or(split).map_or(Wanted::Usual(plan.splits), Wanted::Split);
                source(part, vec![locate(&name, plan.task, split)?])
            };
            parts.iter().map(located).collect::<Result<_>>()?
        }
        _ if common.sample => vec![source(&flags, vec![Input::text("the built-in sample", R::sample())])?],
        (None, []) if own_dataset.is_empty() => {
            bail!(UsageError(format!("{} needs --input, --mix or --sample", R::COMMAND)))
        }
        (None, []) => vec![source(&flags, all(&own_dataset, wanted(split))?)?],
        (None, names) => vec![source(&flags, all(names, wanted(split))?)?],
    };
    let has_test_split = matches!(plan.held_out, Rule::TestSplit(_)) && split != Some("test");
    let eval_names: &[String] = match common.eval_rows {
        Some(0) => &[],
        _ if common.eval_input.is_empty() && has_test_split => &own_dataset,
        _ => &common.eval_input,
    };
    let held_out = (!eval_names.is_empty()).then(|| source(&flags, all(eval_names, Wanted::HeldOut)?));
    Ok((training, held_out.transpose()?))
}

/// A mix file's paths start from its own folder.
fn beside(mix: &Path, input: &str) -> String {
    let path = folder_of(mix).join(input);
    path.strip_prefix(".").unwrap_or(&path).display().to_string()
}

fn read_mix(path: &Path) -> Result<Vec<Part>> {
    let text = fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let is_json = path.extension().is_some_and(|ending| ending == "json");
    let Mix { source: mut parts } = if is_json { serde_json::from_str(text)? } else { toml::from_str(text)? };
    ensure!(!parts.is_empty(), "it has no [[source]]");
    let mut names = HashSet::new();
    for part in &mut parts {
        let name = part.name.get_or_insert_with(|| part.input.clone());
        ensure!(names.insert(name.clone()), "two sources are called {name}; give each its own `name`");
        ensure!(
            part.weight.is_none_or(|weight| (0.0..=HEAVIEST).contains(&weight)),
            "the weight of {name} must be from 0 to {HEAVIEST}"
        );
    }
    Ok(parts)
}
