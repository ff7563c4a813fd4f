//! JSON Lines: one object on each line.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::{Selection, Value};

const CHUNK_BYTES: usize = 512 << 10;
const LONGEST_LINE: usize = 64 << 20;

/// Whole lines.
pub struct Lines {
    bytes: Vec<u8>,
    /// The number and place of each line that is not blank.
    pub spans: Vec<(u64, Range<usize>)>,
}

/// Cuts a stream into [`Lines`].
pub struct Splitter<R> {
    reader: R,
    /// The start of a line that the last chunk did not reach the end of.
    unfinished: Vec<u8>,
    line: u64,
    after_return: bool,
}

impl<R: Read> Splitter<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, unfinished: Vec::new(), line: 1, after_return: false }
    }

    pub fn next_lines(&mut self) -> Result<Option<Lines>> {
        let mut bytes = std::mem::take(&mut self.unfinished);
        loop {
            let start = bytes.len();
            ensure!(
                start <= LONGEST_LINE,
                "line {} is over {} MB; JSON Lines has one row on each line",
                self.line,
                LONGEST_LINE >> 20
            );
            bytes.reserve(CHUNK_BYTES);
            let read = self.reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut bytes);
            if read.with_context(|| format!("it is damaged or cut off after line {}", self.line - 1))? == 0 {
                return Ok((!bytes.is_empty()).then(|| self.number(bytes)));
            }
            if let Some(last) = memchr::memrchr2(b'\n', b'\r', &bytes[start..]) {
                self.unfinished = bytes.split_off(start + last + 1);
                return Ok(Some(self.number(bytes)));
            }
        }
    }

    fn number(&mut self, bytes: Vec<u8>) -> Lines {
        let (mut spans, mut start) = (Vec::new(), 0);
        for end in memchr::memchr2_iter(b'\n', b'\r', &bytes).chain([bytes.len()]) {
            if !bytes[start..end].trim_ascii().is_empty() {
                spans.push((self.line, start..end));
            }
            if let Some(&ending) = bytes.get(end) {
                let completes_return = self.after_return && ending == b'\n' && start == end;
                self.line += u64::from(!completes_return);
                self.after_return = ending == b'\r';
            }
            start = end + 1;
        }
        Lines { bytes, spans }
    }
}

impl Lines {
    pub fn decode(&self, row: usize, selection: &Selection) -> Result<Vec<Value<'_>>> {
        let bytes = &self.bytes[self.spans[row].1.clone()];
        let line = str::from_utf8(bytes).context("it is not UTF-8 text; save the file as UTF-8")?;
        // Files that each begin with a byte-order mark get joined end to end.
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim_start().starts_with('{') {
            bail!("it is not a JSON object; an input is Parquet, or JSON Lines with one object on each line");
        }
        let parsed = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
            match ["NaN", "Infinity"].into_iter().find(|word| rest.starts_with(word)) {
                Some(word) => anyhow!("it holds {word}, which JSON does not allow; write null in its place"),
                None => anyhow!("it is not one whole JSON object: {cause}"),
            }
        })?;
        let Value::Object(mut members) = parsed else { unreachable!("it starts with a brace") };
        let mut values: Vec<Value> = Vec::with_capacity(selection.columns.len());
        for (column, name) in selection.columns.iter().enumerate() {
            let earlier = selection.columns[..column].iter().position(|other| other == name);
            match members.iter_mut().rfind(|(key, _)| key == name) {
                Some((_, value)) => {
                    selection.mark_seen(column);
                    values.push(
                        earlier
                            .map_or_else(|| std::mem::replace(value, Value::Null), |at| values[at].clone()),
                    );
                }
                None if selection.is_role(column) => {
                    return Err(selection.missing(column, members.iter().map(|(key, _)| key.as_ref())));
                }
                None => values.push(Value::Null),
            }
        }
        Ok(values)
    }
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
        Ok(value.try_into().map_or(Value::Float(value as f64), Value::Integer))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value<'a>, E> {
        Ok(Value::Float(value))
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
