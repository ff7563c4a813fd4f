//! Finds repeated rows, and rows that overlap a benchmark.

mod benchmark;
mod near;
mod words;

use std::collections::HashSet;

use clap::ValueEnum;
use rlhf_format::Row;
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3Default;

pub use self::benchmark::Benchmark;
use self::near::Signature;
use crate::recipe::Kept;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Dedup {
    /// The same tokens
    Exact,
    /// Also about four fifths of the same three-word runs
    Near,
}

pub struct Sieve {
    pub dedup: Option<Dedup>,
    pub benchmark: Option<Benchmark>,
}

/// What a row's texts come to. Making it takes time, and is done on any thread.
#[derive(Default)]
pub struct Sketch {
    signature: Option<Box<Signature>>,
    overlaps: bool,
}

impl Sieve {
    pub fn sketch(&self, texts: &[&str]) -> Sketch {
        let is_near = self.dedup == Some(Dedup::Near);
        if !is_near && self.benchmark.is_none() {
            return Sketch::default();
        }
        let texts: Vec<_> = texts.iter().map(|text| words::Words::new(text)).collect();
        Sketch {
            signature: is_near.then(|| near::signature(&texts)).flatten(),
            overlaps: self
                .benchmark
                .as_ref()
                .is_some_and(|benchmark| texts.iter().any(|text| benchmark.overlaps(text))),
        }
    }

    /// Says why each row in turn is to be dropped, if it is. Held-out rows may be a benchmark's own.
    pub fn judge(&self, is_held_out: bool) -> impl FnMut(&Kept) -> Option<&'static str> {
        let (mut exact, mut near) = (HashSet::new(), near::Index::default());
        move |Kept { row, sketch, .. }| {
            if sketch.overlaps && !is_held_out {
                Some("overlaps --decontaminate")
            } else if self.dedup.is_some() && !exact.insert(fingerprint(row)) {
                Some("exact duplicate")
            } else {
                sketch
                    .signature
                    .as_ref()
                    .filter(|signature| !near.insert(signature))
                    .map(|_| "near duplicate")
            }
        }
    }
}

fn fingerprint(row: &Row) -> u128 {
    let mut hash = Xxh3Default::new();
    for ids in row.ids() {
        hash.update(&ids.len().to_le_bytes());
        hash.update(bytemuck::cast_slice(ids));
    }
    match row {
        Row::Prompt(row) => hash.update(row.target.as_deref().unwrap_or_default().as_bytes()),
        Row::Labelled(row) => hash.update(bytemuck::cast_slice(&row.labels)),
        Row::Preference(_) => {}
    }
    hash.digest128()
}
