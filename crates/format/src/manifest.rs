//! The description of a prepared file that is stored inside it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Kind, Survey};

/// The version that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// The manifest's key in the Parquet metadata.
pub(crate) const KEY: &str = "rlhf";

/// What a prepared file holds and how it was made. Stored as JSON under the metadata key `rlhf`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    /// A reader refuses a version newer than its own.
    pub format_version: u32,
    pub kind: Kind,
    pub split: Split,
    /// The same in a file and its held-out sibling, and different for different rows.
    pub id: String,
    pub recipe: Recipe,
    /// Where the rows came from, for people to read. It is never opened.
    pub source: String,
    /// The hub id, or the absolute path of the folder, whose tokenizer made the ids.
    pub model: String,
    /// A fingerprint of every token and its id.
    pub vocabulary: String,
    pub special_ids: SpecialIds,
    /// The limit on a row's tokens.
    pub max_length: usize,
    /// The tokens in this file's longest row: for a preference, the prompt and the longer answer.
    pub longest_row: usize,
    /// Which row that is, from 0.
    pub longest_row_index: u64,
    /// The largest token id in this file.
    pub largest_id: u32,
    pub counts: Counts,
    /// In a held-out stepwise file, the rows (from 0, ascending) that lost labels to a length limit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cut_rows: Vec<u64>,
    /// The chat template that made the rows, which the saved model keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// The text columns whose values are JSON, because no one type holds them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub json_columns: Vec<String>,
    /// The parts of a mix, in the order in which their rows stand in each file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Source>,
    /// In a training file that `--shard` made. Its `counts` are of its own rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
}

/// One of the files that together hold a command's training rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Shard {
    /// From 0. The sibling of shard 0 has all the held-out rows.
    pub index: usize,
    pub count: usize,
    /// The same in all of them, and different for another input, other options or another count.
    pub set: String,
}

/// One part of a mix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Source {
    pub name: String,
    /// How often each of its training rows is written, on average.
    pub weight: f64,
    pub counts: Counts,
}

/// Which of the two sibling files this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Split {
    Train,
    HeldOut,
}

/// The command that made the rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    pub name: String,
    /// The options that shaped the rows, by their flags' names with underscores.
    pub options: Map<String, Value>,
}

/// The tokenizer's special ids, null where it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SpecialIds {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub pad: Option<u32>,
    /// The token that ends an answer, on which generation stops.
    pub end_of_turn: Option<u32>,
}

/// What became of the input's rows, over both files: `read` and `repeated` add up to `written`,
/// `held_out` and all `dropped`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub read: u64,
    /// Rows in the training file.
    pub written: u64,
    pub held_out: u64,
    /// Rows left out, by reason.
    pub dropped: BTreeMap<String, u64>,
    /// Rows kept but cut, by reason.
    pub shortened: BTreeMap<String, u64>,
    /// The further copies that a weight over 1 made.
    #[serde(default)]
    pub repeated: u64,
}

impl Counts {
    pub fn add(&mut self, more: &Self) {
        self.read += more.read;
        self.written += more.written;
        self.held_out += more.held_out;
        self.repeated += more.repeated;
        for (all, more) in [(&mut self.dropped, &more.dropped), (&mut self.shortened, &more.shortened)] {
            more.iter().for_each(|(reason, rows)| *all.entry(reason.clone()).or_default() += rows);
        }
    }
}

impl Manifest {
    pub(crate) fn survey(&self) -> Survey {
        let &Self { longest_row, longest_row_index, largest_id, .. } = self;
        Survey { longest_row, longest_row_index, largest_id }
    }

    /// Checks the version first, because a newer manifest may have any shape.
    pub(crate) fn parse(json: &str) -> Result<Self> {
        let value: Value = serde_json::from_str(json).context("its manifest is not JSON")?;
        let version = value["format_version"].as_u64().context("its manifest has no format_version")?;
        ensure!(
            version <= u64::from(FORMAT_VERSION),
            "it has format_version {version}, and this program reads up to {FORMAT_VERSION}; \
             upgrade the program, or prepare the file again"
        );
        serde_json::from_value(value).context("its manifest is damaged")
    }
}
