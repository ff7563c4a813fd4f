//! The numbers of metrics.jsonl as a TensorBoard event file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use prost::Message;
use serde_json::Value;

use super::{METRICS, cannot_write};
use crate::report::{curve_points, json_lines};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".rlhf";

// The fields that we use of TensorBoard's event.proto and summary.proto.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub struct Events {
    file: File,
    path: PathBuf,
}

impl Events {
    /// Replaces any earlier file, which may go on past the checkpoint, by one of what metrics.jsonl has.
    pub fn open(run: &Path) -> Result<Self> {
        let folder = run.join("tensorboard");
        let path = folder.join(format!("{PREFIX}{}{SUFFIX}", now() as u64));
        let create = || {
            fs::create_dir_all(&folder)?;
            let is_ours = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
            for entry in fs::read_dir(&folder)?
                .flatten()
                .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
            {
                fs::remove_file(entry.path())?;
            }
            File::create(&path)
        };
        let events = Self { file: create().with_context(|| cannot_write(&path))?, path };
        events.write(&Event {
            wall_time: now(),
            file_version: Some("brain.Event:2".into()),
            ..Event::default()
        })?;
        json_lines(&run.join(METRICS))?.try_for_each(|line| events.add(&line))?;
        Ok(events)
    }

    pub fn add(&self, line: &Value) -> Result<()> {
        let values =
            curve_points(line).map(|(tag, value)| Scalar { tag, simple_value: Some(value as f32) }).collect();
        let step = line["step"].as_i64().unwrap_or(0);
        self.write(&Event { wall_time: now(), step, file_version: None, summary: Some(Summary { values }) })
    }

    /// A record is its length and its content, each followed by a masked checksum.
    fn write(&self, event: &Event) -> Result<()> {
        let checked = |bytes: &[u8]| {
            [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
        };
        let content = event.encode_to_vec();
        let record = [checked(&(content.len() as u64).to_le_bytes()), checked(&content)].concat();
        (&self.file).write_all(&record).with_context(|| cannot_write(&self.path))
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
