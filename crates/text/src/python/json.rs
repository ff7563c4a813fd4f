//! Python's `json.dumps`. Jinja's own filter would escape for HTML.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::{fault, float};

const DEEPEST: usize = 200;

/// The filter `tojson`.
pub fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let separators: Vec<String> = options.get::<Option<_>>("separators")?.unwrap_or_default();
    let mut dump = Dump {
        out: String::new(),
        comma: separators.first().map_or(if indent.is_some() { "," } else { ", " }, String::as_str),
        colon: separators.get(1).map_or(": ", String::as_str),
        indent,
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true),
        sorts_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
    };
    options.assert_all_used()?;
    dump.value(value, 0)?;
    Ok(dump.out)
}

/// [`to_json`] with no options.
pub fn dumps(value: &Value) -> Result<String, Error> {
    to_json(value, None, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

struct Dump<'a> {
    out: String,
    comma: &'a str,
    colon: &'a str,
    indent: Option<usize>,
    is_ascii: bool,
    sorts_keys: bool,
}

impl Dump<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > DEEPEST => return Err(fault("tojson's value is nested too deeply")),
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => self.out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}")?,
            ValueKind::Number => self.out.push_str(&float(value.clone().try_into()?)),
            ValueKind::String => self.text(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => self.items(value.try_iter()?, None, depth)?,
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                self.items(keys.into_iter(), Some(value), depth)?;
            }
            other => return Err(fault(format!("tojson cannot write a value that is {other}"))),
        }
        Ok(())
    }

    /// A list's items, or the keys of `map`.
    fn items(
        &mut self,
        items: impl Iterator<Item = Value>,
        map: Option<&Value>,
        depth: usize,
    ) -> Result<(), Error> {
        self.out.push(if map.is_some() { '{' } else { '[' });
        let mut is_empty = true;
        for mut item in items {
            if !std::mem::take(&mut is_empty) {
                self.out.push_str(self.comma);
            }
            self.new_line(depth + 1);
            if let Some(map) = map {
                self.text(&item.as_str().map_or_else(|| item.to_string().into(), std::borrow::Cow::from))?;
                self.out.push_str(self.colon);
                item = map.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(if map.is_some() { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(' ', width * depth));
        }
    }

    fn text(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(fault)?;
        if !self.is_ascii {
            self.out.push_str(&quoted);
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => self.out.push(byte.into()),
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}
