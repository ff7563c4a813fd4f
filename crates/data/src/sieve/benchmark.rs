//! The questions of the benchmarks that training rows must not overlap.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, ensure};
use rlhf_source::{Input, Record, Request, Selection, Visit};

use super::words::Words;
use crate::layout::{self, Reading, Turns};

/// A row overlaps a question if they share a run of so many words.
const RUN: usize = 13;
/// A question of fewer words than this must be all of a row's text, because it could turn up by chance.
const FEWEST_WORDS: usize = 8;

#[derive(Default)]
pub struct Benchmark {
    runs: HashSet<u64>,
    /// The lengths of those that may stand anywhere in a text.
    lengths: BTreeSet<usize>,
}

impl Benchmark {
    /// `column` has the questions, unless the rows' prompts are they.
    pub fn read(inputs: &[Input], column: Option<&str>) -> Result<Self> {
        let named = Vec::from_iter(column.map(|name| ("prompt".to_owned(), name.to_owned())));
        let selection =
            Selection::new(Request { roles: layout::PROMPT_ROLES, named: &named, ..Request::default() })?;
        let mut benchmark = Self::default();
        for input in inputs {
            let (mut fault, mut rows) = (Ok(()), 0);
            input.read(&selection, None, |chunk| {
                let read =
                    chunk.visit(&Vec::from_iter(0..chunk.rows()), &selection, |row, visit| match visit {
                        Visit::Row(record) | Visit::Rejected(record) => {
                            questions(record).with_context(|| chunk.place(row))
                        }
                        Visit::Malformed(error) => Err(error.context(chunk.place(row))),
                    });
                fault = read.map(|all| {
                    all.iter().inspect(|_| rows += 1).flatten().for_each(|words| benchmark.add(words))
                });
                fault.is_ok()
            })?;
            fault.context("cannot find the questions of --decontaminate (for that file, --decontaminate-column NAME names them)")?;
            ensure!(rows > 0, "--decontaminate {} has no rows", input.name());
        }
        Ok(benchmark)
    }

    fn add(&mut self, question: &Words) {
        self.runs.extend(question.runs_or_all(RUN));
        self.lengths.extend(Some(question.count().min(RUN)).filter(|&length| length >= FEWEST_WORDS));
    }

    pub fn overlaps(&self, text: &Words) -> bool {
        let whole = Some(text.count()).filter(|count| (1..FEWEST_WORDS).contains(count));
        self.lengths
            .iter()
            .copied()
            .chain(whole)
            .any(|length| text.runs(length).any(|run| self.runs.contains(&run)))
    }
}

fn questions(record: &Record) -> Result<Vec<Words>> {
    let Reading::Example(example) = layout::prompt(record)? else { return Ok(Vec::new()) };
    Ok(match example.prompt {
        Turns::Text(text) => vec![Words::new(&text)],
        Turns::Messages(all) => all
            .iter()
            .filter(|message| message.speaker == rlhf_text::Speaker::User)
            .map(|message| Words::new(&message.content))
            .collect(),
    })
}
