//! One command from start to end, for any recipe.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_format::{self as format, FORMAT_VERSION, Manifest, Split, UsageError, note, say};
use rlhf_hub::{Repo, Unreachable};
use rlhf_source::{Input, Selection, Wanted, hub_input, locate};
use rlhf_text::Tokenizer;
use serde_json::{Map, Value};

use crate::account::Account;
use crate::cli::Common;
use crate::convert::Reading;
use crate::destination::Destination;
use crate::recipe::{Recipe, Setup};
use crate::split::{HeldOut, Rule};
use crate::spool::Spool;
use crate::write::write;

const DEFAULT_MAX_LENGTH: usize = 2048;

pub fn prepare<R: Recipe>(options: R::Options, common: &Common) -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(common.threads.map_or(0, usize::from)).build_global()?;
    let selection = Arc::new(selection::<R>(common)?);
    let is_default = common.input.is_empty() && !common.sample;
    let (inputs, eval_inputs) =
        inputs::<R>(common, is_default).map_err(|error| with_offline_forms::<R>(error, is_default))?;
    let paths: Vec<_> = inputs.iter().chain(&eval_inputs).flat_map(Input::paths).collect();
    let destination = Destination::check(&common.out, &paths, common.force)?;
    let source = inputs.iter().map(Input::name).collect::<Vec<_>>().join(", ");
    let has_eval_inputs = !eval_inputs.is_empty();
    let start = |inputs| Reading::start(inputs, selection.clone(), common.limit.map(u64::from));
    let reading = start(inputs);

    let repo = Repo::model(&common.model)?;
    let setup = setup(&repo, common)?;
    let described = describe(&options, common)?;
    let recipe = R::new(options, &setup)?;
    let folder = destination.make_folder()?;
    let mut account = Account::default();
    let mut convert = |reading: Reading, most, what: &str| {
        let mut spool =
            Spool::new(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        reading
            .convert((&recipe, &setup), most, &mut spool, &mut account)
            .map_err(|error| with_offline_forms::<R>(error, false))?;
        if account.counts.read > 0 {
            selection.check_filter_columns()?;
        }
        ensure!(!spool.keys.is_empty(), "no rows are left of {what}: {}", account.explain_emptiness());
        Ok(spool)
    };
    let spool = convert(reading, u64::MAX, &source)?;
    let (held_out, eval_spool) = if has_eval_inputs {
        let by_rule = if let Rule::TestSplit(count) = R::HELD_OUT { count } else { u64::MAX };
        let eval_spool =
            convert(start(eval_inputs), common.eval_rows.unwrap_or(by_rule), "the held-out input")?;
        (HeldOut::From(spool.keys.len()), Some(eval_spool))
    } else {
        (HeldOut::choose(R::HELD_OUT, common.eval_rows, &spool.keys)?, None)
    };

    let special = setup.tokenizer.special();
    let manifest = Manifest {
        format_version: FORMAT_VERSION,
        kind: R::KIND,
        split: Split::Train,
        id: String::new(),
        recipe: format::Recipe { name: R::NAME.into(), options: described },
        source,
        model: repo.name().into(),
        vocabulary: setup.tokenizer.fingerprint(),
        special_ids: format::SpecialIds {
            bos: special.bos,
            eos: special.eos,
            pad: special.pad,
            end_of_turn: special.eos,
        },
        max_length: setup.max_length,
        longest_row: 0,
        longest_row_index: 0,
        largest_id: 0,
        counts: Default::default(),
        cut_rows: Vec::new(),
    };
    let (training, sibling) = write(spool, &held_out, eval_spool, manifest, &destination, &mut account)?;
    destination.publish(training, sibling)?;
    if let Some(held) = &destination.replaces {
        note(&format!("replaced {}, which held {held}", destination.path.display()));
    }
    account.lines(&destination).iter().for_each(|line| say(line));
    Ok(())
}

fn selection<R: Recipe>(common: &Common) -> Result<Selection> {
    if let Some((role, _)) = common.column.iter().find(|(role, _)| !R::ROLES.contains(&role.as_str())) {
        bail!(UsageError(format!("--column {role}: the roles of {} are {}", R::NAME, R::ROLES.join(", "))));
    }
    let column = |&role: &&'static str| {
        let named = common.column.iter().rfind(|(named, _)| named == role);
        (role, named.map_or(role, |(_, name)| name).to_owned())
    };
    Selection::new(R::ROLES.iter().map(column).collect(), common.condition.as_deref())
}

/// The inputs to train on, and those to hold out.
fn inputs<R: Recipe>(common: &Common, is_default: bool) -> Result<(Vec<Input>, Vec<Input>)> {
    let all =
        |names: &[String], split| names.iter().map(|name| locate(name, split)).collect::<Result<Vec<_>>>();
    let own_dataset = [hub_input(R::DATASET)];
    let inputs = match common.sample {
        true => vec![Input::text("the built-in sample", R::sample())],
        false => all(if is_default { &own_dataset } else { &common.input }, Wanted::Split(&common.split))?,
    };
    let has_test_split = is_default && matches!(R::HELD_OUT, Rule::TestSplit(_)) && common.split != "test";
    let eval_names: &[String] = match common.eval_rows {
        Some(0) => &[],
        _ if common.eval_input.is_empty() && has_test_split => &own_dataset,
        _ => &common.eval_input,
    };
    Ok((inputs, all(eval_names, Wanted::HeldOut)?))
}

fn with_offline_forms<R: Recipe>(error: anyhow::Error, is_default_dataset: bool) -> anyhow::Error {
    if !is_default_dataset && !error.is::<Unreachable>() {
        return error;
    }
    let command = R::COMMAND;
    anyhow!(
        "{error:#}\nWithout the hub, run one of:\nrlhf-data {command} --input FILE\nrlhf-data {command} --sample"
    )
}

fn setup(repo: &Repo, common: &Common) -> Result<Setup> {
    let tokenizer = Tokenizer::load(repo)?;
    let context = tokenizer.model_context().unwrap_or(usize::MAX);
    let max_length = common.max_length.map_or(DEFAULT_MAX_LENGTH.min(context), usize::from);
    if max_length > context {
        note(&format!("--max-length {max_length} is over this model's context of {context} tokens"));
    }
    Ok(Setup { tokenizer, max_length, seed: common.seed })
}

/// The options that were given or have a default.
fn describe(options: &impl serde::Serialize, common: &Common) -> Result<Map<String, Value>> {
    let parts = [serde_json::to_value(options)?, serde_json::to_value(common)?];
    let members = parts.iter().filter_map(Value::as_object).flatten();
    let given =
        members.filter(|(_, value)| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()));
    Ok(given.map(|(name, value)| (name.clone(), value.clone())).collect())
}
