//! One value of a row, whatever format it came from.

use std::borrow::Cow;

use serde_json::Value as Json;

pub(crate) type Members<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// Any other number, as it was spelled.
    Decimal(Cow<'a, str>),
    Text(Cow<'a, str>),
    /// A CSV cell: text that may also spell a number, a boolean or JSON.
    Cell(&'a str),
    List(Vec<Value<'a>>),
    Object(Members<'a>),
    /// Bytes or the like, with the name of their type.
    Other(String),
}

impl<'a> Value<'a> {
    /// What it is, in the words that messages use.
    pub fn describe(&self) -> String {
        const QUOTED: usize = 40;
        match self {
            Value::Null => "null".into(),
            Value::Bool(value) => format!("the boolean {value}"),
            Value::Integer(value) => format!("the number {value}"),
            Value::Decimal(value) => format!("the number {value}"),
            Value::Text(_) | Value::Cell(_) => match self.as_str() {
                Some(text) if text.len() <= QUOTED => format!("the text {text:?}"),
                _ => "text".into(),
            },
            Value::List(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::Other(name) => name.clone(),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    /// Null, or an empty cell, which is how CSV writes that.
    pub fn is_missing(&self) -> bool {
        matches!(self, Value::Null | Value::Cell(""))
    }

    /// Null, or text that is all spaces.
    pub fn is_blank(&self) -> bool {
        self.is_null() || self.as_str().is_some_and(|text| text.trim_start().is_empty())
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Value::Text(text) => Some(text),
            Value::Cell(text) => Some(text),
            _ => None,
        }
    }

    /// Text, or the spelling of a number or a boolean.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Value::Bool(value) => Some(value.to_string().into()),
            Value::Integer(value) => Some(value.to_string().into()),
            Value::Decimal(spelling) => Some(spelling.as_ref().into()),
            _ => self.as_str().map(Into::into),
        }
    }

    /// A finite number, or text that spells one.
    pub fn as_number(&self) -> Option<f64> {
        match self {
            Value::Integer(value) => Some(*value as f64),
            _ => self.as_text()?.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        }
    }

    /// A label, in any of its usual spellings.
    pub fn as_verdict(&self) -> Option<bool> {
        match (self, self.as_number()) {
            (Value::Bool(verdict), _) => Some(*verdict),
            (_, Some(number)) => {
                [(0.0, false), (1.0, true)].iter().find(|pair| pair.0 == number).map(|pair| pair.1)
            }
            _ => match self.as_str()?.trim().to_lowercase().as_str() {
                "true" | "+" | "yes" | "correct" => Some(true),
                "false" | "-" | "no" | "incorrect" => Some(false),
                _ => None,
            },
        }
    }

    /// An object's member, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Value<'a>> {
        let Value::Object(members) = self else { return None };
        members.iter().rfind(|(name, _)| name == key).map(|(_, value)| value).filter(|value| !value.is_null())
    }

    pub fn to_json(&self) -> Json {
        match self {
            Value::Null | Value::Other(_) => Json::Null,
            Value::Bool(value) => (*value).into(),
            Value::Integer(value) => (*value).into(),
            Value::Decimal(spelling) => spelling.parse().unwrap_or_else(|_| spelling.as_ref().into()),
            Value::Text(_) | Value::Cell(_) => self.as_str().into(),
            Value::List(items) => items.iter().map(Value::to_json).collect(),
            Value::Object(members) => object(members),
        }
    }
}

pub(crate) fn object(members: &Members) -> Json {
    members.iter().map(|(name, value)| (name.as_ref(), value.to_json())).collect()
}
