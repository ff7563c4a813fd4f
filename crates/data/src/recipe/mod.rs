//! One file per recipe: what a record of its dataset becomes.

mod bbh;
mod gsm8k;
mod imdb;
mod preference;
mod prompts;
mod sft;
mod sql;
mod stepwise;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rlhf_format::{Kind, Row};
use rlhf_hub::Repo;
use rlhf_source::{Record, Role};
use rlhf_text::Tokenizer;
use serde::Serialize;

pub use bbh::{Bbh, BbhOptions};
pub use gsm8k::Gsm8k;
pub use imdb::{Imdb, ImdbOptions};
pub use preference::{Preference, PreferenceOptions};
pub use prompts::{Prompts, PromptsOptions};
pub use sft::Sft;
pub use sql::Sql;
pub use stepwise::{Stepwise, StepwiseOptions};

use crate::encode::{ChatOptions, Encoder};
use crate::layout::Layout;
use crate::sieve::{Sieve, Sketch};
use crate::split::Rule;

const TOO_LONG: &str = "longer than --max-length";
const EMPTY_PROMPT: &str = "empty prompt";
const UNWANTED: Outcome = Outcome::Dropped("another shard's");

pub trait Recipe: Sized + Sync {
    const NAME: &str;
    /// The words after `rlhf-data` that run it.
    const COMMAND: &str;
    const KIND: Kind;
    /// Its dataset on the hub, with the config if it has several.
    const DATASET: Option<&str> = None;
    /// The default of `--model`.
    const MODEL: &str = "openai-community/gpt2";
    /// The columns that it reads.
    const ROLES: &[Role];

    /// Whether its finisher makes a row depend on those before it.
    const IS_SEQUENTIAL: bool = false;

    type Options: Serialize;

    fn plan(options: &Self::Options) -> Plan<'_>;

    /// The JSON Lines of `--sample`.
    fn sample() -> String;

    fn new(options: &Self::Options, setup: &Setup) -> Result<Self>;

    /// Runs on any thread. A row whose key is over `highest_key` is not wanted, and need not be tokenized.
    fn convert(&self, record: &Record, setup: &Setup, highest_key: u64) -> Result<Outcome>;

    /// Finishes the kept rows of one split, in their order.
    fn finisher(&self, _setup: &Setup) -> impl FnMut(&mut Kept) -> Result<()> {
        |_| Ok(())
    }

    /// Fails if the rows of the input that just ended can be read in two ways.
    fn end_input(&self) -> Result<()> {
        Ok(())
    }

    /// Of a recipe that may apply a chat template.
    fn encoder(&self) -> Option<&Encoder> {
        None
    }

    /// What `rlhf-train` needs to be told beside the file.
    fn training_flags(_has_targets: bool) -> &'static str {
        ""
    }
}

/// Which rows of a dataset a recipe reads and holds out, unless flags say otherwise.
pub struct Plan<'a> {
    /// Of a dataset that has several.
    pub task: Option<&'a str>,
    pub splits: &'static [&'static str],
    pub held_out: Rule,
    /// Columns that are carried through.
    pub keep: &'a [String],
    pub chat: Option<&'a ChatOptions>,
}

impl Plan<'_> {
    pub fn new(held_out: Rule) -> Self {
        Self { task: None, splits: &["train"], held_out, keep: &[], chat: None }
    }
}

pub struct Setup {
    pub repo: Repo,
    pub tokenizer: Tokenizer,
    pub max_length: usize,
    pub seed: u64,
    pub sieve: Sieve,
}

impl Setup {
    pub fn eos(&self) -> Result<u32> {
        self.tokenizer.special().eos.context("the tokenizer has no end-of-text token; choose another --model")
    }

    /// A seeded hash, by which rows with one prompt stay on one side of the split.
    pub fn key(&self, prompt: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(prompt.as_bytes(), self.seed)
    }

    /// A row that is kept whole. Near duplicates and overlaps are found by its `texts`.
    pub fn keep(&self, row: Row, key: u64, texts: &[&str]) -> Kept {
        let sketch = self.sieve.sketch(texts);
        Kept { row, key, sketch, layout: None, shortened: None, lost_labels: false, notes: Vec::new() }
    }
}

#[expect(clippy::large_enum_variant, reason = "most rows are kept")]
pub enum Outcome {
    Kept(Kept),
    /// With the reason.
    Dropped(&'static str),
    /// Dropped because learned text has these characters, which the tokenizer lacks.
    Unknown(BTreeSet<char>),
    /// Dropped, by `--skip-malformed`, for an error.
    Skipped {
        reason: &'static str,
        error: String,
    },
}

pub struct Kept {
    pub row: Row,
    /// The [`Setup::key`] of its prompt.
    pub key: u64,
    pub sketch: Sketch,
    pub layout: Option<Layout>,
    /// The flag or limit that cut it short.
    pub shortened: Option<&'static str>,
    pub lost_labels: bool,
    /// Things worth counting in the account, and how often the row has each.
    pub notes: Vec<(&'static str, u64)>,
}

/// JSON Lines of small sums, for `--sample`. `row` is given each question and its answer.
fn sums(row: impl Fn(String, u32) -> serde_json::Value) -> String {
    let pairs = (1..=20).flat_map(|first| (1..=20).map(move |second| (first, second)));
    pairs
        .map(|(first, second)| {
            format!("{}\n", row(format!("What is {first} plus {second}?"), first + second))
        })
        .collect()
}
