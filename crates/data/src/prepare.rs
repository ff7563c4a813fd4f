//! One command from start to end, for any recipe.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use rlhf_format::{self as format, Manifest, note, say, shell_word};
use rlhf_hub::{Repo, Unreachable};
use rlhf_source::{Input, Wanted, locate};
use rlhf_text::Tokenizer;
use serde_json::json;

use crate::account::Account;
use crate::cli::Common;
use crate::convert::{Converter, Part, Reading};
use crate::deal::deal;
use crate::destination::Destination;
use crate::dropped::DroppedRows;
use crate::manifest::{describe, manifest};
use crate::recipe::{Plan, Recipe, Setup};
use crate::shard::Screen;
use crate::sieve::{Benchmark, Sieve};
use crate::sources::{Source, sources};
use crate::split::HeldOut;
use crate::spool::Spool;
use crate::write::write;

const DEFAULT_MAX_LENGTH: usize = 2048;

pub fn prepare<R: Recipe>(options: &R::Options, common: &Common) -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(common.threads.map_or(0, usize::from)).build_global()?;
    let mut plan = R::plan(options);
    if !common.eval_input.is_empty() {
        // A folder's test split may be what `--eval-input` holds out.
        plan.splits = &plan.splits[..1];
    }
    let is_default = R::DATASET.is_some() && common.reads_own_dataset();
    let (mut sources, eval_source) =
        sources::<R>(&plan, common).map_err(|error| with_offline_forms::<R>(error, is_default))?;
    let benchmarks: Vec<_> =
        common.decontaminate.iter().map(|name| locate(name, None, Wanted::HeldOut)).collect::<Result<_>>()?;
    let inputs = sources.iter().chain(&eval_source).flat_map(|source| &source.inputs).chain(&benchmarks);
    let template = plan.chat.and_then(|chat| chat.chat_template.as_ref());
    let paths: Vec<&PathBuf> = inputs.flat_map(Input::paths).chain(&common.mix).chain(template).collect();
    let destination = Destination::check(&common.out(), common.shard, &paths, common.force)?;
    let dropped =
        common.dropped.as_ref().map(|path| DroppedRows::create(path, &paths, &destination, common.force));
    let mut dropped = dropped.transpose()?;
    // Reading starts now, so that it overlaps the loading of the tokenizer.
    let first_input = sources[0].inputs.remove(0);
    let mut started = Some(Reading::start(first_input, &sources[0]));

    let setup = setup(common, &benchmarks, R::MODEL)?;
    let recipe = R::new(options, &setup)?;
    let converter = Converter {
        recipe: &recipe,
        setup: &setup,
        skips_malformed: common.skip_malformed,
        lists_dropped: dropped.is_some(),
    };
    let screen = screen::<R>(&plan, common, &sources, eval_source.is_some());
    let folder = destination.make_folder()?;
    let mut convert = |sources: Vec<Source>, most, is_held_out: bool| {
        let spool = Spool::new(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        let mut collector =
            converter.collector(spool, most, is_held_out, screen.as_ref().filter(|_| !is_held_out));
        let part =
            |source| converter.convert_source(source, started.take(), &mut collector, dropped.as_mut());
        let parts: Result<Vec<_>> = sources.into_iter().map(part).collect();
        anyhow::Ok((collector.spool, parts.map_err(|error| with_offline_forms::<R>(error, false))?))
    };
    let (spool, mut parts) = convert(sources, u64::MAX, false)?;
    let most = common.eval_rows.unwrap_or(plan.held_out.most_of_input());
    let (mut eval_spool, mut eval_parts) =
        eval_source.map(|source| convert(vec![source], most, true)).transpose()?.unzip();
    dropped.map_or(Ok(()), DroppedRows::publish)?;
    let source = Vec::from_iter(parts.iter().map(|part| part.name.as_str())).join(", ");
    let accounts = |parts: &[Part]| Account::total(parts.iter().map(|part| &part.account));
    ensure!(!spool.keys.is_empty(), "no rows are left of {source}: {}", accounts(&parts).explain_emptiness());
    for Part { end, account, .. } in eval_parts.iter_mut().flatten() {
        ensure!(*end > 0, "no rows are left of the held-out input: {}", account.explain_emptiness());
        account.counts.held_out = *end as u64;
    }

    let held_out = match eval_spool {
        Some(_) => HeldOut::From(spool.keys.len()),
        None => HeldOut::choose(plan.held_out, common.eval_rows, &spool.keys)?,
    };
    let recipe_record = format::Recipe { name: R::NAME.into(), options: describe(options, &plan, common)? };
    let mix = common.mix.as_ref().map(std::fs::read).transpose()?;
    let shard = screen.map(|screen| {
        let of_tokens = (setup.tokenizer.fingerprint(), setup.max_length);
        let command =
            (json!(recipe_record).to_string(), mix, of_tokens, eval_spool.as_ref().map(Spool::fingerprint));
        format::Shard {
            index: screen.shard.index,
            count: screen.shard.count,
            set: screen.set(&spool, command),
        }
    });
    let writes_held_out = shard.as_ref().is_none_or(|shard| shard.index == 0);
    if !writes_held_out {
        (eval_spool, eval_parts) = (None, None);
    }
    let copies = deal(
        &spool,
        (&held_out, writes_held_out),
        parts.iter_mut().map(|part| (part.end, part.weight, &mut part.account)),
        common.seed,
    );
    parts.extend(eval_parts.into_iter().flatten());
    let mut account = accounts(&parts);
    ensure!(
        account.counts.written > 0 || shard.is_some(),
        "no rows are left of {source}: {}",
        account.explain_emptiness()
    );
    parts.retain(|_| common.mix.is_some());

    let mut manifest =
        Manifest { shard, ..manifest(R::KIND, recipe_record, source, &setup, &account, &parts) };
    if let Some(encoder) = recipe.encoder() {
        let (template, end) = encoder.template_and_end(|note| account.has_note(note), &setup)?;
        (manifest.chat_template, manifest.special_ids.end_of_turn) = (template, Some(end));
    }
    let flags = R::training_flags(spool.has_targets);
    let (training, sibling) = write(spool, &copies, eval_spool, manifest, &destination, &mut account)?;
    destination.publish(training, sibling)?;
    report(&destination, &account, &parts);
    let (when, data) = match common.shard {
        Some(shard) => (format!(", once all {} shards are alone in this folder", shard.count), folder),
        None => (String::new(), &*destination.path),
    };
    say(&format!("next{when}: rlhf-train --data {}{flags}", shell_word(&data.display().to_string())));
    Ok(())
}

fn screen<R: Recipe>(
    plan: &Plan,
    common: &Common,
    sources: &[Source],
    has_eval_input: bool,
) -> Option<Screen> {
    let rule = (!has_eval_input && common.eval_rows != Some(0)).then_some(plan.held_out);
    let is_drawn = sources.iter().any(|source| source.weight.fract() != 0.0);
    let screen = Screen::new(
        common.shard?,
        rule,
        common.eval_rows,
        R::IS_SEQUENTIAL || common.dedup.is_some() || is_drawn,
    );
    if screen.saves_no_time() {
        note(
            "each shard converts the whole input, because this recipe, --dedup or a weight makes rows depend on others",
        );
    }
    Some(screen)
}

fn report(destination: &Destination, account: &Account, parts: &[Part]) {
    if let Some(held) = &destination.replaces {
        note(&format!("replaced {}, which held {held}", destination.path.display()));
    }
    for part in parts {
        say(&format!("{}:", part.name));
        part.account.lines(destination).iter().for_each(|line| say(&format!("  {line}")));
    }
    account.lines(destination).iter().for_each(|line| say(line));
}

fn with_offline_forms<R: Recipe>(error: anyhow::Error, is_default_dataset: bool) -> anyhow::Error {
    if !error.is::<Unreachable>() && (!is_default_dataset || error.is::<format::UsageError>()) {
        return error;
    }
    let command = R::COMMAND;
    anyhow!(
        "{error:#}\nWithout the hub, run one of:\nrlhf-data {command} --input FILE\nrlhf-data {command} --sample"
    )
}

fn setup(common: &Common, benchmarks: &[Input], default_model: &str) -> Result<Setup> {
    let repo = Repo::model(common.model.as_deref().unwrap_or(default_model))?;
    let tokenizer = Tokenizer::load(&repo)?;
    let context = tokenizer.model_context().unwrap_or(usize::MAX);
    let max_length = common.max_length.map_or(DEFAULT_MAX_LENGTH.min(context), usize::from);
    if max_length > context {
        note(&format!("--max-length {max_length} is over this model's context of {context} tokens"));
    }
    let benchmark =
        (!benchmarks.is_empty()).then(|| Benchmark::read(benchmarks, common.decontaminate_column.as_deref()));
    let sieve = Sieve { dedup: common.dedup, benchmark: benchmark.transpose()? };
    Ok(Setup { repo, tokenizer, max_length, seed: common.seed, sieve })
}
