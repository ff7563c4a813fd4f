//! The second pass: spooled rows into the two files, encoded on all threads.

use std::path::Path;

use anyhow::Result;
use rayon::Scope;
use rlhf_format::{FinishedFile, Kind, Manifest, Row, RowGroup, Split, Writer};

use crate::account::Account;
use crate::destination::Destination;
use crate::in_order::InOrder;
use crate::split::{HeldOut, overlap};
use crate::spool::Spool;

/// Small groups let the trainer's shuffle read from all over the file.
const GROUP_TOKENS: usize = 128 << 10;
const GROUP_ROWS: usize = 8 << 10;

/// Deals the rows out to the two files, and completes the manifest and the account.
pub fn write(
    spool: Spool,
    held_out: &HeldOut,
    eval_spool: Option<Spool>,
    mut manifest: Manifest,
    destination: &Destination,
    account: &mut Account,
) -> Result<(FinishedFile, Option<FinishedFile>)> {
    let is_held: Vec<bool> =
        spool.keys.iter().enumerate().map(|(row, &key)| held_out.contains(row, key)).collect();
    let side = |held| {
        (0u64..)
            .zip(&spool.keys)
            .zip(&is_held)
            .filter(move |(_, is_held)| **is_held == held)
            .map(|(row, _)| row)
    };
    let (held_keys, cut_rows): (Vec<u64>, Vec<u64>) = match &eval_spool {
        Some(eval_spool) => (eval_spool.keys.clone(), eval_spool.cut_rows.clone()),
        None => {
            let cut = (0..).zip(side(true)).filter(|(_, (row, _))| spool.cut_rows.binary_search(row).is_ok());
            (side(true).map(|(_, &key)| key).collect(), cut.map(|(index, _)| index).collect())
        }
    };
    account.overlap = overlap(side(false).map(|(_, &key)| key), &held_keys);
    (account.counts.written, account.counts.held_out) = (side(false).count() as u64, held_keys.len() as u64);
    let rows_hash = spool.fingerprint() ^ eval_spool.as_ref().map_or(0, Spool::fingerprint).rotate_left(1);
    manifest.id =
        format!("{:032x}", rows_hash ^ xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(&held_keys)));
    manifest.counts = account.counts.clone();

    let kind = manifest.kind;
    let (training, sibling) = rayon::in_place_scope(|scope| {
        let mut training = Sink::create(scope, &destination.path, kind)?;
        let mut sibling = Sink::create(scope, &destination.sibling, kind)?;
        for (row, is_held) in spool.into_rows(kind)?.zip(is_held) {
            if is_held { sibling.push(row?)? } else { training.push(row?)? }
        }
        for row in eval_spool.map(|spool| spool.into_rows(kind)).transpose()?.into_iter().flatten() {
            sibling.push(row?)?;
        }
        anyhow::Ok((training.into_writer()?, sibling.into_writer()?))
    })?;
    let of_sibling = Manifest { split: Split::HeldOut, cut_rows, ..manifest.clone() };
    let sibling = (!held_keys.is_empty()).then(|| sibling.finish(of_sibling)).transpose()?;
    Ok((training.finish(manifest)?, sibling))
}

/// One file being written.
struct Sink<'a, 'scope> {
    writer: Writer,
    jobs: InOrder<'a, 'scope, Result<RowGroup>>,
    rows: Vec<Row>,
    tokens: usize,
}

impl<'a, 'scope> Sink<'a, 'scope> {
    fn create(scope: &'a Scope<'scope>, path: &Path, kind: Kind) -> Result<Self> {
        Ok(Self {
            writer: Writer::create(path, kind, false)?,
            jobs: InOrder::new(scope),
            rows: Vec::new(),
            tokens: 0,
        })
    }

    fn push(&mut self, row: Row) -> Result<()> {
        self.tokens += row.length();
        self.rows.push(row);
        if self.tokens >= GROUP_TOKENS || self.rows.len() >= GROUP_ROWS { self.end_group() } else { Ok(()) }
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
        self.tokens = 0;
        self.jobs.push(move || encoder.encode(&rows)).map_or(Ok(()), |group| self.writer.append(group?))
    }
}
