//! The files that a run adds lines to.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::tensorboard::Events;
use super::{RunFolder, cannot_write, sync};
use crate::method::Figures;

pub const METRICS: &str = "metrics.jsonl";
pub const SAMPLES: &str = "samples.jsonl";
const ROLLOUTS: &str = "rollouts.jsonl";

/// Each file's bytes at some moment.
pub type Lengths = BTreeMap<String, u64>;

pub struct Logs {
    folder: PathBuf,
    events: Events,
    started: Instant,
    /// The seconds that the run had taken by then.
    earlier_seconds: f64,
}

impl Logs {
    /// Goes back to when the files had these lengths.
    pub fn open(folder: &RunFolder, lengths: &Lengths, earlier_seconds: f64) -> Result<Self> {
        let folder = folder.path().to_owned();
        for name in [METRICS, SAMPLES, ROLLOUTS] {
            let path = folder.join(name);
            if name != ROLLOUTS || path.exists() {
                let file = OpenOptions::new().create(true).append(true).open(&path);
                let length = lengths.get(name).copied().unwrap_or(0);
                file.and_then(|file| file.set_len(length.min(file.metadata()?.len())))
                    .with_context(|| cannot_write(&path))?;
            }
        }
        Ok(Self { events: Events::open(&folder)?, folder, started: Instant::now(), earlier_seconds })
    }

    pub fn elapsed_seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    pub fn log(&self, event: &str, step: usize, figures: &Figures) -> Result<()> {
        self.log_with(event, step, figures, None)
    }

    /// `text` is a further member that is no number.
    pub fn log_with(
        &self,
        event: &str,
        step: usize,
        figures: &Figures,
        text: Option<(&str, &str)>,
    ) -> Result<()> {
        let mut line = json!({ "event": event, "step": step, "elapsed_s": (self.elapsed_seconds() * 1e4).round() / 1e4 });
        text.into_iter().for_each(|(name, text)| line[name] = text.into());
        for &(name, value) in figures {
            let is_count = value.fract() == 0.0
                && ["round", "rows", "tokens", "flops", "gpu_bytes", "skipped_batches"].contains(&name);
            line[name] = if is_count { (value as u64).into() } else { Value::from(value) };
        }
        append(&self.folder.join(METRICS), [&line])?;
        self.events.add(&line)
    }

    pub fn add_samples<T: Serialize>(&self, lines: impl IntoIterator<Item = T>) -> Result<()> {
        append(&self.folder.join(SAMPLES), lines)
    }

    pub fn add_rollouts<T: Serialize>(&self, lines: impl IntoIterator<Item = T>) -> Result<()> {
        append(&self.folder.join(ROLLOUTS), lines)
    }

    /// Once all that they hold is on the disk.
    pub fn lengths(&self) -> Result<Lengths> {
        let paths = [METRICS, SAMPLES, ROLLOUTS].into_iter().map(|name| (name, self.folder.join(name)));
        let length = |(name, path): (&str, PathBuf)| {
            sync(&path).with_context(|| cannot_write(&path))?;
            Ok((name.to_owned(), path.metadata()?.len()))
        };
        paths.filter(|(_, path)| path.exists()).map(length).collect()
    }
}

/// Adds JSON Lines to a file in one write.
fn append<T: Serialize>(path: &Path, lines: impl IntoIterator<Item = T>) -> Result<()> {
    let mut bytes = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut bytes, &line)?;
        bytes.push(b'\n');
    }
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(&bytes)).with_context(|| cannot_write(path))
}
