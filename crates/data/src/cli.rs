//! The command line.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use rlhf_format::Completions;
use serde::Serialize;

use crate::encode::ChatOptions;
use crate::inspect::{InspectOptions, inspect};
use crate::prepare::prepare;
use crate::recipe::{
    Bbh, BbhOptions, Gsm8k, Imdb, ImdbOptions, Preference, PreferenceOptions, Prompts, PromptsOptions, Sft,
    Sql, Stepwise, StepwiseOptions,
};
use crate::shard::Shard;
use crate::sieve::Dedup;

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
    /// Chosen and rejected answers, for DPO or a reward model
    Preference {
        #[command(flatten)]
        options: PreferenceOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Prompts, optionally with a target, for PPO or GRPO
    Prompts {
        #[command(flatten)]
        options: PromptsOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Demonstrations, for supervised fine-tuning
    Sft {
        #[command(flatten)]
        options: ChatOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Show what a prepared file holds, and what the loss will see
    Inspect(InspectOptions),
    Completions(Completions),
}

#[derive(Subcommand)]
enum Named {
    /// The first few tokens or words of film reviews, as prompts for PPO
    Imdb {
        #[command(flatten)]
        options: ImdbOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Questions with their SQL preferred to an empty answer, for DPO
    Sql(Common),
    /// The questions of a BIG-Bench Hard task with their answers, as prompts for PPO
    Bbh {
        #[command(flatten)]
        options: BbhOptions,
        #[command(flatten)]
        common: Common,
    },
    /// Grade-school word problems with their final numbers, as prompts for GRPO
    Gsm8k {
        #[command(flatten)]
        options: ChatOptions,
        #[command(flatten)]
        common: Common,
    },
}

/// What every command takes. The fields that are serialized shape the rows, and go into the manifest.
#[derive(Args, Serialize)]
pub struct Common {
    /// A file, folder, glob, `-` or hf://datasets/OWNER/NAME[@REVISION][/CONFIG]; repeatable [default: a recipe's hub dataset]
    #[arg(long, value_name = "X")]
    #[serde(skip)]
    pub input: Vec<String>,
    /// A TOML or JSON file of inputs, each with its own columns, condition and weight
    #[arg(long, value_name = "FILE", conflicts_with_all = ["input", "sample"])]
    #[serde(skip)]
    pub mix: Option<PathBuf>,
    /// Use the small sample built into this program
    #[arg(long, conflicts_with = "input")]
    #[serde(skip)]
    pub sample: bool,
    /// The split to read from a hub dataset, or from a folder whose files name their splits [default: train, or the recipe's]
    #[arg(long, value_name = "NAME")]
    #[serde(skip)]
    pub split: Option<String>,
    /// The hub id or folder whose tokenizer applies [default: openai-community/gpt2; for bbh, google/flan-t5-base]
    #[arg(long, value_name = "X")]
    #[serde(skip)]
    pub model: Option<String>,
    /// The file to write; held-out rows go to its sibling, NAME.eval.parquet [default: out.parquet; with --shard, the folder shards/]
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    out: Option<PathBuf>,
    /// Write only the Ith of N parts of the rows, counted from 0. --out may then name a folder for all of them
    #[arg(long, value_name = "I/N")]
    #[serde(skip)]
    pub shard: Option<Shard>,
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
    /// The column in which a role is found, or nothing to leave it unfilled; repeatable
    #[arg(long, value_name = "ROLE=NAME", value_parser = role_and_name)]
    pub column: Vec<(String, String)>,
    /// Keep only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL")]
    #[serde(rename = "where")]
    pub condition: Option<String>,
    /// Make the prompt from columns named in braces, as in '{context}\n{question}'
    #[arg(long, value_name = "TEXT", value_parser = unescape, allow_hyphen_values = true)]
    pub prompt_template: Option<String>,
    /// Drop the rows that repeat an earlier one
    #[arg(long, value_name = "HOW", num_args = 0..=1, default_missing_value = "exact")]
    pub dedup: Option<Dedup>,
    /// Drop the rows that share 13 words in a row with a question of this benchmark; repeatable
    #[arg(long, value_name = "X")]
    pub decontaminate: Vec<String>,
    /// The benchmark's column of questions [default: its prompt]
    #[arg(long, value_name = "NAME", requires = "decontaminate")]
    pub decontaminate_column: Option<String>,
    /// Drop and count a row that cannot be read, rather than stop
    #[arg(long)]
    #[serde(skip)]
    pub skip_malformed: bool,
    /// Write the dropped rows, with their reasons, to this JSON Lines file
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub dropped: Option<PathBuf>,
    /// Threads to work on [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    #[serde(skip)]
    pub threads: Option<u16>,
    /// Overwrite a file that rlhf-data did not write
    #[arg(long)]
    #[serde(skip)]
    pub force: bool,
}

impl Common {
    /// The file to write.
    pub fn out(&self) -> PathBuf {
        let Some(shard) = self.shard else { return self.out.clone().unwrap_or("out.parquet".into()) };
        let out = self.out.clone().unwrap_or("shards".into());
        if out.is_dir() || out.extension().is_none_or(|ending| ending != "parquet") {
            out.join(shard.file_name())
        } else {
            out
        }
    }

    pub fn reads_own_dataset(&self) -> bool {
        self.input.is_empty() && self.mix.is_none() && !self.sample
    }
}

pub fn unescape(typed: &str) -> Result<String, std::convert::Infallible> {
    Ok(rlhf_format::unescaped(typed))
}

fn role_and_name(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(role, name)| (role.into(), name.into())).ok_or("write it as ROLE=NAME")
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Prepare(Named::Imdb { options, common }) => prepare::<Imdb>(&options, &common),
            Command::Prepare(Named::Sql(common)) => prepare::<Sql>(&(), &common),
            Command::Prepare(Named::Bbh { options, common }) => {
                prepare::<Bbh>(&options.settled(&common)?, &common)
            }
            Command::Prepare(Named::Gsm8k { options, common }) => prepare::<Gsm8k>(&options, &common),
            Command::Stepwise { options, common } => prepare::<Stepwise>(&options, &common),
            Command::Preference { options, common } => prepare::<Preference>(&options, &common),
            Command::Prompts { options, common } => prepare::<Prompts>(&options, &common),
            Command::Sft { options, common } => prepare::<Sft>(&options, &common),
            Command::Inspect(options) => inspect(&options),
            Command::Completions(completions) => {
                completions.print(Self::command());
                Ok(())
            }
        }
    }
}
