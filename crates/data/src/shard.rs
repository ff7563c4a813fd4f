//! `--shard`: one of several commands that write, between them, the rows of one.
//!
//! Input rows go to the shards in turn, and all held-out rows to shard 0. Each shard has to arrive at the split
//! that one run would, so it also converts those of the others' rows that could decide it.

use std::hash::Hash;
use std::str::FromStr;
use std::sync::Mutex;

use rlhf_source::Chunk;
use xxhash_rust::xxh3::{Xxh3, Xxh3Default};

use crate::split::{Candidates, Rule, rows_that_settle};
use crate::spool::Spool;

/// The trainer keeps every shard open.
const MOST_SHARDS: usize = 1000;

#[derive(Clone, Copy)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        match numbers {
            Some((index, count)) if index < count && count <= MOST_SHARDS => Ok(Self { index, count }),
            _ => Err(format!("write it as I/N, with I from 0 to N-1 and N up to {MOST_SHARDS}")),
        }
    }
}

impl Shard {
    pub fn file_name(self) -> String {
        format!("{:05}-of-{:05}.parquet", self.index, self.count)
    }

    /// `row` counts all rows read.
    pub fn owns(self, row: u64) -> bool {
        row % self.count as u64 == self.index as u64
    }
}

/// Which of the other shards' rows are converted, once it is known that the input is large.
#[derive(Clone, Copy, PartialEq)]
pub enum Others {
    All,
    /// Those whose keys might still be held out.
    UpTo(u64),
    None,
}

/// Follows one shard's way through the training input.
pub struct Screen {
    pub shard: Shard,
    later: Others,
    /// Every shard converts all rows until so many are kept.
    opening_rows: usize,
    seen: Mutex<Seen>,
}

struct Seen {
    /// A hash of the opening rows as converted, once they are over.
    opening: Option<u128>,
    candidates: Candidates,
    /// The sum of a hash of each row read, with its number.
    input: u128,
}

impl Screen {
    /// `rule` is `None` if nothing of this input is held out. With `is_sequential`, what becomes of a row depends
    /// on those before it.
    pub fn new(shard: Shard, rule: Option<Rule>, asked: Option<u64>, is_sequential: bool) -> Self {
        let later = match rule {
            _ if is_sequential => Others::All,
            None => Others::None,
            Some(Rule::Seeded(_) | Rule::Share) => Others::UpTo(u64::MAX),
            Some(Rule::TestSplit(_) | Rule::Last(_) | Rule::LastFifth) => Others::All,
        };
        let most = rule.map_or(0, |rule| asked.unwrap_or(rule.most_by_key()));
        Self {
            shard,
            later,
            opening_rows: rows_that_settle(most),
            seen: Mutex::new(Seen { opening: None, candidates: Candidates::new(most), input: 0 }),
        }
    }

    pub fn saves_no_time(&self) -> bool {
        self.later == Others::All && self.shard.count > 1
    }

    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Takes note of a chunk, on any thread. A thread that is ahead converts more than it need, to no effect.
    pub fn enter(&self, chunk: &Chunk, first_row: u64) -> Others {
        let mut hasher = Xxh3Default::new();
        let sum = (0..chunk.rows()).zip(first_row..).fold(0u128, |sum, (row, number)| {
            hasher.reset();
            number.hash(&mut hasher);
            chunk.hash_row(row, &mut hasher);
            sum.wrapping_add(hasher.digest128())
        });
        let mut seen = self.seen();
        seen.input = seen.input.wrapping_add(sum);
        match self.later {
            _ if seen.opening.is_none() => Others::All,
            Others::UpTo(_) => Others::UpTo(seen.candidates.ceiling()),
            later => later,
        }
    }

    /// Takes note of the row that has just been spooled.
    pub fn keep(&self, key: u64, spool: &Spool) {
        let mut seen = self.seen();
        if spool.keys.len() == self.opening_rows {
            seen.opening = Some(spool.fingerprint());
        }
        seen.candidates.add(key);
    }

    /// What only the shards of one command on one input have in common. `command` is all else that shapes the rows.
    pub fn set(&self, spool: &Spool, command: impl Hash) -> String {
        let (seen, mut hasher) = (self.seen(), Xxh3::new());
        (seen.input, seen.opening.unwrap_or(spool.fingerprint()), self.shard.count, command)
            .hash(&mut hasher);
        format!("{:032x}", hasher.digest128())
    }
}
