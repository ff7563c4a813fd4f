//! JSON that is not one row to a line: a list of rows, indented rows, or an object that has the list.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{self, Deserializer as _, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use crate::chunk::{Body, Emit, Flow};
use crate::lines::Lines;
use crate::{CHUNK_BYTES, LONGEST_ROW, NOT_UTF8, Selection};

/// Where an object may list the rows.
const ROWS_KEYS: [&str; 4] = ["examples", "data", "rows", "instances"];

/// What stands at the top, once or several times over.
pub enum Shape {
    Lists,
    Objects,
}

impl Shape {
    /// `None` for JSON Lines. `head` has the first line, unless that opens a list.
    pub fn of(head: &[u8], selection: &Selection) -> Option<Self> {
        let head = head.trim_ascii_start();
        let line = head[..memchr::memchr2(b'\n', b'\r', head).unwrap_or(head.len())].trim_ascii_end();
        let lists_rows = || {
            let first = Deserializer::from_slice(line).into_iter::<&RawValue>().next();
            first.is_some_and(|first| first.is_ok_and(|first| listed(first, selection).is_some()))
        };
        match (line.first()?, line.last()?) {
            (b'[', _) => Some(Self::Lists),
            (b'{', b'{' | b'[' | b',') => Some(Self::Objects),
            _ => lists_rows().then_some(Self::Objects),
        }
    }
}

/// Fails for the forms in which pandas writes a table unless it is asked for records.
pub fn check_is_by_rows(head: &[u8]) -> Result<()> {
    let start: Vec<u8> = head.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(200).collect();
    let first_value = start.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default();
    let is_split =
        start.starts_with(br#"{"columns":["#) && memchr::memmem::find(head, br#""index":"#).is_some();
    let is_other =
        start.starts_with(br#"{"0":{"#) || start.starts_with(b"{") && first_value.starts_with(br#"{"0":"#);
    ensure!(
        !is_split && !is_other,
        "it is a table that pandas wrote by columns or by index; write it with orient=\"records\""
    );
    Ok(())
}

/// The rows that an object lists, unless it is a row itself.
fn listed<'a>(object: &'a RawValue, selection: &Selection) -> Option<Vec<&'a RawValue>> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(object.get()).ok()?;
    let list = ROWS_KEYS.iter().find_map(|&key| members.get(key))?;
    serde_json::from_str(list.get()).ok().filter(|_| !members.keys().any(|name| selection.wants(name)))
}

pub fn read(text: impl Read, shape: Shape, selection: &Selection, emit: Emit) -> Result<Flow> {
    let meter = Meter { line: Cell::new(1), row_bytes: Cell::new(0) };
    let mut parser = Deserializer::from_reader(Metered { text: BufReader::new(text), meter: &meter });
    let mut rows = Rows { lines: Lines::default(), count: 0, flow: Flow::Continue(()), meter: &meter, emit };
    let mut parse = || {
        loop {
            match shape {
                Shape::Lists => parser.deserialize_seq(&mut rows)?,
                Shape::Objects => {
                    let object: Box<RawValue> = de::Deserialize::deserialize(&mut parser)?;
                    rows.push_all(&object, &listed(&object, selection).unwrap_or_else(|| vec![&object]))?;
                }
            }
            if parser.end().is_ok() {
                return Ok::<_, serde_json::Error>(());
            }
        }
    };
    let parsed = parse();
    // The rows before a fault may be all that `--limit` asks for.
    if rows.flow.is_continue() {
        rows.send();
    }
    match parsed {
        Err(error) if rows.flow.is_continue() => {
            let line = meter.line.get();
            if meter.row_bytes.get() > LONGEST_ROW {
                bail!(
                    "one object is over {} MB at line {line}; write JSON Lines, or a list of rows",
                    LONGEST_ROW >> 20
                );
            }
            Err(match error.to_string() {
                cause if error.is_io() || error.is_eof() => anyhow!("it is damaged or cut off: {cause}"),
                cause if cause.starts_with("invalid unicode") => anyhow!("line {line}: {NOT_UTF8}"),
                cause if cause.starts_with("expected value") => {
                    anyhow!("it is not JSON: {cause}; NaN and Infinity are no JSON values")
                }
                cause => anyhow!("it is not JSON: {cause}"),
            })
        }
        _ => Ok(rows.flow),
    }
}

/// Gathers rows into chunks.
struct Rows<'a> {
    lines: Lines,
    count: u64,
    flow: Flow,
    meter: &'a Meter,
    emit: Emit<'a>,
}

impl Rows<'_> {
    /// `rows` lie in order within `whole`, which was just parsed. Fails, to stop the parser, once no
    /// more are wanted.
    fn push_all<E: de::Error>(&mut self, whole: &RawValue, rows: &[&RawValue]) -> Result<(), E> {
        let breaks = |bytes: &[u8]| memchr::memchr_iter(b'\n', bytes).count() as u64;
        let whole = whole.get().as_bytes();
        let (mut line, mut counted) = (self.meter.line.get() - breaks(whole), 0);
        self.meter.row_bytes.set(0);
        for row in rows.iter().map(|row| row.get().as_bytes()) {
            let offset = row.as_ptr().addr() - whole.as_ptr().addr();
            (line, counted) = (line + breaks(&whole[counted..offset]), offset);
            let start = self.lines.bytes.len();
            self.lines.bytes.extend_from_slice(row);
            self.lines.spans.push((line, start..start + row.len()));
            if self.lines.bytes.len() >= CHUNK_BYTES {
                self.send();
                if self.flow.is_break() {
                    return Err(E::custom("no more rows are wanted"));
                }
            }
        }
        Ok(())
    }

    fn send(&mut self) {
        let lines = Lines { rows_before: Some(self.count), ..std::mem::take(&mut self.lines) };
        self.count += lines.spans.len() as u64;
        self.flow = (self.emit)(Body::Json(lines));
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        while let Some(row) = items.next_element::<Box<RawValue>>()? {
            self.push_all(&row, &[&row])?;
        }
        Ok(())
    }
}

/// How far the parser has come.
struct Meter {
    line: Cell<u64>,
    row_bytes: Cell<usize>,
}

/// Hands out one byte at a time, which is how the parser asks.
struct Metered<'a, R> {
    text: BufReader<R>,
    meter: &'a Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some(&byte)) = (buffer.first_mut(), self.text.fill_buf()?.first()) else {
            return Ok(0);
        };
        self.text.consume(1);
        *slot = byte;
        self.meter.line.update(|line| line + u64::from(byte == b'\n'));
        self.meter.row_bytes.update(|bytes| bytes + 1);
        if self.meter.row_bytes.get() > LONGEST_ROW { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(1) }
    }
}
