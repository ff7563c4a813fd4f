//! `--where`, evaluated by polars.

use anyhow::{Context, Result, anyhow, bail, ensure};
use polars::prelude::{AnyValue, Column, DataFrame, DataType, Expr, Field, IntoLazy, Series};
use rlhf_format::UsageError;

use crate::{Record, Value, json};

pub struct Filter {
    condition: Expr,
    /// The columns that it reads.
    pub columns: Vec<String>,
}

impl Filter {
    pub fn new(sql: &str) -> Result<Self> {
        let condition = polars::sql::sql_expr(sql)
            .map_err(|error| UsageError(format!("--where is not an SQL condition: {error}")))?;
        // It sees a chunk at a time, so an average would silently be the chunk's.
        ensure!(
            !condition.into_iter().any(spans_rows),
            UsageError(
                "--where tests each row by itself, so it takes no aggregate, window or subquery".into()
            )
        );
        let mut names: Vec<_> =
            condition.clone().meta().root_names().iter().map(|name| name.to_string()).collect();
        names.sort();
        names.dedup();
        Ok(Self { condition, columns: names })
    }

    /// Whether each row passes. As in SQL, a null does not.
    pub fn apply(&self, rows: &[Result<Record>]) -> Result<Vec<bool>> {
        // CSV does not say whether 12 is a number or text, so the condition decides.
        self.test(rows, true).or_else(|error| self.test(rows, false).map_err(|_| error))
    }

    fn test(&self, rows: &[Result<Record>], types_cells: bool) -> Result<Vec<bool>> {
        let column = |name: &String| {
            let fields = rows.iter().map(|row| row.as_ref().map_or(Ok(None), |row| row.column(name)));
            let fields: Vec<_> = fields.collect::<Result<_>>()?;
            let values = fields.iter().map(|field| field.map_or(&Value::Null, |field| field.value));
            let typed: Option<Vec<_>> =
                values.clone().map(|value| typed_cell(value).filter(|_| types_cells)).collect();
            let series = typed.map_or_else(|| series(name, values), |typed| series(name, typed.iter()));
            Ok(Column::from(series.with_context(|| format!("the column `{name}`"))?))
        };
        let columns: Vec<Column> = self.columns.iter().map(column).collect::<Result<_>>()?;
        let evaluate = |guess: &DataType| {
            let typed = |column: &Column| match column.dtype() {
                DataType::Null => Column::full_null(column.name().clone(), rows.len(), guess),
                _ => column.clone(),
            };
            let frame = DataFrame::new(rows.len(), columns.iter().map(typed).collect())?;
            frame.lazy().with_column(self.condition.clone().alias("--where")).collect()
        };
        // A column that is null throughout this chunk shows no type, and functions on text or lists need one.
        let guesses = [DataType::String, DataType::List(Box::new(DataType::Null))];
        let result = evaluate(&DataType::Null)
            .or_else(|error| guesses.iter().find_map(|guess| evaluate(guess).ok()).ok_or(error));
        let result =
            result.map_err(|error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default()))?;
        let verdicts = result.column("--where")?;
        match verdicts.dtype() {
            DataType::Null => Ok(vec![false; rows.len()]),
            DataType::Boolean => Ok(verdicts.bool()?.iter().map(|verdict| verdict == Some(true)).collect()),
            other => bail!("it gives {other}, not true or false"),
        }
    }
}

fn spans_rows(part: &Expr) -> bool {
    match part {
        // The list after IN is an aggregate of constants.
        Expr::Agg(_) => !part.clone().meta().root_names().is_empty(),
        _ => matches!(part, Expr::Len | Expr::Over { .. } | Expr::SubPlan(..) | Expr::Selector(_)),
    }
}

/// What a CSV cell spells, unless that is only text.
fn typed_cell<'a>(value: &Value<'a>) -> Option<Value<'a>> {
    match *value {
        Value::Null | Value::Cell("") => Some(Value::Null),
        Value::Cell(text) => match text.trim().to_lowercase().parse() {
            Ok(verdict) => Some(Value::Bool(verdict)),
            // JSON has no `.5` or `+1`, and `007` is no number to anyone who typed it.
            Err(_) if text.starts_with(['.', '+']) || text.starts_with("-.") => {
                value.as_number().map(|_| Value::Decimal(text.trim().into()))
            }
            Err(_) => json::parse(text).ok().filter(|value| value.as_str().is_none()),
        },
        _ => None,
    }
}

fn series<'a>(name: &str, values: impl Iterator<Item = &'a Value<'a>>) -> Result<Series> {
    let values: Vec<_> = values.map(any_value).collect::<Result<_>>()?;
    Ok(Series::from_any_values(name.into(), &values, false)?)
}

fn any_value<'a>(value: &'a Value<'a>) -> Result<AnyValue<'a>> {
    Ok(match value {
        Value::Null | Value::Cell("") => AnyValue::Null,
        Value::Bool(value) => AnyValue::Boolean(*value),
        Value::Integer(value) => AnyValue::Int64(*value),
        Value::Decimal(spelling) => AnyValue::Float64(spelling.parse()?),
        Value::Cell(text) => AnyValue::String(text),
        Value::Text(text) => AnyValue::String(text),
        Value::List(items) => AnyValue::List(series("", items.iter())?),
        Value::Object(members) => {
            let values: Vec<_> = members.iter().map(|(_, value)| any_value(value)).collect::<Result<_>>()?;
            let field = |((name, _), value): (&(std::borrow::Cow<str>, _), &AnyValue)| {
                Field::new(name.as_ref().into(), value.dtype())
            };
            let fields = members.iter().zip(&values).map(field).collect();
            AnyValue::StructOwned(Box::new((values, fields)))
        }
        Value::Other(name) => {
            bail!("it is {name}; only text, numbers, booleans, lists and objects can be tested")
        }
    })
}
