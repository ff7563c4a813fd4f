//! CSV and TSV.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use rlhf_format::note;

use crate::chunk::{Body, Emit, Flow};
use crate::value::Members;
use crate::{CHUNK_BYTES, LONGEST_ROW, NOT_UTF8, Selection, Value};

/// The header is one of the first so many rows.
const HEADER_ROWS: usize = 20;

#[derive(Clone, Copy)]
pub struct Dialect {
    delimiter: u8,
    /// The rows of a title, above the header.
    title_rows: usize,
}

impl Dialect {
    /// The reading of `head` whose header has the most columns of use.
    pub fn of(head: &[u8], extension: &str, selection: &Selection) -> Self {
        let delimiters = if extension == "tsv" { b"\t,;|" } else { b",\t;|" };
        let candidates = delimiters.iter().flat_map(|&delimiter| {
            let rows = reader(head, delimiter).into_byte_records().map_while(Result::ok);
            rows.filter(|row| !is_blank(row)).take(HEADER_ROWS).enumerate().map(move |(title_rows, row)| {
                let wanted =
                    row.iter().filter(|name| selection.wants(&String::from_utf8_lossy(name))).count();
                let names = row.iter().filter(|name| !name.is_empty()).count();
                ((wanted, names > 1), Self { delimiter, title_rows })
            })
        });
        let best = candidates.reduce(|best, next| if next.0 > best.0 { next } else { best });
        best.map_or(Self { delimiter: delimiters[0], title_rows: 0 }, |(_, dialect)| dialect)
    }
}

pub struct Table {
    header: Arc<[String]>,
    /// Whether a space follows each of the header's delimiters.
    is_padded: bool,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub line: u64,
    cells: ByteRecord,
    is_well_quoted: bool,
}

impl Table {
    pub fn decode(&self, row: usize) -> Result<Members<'_>> {
        let Row { cells, is_well_quoted, .. } = &self.rows[row];
        let is_padded = self.is_padded && cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        ensure!(
            *is_well_quoted && !(is_padded && cells.iter().any(|cell| cell.starts_with(b" \""))),
            "a cell that starts with a quote must end with one, right at the delimiters, and double those inside it"
        );
        let named = self.header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(
            cells.len() >= named && cells.iter().skip(self.header.len()).all(<[u8]>::is_empty),
            "it has {} cells and the header has {named}; put a cell that holds the delimiter or a line break in quotes",
            cells.len()
        );
        let mut members = Members::with_capacity(named);
        for (index, (name, cell)) in self.header.iter().zip(cells).enumerate() {
            let text = &str::from_utf8(cell).ok().context(NOT_UTF8)?[usize::from(is_padded && index > 0)..];
            // Saving on Windows also changes the line breaks inside cells.
            let value = if text.contains("\r\n") {
                Value::Text(text.replace("\r\n", "\n").into())
            } else {
                Value::Cell(text)
            };
            members.extend((!name.is_empty()).then(|| (name.into(), value)));
        }
        Ok(members)
    }
}

pub fn read(text: impl Read, name: &str, dialect: Dialect, emit: Emit) -> Result<Flow> {
    let recorded = Recorded { text, bytes: Vec::new(), start: 0 };
    let mut rows =
        Rows { reader: reader(recorded, dialect.delimiter), cells: ByteRecord::new(), line: 1, last_byte: 0 };
    for _ in 0..dialect.title_rows {
        rows.next()?;
    }
    let Some(first) = rows.next()? else { return Ok(Flow::Continue(())) };
    if dialect.title_rows > 0 {
        note(&format!("{name}: the header is line {}, and what is above it is left out", first.line));
    }
    let names = first.cells.iter().map(|name| str::from_utf8(name).map(|name| name.trim().to_owned()));
    let header: Arc<[String]> = names.collect::<Result<_, _>>().ok().context(NOT_UTF8)?;
    ensure!(
        !header.iter().any(|name| name.contains('\0')),
        "it is not Parquet, Arrow, or JSON or CSV in UTF-8"
    );
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = header.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        bail!("its header, line {}, has two columns named `{name}`", first.line);
    }
    let is_padded = header.len() > 1 && first.cells.iter().skip(1).all(|name| name.starts_with(b" "));
    loop {
        let (mut table, mut bytes) = (Table { header: header.clone(), is_padded, rows: Vec::new() }, 0);
        while bytes < CHUNK_BYTES
            && let Some(row) = rows.next()?
        {
            bytes += row.cells.as_slice().len() + size_of::<usize>() * row.cells.len();
            // Files that are joined end to end repeat the header.
            if row.cells != first.cells {
                table.rows.push(row);
            }
        }
        let flow = emit(Body::Table(table));
        if flow.is_break() || bytes < CHUNK_BYTES {
            return Ok(flow);
        }
    }
}

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

fn is_blank(cells: &ByteRecord) -> bool {
    cells.as_slice().trim_ascii().is_empty()
}

struct Rows<R> {
    reader: Reader<Recorded<R>>,
    cells: ByteRecord,
    line: u64,
    last_byte: u8,
}

impl<R: Read> Rows<R> {
    /// The next that is not blank.
    fn next(&mut self) -> Result<Option<Row>> {
        loop {
            let before = self.reader.position().byte();
            let read = self.reader.read_byte_record(&mut self.cells);
            if !read.with_context(|| format!("it is damaged or cut off at line {}", self.line))? {
                return Ok(None);
            }
            let length = (self.reader.position().byte() - before) as usize;
            let raw = self.reader.get_mut().take_passed(length);
            let start = raw.iter().position(|byte| !b"\r\n".contains(byte)).unwrap_or(raw.len());
            let mut line = self.line;
            for at in memchr::memchr2_iter(b'\r', b'\n', raw) {
                let previous = at.checked_sub(1).map_or(self.last_byte, |before| raw[before]);
                let is_new = u64::from((previous, raw[at]) != (b'\r', b'\n'));
                self.line += is_new;
                line += if at < start { is_new } else { 0 };
            }
            self.last_byte = raw.last().copied().unwrap_or_default();
            if !is_blank(&self.cells) {
                let is_well_quoted = is_well_quoted(&raw[start..], &self.cells);
                return Ok(Some(Row { line, cells: self.cells.iter().collect(), is_well_quoted }));
            }
        }
    }
}

/// The parser never fails: it drops a stray quote, and takes an unclosed one to reach the next.
fn is_well_quoted(raw: &[u8], cells: &ByteRecord) -> bool {
    let mut at = 0;
    cells.iter().all(|cell| {
        let is_quoted = raw.get(at) == Some(&b'"');
        let quotes = if is_quoted { 2 + memchr::memchr_iter(b'"', cell).count() } else { 0 };
        at += cell.len() + quotes + 1;
        !is_quoted || raw.get(at - 2) == Some(&b'"')
    })
}

/// Keeps the bytes that the parser has been given, until their row is done.
struct Recorded<R> {
    text: R,
    bytes: Vec<u8>,
    start: usize,
}

impl<R> Recorded<R> {
    fn take_passed(&mut self, length: usize) -> &[u8] {
        self.start += length;
        &self.bytes[self.start - length..self.start]
    }
}

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.start));
        if self.bytes.len() > LONGEST_ROW {
            return Err(io::Error::other(format!(
                "a row is over {} MB; a quote may be unclosed",
                LONGEST_ROW >> 20
            )));
        }
        let count = self.text.read(buffer)?;
        self.bytes.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}
