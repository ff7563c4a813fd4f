//! One column of a row, taken as the type that is needed. An error names the column.

use std::borrow::Cow;

use anyhow::{Error, Result, anyhow, ensure};

use crate::{Value, json};

/// A value, with the column that it is in.
#[derive(Clone, Copy)]
pub struct Field<'r> {
    pub column: &'r str,
    pub value: &'r Value<'r>,
}

impl<'r> Field<'r> {
    /// Its text, or the spelling of a number or a boolean.
    pub fn text(self) -> Result<Cow<'r, str>> {
        self.value.as_text().ok_or_else(|| self.mismatch("text"))
    }

    /// The value, or the list or object that its text spells in JSON.
    pub fn structure(self) -> Result<Cow<'r, Value<'r>>> {
        let Some(text) = self.value.as_str().filter(|text| text.trim_start().starts_with(['[', '{'])) else {
            return Ok(Cow::Borrowed(self.value));
        };
        json::parse(text).map(Cow::Owned).map_err(|error| {
            let is_python = ["['", "{'", "[True", "[False"].iter().any(|sign| text.contains(sign));
            let cause = if is_python {
                "it is Python's notation; write it with json.dumps".into()
            } else {
                error.to_string()
            };
            anyhow!("`{}` is not JSON: {cause}", self.column)
        })
    }

    /// A list whose every item `convert` accepts. `expected` says what those are.
    pub fn list<T>(self, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Vec<T>> {
        let Value::List(items) = &*self.structure()? else { return Err(self.mismatch("a list")) };
        let item = |(index, value)| {
            convert(value).ok_or_else(|| {
                Field { column: &format!("{}[{index}]", self.column), value }.mismatch(expected)
            })
        };
        items.iter().enumerate().map(item).collect()
    }

    pub fn to_json(self) -> Result<serde_json::Value> {
        ensure!(
            !matches!(self.value, Value::Other(_)),
            self.mismatch("text, a number, a boolean, a list or an object")
        );
        Ok(self.value.to_json())
    }

    pub fn mismatch(self, expected: &str) -> Error {
        anyhow!("`{}` is {}, and must be {expected}", self.column, self.value.describe())
    }
}
