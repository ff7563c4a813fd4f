//! The command line.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use serde::Serialize;

use crate::prepare::prepare;
use crate::recipe::{Imdb, Sql, Stepwise, StepwiseOptions};

/// Turns datasets into tokenized Parquet for rlhf-train.
#[derive(Parser)]
#[command(name = "rlhf-data", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prepare a known dataset by its recipe
    #[command(subcommand, subcommand_value_name = "RECIPE", subcommand_help_heading = "Recipes")]
    Prepare(Named),
    /// Steps with a label each, for a process-reward model
    Stepwise {
        #[command(flatten)]
        options: StepwiseOptions,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Subcommand)]
enum Named {
    /// The first 2 to 7 tokens of film reviews, as prompts for PPO
    Imdb(Common),
    /// Questions with their SQL preferred to an empty answer, for DPO
    Sql(Common),
}

/// What every command takes. The fields that are serialized shape the rows, and go into the manifest.
#[derive(Args, Serialize)]
pub struct Common {
    /// A file, folder, glob, `-` or hf://datasets/OWNER/NAME; repeatable [default: the recipe's hub dataset]
    #[arg(long, value_name = "X")]
    #[serde(skip)]
    pub input: Vec<String>,
    /// Use the small sample built into this program
    #[arg(long, conflicts_with = "input")]
    #[serde(skip)]
    pub sample: bool,
    /// The split to read from a hub dataset, or from a folder whose files name their splits
    #[arg(long, value_name = "NAME", default_value = "train")]
    pub split: String,
    /// The hub id or folder whose tokenizer applies
    #[arg(long, value_name = "X", default_value = "openai-community/gpt2")]
    #[serde(skip)]
    pub model: String,
    /// The file to write; held-out rows go to its sibling, NAME.eval.parquet
    #[arg(long, value_name = "FILE", default_value = "out.parquet")]
    #[serde(skip)]
    pub out: PathBuf,
    /// Rows to hold out; 0 for none [default: the recipe's rule]
    #[arg(long, value_name = "N")]
    pub eval_rows: Option<u64>,
    /// Take the held-out rows from this input; repeatable
    #[arg(long, value_name = "X")]
    pub eval_input: Vec<String>,
    /// The longest row, in tokens [default: 2048, or the model's context if shorter]
    #[arg(long, value_name = "N")]
    #[serde(skip)]
    pub max_length: Option<NonZeroUsize>,
    /// Read only this many rows from each input
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroU64>,
    /// Seeds every random choice
    #[arg(long, value_name = "N", default_value_t = 2023)]
    pub seed: u64,
    /// The column in which a role is found; repeatable
    #[arg(long, value_name = "ROLE=NAME", value_parser = role_and_name)]
    pub column: Vec<(String, String)>,
    /// Keep only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL")]
    #[serde(rename = "where")]
    pub condition: Option<String>,
    /// Threads to work on [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    #[serde(skip)]
    pub threads: Option<u16>,
    /// Overwrite a file that rlhf-data did not write
    #[arg(long)]
    #[serde(skip)]
    pub force: bool,
}

fn role_and_name(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(role, name)| (role.into(), name.into())).ok_or("write it as ROLE=NAME")
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Prepare(Named::Imdb(common)) => prepare::<Imdb>((), &common),
            Command::Prepare(Named::Sql(common)) => prepare::<Sql>((), &common),
            Command::Stepwise { options, common } => prepare::<Stepwise>(options, &common),
        }
    }
}
