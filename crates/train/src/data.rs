//! The prepared file as the methods read it.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rlhf_format::{Kind, Order, PreparedFile, Row, Share, Survey};

use crate::cluster;
use crate::settings::Settings;

/// Rows read ahead of training.
const READ_AHEAD: usize = 1024;
/// Rows from which the size of a batch is judged.
const SAMPLED_ROWS: usize = 2048;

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
    pub fn new(file: PreparedFile, kind: Kind, settings: &Settings) -> Result<Self> {
        let run = &settings.run;
        Ok(Self {
            held_out: if run.eval_every > 0 { file.held_out()? } else { None },
            file,
            kind,
            shuffle_seed: (!run.no_shuffle).then_some(run.seed),
            eval_rows: run.eval_rows.unwrap_or(usize::MAX),
        })
    }

    pub fn rows(&self) -> usize {
        self.file.rows() as usize
    }

    /// Makes prompt rows hold all of the file's columns.
    pub fn read_other_columns(&mut self) {
        self.file = self.file.with_other_columns();
        self.held_out = self.held_out.as_ref().map(PreparedFile::with_other_columns);
    }

    /// Whether each prompt starts with a control token, which is also its target.
    pub fn has_control(&self) -> bool {
        self.file
            .manifest()
            .is_some_and(|manifest| manifest.recipe.options.get("control") == Some(&true.into()))
    }

    /// The first row that is trained on, in the file's order.
    pub fn first_row<T: TryFrom<Row>>(&self) -> Result<T> {
        typed(self.file.stream(self.kind, Order::File)?.next().context("the file has no rows")?)
    }

    /// The training file, then the held-out one.
    pub fn surveys(&self) -> Result<Vec<(PreparedFile, Survey)>> {
        let files = [&self.file].into_iter().chain(&self.held_out);
        files.map(|file| Ok((file.clone(), file.survey(self.kind)?))).collect()
    }

    /// The tokens in the largest of the first batches, if each prompt gets `new_tokens`, and the share of
    /// their tokens that are scored over the vocabulary.
    pub fn largest_batch(&self, size: usize, new_tokens: usize) -> Result<(usize, f64)> {
        let sizes = |row: Row| match (row.ids().map(<[u32]>::len), &row) {
            ([prompt, ..], Row::Prompt(_)) => (prompt + new_tokens, new_tokens),
            ([all, ..], Row::Labelled(row)) => (all, row.labelled().count()),
            ([first, chosen, rejected], _) => (first + chosen + rejected, chosen + rejected),
        };
        let rows = self
            .file
            .stream(self.kind, order(self.shuffle_seed, 0))?
            .take(SAMPLED_ROWS)
            .map(|row| row.map(sizes));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        let sum = |rows: &[(usize, usize)]| {
            rows.iter().fold((0, 0), |(all, scored), row| (all + row.0, scored + row.1))
        };
        let (largest, (all, scored)) =
            (rows.chunks(size).map(|batch| sum(batch).0).max().unwrap_or(0), sum(&rows));
        // A batch may have more rows than were looked at, or go round the file.
        Ok((largest.max(all / rows.len() * size), scored as f64 / all as f64))
    }

    /// The rows to evaluate on.
    pub fn held_out_rows<T: TryFrom<Row>>(&self) -> Result<Vec<T>> {
        let Some(file) = &self.held_out else { return Ok(Vec::new()) };
        let mut rows = Vec::new();
        for (_, part) in self.held_out_parts() {
            for row in file.stretch(self.kind, part)? {
                rows.push(typed(row)?);
            }
        }
        Ok(rows)
    }

    /// Where those rows are in the held-out file: the first of each source of a mix, with its name.
    pub fn held_out_parts(&self) -> Vec<(Option<&str>, Range<u64>)> {
        let Some(file) = &self.held_out else { return Vec::new() };
        let sources =
            file.manifest().filter(|_| file.is_untouched()).map_or(&[][..], |manifest| &manifest.sources);
        let mut sizes: Vec<_> =
            sources.iter().map(|source| (Some(&*source.name), source.counts.held_out)).collect();
        if sizes.iter().map(|(_, rows)| rows).sum::<u64>() != file.rows() {
            sizes = vec![(None, file.rows())];
        }
        // Each gives the same share of its rows.
        let (wanted, mut start) = (file.rows().min(self.eval_rows as u64), 0);
        let taken_before = |row: u64| (u128::from(row) * u128::from(wanted) / u128::from(file.rows())) as u64;
        let part = |(name, rows)| {
            start += rows;
            (name, start - rows..start - rows + taken_before(start) - taken_before(start - rows))
        };
        sizes.into_iter().map(part).filter(|(_, rows)| !rows.is_empty()).collect()
    }

    /// The training rows, epoch after epoch without end and from after the first `taken`. This process
    /// reads its share of them, on a thread of its own.
    pub fn stream(&self, taken: usize) -> Stream {
        let (sender, rows) = sync_channel(READ_AHEAD);
        let (file, kind, shuffle_seed) = (self.file.clone(), self.kind, self.shuffle_seed);
        let (first_epoch, passed) = ((taken / self.rows()) as u64, taken % self.rows());
        let share = Share { index: cluster::place().rank, count: cluster::place().size };
        thread::spawn(move || {
            (first_epoch..).all(|epoch| match file.stream_share(kind, order(shuffle_seed, epoch), share) {
                Ok(rows) => {
                    let passed = if epoch == first_epoch { passed } else { 0 };
                    rows.enumerate()
                        .all(|(index, row)| index < passed && row.is_ok() || sender.send(row).is_ok())
                }
                Err(error) => sender.send(Err(error)).is_ok(),
            })
        });
        Stream { rows, epoch_rows: self.rows(), taken }
    }
}

fn order(shuffle_seed: Option<u64>, epoch: u64) -> Order {
    shuffle_seed.map_or(Order::File, |seed| Order::Shuffled { seed, epoch })
}

pub struct Stream {
    rows: Receiver<Result<Option<Row>>>,
    epoch_rows: usize,
    taken: usize,
}

impl Stream {
    /// The next `count` rows, running on into the next epoch if need be.
    pub fn take<T: TryFrom<Row>>(&mut self, count: usize) -> Result<Vec<T>> {
        self.taken += count;
        let mut own = Vec::new();
        for place in 0..count {
            own.extend(self.rows.recv().context("reading stopped unexpectedly")??.map(|row| (place, row)));
        }
        cluster::merge(own)?.into_iter().map(Ok).map(typed).collect()
    }

    /// The next `size` rows, or what is left of the epoch.
    pub fn batch<T: TryFrom<Row>>(&mut self, size: usize) -> Result<Vec<T>> {
        self.take(size.min(self.epoch_rows - self.taken % self.epoch_rows))
    }
}

/// Rows in batches of `size`, and a shorter last one.
pub fn batches<T: TryFrom<Row>>(
    mut rows: impl Iterator<Item = Result<Row>>,
    size: usize,
) -> impl Iterator<Item = Result<Vec<T>>> {
    std::iter::from_fn(move || {
        let batch: Result<Vec<T>> = rows.by_ref().take(size).map(typed).collect();
        Some(batch).filter(|batch| !batch.as_ref().is_ok_and(Vec::is_empty))
    })
}

fn typed<T: TryFrom<Row>>(row: Result<Row>) -> Result<T> {
    T::try_from(row?).map_err(|_| anyhow!("a row is not of the kind that the method reads"))
}
