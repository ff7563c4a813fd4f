//! Parquet and Arrow.

use std::borrow::Cow;
use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{
    Array, AsArray, RecordBatch, RecordBatchReader, downcast_dictionary_array, downcast_integer_array,
};
use arrow::datatypes::{ArrowNativeType, DataType, Field, Float32Type, Float64Type, Schema};
use arrow::ipc::reader::{FileReader, StreamReader};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use rlhf_format::{ParquetFile, type_name};

use crate::chunk::{Body, Emit, Flow};
use crate::value::Members;
use crate::{Selection, Value, json};

const BATCH_BYTES: u64 = 1 << 20;
/// Bounds a chunk of repeated texts, which are small in the file and large in memory.
const BATCH_ROWS: u64 = 2048;

pub struct Batch {
    pub columns: RecordBatch,
    /// The file's other columns, which count as null.
    unread: Arc<[String]>,
    pub rows_before: u64,
}

impl Batch {
    pub fn decode(&self, row: usize) -> Members<'_> {
        let read = self.columns.schema_ref().fields().iter().zip(self.columns.columns());
        let read = read.map(|(field, column)| (field.name().into(), typed(field, column, row)));
        read.chain(self.unread.iter().map(|name| (name.into(), Value::Null))).collect()
    }
}

/// Cuts one file's batches into chunks.
struct Sender<'a> {
    read: Vec<usize>,
    unread: Arc<[String]>,
    rows_before: u64,
    emit: Emit<'a>,
}

impl<'a> Sender<'a> {
    fn new(schema: &Schema, selection: &Selection, emit: Emit<'a>) -> Self {
        let is_read = |column: &usize| selection.reads_all || selection.wants(schema.field(*column).name());
        let (read, unread): (Vec<_>, Vec<_>) = (0..schema.fields().len()).partition(is_read);
        let unread = unread.into_iter().map(|column| schema.field(column).name().clone()).collect();
        Self { read, unread, rows_before: 0, emit }
    }

    fn send(&mut self, columns: RecordBatch) -> Flow {
        let rows_before = self.rows_before;
        self.rows_before += columns.num_rows() as u64;
        (self.emit)(Body::Batch(Batch { columns, unread: self.unread.clone(), rows_before }))
    }

    fn damaged(&self) -> String {
        format!("it is damaged or cut off after row {}", self.rows_before)
    }
}

fn chunk_rows(bytes: u64, rows: u64) -> usize {
    (BATCH_BYTES / (bytes / rows.max(1)).max(1)).clamp(1, BATCH_ROWS) as usize
}

pub fn read_parquet(file: File, selection: &Selection, consumed: &Cell<u64>, emit: Emit) -> Result<Flow> {
    let length = file.metadata()?.len();
    let file = ParquetFile::new(file)?;
    let mut sender = Sender::new(file.schema(), selection, emit);
    let stored_per_row = length / file.group_rows().sum::<u64>().max(1);
    for (group, rows) in file.group_rows().enumerate() {
        let bytes = file.metadata().row_group(group).total_byte_size().unsigned_abs();
        for batch in file.read(group, &sender.read, chunk_rows(bytes, rows))? {
            let batch = batch.with_context(|| sender.damaged())?;
            consumed.set(batch.num_rows() as u64 * stored_per_row);
            if sender.send(batch).is_break() {
                return Ok(Flow::Break(()));
            }
        }
    }
    Ok(Flow::Continue(()))
}

pub fn read_arrow_file(file: File, selection: &Selection, emit: Emit) -> Result<Flow> {
    read_arrow(FileReader::try_new_buffered(file, None).context("it is damaged or cut off")?, selection, emit)
}

/// What `save_to_disk` writes.
pub fn read_arrow_stream(stream: impl Read, selection: &Selection, emit: Emit) -> Result<Flow> {
    read_arrow(
        StreamReader::try_new_buffered(stream, None).context("it is damaged or cut off")?,
        selection,
        emit,
    )
}

fn read_arrow(batches: impl RecordBatchReader, selection: &Selection, emit: Emit) -> Result<Flow> {
    let mut sender = Sender::new(&batches.schema(), selection, emit);
    for batch in batches {
        let batch = batch.and_then(|batch| batch.project(&sender.read)).with_context(|| sender.damaged())?;
        let sizes =
            batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0));
        let rows = batch.num_rows();
        let step = chunk_rows(sizes.sum::<usize>() as u64, rows as u64);
        if (0..rows).step_by(step).any(|at| sender.send(batch.slice(at, step.min(rows - at))).is_break()) {
            return Ok(Flow::Break(()));
        }
    }
    Ok(Flow::Continue(()))
}

/// `datasets` stores values whose shape varies from row to row as JSON.
fn typed<'a>(field: &Field, array: &'a dyn Array, row: usize) -> Value<'a> {
    match value(array, row) {
        Value::Text(Cow::Borrowed(text)) if field.extension_type_name() == Some("arrow.json") => {
            json::parse(text).unwrap_or(Value::Text(text.into()))
        }
        plain => plain,
    }
}

fn value(array: &dyn Array, row: usize) -> Value<'_> {
    if array.is_null(row) {
        return Value::Null;
    }
    // pandas writes NaN for a missing value.
    let decimal =
        |spelling: String| if spelling == "NaN" { Value::Null } else { Value::Decimal(spelling.into()) };
    let list = |field, items, range: Range<usize>| {
        Value::List(range.map(|item| typed(field, items, item)).collect())
    };
    downcast_integer_array!(
        array => array.value(row).to_i64().map_or_else(|| decimal(array.value(row).to_string()), Value::Integer),
        DataType::Null => Value::Null,
        DataType::Boolean => Value::Bool(array.as_boolean().value(row)),
        DataType::Float32 => decimal(format!("{:?}", array.as_primitive::<Float32Type>().value(row))),
        DataType::Float64 => decimal(format!("{:?}", array.as_primitive::<Float64Type>().value(row))),
        DataType::Utf8 => Value::Text(array.as_string::<i32>().value(row).into()),
        DataType::LargeUtf8 => Value::Text(array.as_string::<i64>().value(row).into()),
        DataType::Utf8View => Value::Text(array.as_string_view().value(row).into()),
        DataType::List(item) => list(item, array.as_list::<i32>().values(), span(array.as_list::<i32>().offsets(), row)),
        DataType::LargeList(item) => list(item, array.as_list::<i64>().values(), span(array.as_list::<i64>().offsets(), row)),
        DataType::FixedSizeList(item, size) => {
            list(item, array.as_fixed_size_list().values(), row * size.as_usize()..(row + 1) * size.as_usize())
        }
        DataType::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            let members = members.map(|(field, column)| (field.name().into(), typed(field, column, row)));
            // Every row has every row's keys, and those that it never had are null.
            Value::Object(members.filter(|(_, value)| !value.is_null()).collect())
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let key = |at| value(map.keys(), at).as_text().unwrap_or_default().into_owned().into();
            Value::Object(span(map.offsets(), row).map(|at| (key(at), value(map.values(), at))).collect())
        }
        DataType::Dictionary(..) => downcast_dictionary_array!(
            array => array.key(row).map_or(Value::Null, |key| value(array.values(), key)),
            _ => Value::Null,
        ),
        other => {
            let printed = ArrayFormatter::try_new(array, &FormatOptions::new()).and_then(|cells| cells.value(row).try_to_string());
            match printed {
                Ok(text) if other.is_numeric() => decimal(text),
                Ok(text) if other.is_temporal() => Value::Text(text.into()),
                _ => Value::Other(type_name(other)),
            }
        }
    )
}

fn span(offsets: &[impl ArrowNativeType], row: usize) -> Range<usize> {
    offsets[row].as_usize()..offsets[row + 1].as_usize()
}
