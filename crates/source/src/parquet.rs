//! Parquet.

use std::fs::File;

use anyhow::{Context, Result};
use arrow::array::{Array, AsArray, downcast_integer_array};
use arrow::datatypes::{ArrowNativeType, DataType, Float32Type, Float64Type};
use rlhf_format::{ParquetFile, type_name};

use crate::chunk::Body;
use crate::input::{Emit, Flow};
use crate::{Selection, Value};

const CHUNK_BYTES: u64 = 1 << 20;
/// Bounds a chunk of repeated texts, which are small in the file and large in memory.
const CHUNK_ROWS: u64 = 2048;

/// Emits batches of the selected columns, each with its share of the file's bytes.
pub fn read(file: File, selection: &Selection, emit: Emit) -> Result<Flow> {
    let length = file.metadata()?.len();
    let file = ParquetFile::new(file)?;
    let mut columns = Vec::new();
    for (column, name) in selection.columns.iter().enumerate() {
        let names = file.schema().fields().iter().map(|field| field.name().as_str());
        columns.push(file.schema().index_of(name).map_err(|_| selection.missing(column, names))?);
        selection.mark_seen(column);
    }
    let stored_per_row = length / file.group_rows().sum::<u64>().max(1);
    let mut rows_before = 0;
    for (group, rows) in file.group_rows().enumerate() {
        let row_bytes = file.metadata().row_group(group).total_byte_size().unsigned_abs() / rows.max(1);
        let batch_rows = (CHUNK_BYTES / row_bytes.max(1)).clamp(1, CHUNK_ROWS) as usize;
        for batch in file.read(group, &columns, batch_rows)? {
            let batch = batch.with_context(|| format!("it is damaged after row {rows_before}"))?;
            let rows = batch.num_rows() as u64;
            if emit(Body::Batch { batch, rows_before }, rows * stored_per_row).is_break() {
                return Ok(Flow::Break(()));
            }
            rows_before += rows;
        }
    }
    Ok(Flow::Continue(()))
}

pub fn value(array: &dyn Array, row: usize) -> Value<'_> {
    if array.is_null(row) {
        return Value::Null;
    }
    downcast_integer_array!(
        array => Value::Integer(array.value(row).to_i64().unwrap_or(i64::MAX)),
        DataType::Null => Value::Null,
        DataType::Boolean => Value::Bool(array.as_boolean().value(row)),
        DataType::Float32 => Value::Float(array.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => Value::Float(array.as_primitive::<Float64Type>().value(row)),
        DataType::Utf8 => Value::Text(array.as_string::<i32>().value(row).into()),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let items = list.offsets()[row].as_usize()..list.offsets()[row + 1].as_usize();
            Value::List(items.map(|item| value(list.values(), item)).collect())
        }
        DataType::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            Value::Object(members.map(|(field, column)| (field.name().into(), value(column, row))).collect())
        }
        other => Value::Other(type_name(other)),
    )
}
