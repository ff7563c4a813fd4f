//! Some consecutive rows of one file, not yet decoded.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, anyhow, bail};
use arrow::array::RecordBatch;

use crate::filter::Filter;
use crate::json::Lines;
use crate::{Record, Value, parquet};

/// The columns to read and the rows to keep.
pub struct Selection {
    roles: Vec<&'static str>,
    /// Each role's column, then any others that the filter reads.
    pub(crate) columns: Vec<String>,
    filter: Option<Filter>,
    /// A line of JSON may lack a filter's column, but some line must have it.
    seen: Vec<AtomicBool>,
}

impl Selection {
    /// `roles` pairs each role with its column. `condition` is SQL.
    pub fn new(roles: Vec<(&'static str, String)>, condition: Option<&str>) -> Result<Self> {
        let (roles, mut columns): (Vec<_>, Vec<_>) = roles.into_iter().unzip();
        let filter = condition.map(|condition| Filter::new(condition, &mut columns)).transpose()?;
        let seen = columns.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Self { roles, columns, filter, seen })
    }

    /// Fails if no row visited so far had a column that the filter names.
    pub fn check_filter_columns(&self) -> Result<()> {
        match self.columns.iter().zip(&self.seen).find(|(_, seen)| !seen.load(Ordering::Relaxed)) {
            Some((column, _)) => bail!("no row has the column `{column}`, which --where names"),
            None => Ok(()),
        }
    }

    pub(crate) fn is_role(&self, column: usize) -> bool {
        column < self.roles.len()
    }

    pub(crate) fn mark_seen(&self, column: usize) {
        // Writing only once keeps the threads from fighting over a cache line.
        if !self.seen[column].load(Ordering::Relaxed) {
            self.seen[column].store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn missing<'a>(&self, column: usize, present: impl Iterator<Item = &'a str>) -> Error {
        let present: Vec<_> = present.take(30).map(|name| format!("`{name}`")).collect();
        let present = if present.is_empty() { "none".into() } else { present.join(", ") };
        let advice = match self.roles.get(column) {
            Some(role) => format!("name the right one with --column {role}=NAME"),
            None => "correct --where".into(),
        };
        anyhow!("it has no column `{}` (it has {present}); {advice}", self.columns[column])
    }
}

pub struct Chunk {
    pub(crate) file: Arc<str>,
    pub(crate) body: Body,
    /// About how many of the file's stored bytes it stands for.
    pub stored_bytes: u64,
}

pub(crate) enum Body {
    Lines(Lines),
    Batch { batch: RecordBatch, rows_before: u64 },
}

impl Chunk {
    /// What `visit` makes of each row, or `None` where the filter rejects it. An error names the file
    /// and the line or row.
    pub fn visit<T>(
        &self,
        selection: &Selection,
        visit: impl Fn(&Record) -> Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let decode = |row| self.decode(row, selection).with_context(|| self.place(row));
        let rows: Vec<Vec<Value>> = (0..self.rows()).map(decode).collect::<Result<_>>()?;
        let kept = match &selection.filter {
            Some(filter) => filter.apply(&rows).with_context(|| format!("--where fails on {}", self.file))?,
            None => vec![true; rows.len()],
        };
        let convert = |(row, (values, kept)): (usize, (_, bool))| {
            let record = Record { columns: &selection.columns, values };
            kept.then(|| visit(&record).with_context(|| self.place(row))).transpose()
        };
        rows.into_iter().zip(kept).enumerate().map(convert).collect()
    }

    pub(crate) fn rows(&self) -> usize {
        match &self.body {
            Body::Lines(lines) => lines.spans.len(),
            Body::Batch { batch, .. } => batch.num_rows(),
        }
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        match &mut self.body {
            Body::Lines(lines) => lines.spans.truncate(rows),
            Body::Batch { batch, .. } => *batch = batch.slice(0, rows.min(batch.num_rows())),
        }
    }

    fn decode(&self, row: usize, selection: &Selection) -> Result<Vec<Value<'_>>> {
        match &self.body {
            Body::Lines(lines) => lines.decode(row, selection),
            Body::Batch { batch, .. } => {
                Ok(selection.columns.iter().map(|name| parquet::value(&batch[name], row)).collect())
            }
        }
    }

    fn place(&self, row: usize) -> String {
        match &self.body {
            Body::Lines(lines) => format!("{}, line {}", self.file, lines.spans[row].0),
            Body::Batch { rows_before, .. } => format!("{}, row {}", self.file, rows_before + row as u64 + 1),
        }
    }
}
