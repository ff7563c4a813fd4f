//! Opens an input's files and tells their formats by content.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use rlhf_hub::Dataset;

use crate::chunk::Body;
use crate::json::Splitter;
use crate::{Chunk, Selection, parquet};

const GZIP: &[u8] = b"\x1f\x8b";
const PARQUET: &[u8] = b"PAR1";

pub(crate) type Flow = ControlFlow<()>;
/// Takes some rows and the stored bytes that they stand for.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(Body, u64) -> Flow;

/// What one `--input` stands for.
pub struct Input {
    pub(crate) name: String,
    pub(crate) content: Content,
}

pub(crate) enum Content {
    Files(Vec<PathBuf>),
    /// Each file is downloaded when it is reached, so that `--limit` spares the rest.
    Hub(Dataset, Vec<String>),
    StandardInput,
    Text(String),
}

impl Input {
    /// JSON Lines held in memory.
    pub fn text(name: &str, lines: String) -> Self {
        Self { name: name.into(), content: Content::Text(lines) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The user's own files among what it reads.
    pub fn paths(&self) -> &[PathBuf] {
        if let Content::Files(paths) = &self.content { paths } else { &[] }
    }

    /// `None` where that is not known beforehand.
    pub fn stored_bytes(&self) -> Option<u64> {
        let length =
            |path: &PathBuf| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        self.paths().iter().map(length).sum::<Option<u64>>().filter(|&bytes| bytes > 0)
    }

    /// Hands the first `limit` rows to `send`, in order, until it returns false.
    pub fn read(
        &self,
        selection: &Selection,
        limit: Option<u64>,
        mut send: impl FnMut(Chunk) -> bool,
    ) -> Result<()> {
        let mut left = limit.unwrap_or(u64::MAX);
        let mut read = |name: &str, source: Result<Source>| {
            let file = std::sync::Arc::<str>::from(name);
            let mut emit = |body, stored_bytes| {
                let mut chunk = Chunk { file: file.clone(), body, stored_bytes };
                chunk.truncate(left.try_into().unwrap_or(usize::MAX));
                left -= chunk.rows() as u64;
                if send(chunk) && left > 0 { Flow::Continue(()) } else { Flow::Break(()) }
            };
            let flow = source.and_then(|source| source.read(name, selection, &mut emit));
            flow.map(|flow| flow.is_continue()).with_context(|| format!("cannot read {name}"))
        };
        let files: Box<dyn Iterator<Item = (String, Result<Source>)>> = match &self.content {
            Content::Files(paths) => {
                Box::new(paths.iter().map(|path| (path.display().to_string(), open(path))))
            }
            Content::Hub(dataset, files) => Box::new(files.iter().map(|file| {
                (format!("{} ({file})", self.name), dataset.file(file).and_then(|path| open(&path)))
            })),
            Content::StandardInput => {
                Box::new([(self.name.clone(), Ok(Source::Stream(Box::new(io::stdin()))))].into_iter())
            }
            Content::Text(text) => {
                Box::new([(self.name.clone(), Ok(Source::Stream(Box::new(text.as_bytes()))))].into_iter())
            }
        };
        for (name, source) in files {
            if !read(&name, source)? {
                break;
            }
        }
        Ok(())
    }
}

enum Source<'a> {
    File(File),
    Stream(Box<dyn Read + 'a>),
}

fn open(path: &Path) -> Result<Source<'static>> {
    let file = File::open(path)?;
    Ok(if file.metadata()?.is_file() { Source::File(file) } else { Source::Stream(Box::new(file)) })
}

impl Source<'_> {
    fn read(self, name: &str, selection: &Selection, emit: Emit) -> Result<Flow> {
        let (stream, mut file): (Box<dyn Read>, _) = match self {
            Source::File(file) => (Box::new(file.try_clone()?), Some(file)),
            Source::Stream(stream) => (stream, None),
        };
        let consumed = Cell::new(0);
        let (mut start, mut stream) = peek(Counted { stream, consumed: &consumed })?;
        if start.starts_with(GZIP) {
            (start, stream) = peek(MultiGzDecoder::new(stream)).context("its gzip data is damaged")?;
            file = None;
        }
        if start == PARQUET || name.ends_with(".parquet") {
            // Parquet is read from its end, which takes a file.
            return parquet::read(file.map_or_else(|| copy_to_file(stream), Ok)?, selection, emit);
        }
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream);
        let mut splitter = Splitter::new(text);
        while let Some(lines) = splitter.next_lines()? {
            if emit(Body::Lines(lines), consumed.take()).is_break() {
                return Ok(Flow::Break(()));
            }
        }
        Ok(Flow::Continue(()))
    }
}

/// A stream's first bytes, and the whole stream again.
fn peek<'a>(mut stream: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    stream.by_ref().take(PARQUET.len() as u64).read_to_end(&mut start)?;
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
