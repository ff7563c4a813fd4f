//! One file per recipe: what a record of its dataset becomes.

mod imdb;
mod sql;
mod stepwise;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rlhf_format::{Kind, Row};
use rlhf_source::Record;
use rlhf_text::Tokenizer;
use serde::Serialize;

pub use imdb::Imdb;
pub use sql::Sql;
pub use stepwise::{Stepwise, StepwiseOptions};

use crate::split::Rule;

pub trait Recipe: Sized + Sync {
    const NAME: &str;
    /// The words after `rlhf-data` that run it.
    const COMMAND: &str;
    const KIND: Kind;
    /// Its dataset on the hub.
    const DATASET: &str;
    /// The columns that it reads, by their default names. A [`Record`] has them in this order.
    const ROLES: &[&str];
    const HELD_OUT: Rule;

    type Options: Serialize;

    /// The JSON Lines of `--sample`.
    fn sample() -> String;

    fn new(options: Self::Options, setup: &Setup) -> Result<Self>;

    /// Runs on any thread.
    fn convert(&self, record: &Record, setup: &Setup) -> Result<Outcome>;

    /// Finishes the kept rows of one split, in their order.
    fn finisher(&self, _setup: &Setup) -> impl FnMut(&mut Kept) -> Result<()> {
        |_| Ok(())
    }
}

pub struct Setup {
    pub tokenizer: Tokenizer,
    pub max_length: usize,
    pub seed: u64,
}

impl Setup {
    pub fn eos(&self) -> Result<u32> {
        self.tokenizer.special().eos.context("the tokenizer has no end-of-text token; choose another --model")
    }

    /// A seeded hash, by which rows with one prompt stay on one side of the split.
    pub fn key(&self, prompt: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(prompt.as_bytes(), self.seed)
    }
}

pub enum Outcome {
    Kept(Kept),
    /// With the reason.
    Dropped(&'static str),
    /// Dropped because learned text has these characters, which the tokenizer lacks.
    Unknown(BTreeSet<char>),
}

pub struct Kept {
    pub row: Row,
    /// The [`Setup::key`] of its prompt.
    pub key: u64,
    /// The flag that cut it short.
    pub shortened: Option<&'static str>,
    pub lost_labels: bool,
    /// Something worth counting in the account, and how often the row has it.
    pub noted: Option<(&'static str, u64)>,
}

impl Kept {
    pub fn whole(row: Row, key: u64) -> Self {
        Self { row, key, shortened: None, lost_labels: false, noted: None }
    }
}
