//! The first pass: inputs, through a recipe, into a spool.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use rlhf_source::{Chunk, Input, Selection, Visit};

use crate::account::Account;
use crate::dropped::{DroppedRows, Origin};
use crate::encode::Inexpressible;
use crate::in_order::InOrder;
use crate::recipe::{Kept, Outcome, Recipe, Setup};
use crate::shard::{Others, Screen};
use crate::sources::Source;
use crate::spool::Spool;

/// Chunks read ahead, which is about what can be read while a tokenizer loads.
const READ_AHEAD: usize = 32;

/// An input being read on a thread of its own.
pub struct Reading {
    name: String,
    chunks: Receiver<Chunk>,
    reader: JoinHandle<Result<()>>,
    selection: Arc<Selection>,
    stored_bytes: Option<u64>,
}

impl Reading {
    pub fn start(input: Input, source: &Source) -> Self {
        let (sender, chunks) = sync_channel(READ_AHEAD);
        let (name, stored_bytes) = (input.name().to_owned(), input.stored_bytes());
        let (selection, limit) = (source.selection.clone(), source.limit);
        let reader = thread::spawn(move || input.read(&selection, limit, |chunk| sender.send(chunk).is_ok()));
        Self { name, chunks, reader, selection: source.selection.clone(), stored_bytes }
    }

    fn bar(&self) -> ProgressBar {
        let (bar, template) = match self.stored_bytes {
            Some(bytes) => (ProgressBar::new(bytes), "{msg} rows {wide_bar} {percent}%, {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {msg} rows, {bytes}"),
        };
        bar.with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
    }
}

/// A source that has been converted.
pub struct Part {
    pub name: String,
    pub weight: f64,
    /// Where its rows end in the spool.
    pub end: usize,
    pub account: Account,
}

/// The part of the work that runs on any thread.
pub struct Converter<'a, R> {
    pub recipe: &'a R,
    pub setup: &'a Setup,
    pub skips_malformed: bool,
    pub lists_dropped: bool,
}

struct Converted {
    is_own: bool,
    outcome: Outcome,
    origin: Option<Box<Origin>>,
    /// Filled in for a chunk's first row.
    unused: Vec<String>,
}

impl<R: Recipe> Converter<'_, R> {
    /// `first_row` counts all rows read.
    fn chunk(
        &self,
        (chunk, first_row): (&Chunk, u64),
        selection: &Selection,
        screen: Option<&Screen>,
    ) -> Result<Vec<Converted>> {
        let others = screen.map_or(Others::All, |screen| screen.enter(chunk, first_row));
        let is_own = |row| screen.is_none_or(|screen| screen.shard.owns(first_row + row as u64));
        let rows = Vec::from_iter((0..chunk.rows()).filter(|&row| others != Others::None || is_own(row)));
        chunk.visit(&rows, selection, |row, visit| {
            let highest_key = match others {
                Others::UpTo(key) if !is_own(row) => key,
                _ => u64::MAX,
            };
            let (record, converted) = match visit {
                Visit::Row(record) => (Some(record), self.recipe.convert(record, self.setup, highest_key)),
                Visit::Rejected(record) => (Some(record), Ok(Outcome::Dropped("rejected by --where"))),
                Visit::Malformed(error) => (None, Err(error)),
            };
            let outcome = match converted.with_context(|| chunk.place(row)) {
                Ok(outcome) => outcome,
                Err(error) if self.skips_malformed => {
                    let reason =
                        if error.is::<Inexpressible>() { "beyond the chat template" } else { "malformed" };
                    Outcome::Skipped { reason, error: format!("{error:#}") }
                }
                Err(error) => {
                    return Err(anyhow!(
                        "{error:#}\nTo leave out such rows and count them, add --skip-malformed."
                    ));
                }
            };
            let has_layout = matches!(&outcome, Outcome::Kept(Kept { layout: Some(_), .. }));
            let unused =
                record.filter(|_| has_layout && row == 0).into_iter().flat_map(|record| record.unused());
            let origin = || {
                Box::new(Origin {
                    place: chunk.place(row),
                    row: record.map(|record| record.to_json()).unwrap_or_default(),
                })
            };
            Ok(Converted {
                is_own: is_own(row),
                outcome,
                origin: (self.lists_dropped && is_own(row)).then(origin),
                unused: unused.map(String::from).collect(),
            })
        })
    }

    /// Makes a collector for the rows of one split, which takes at most `most`.
    pub fn collector<'a>(
        &'a self,
        spool: Spool,
        most: u64,
        is_held_out: bool,
        screen: Option<&'a Screen>,
    ) -> Collector<'a> {
        let (mut finish, mut judge) = (self.recipe.finisher(self.setup), self.setup.sieve.judge(is_held_out));
        Collector {
            spool,
            most,
            screen,
            rows_read: 0,
            finish: Box::new(move |kept| finish(kept).map(|()| judge(kept))),
        }
    }

    /// `started` is its first input, if that is being read already.
    pub fn convert_source(
        &self,
        mut source: Source,
        started: Option<Reading>,
        collector: &mut Collector,
        mut dropped: Option<&mut DroppedRows>,
    ) -> Result<Part> {
        let (mut account, inputs) = (Account::default(), std::mem::take(&mut source.inputs));
        let mut readings =
            started.into_iter().chain(inputs.into_iter().map(|input| Reading::start(input, &source)));
        while !collector.is_full()
            && let Some(reading) = readings.next()
        {
            self.convert(reading, collector, &mut account, dropped.as_deref_mut())?;
        }
        drop(readings);
        if account.counts.read > 0 {
            source.selection.check_named_columns().context(source.name.clone())?;
        }
        Ok(Part { name: source.name, weight: source.weight, end: collector.spool.keys.len(), account })
    }

    /// Converts an input's rows until they end or the collector is full.
    fn convert(
        &self,
        reading: Reading,
        collector: &mut Collector,
        account: &mut Account,
        mut dropped: Option<&mut DroppedRows>,
    ) -> Result<()> {
        let (bar, selection) = (reading.bar(), &reading.selection);
        let (screen, mut rows_read) = (collector.screen, collector.rows_read);
        let mut take = |rows: Result<Vec<Converted>>| {
            for row in rows? {
                if collector.is_full() {
                    return Ok(false);
                }
                collector.take(row, account, dropped.as_deref_mut())?;
            }
            bar.set_message(account.counts.read.to_string());
            anyhow::Ok(!collector.is_full())
        };
        let is_whole = rayon::in_place_scope(|scope| {
            let mut jobs = InOrder::new(scope);
            for chunk in reading.chunks {
                bar.inc(chunk.stored_bytes);
                let first_row = rows_read;
                rows_read += chunk.rows() as u64;
                if jobs
                    .push(move || self.chunk((&chunk, first_row), selection, screen))
                    .map(&mut take)
                    .transpose()?
                    == Some(false)
                {
                    return Ok(false);
                }
            }
            while let Some(rows) = jobs.pop() {
                if !take(rows)? {
                    return Ok(false);
                }
            }
            anyhow::Ok(true)
        })?;
        collector.rows_read = rows_read;
        // An early end need not wait for standard input to close.
        if is_whole {
            reading.reader.join().map_err(|_| anyhow!("reading {} stopped unexpectedly", reading.name))??;
        }
        self.recipe.end_input().context(reading.name)
    }
}

/// Completes a kept row, and may give a reason to drop it after all.
type Finish<'a> = Box<dyn FnMut(&mut Kept) -> Result<Option<&'static str>> + 'a>;

/// The part of the work that takes the rows in order.
pub struct Collector<'a> {
    pub spool: Spool,
    most: u64,
    screen: Option<&'a Screen>,
    rows_read: u64,
    finish: Finish<'a>,
}

impl Collector<'_> {
    fn is_full(&self) -> bool {
        self.spool.keys.len() as u64 >= self.most
    }

    fn take(
        &mut self,
        row: Converted,
        account: &mut Account,
        dropped: Option<&mut DroppedRows>,
    ) -> Result<()> {
        let Converted { is_own, mut outcome, origin, unused } = row;
        account.unused.extend(unused);
        if let Outcome::Kept(kept) = &mut outcome {
            match (self.finish)(kept)? {
                Some(reason) => outcome = Outcome::Dropped(reason),
                None => {
                    self.spool.push(kept, is_own).context("cannot write a temporary file beside --out")?;
                    self.screen.iter().for_each(|screen| screen.keep(kept.key, &self.spool));
                }
            }
        }
        if let (Some(dropped), Some(reason), Some(origin)) = (dropped, outcome.reason(), origin) {
            let error =
                if let Outcome::Skipped { error, .. } = &outcome { Some(error.as_str()) } else { None };
            dropped.push(reason, error, &origin)?;
        }
        if is_own {
            account.count(outcome);
        }
        Ok(())
    }
}
