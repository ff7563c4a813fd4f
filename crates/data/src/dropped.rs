//! `--dropped`: the rows that were left out, each with its reason.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_format::{Draft, cannot_write, folder_of};
use serde::Serialize;
use serde_json::Value;

use crate::destination::{Destination, check_is_no_input};

/// How each line begins, by which an earlier list is known.
const OPENING: &[u8] = br#"{"reason":"#;

/// A row as it was read.
pub struct Origin {
    pub place: String,
    /// Null if it cannot be decoded.
    pub row: Value,
}

#[derive(Serialize)]
struct Line<'a> {
    reason: &'a str,
    place: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    row: &'a Value,
}

pub struct DroppedRows {
    file: BufWriter<File>,
    draft: Draft,
}

impl DroppedRows {
    pub fn create(path: &Path, inputs: &[&PathBuf], destination: &Destination, force: bool) -> Result<Self> {
        let name = path.display();
        let is_at = |other: &Path| std::path::absolute(other).ok() == std::path::absolute(path).ok();
        ensure!(
            !is_at(&destination.path) && !is_at(&destination.sibling),
            "{name} is the prepared file; choose another --dropped"
        );
        if check_is_no_input(path, "--dropped", inputs, force)? {
            let mut start = Vec::new();
            File::open(path)?.take(OPENING.len() as u64).read_to_end(&mut start)?;
            ensure!(
                force || start.is_empty() || start == OPENING,
                "{name} was not written by rlhf-data; choose another --dropped, or add --force to replace it"
            );
        }
        fs::create_dir_all(folder_of(path)).with_context(|| cannot_write(path))?;
        let (draft, file) = Draft::create(path, ".rlhf-data-")?;
        Ok(Self { file: BufWriter::new(file), draft })
    }

    pub fn push(&mut self, reason: &str, error: Option<&str>, origin: &Origin) -> Result<()> {
        let mut line = serde_json::to_vec(&Line { reason, place: &origin.place, error, row: &origin.row })?;
        line.push(b'\n');
        self.file.write_all(&line).with_context(|| self.draft.cannot_write())
    }

    pub fn publish(mut self) -> Result<()> {
        self.file.flush().with_context(|| self.draft.cannot_write())?;
        self.draft.publish()
    }
}
