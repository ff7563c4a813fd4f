//! One row of an input.

use std::borrow::Cow;

use anyhow::{Error, Result, anyhow};

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Cow<'a, str>),
    List(Vec<Value<'a>>),
    Object(Vec<(Cow<'a, str>, Value<'a>)>),
    /// A date, bytes or the like, with the name of its type.
    Other(String),
}

impl Value<'_> {
    /// What it is, in the words that messages use.
    pub fn describe(&self) -> String {
        match self {
            Value::Null => "null".into(),
            Value::Bool(value) => format!("the boolean {value}"),
            Value::Integer(value) => format!("the number {value}"),
            Value::Float(value) => format!("the number {value}"),
            Value::Text(_) => "text".into(),
            Value::List(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::Other(name) => name.clone(),
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }
}

/// A row's values, by the position of their role in the [`crate::Selection`].
pub struct Record<'a> {
    pub(crate) columns: &'a [String],
    pub(crate) values: Vec<Value<'a>>,
}

impl<'a> Record<'a> {
    pub fn text(&self, role: usize) -> Result<&str> {
        let value = &self.values[role];
        value.as_text().ok_or_else(|| mismatch(&self.columns[role], value, "text"))
    }

    /// A list whose every item `convert` accepts. `expected` says what those are.
    pub fn list<'s, T>(
        &'s self,
        role: usize,
        expected: &str,
        convert: impl Fn(&'s Value<'a>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let column = &self.columns[role];
        let Value::List(items) = &self.values[role] else {
            return Err(mismatch(column, &self.values[role], "a list"));
        };
        let item = |(index, item)| {
            convert(item).ok_or_else(|| mismatch(&format!("{column}[{index}]"), item, expected))
        };
        items.iter().enumerate().map(item).collect()
    }

    /// The name of a role's column.
    pub fn column(&self, role: usize) -> &str {
        &self.columns[role]
    }
}

fn mismatch(place: &str, found: &Value, expected: &str) -> Error {
    anyhow!("`{place}` is {}, and must be {expected}", found.describe())
}
