//! The prepared file as the methods read it.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rlhf_format::{Kind, Order, PreparedFile, Row, Survey};

use crate::settings::Settings;

/// Rows read ahead of training.
const READ_AHEAD: usize = 1024;

pub struct Data {
    pub file: PreparedFile,
    /// `None` also when evaluation is off.
    pub held_out: Option<PreparedFile>,
    kind: Kind,
    /// `None` keeps the file's order.
    shuffle_seed: Option<u64>,
    eval_rows: usize,
}

impl Data {
    pub fn new(file: PreparedFile, settings: &Settings) -> Result<Self> {
        let run = &settings.run;
        Ok(Self {
            held_out: if run.eval_every > 0 { file.held_out()? } else { None },
            file,
            kind: settings.method().kind(),
            shuffle_seed: (!run.no_shuffle).then_some(run.seed),
            eval_rows: run.eval_rows.unwrap_or(usize::MAX),
        })
    }

    pub fn rows(&self) -> usize {
        self.file.rows() as usize
    }

    /// The training file, then the held-out one.
    pub fn surveys(&self) -> Result<Vec<(PreparedFile, Survey)>> {
        let files = [&self.file].into_iter().chain(&self.held_out);
        files.map(|file| Ok((file.clone(), file.survey(self.kind)?))).collect()
    }

    /// The rows to evaluate on.
    pub fn held_out_rows<T: TryFrom<Row>>(&self) -> Result<Vec<T>> {
        let Some(file) = &self.held_out else { return Ok(Vec::new()) };
        file.stream(self.kind, Order::File)?.take(self.eval_rows).map(typed).collect()
    }

    /// The training rows, epoch after epoch without end, read on a thread of their own.
    pub fn stream(&self) -> Stream {
        let (sender, rows) = sync_channel(READ_AHEAD);
        let (file, kind, shuffle_seed) = (self.file.clone(), self.kind, self.shuffle_seed);
        thread::spawn(move || {
            (0..).all(|epoch| {
                let order = shuffle_seed.map_or(Order::File, |seed| Order::Shuffled { seed, epoch });
                match file.stream(kind, order) {
                    Ok(mut rows) => rows.all(|row| sender.send(row).is_ok()),
                    Err(error) => sender.send(Err(error)).is_ok(),
                }
            })
        });
        Stream { rows, epoch_rows: self.rows(), taken: 0 }
    }
}

pub struct Stream {
    rows: Receiver<Result<Row>>,
    epoch_rows: usize,
    taken: usize,
}

impl Stream {
    /// The next `count` rows, running on into the next epoch if need be.
    pub fn take<T: TryFrom<Row>>(&mut self, count: usize) -> Result<Vec<T>> {
        self.taken += count;
        (0..count).map(|_| typed(self.rows.recv().context("reading stopped unexpectedly")?)).collect()
    }

    /// The next `size` rows, or what is left of the epoch.
    pub fn batch<T: TryFrom<Row>>(&mut self, size: usize) -> Result<Vec<T>> {
        self.take(size.min(self.epoch_rows - self.taken % self.epoch_rows))
    }
}

fn typed<T: TryFrom<Row>>(row: Result<Row>) -> Result<T> {
    T::try_from(row?).map_err(|_| anyhow!("a row is not of the kind that the method reads"))
}
