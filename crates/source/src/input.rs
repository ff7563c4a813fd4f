//! The files that one `--input` stands for, read in turn.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rlhf_hub::Dataset;

use crate::chunk::Flow;
use crate::detect::{Source, open};
use crate::{Chunk, Selection};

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
            let consumed = Cell::new(0);
            let mut emit = |body| {
                let mut chunk = Chunk { file: file.clone(), body, stored_bytes: consumed.take() };
                chunk.truncate(left.try_into().unwrap_or(usize::MAX));
                left -= chunk.rows() as u64;
                if send(chunk) && left > 0 { Flow::Continue(()) } else { Flow::Break(()) }
            };
            let flow = source.and_then(|source| source.read(name, selection, &consumed, &mut emit));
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
