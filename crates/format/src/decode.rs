//! Arrow batches to checked rows.

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{Array, AsArray, RecordBatch, downcast_integer_array};
use arrow::datatypes::{ArrowNativeType, DataType, Schema};
use serde_json::{Map, Value};

use crate::{IGNORE, Kind, LabelledRow, PreferenceRow, PromptRow, Row, cell, type_name};

const MASK: &str = "attention_mask";

/// The positions in `schema` of the columns to read for `kind`, once their types are checked.
pub(crate) fn columns(schema: &Schema, kind: Kind) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &name in kind.required_columns().iter().chain(kind.optional_columns()) {
        let Some((index, field)) = schema.column_with_name(name) else {
            ensure!(
                !kind.required_columns().contains(&name),
                "it has no column `{name}`; a {kind} file needs {}",
                kind.required_columns().join(", ")
            );
            continue;
        };
        let actual = field.data_type();
        let (fits, expected) = match name {
            "prompt" | "target" => (matches!(actual, DataType::Utf8 | DataType::Null), "text"),
            _ => (
                matches!(actual, DataType::List(item) if item.data_type().is_integer()),
                "a list of integers",
            ),
        };
        ensure!(fits, "its column `{name}` is {}, and must be {expected}", type_name(actual));
        found.push(index);
    }
    Ok(found)
}

/// One row of a batch whose columns passed [`columns`].
pub(crate) fn row(batch: &RecordBatch, index: usize, kind: Kind, json_columns: &[String]) -> Result<Row> {
    let cells = Cells { batch, index };
    Ok(match kind {
        Kind::Prompts => Row::Prompt(PromptRow {
            prompt: cells.text("prompt"),
            prompt_ids: cells.ids("prompt_ids")?,
            target: cells.text("target"),
            other_columns: cells.others(kind, json_columns)?,
        }),
        Kind::Preference => Row::Preference(PreferenceRow {
            prompt_ids: cells.ids("prompt_ids")?,
            chosen_ids: cells.ids("chosen_ids")?,
            rejected_ids: cells.ids("rejected_ids")?,
        }),
        Kind::Stepwise | Kind::Sft => {
            let (input_ids, labels) = (cells.ids("input_ids")?, cells.labels(kind)?);
            let (ids, count) = (input_ids.len(), labels.len());
            ensure!(ids == count, "`input_ids` has {ids} values and `labels` has {count}; they must match");
            ensure!(labels.iter().any(|&label| label != IGNORE), "every label is {IGNORE}: nothing to learn");
            Row::Labelled(LabelledRow { input_ids, labels })
        }
    })
}

struct Cells<'a> {
    batch: &'a RecordBatch,
    index: usize,
}

impl Cells<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let column = self.batch.column_by_name(name)?.as_string_opt::<i32>()?;
        column.is_valid(self.index).then(|| column.value(self.index).to_owned())
    }

    fn others(&self, kind: Kind, json_columns: &[String]) -> Result<Map<String, Value>> {
        let names = self.batch.schema_ref().fields().iter().map(|field| field.name());
        let others = names.zip(self.batch.columns()).filter(|(name, _)| !kind.knows(name));
        others
            .map(|(name, column)| {
                let value = cell::json(column, self.index).and_then(|value| match value {
                    Value::String(text) if json_columns.contains(name) => Ok(serde_json::from_str(&text)?),
                    value => Ok(value),
                });
                Ok((name.clone(), value.with_context(|| format!("cannot read `{name}`"))?))
            })
            .collect()
    }

    fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let column = self.batch.column_by_name(name).and_then(|column| column.as_list_opt::<i32>());
        let column = column.with_context(|| format!("`{name}` is not a list"))?;
        ensure!(column.is_valid(self.index), "`{name}` is null");
        let list = column.value(self.index);
        ensure!(list.null_count() == 0, "`{name}` holds a null");
        let list = list.as_ref();
        downcast_integer_array!(
            list => Ok(list.values().iter().map(|value| value.to_i64().unwrap_or(i64::MAX)).collect()),
            other => bail!("`{name}` is a list of {}", type_name(other)),
        )
    }

    /// A list without its padding, which is where the attention mask is 0.
    fn unpadded(&self, name: &str) -> Result<Vec<i64>> {
        let mut values = self.integers(name)?;
        if self.batch.column_by_name(MASK).is_some() {
            let mask = self.integers(MASK)?;
            let (count, masks) = (values.len(), mask.len());
            ensure!(count == masks, "`{name}` has {count} values and `{MASK}` has {masks}; they must match");
            if let Some(other) = mask.iter().find(|value| !matches!(value, 0 | 1)) {
                bail!("`{MASK}` holds {other}, and may hold only 0 and 1");
            }
            let mut mask = mask.into_iter();
            values.retain(|_| mask.next() == Some(1));
        }
        Ok(values)
    }

    fn ids(&self, name: &str) -> Result<Vec<u32>> {
        let values = self.unpadded(name)?;
        ensure!(!values.is_empty(), "`{name}` is empty");
        match values.iter().find(|&&id| !is_id(id)) {
            Some(id) if *id < 0 => bail!("`{name}` holds the negative id {id}"),
            Some(id) => bail!("`{name}` holds {id}, which is too large for a token id"),
            None => Ok(values.iter().map(|&id| id as u32).collect()),
        }
    }

    fn labels(&self, kind: Kind) -> Result<Vec<i32>> {
        let values = self.unpadded("labels")?;
        let (is_learned, allowed): (fn(i64) -> bool, _) = match kind {
            Kind::Stepwise => (|label| matches!(label, 0 | 1), "0, 1"),
            _ => (is_id, "a token id"),
        };
        match values.iter().find(|&&label| label != i64::from(IGNORE) && !is_learned(label)) {
            Some(label) => bail!("`labels` holds {label}, and a {kind} label is {allowed} or {IGNORE}"),
            None => Ok(values.iter().map(|&label| label as i32).collect()),
        }
    }
}

fn is_id(value: i64) -> bool {
    (0..=i64::from(i32::MAX)).contains(&value)
}
