//! JSON text to values that borrow from it.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, anyhow};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::Value;

/// The parser does not say how a number was written, so [`parse`] fills that in afterwards.
const UNSPELLED: Value = Value::Decimal(Cow::Borrowed(""));

pub fn parse(text: &str) -> Result<Value<'_>> {
    let mut value = serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        let rest = text.get(error.column().saturating_sub(1)..).unwrap_or_default();
        match ["NaN", "Infinity"].into_iter().find(|word| rest.starts_with(word)) {
            Some(word) => anyhow!("it holds {word}, which JSON does not allow; write null in its place"),
            None if cause.starts_with("recursion limit") => anyhow!("it is nested over 127 levels deep"),
            None => anyhow!("it is not one whole JSON object: {cause}"),
        }
    })?;
    spell(&mut value, &mut 0, &mut numbers(text));
    Ok(value)
}

/// `passed` counts the integers since the last decimal, so that text without one is never scanned.
fn spell<'a>(value: &mut Value<'a>, passed: &mut usize, numbers: &mut impl Iterator<Item = &'a str>) {
    match value {
        Value::Integer(_) => *passed += 1,
        Value::Decimal(spelling) => {
            *spelling = numbers.nth(std::mem::take(passed)).unwrap_or_default().into()
        }
        Value::List(items) => items.iter_mut().for_each(|item| spell(item, passed, numbers)),
        Value::Object(members) => members.iter_mut().for_each(|(_, item)| spell(item, passed, numbers)),
        _ => {}
    }
}

/// Each number of valid JSON, as it is written.
fn numbers(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        loop {
            rest = &rest[rest.bytes().position(|byte| matches!(byte, b'"' | b'-' | b'0'..=b'9'))?..];
            let Some(mut inside) = rest.strip_prefix('"') else {
                let end = rest
                    .find(|c| !matches!(c, '0'..='9' | '-' | '+' | '.' | 'e' | 'E'))
                    .unwrap_or(rest.len());
                let number;
                (number, rest) = rest.split_at(end);
                return Some(number);
            };
            rest = loop {
                let at = memchr::memchr2(b'"', b'\\', inside.as_bytes())?;
                if inside.as_bytes()[at] == b'"' {
                    break &inside[at + 1..];
                }
                inside = &inside[at + 2..];
            };
        }
    })
}

impl<'a> Deserialize<'a> for Value<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

/// Unlike `serde_json::Value`, copies only the strings that have escapes.
struct AnyValue;

impl<'a> Visitor<'a> for AnyValue {
    type Value = Value<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value<'a>, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value<'a>, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value<'a>, E> {
        Ok(Value::Integer(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value<'a>, E> {
        Ok(value.try_into().map_or(UNSPELLED, Value::Integer))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value<'a>, E> {
        Ok(UNSPELLED)
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Value<'a>, E> {
        Ok(Value::Text(Cow::Borrowed(text)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value<'a>, E> {
        Ok(Value::Text(Cow::Owned(text.into())))
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> Result<Value<'a>, S::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Value<'a>, M::Error> {
        let mut members = Vec::new();
        while let Some((Value::Text(key), value)) = map.next_entry()? {
            members.push((key, value));
        }
        Ok(Value::Object(members))
    }
}
