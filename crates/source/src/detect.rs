//! Tells a file's compression and format by its content, and hands it to the reader of that format.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::chunk::{Emit, Flow};
use crate::{LONGEST_ROW, Selection, columnar, delimited, document, lines, splits};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// After its first byte: a frame with no data, with which some zstd programs begin.
const ZSTD_SKIPPED: &[u8] = b"\x2a\x4d\x18";
const PARQUET: &[u8] = b"PAR1";
const ARROW_FILE: &[u8] = b"ARROW1";
const ARROW_STREAM: &[u8] = b"\xff\xff\xff\xff";
/// What is told apart only to say that it is not read.
const OTHERS: [(&[u8], &str); 3] = [
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"BZh91A", "packed with bzip2"),
    (b"\xfd7zXZ", "packed with xz"),
];
/// How much of a text is read to tell its format, unless its first line is longer.
const HEAD_BYTES: u64 = 64 << 10;

pub enum Source<'a> {
    File(File),
    Stream(Box<dyn Read + 'a>),
}

pub fn open(path: &Path) -> Result<Source<'static>> {
    let file = File::open(path)?;
    Ok(if file.metadata()?.is_file() { Source::File(file) } else { Source::Stream(Box::new(file)) })
}

impl Source<'_> {
    /// Adds the stored bytes that it has passed to `consumed`.
    pub fn read(self, name: &str, selection: &Selection, consumed: &Cell<u64>, emit: Emit) -> Result<Flow> {
        let (stream, mut file): (Box<dyn Read>, _) = match self {
            Source::File(file) => (Box::new(file.try_clone()?), Some(file)),
            Source::Stream(stream) => (stream, None),
        };
        let (mut start, mut stream) = peek(Counted { stream, consumed })?;
        if start.starts_with(GZIP) {
            (start, stream) = peek(MultiGzDecoder::new(stream)).context("its gzip data is damaged")?;
            file = None;
        } else if start.starts_with(ZSTD) || start.get(1..4) == Some(ZSTD_SKIPPED) {
            (start, stream) =
                peek(zstd::Decoder::new(stream)?).context("its zstd data is damaged or cut off")?;
            file = None;
        }
        if let Some((_, what)) = OTHERS.iter().find(|(magic, _)| start.starts_with(magic)) {
            bail!("it is {what}; unpack it, or save it as CSV or JSON Lines");
        }
        // These two are read from their end, which takes a file.
        let whole = |stream| file.map_or_else(|| copy_to_file(stream), Ok);
        match splits::extension(name.trim_end_matches(')')).as_str() {
            _ if start.starts_with(ARROW_FILE) => columnar::read_arrow_file(whole(stream)?, selection, emit),
            _ if start.starts_with(ARROW_STREAM) => columnar::read_arrow_stream(stream, selection, emit),
            ending if ending == "parquet" || start.starts_with(PARQUET) => {
                columnar::read_parquet(whole(stream)?, selection, consumed, emit)
            }
            ending => read_text(stream, name, ending, selection, emit),
        }
    }
}

fn read_text(stream: impl Read, name: &str, ending: &str, selection: &Selection, emit: Emit) -> Result<Flow> {
    let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream);
    let mut head = Vec::new();
    let mut wanted = HEAD_BYTES;
    while text.by_ref().take(wanted).read_to_end(&mut head).context("it is damaged or cut off")? > 0
        && head.len() <= LONGEST_ROW
        && head.trim_ascii_start().first() != Some(&b'[')
        && memchr::memchr2(b'\n', b'\r', head.trim_ascii_start()).is_none()
    {
        wanted = head.len().min(LONGEST_ROW + 1 - head.len()) as u64;
    }
    let is_json = match ending {
        "csv" | "tsv" => false,
        "json" | "jsonl" | "ndjson" => true,
        _ => matches!(head.trim_ascii_start().first(), None | Some(b'[' | b'{')),
    };
    if !is_json {
        let dialect = delimited::Dialect::of(&head, ending, selection);
        return delimited::read(Cursor::new(head).chain(text), name, dialect, emit);
    }
    document::check_is_by_rows(&head)?;
    let shape = document::Shape::of(&head, selection);
    let text = Cursor::new(head).chain(text);
    match shape {
        Some(shape) => document::read(text, shape, selection, emit),
        None => lines::read(text, emit),
    }
}

/// A stream's first bytes, and the whole stream again.
fn peek<'a>(mut stream: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    stream.by_ref().take(ARROW_FILE.len() as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

fn copy_to_file(mut stream: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut stream, &mut file).context("it cannot be copied to a temporary file")?;
    Ok(file)
}

struct Counted<'a, R> {
    stream: R,
    consumed: &'a Cell<u64>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).inspect(|&count| self.consumed.update(|total| total + count as u64))
    }
}
