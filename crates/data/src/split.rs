//! Which rows are held out.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use rlhf_format::note;

/// What a recipe holds out unless `--eval-rows` gives the number.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// The first so many rows of the test split or of `--eval-input`; without either, the last so many.
    TestSplit(u64),
    /// Likewise, of a recipe that trains on the test split too.
    Last(u64),
    /// What follows the first 80% of the rows, rounded down.
    LastFifth,
    /// So many, chosen by their prompts' hashes.
    Seeded(u64),
    /// Likewise: 2% of the rows, up to 1,000.
    Share,
}

/// [`Rule::Share`] holds out one row in this many, up to so many.
const SHARE: u64 = 50;
const MOST_OF_SHARE: u64 = 1000;

/// With this many rows, more would not change how many are held out, which is at most `count`.
pub fn rows_that_settle(count: u64) -> usize {
    count.saturating_mul(5).saturating_add(1).max(SHARE * MOST_OF_SHARE) as usize
}

/// The smallest keys so far, from which held-out rows are chosen, and how many rows have each.
pub struct Candidates {
    most: usize,
    rows_by_key: BTreeMap<u64, u64>,
}

impl Candidates {
    /// Enough for `count` held-out rows.
    pub fn new(count: u64) -> Self {
        Self { most: count.saturating_mul(2).saturating_add(1024) as usize, rows_by_key: BTreeMap::new() }
    }

    /// No greater key can still be chosen.
    pub fn ceiling(&self) -> u64 {
        let largest = self.rows_by_key.last_key_value().filter(|_| self.rows_by_key.len() == self.most);
        largest.map_or(u64::MAX, |(&key, _)| key)
    }

    pub fn add(&mut self, key: u64) {
        if key <= self.ceiling() {
            *self.rows_by_key.entry(key).or_default() += 1;
            if self.rows_by_key.len() > self.most {
                self.rows_by_key.pop_last();
            }
        }
    }
}

impl Rule {
    /// The most rows that it chooses by their keys.
    pub fn most_by_key(self) -> u64 {
        match self {
            Rule::Seeded(count) => count,
            Rule::Share => MOST_OF_SHARE,
            Rule::TestSplit(_) | Rule::Last(_) | Rule::LastFifth => 0,
        }
    }

    /// The most rows that it takes from a held-out input.
    pub fn most_of_input(self) -> u64 {
        match self {
            Rule::TestSplit(count) | Rule::Last(count) => count,
            Rule::LastFifth | Rule::Seeded(_) | Rule::Share => u64::MAX,
        }
    }
}

#[derive(Debug)]
pub enum HeldOut {
    /// The rows from this one on.
    From(usize),
    /// The rows with these keys.
    Keys(HashSet<u64>),
}

impl HeldOut {
    pub fn choose(rule: Rule, asked: Option<u64>, keys: &[u64]) -> Result<Self> {
        let rows = keys.len() as u64;
        let by_rule = match rule {
            Rule::TestSplit(count) | Rule::Last(count) | Rule::Seeded(count) => count.min(rows / 5),
            Rule::LastFifth => rows - (rows * 4 / 5).max(1),
            Rule::Share => rows.div_ceil(SHARE).min(MOST_OF_SHARE).min(rows / 5),
        };
        let count = asked.unwrap_or(by_rule);
        ensure!(count < rows, "--eval-rows {count} leaves nothing to train on: only {rows} rows were kept");
        Ok(match rule {
            Rule::TestSplit(_) | Rule::Last(_) | Rule::LastFifth => Self::From((rows - count) as usize),
            Rule::Seeded(_) | Rule::Share => Self::Keys(smallest_keys(keys, count)),
        })
    }

    pub fn contains(&self, row: usize, key: u64) -> bool {
        match self {
            Self::From(first) => row >= *first,
            Self::Keys(keys) => keys.contains(&key),
        }
    }
}

/// The smallest keys whose rows add up to `count`, passing over any that would go beyond it.
fn smallest_keys(keys: &[u64], count: u64) -> HashSet<u64> {
    let mut candidates = Candidates::new(count);
    keys.iter().for_each(|&key| candidates.add(key));
    let Candidates { rows_by_key, .. } = candidates;
    let (mut chosen, mut left) = (HashSet::new(), count);
    for (&key, &rows) in &rows_by_key {
        if rows <= left {
            left -= rows;
            chosen.insert(key);
        }
    }
    if chosen.is_empty() && count > 0 {
        // Every prompt has more rows than were asked for, and one prompt too many is better than none.
        let smallest = rows_by_key.into_iter().min_by_key(|&(_, rows)| rows);
        chosen.extend(smallest.filter(|&(_, rows)| rows <= keys.len() as u64 / 5).map(|(key, _)| key));
        if chosen.is_empty() {
            note("nothing is held out: a prompt stays on one side, and each has over a fifth of the rows");
        }
    }
    chosen
}

/// How many held-out rows have a prompt that a training row has too.
pub fn overlap(training: impl Iterator<Item = u64>, held_out: &[u64]) -> u64 {
    let mut unseen: HashSet<u64> = held_out.iter().copied().collect();
    for key in training {
        unseen.remove(&key);
    }
    held_out.iter().filter(|key| !unseen.contains(key)).count() as u64
}
