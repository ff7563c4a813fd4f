//! JSON Lines: one object on each line.

use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::chunk::{Body, Emit, Flow};
use crate::value::Members;
use crate::{CHUNK_BYTES, LONGEST_ROW, NOT_UTF8, Value, json};

/// Whole lines, or the rows of a document.
#[derive(Default)]
pub struct Lines {
    pub bytes: Vec<u8>,
    /// The line on which each row starts, and its place in `bytes`.
    pub spans: Vec<(u64, Range<usize>)>,
    /// In a document, where rows may share a line.
    pub rows_before: Option<u64>,
}

impl Lines {
    pub fn decode(&self, row: usize) -> Result<Members<'_>> {
        let text = str::from_utf8(&self.bytes[self.spans[row].1.clone()]).ok().context(NOT_UTF8)?;
        // Files that each begin with a byte-order mark get joined end to end.
        let text = text.trim_start_matches('\u{feff}');
        match text.trim_start().starts_with('{').then(|| json::parse(text)).transpose()? {
            Some(Value::Object(members)) => Ok(members),
            _ => bail!("it is not a JSON object, which each row must be"),
        }
    }

    pub fn place(&self, row: usize) -> String {
        let line = self.spans[row].0;
        match self.rows_before {
            Some(before) => format!("line {line} (row {})", before + row as u64 + 1),
            None => format!("line {line}"),
        }
    }
}

pub fn read(reader: impl Read, emit: Emit) -> Result<Flow> {
    let mut splitter = Splitter { reader, unfinished: Vec::new(), line: 1, after_return: false };
    while let Some(lines) = splitter.next_lines()? {
        if emit(Body::Json(lines)).is_break() {
            return Ok(Flow::Break(()));
        }
    }
    Ok(Flow::Continue(()))
}

/// Cuts a stream into [`Lines`].
struct Splitter<R> {
    reader: R,
    /// The start of a line that the last chunk did not reach the end of.
    unfinished: Vec<u8>,
    line: u64,
    after_return: bool,
}

impl<R: Read> Splitter<R> {
    fn next_lines(&mut self) -> Result<Option<Lines>> {
        let mut bytes = std::mem::take(&mut self.unfinished);
        loop {
            let start = bytes.len();
            ensure!(
                start <= LONGEST_ROW,
                "line {} is over {} MB; JSON Lines has one row on each line",
                self.line,
                LONGEST_ROW >> 20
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
        Lines { bytes, spans, rows_before: None }
    }
}
