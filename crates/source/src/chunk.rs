//! Some consecutive rows of one file, not yet decoded.

use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Error, Result};

use crate::columnar::Batch;
use crate::delimited::Table;
use crate::lines::Lines;
use crate::value::Members;
use crate::{Record, Selection};

pub struct Chunk {
    pub(crate) file: Arc<str>,
    pub(crate) body: Body,
    /// About how many of the file's stored bytes it stands for.
    pub stored_bytes: u64,
}

pub(crate) enum Body {
    Json(Lines),
    Table(Table),
    Batch(Batch),
}

pub(crate) type Flow = ControlFlow<()>;
/// Takes a reader's next rows, and says whether more are wanted.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(Body) -> Flow;

pub enum Visit<'r> {
    Row(&'r Record<'r>),
    /// It does not meet `--where`.
    Rejected(&'r Record<'r>),
    /// It cannot be decoded.
    Malformed(Error),
}

impl Chunk {
    /// What `visit` makes of each of the `rows`, which it is given with its position in the chunk.
    pub fn visit<T>(
        &self,
        rows: &[usize],
        selection: &Selection,
        visit: impl Fn(usize, Visit) -> Result<T>,
    ) -> Result<Vec<T>> {
        let decode = |row| self.decode(row).map(|members| Record::new(members, selection));
        let dispatch = |row, record: Result<Record>, is_kept: bool| match record {
            Ok(record) if is_kept => visit(row, Visit::Row(&record)),
            Ok(record) => visit(row, Visit::Rejected(&record)),
            Err(error) => visit(row, Visit::Malformed(error)),
        };
        let Some(filter) = &selection.filter else {
            return rows.iter().map(|&row| dispatch(row, decode(row), true)).collect();
        };
        let records: Vec<_> = rows.iter().copied().map(decode).collect();
        let kept = filter.apply(&records).with_context(|| format!("--where fails on {}", self.file))?;
        rows.iter()
            .copied()
            .zip(records)
            .zip(kept)
            .map(|((row, record), is_kept)| dispatch(row, record, is_kept))
            .collect()
    }

    /// The file and the line or row, for a message.
    pub fn place(&self, row: usize) -> String {
        let place = match &self.body {
            Body::Json(lines) => lines.place(row),
            Body::Table(table) => format!("line {}", table.rows[row].line),
            Body::Batch(batch) => format!("row {}", batch.rows_before + row as u64 + 1),
        };
        format!("{}, {place}", self.file)
    }

    /// What a row holds, at less cost than decoding it.
    pub fn hash_row(&self, row: usize, hasher: &mut impl Hasher) {
        match &self.body {
            Body::Json(lines) => hasher.write(&lines.bytes[lines.spans[row].1.clone()]),
            Body::Table(_) | Body::Batch(_) => self.decode(row).ok().hash(hasher),
        }
    }

    pub fn rows(&self) -> usize {
        match &self.body {
            Body::Json(lines) => lines.spans.len(),
            Body::Table(table) => table.rows.len(),
            Body::Batch(batch) => batch.columns.num_rows(),
        }
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        let rows = rows.min(self.rows());
        match &mut self.body {
            Body::Json(lines) => lines.spans.truncate(rows),
            Body::Table(table) => table.rows.truncate(rows),
            Body::Batch(batch) => batch.columns = batch.columns.slice(0, rows),
        }
    }

    fn decode(&self, row: usize) -> Result<Members<'_>> {
        match &self.body {
            Body::Json(lines) => lines.decode(row),
            Body::Table(table) => table.decode(row),
            Body::Batch(batch) => Ok(batch.decode(row)),
        }
    }
}
