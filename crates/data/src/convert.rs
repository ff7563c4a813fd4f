//! The first pass: inputs, through a recipe, into a spool.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use rlhf_source::{Chunk, Input, Selection};

use crate::account::Account;
use crate::in_order::InOrder;
use crate::recipe::{Outcome, Recipe, Setup};
use crate::spool::Spool;

/// Chunks read ahead, which is about what can be read while a tokenizer loads.
const READ_AHEAD: usize = 32;

/// Inputs being read on a thread of their own.
pub struct Reading {
    chunks: Receiver<Chunk>,
    reader: JoinHandle<Result<()>>,
    selection: Arc<Selection>,
    stored_bytes: Option<u64>,
}

impl Reading {
    pub fn start(inputs: Vec<Input>, selection: Arc<Selection>, limit: Option<u64>) -> Self {
        let (sender, chunks) = sync_channel(READ_AHEAD);
        let stored_bytes = inputs.iter().map(Input::stored_bytes).sum();
        let columns = selection.clone();
        let reader = thread::spawn(move || {
            inputs
                .iter()
                .try_for_each(|input| input.read(&columns, limit, |chunk| sender.send(chunk).is_ok()))
        });
        Self { chunks, reader, selection, stored_bytes }
    }

    /// Converts rows into `spool` until it has `most` of them.
    pub fn convert(
        self,
        (recipe, setup): (&impl Recipe, &Setup),
        most: u64,
        spool: &mut Spool,
        account: &mut Account,
    ) -> Result<()> {
        let bar = self.bar();
        let mut finish = recipe.finisher(setup);
        let mut take = |outcomes: Result<Vec<Option<Outcome>>>| {
            for mut outcome in outcomes? {
                if let Some(Outcome::Kept(kept)) = &mut outcome {
                    finish(kept)?;
                    spool.push(kept).context("cannot write a temporary file beside --out")?;
                }
                account.count(outcome);
                if spool.keys.len() as u64 == most {
                    return Ok(false);
                }
            }
            bar.set_message(account.counts.read.to_string());
            anyhow::Ok(true)
        };
        let selection = &self.selection;
        rayon::in_place_scope(|scope| {
            let mut jobs = InOrder::new(scope);
            for chunk in self.chunks {
                bar.inc(chunk.stored_bytes);
                let job = move || chunk.visit(selection, |record| recipe.convert(record, setup));
                if jobs.push(job).map(&mut take).transpose()? == Some(false) {
                    return Ok(());
                }
            }
            while let Some(outcomes) = jobs.pop() {
                if !take(outcomes)? {
                    return Ok(());
                }
            }
            // Joined only here, so that an early end need not wait for standard input to close.
            self.reader.join().map_err(|_| anyhow!("reading stopped unexpectedly"))?
        })
    }

    fn bar(&self) -> ProgressBar {
        let (bar, template) = match self.stored_bytes {
            Some(bytes) => (ProgressBar::new(bytes), "{msg} rows {wide_bar} {percent}%, {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {msg} rows, {bytes}"),
        };
        bar.with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
    }
}
