//! Reading consecutive rows, row group by row group.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::part::Part;
use crate::{Kind, Row, decode};

/// About how many values, over all columns, are decoded at a time.
const BATCH_VALUES: u64 = 32 * 1024;

/// One of several readers, each of which decodes only every `count`th row group.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const ALL: Self = Self { index: 0, count: 1 };
}

/// A row group.
pub(crate) struct Group {
    pub part: Arc<Part>,
    /// Within its part, as is `first_in_part`.
    pub index: usize,
    pub first_in_part: u64,
    /// Among those of all parts.
    pub rows: Range<u64>,
    pub columns: Arc<[usize]>,
    pub values_per_row: u64,
    pub is_own: bool,
}

/// The row groups of `parts`, to be read for a kind that they have.
pub(crate) fn groups(
    parts: &[Arc<Part>],
    kind: Kind,
    with_others: bool,
    share: Share,
) -> Result<Vec<Arc<Group>>> {
    let (mut groups, mut end) = (Vec::new(), 0);
    for part in parts {
        let (schema, first) = (part.parquet.schema(), end);
        let needed = decode::columns(schema, kind)?;
        let sizes = part.parquet.group_rows().zip(part.values_per_row(&needed));
        let columns: Arc<[usize]> =
            if with_others { (0..schema.fields().len()).collect() } else { needed[..].into() };
        for (index, (rows, values_per_row)) in sizes.enumerate() {
            let (part, columns, is_own) =
                (part.clone(), columns.clone(), groups.len() % share.count == share.index);
            let (first_in_part, rows) = (end - first, end..end + rows);
            end = rows.end;
            groups.push(Arc::new(Group {
                part,
                index,
                first_in_part,
                rows,
                columns,
                values_per_row,
                is_own,
            }));
        }
    }
    Ok(groups)
}

/// Consecutive rows within one row group, numbered among those of all parts.
pub(crate) type Stretch = (Arc<Group>, Range<u64>);

/// `rows`, cut where row groups end.
pub(crate) fn stretches(groups: &[Arc<Group>], rows: Range<u64>) -> Vec<Stretch> {
    let within =
        |group: &Arc<Group>| (group.clone(), group.rows.start.max(rows.start)..group.rows.end.min(rows.end));
    groups.iter().map(within).filter(|(_, rows)| !rows.is_empty()).collect()
}

/// A row's place in a stream. All readers know its size, and one has the row.
pub(crate) struct Slot {
    pub row: Option<Row>,
    pub values: u64,
}

/// The rows of some stretches, one stretch after another. It ends at its first error.
pub(crate) struct Rows {
    kind: Kind,
    stretches: std::vec::IntoIter<Stretch>,
    /// What is left of the one being read.
    stretch: Option<Stretch>,
    reader: Option<ParquetRecordBatchReader>,
    batch: Option<RecordBatch>,
    next_in_batch: usize,
}

impl Rows {
    pub fn new(kind: Kind, stretches: Vec<Stretch>) -> Self {
        Self {
            kind,
            stretches: stretches.into_iter(),
            stretch: None,
            reader: None,
            batch: None,
            next_in_batch: 0,
        }
    }

    /// The next row, which is at `place` in `group`.
    fn decode(&mut self, group: &Group, place: u64) -> Result<Row> {
        if self.reader.is_none() {
            // The rows before it are decoded and dropped: the library's own skipping panics on a damaged page.
            (self.next_in_batch, self.batch) = (place as usize, None);
            let batch_rows = (BATCH_VALUES / group.values_per_row).clamp(1, 1024) as usize;
            self.reader = Some(group.part.parquet.read(group.index, &group.columns, batch_rows)?);
        }
        loop {
            if let Some(batch) = &self.batch {
                if self.next_in_batch < batch.num_rows() {
                    self.next_in_batch += 1;
                    let json_columns =
                        group.part.manifest.as_ref().map_or(&[][..], |manifest| &manifest.json_columns);
                    return decode::row(batch, self.next_in_batch - 1, self.kind, json_columns);
                }
                self.next_in_batch -= batch.num_rows();
            }
            let batch = self.reader.as_mut().and_then(Iterator::next);
            let batch = batch.context("the file is damaged: it has fewer rows than its footer says")?;
            self.batch = Some(batch.context("the file is damaged")?);
        }
    }
}

impl Iterator for Rows {
    type Item = Result<Slot>;

    fn next(&mut self) -> Option<Result<Slot>> {
        let (group, mut rows) = self.stretch.take().or_else(|| {
            self.reader = None;
            self.stretches.next()
        })?;
        let place = rows.next()? - group.rows.start;
        let row = group.is_own.then(|| self.decode(&group, place)).transpose();
        let row = row.with_context(|| {
            format!("{}, row {}", group.part.path.display(), group.first_in_part + place + 1)
        });
        let values = group.values_per_row;
        match row {
            Ok(_) => self.stretch = (!rows.is_empty()).then_some((group, rows)),
            Err(_) => self.stretches = Default::default(),
        }
        Some(row.map(|row| Slot { row, values }))
    }
}
