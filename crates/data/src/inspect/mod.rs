//! `inspect`: what a prepared file holds, and what the loss will see.

mod row;
mod summary;

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ColorChoice};
use rlhf_format::{Kind, Order, PreparedFile, UsageError, json_for_terminal, print, say};
use rlhf_hub::Repo;
use rlhf_text::Tokenizer;

use self::row::View;
use self::summary::Summary;

#[derive(Args)]
pub struct InspectOptions {
    /// A prepared file, or a folder or glob of shards
    file: PathBuf,
    /// Show this row, counted from 1, in place of the summary
    #[arg(long, value_name = "N", value_parser = |text: &str| text.parse::<NonZeroU64>().map_err(|_| "rows are counted from 1"))]
    row: Option<NonZeroU64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The hub id or folder whose tokenizer made the ids [default: the file's own]
    #[arg(long, value_name = "X", requires = "row")]
    model: Option<String>,
    /// Without colour, learned tokens stand between ⟦ and ⟧
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

pub fn inspect(options: &InspectOptions) -> Result<()> {
    let file = if options.file.is_file() {
        PreparedFile::open_one(&options.file)
    } else {
        PreparedFile::open(&options.file)
    }?;
    ensure!(file.rows() > 0, "{} is a shard with no rows", options.file.display());
    let kind = kind(&file)?;
    let Some(number) = options.row.map(u64::from) else {
        let summary = Summary::of(&file, kind)?;
        if options.json {
            return print_json(&summary);
        }
        summary.lines().iter().for_each(|line| say(line));
        return Ok(());
    };
    ensure!(
        number <= file.rows(),
        UsageError(format!("--row {number}: {} has {} rows", options.file.display(), file.rows()))
    );
    let model = options.model.as_deref().or(file.manifest().map(|manifest| manifest.model.as_str()));
    let model =
        model.context(UsageError("the file has no manifest; name its tokenizer with --model".into()))?;
    let tokenizer = Tokenizer::load(&Repo::model(model)?)?;
    let is_its_own = file.manifest().is_none_or(|manifest| manifest.vocabulary == tokenizer.fingerprint());
    ensure!(
        is_its_own,
        "{model} does not have the vocabulary that made this file; name the right one with --model"
    );
    let row = file.stretch(kind, number - 1..number)?.next().context("the file has no such row")??;
    let view = View::new(&row, number, kind, &tokenizer);
    if options.json {
        return print_json(&view);
    }
    let has_colour = match options.color {
        ColorChoice::Auto => anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never,
        choice => choice == ColorChoice::Always,
    };
    print(&view.show(has_colour));
    Ok(())
}

/// Without a manifest, only its labels tell a stepwise file from an sft one.
fn kind(file: &PreparedFile) -> Result<Kind> {
    let kinds = file.kinds();
    let fits = |kind: &&Kind| {
        file.stream(**kind, Order::File).is_ok_and(|rows| rows.take(100).all(|row| row.is_ok()))
    };
    kinds.iter().find(fits).or(kinds.last()).copied().context("the file is of no known kind")
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(json_for_terminal(&serde_json::to_string_pretty(value)?) + "\n"));
    Ok(())
}
