//! A cell of any Arrow type as JSON, and back.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use serde_json::{Map, Value};

/// The type that holds all of a column's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CellType {
    Null,
    Boolean,
    Integer,
    Float,
    Text,
    /// Text that spells any value.
    Json,
}

impl CellType {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.is_i64() => Self::Integer,
            Value::Number(number) if number.is_f64() => Self::Float,
            Value::String(_) => Self::Text,
            _ => Self::Json,
        }
    }

    /// The type that holds the values of both.
    pub fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, only) | (only, Self::Null) => only,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ if self == other => self,
            _ => Self::Json,
        }
    }

    pub(crate) fn array<'a>(self, values: impl Iterator<Item = &'a Value>) -> ArrayRef {
        match self {
            Self::Boolean => Arc::new(BooleanArray::from_iter(values.map(Value::as_bool))),
            Self::Integer => Arc::new(Int64Array::from_iter(values.map(Value::as_i64))),
            Self::Float => Arc::new(Float64Array::from_iter(values.map(Value::as_f64))),
            Self::Null | Self::Text => Arc::new(StringArray::from_iter(values.map(Value::as_str))),
            Self::Json => Arc::new(StringArray::from_iter(
                values.map(|value| (!value.is_null()).then(|| value.to_string())),
            )),
        }
    }
}

/// Dates, times and bytes become text, as JSON has no type for them; NaN becomes null.
pub(crate) fn json(column: &ArrayRef, index: usize) -> Result<Value> {
    if column.data_type() == &DataType::Null || column.is_null(index) {
        return Ok(Value::Null);
    }
    Ok(match column.data_type() {
        DataType::List(_) => {
            let items = column.as_list::<i32>().value(index);
            (0..items.len()).map(|item| json(&items, item)).collect::<Result<_>>()?
        }
        DataType::Struct(fields) => {
            let members = fields.iter().zip(column.as_struct().columns());
            let members = members.map(|(field, member)| Ok((field.name().clone(), json(member, index)?)));
            members.collect::<Result<Map<_, _>>>()?.into()
        }
        DataType::Map(..) => {
            let pairs = column.as_map().value(index);
            let pair = |at| Ok((array_value_to_string(pairs.column(0), at)?, json(pairs.column(1), at)?));
            (0..pairs.len()).map(pair).collect::<Result<Map<_, _>>>()?.into()
        }
        // Parquet's only zone is UTC, whose name Arrow cannot print without a zone database.
        DataType::Timestamp(unit, Some(_)) => {
            let plain = cast(&column.slice(index, 1), &DataType::Timestamp(*unit, None))?;
            format!("{}Z", array_value_to_string(&plain, 0)?).into()
        }
        other if other.is_numeric() || other == &DataType::Boolean => {
            array_value_to_string(column, index)?.parse().unwrap_or(Value::Null)
        }
        _ => array_value_to_string(column, index)?.into(),
    })
}
