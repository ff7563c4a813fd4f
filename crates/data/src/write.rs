//! The second pass: spooled rows into the two files, encoded on all threads.

use anyhow::Result;
use rayon::Scope;
use rlhf_format::{Draft, Manifest, Row, RowGroup, Split, Writer};
use serde_json::Value;

use crate::account::Account;
use crate::deal::HELD_OUT;
use crate::destination::Destination;
use crate::in_order::InOrder;
use crate::split::overlap;
use crate::spool::{Spool, widen};

/// Small groups let the trainer's shuffle read from all over the file.
const GROUP_TOKENS: usize = 128 << 10;
const GROUP_BYTES: usize = 4 << 20;
const GROUP_ROWS: usize = 8 << 10;

/// Deals the rows out to the two files, and completes the manifest and the account.
pub fn write(
    spool: Spool,
    copies: &[u16],
    eval_spool: Option<Spool>,
    mut manifest: Manifest,
    destination: &Destination,
    account: &mut Account,
) -> Result<(Draft, Option<Draft>)> {
    let rows = |is_wanted: fn(u16) -> bool| {
        (0u64..)
            .zip(&spool.keys)
            .zip(copies)
            .filter(move |(_, copies)| is_wanted(**copies))
            .map(|(row, _)| row)
    };
    let (held, trained) =
        (|| rows(|copies| copies == HELD_OUT), rows(|copies| copies != HELD_OUT && copies > 0));
    let (held_keys, cut_rows): (Vec<u64>, Vec<u64>) = match &eval_spool {
        Some(eval_spool) => (eval_spool.keys.clone(), eval_spool.cut_rows.clone()),
        None => {
            let cut = (0..).zip(held()).filter(|(_, (row, _))| spool.cut_rows.binary_search(row).is_ok());
            (held().map(|(_, &key)| key).collect(), cut.map(|(index, _)| index).collect())
        }
    };
    account.overlap = overlap(trained.map(|(_, &key)| key), &held_keys);
    let rows_hash = spool.fingerprint() ^ eval_spool.as_ref().map_or(0, Spool::fingerprint).rotate_left(1);
    manifest.id = match &manifest.shard {
        Some(shard) => format!("{}-{}", shard.set, shard.index),
        None => format!("{:032x}", rows_hash ^ xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(copies))),
    };

    let kind = manifest.kind;
    let with_target = spool.has_targets || eval_spool.as_ref().is_some_and(|spool| spool.has_targets);
    let mut others = spool.others.clone();
    eval_spool
        .iter()
        .flat_map(|spool| &spool.others)
        .for_each(|(name, cells)| widen(&mut others, name, *cells));
    let (training, sibling) = rayon::in_place_scope(|scope| {
        let sink =
            |path| Writer::create(path, kind, with_target, &others).map(|writer| Sink::new(scope, writer));
        let (mut training, mut sibling) = (sink(&destination.path)?, sink(&destination.sibling)?);
        for (row, &copies) in spool.into_rows(kind)?.zip(copies) {
            match copies {
                HELD_OUT => sibling.push(row?)?,
                _ => std::iter::repeat_n(row?, copies.into()).try_for_each(|row| training.push(row))?,
            }
        }
        for row in eval_spool.map(|spool| spool.into_rows(kind)).transpose()?.into_iter().flatten() {
            sibling.push(row?)?;
        }
        anyhow::Ok((training.into_writer()?, sibling.into_writer()?))
    })?;
    let of_sibling = Manifest { split: Split::HeldOut, cut_rows, shard: None, ..manifest.clone() };
    let sibling = (!held_keys.is_empty()).then(|| sibling.finish(of_sibling)).transpose()?;
    Ok((training.finish(manifest)?, sibling))
}

/// One file being written.
struct Sink<'a, 'scope> {
    writer: Writer,
    jobs: InOrder<'a, 'scope, Result<RowGroup>>,
    rows: Vec<Row>,
    tokens: usize,
    /// Of kept columns, which may dwarf the tokens.
    bytes: usize,
}

impl<'a, 'scope> Sink<'a, 'scope> {
    fn new(scope: &'a Scope<'scope>, writer: Writer) -> Self {
        Self { writer, jobs: InOrder::new(scope), rows: Vec::new(), tokens: 0, bytes: 0 }
    }

    fn push(&mut self, row: Row) -> Result<()> {
        self.tokens += row.length();
        self.bytes +=
            if let Row::Prompt(row) = &row { row.other_columns.values().map(size).sum() } else { 0 };
        self.rows.push(row);
        if self.tokens >= GROUP_TOKENS || self.bytes >= GROUP_BYTES || self.rows.len() >= GROUP_ROWS {
            self.end_group()
        } else {
            Ok(())
        }
    }

    fn into_writer(mut self) -> Result<Writer> {
        if !self.rows.is_empty() {
            self.end_group()?;
        }
        while let Some(group) = self.jobs.pop() {
            self.writer.append(group?)?;
        }
        Ok(self.writer)
    }

    fn end_group(&mut self) -> Result<()> {
        let (rows, encoder) = (std::mem::take(&mut self.rows), self.writer.encoder());
        (self.tokens, self.bytes) = (0, 0);
        self.jobs.push(move || encoder.encode(&rows)).map_or(Ok(()), |group| self.writer.append(group?))
    }
}

/// Roughly, in memory.
fn size(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(members) => members.values().map(size).sum(),
            _ => 0,
        }
}
