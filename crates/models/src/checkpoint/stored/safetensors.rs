//! A safetensors file: the length of a JSON header, the header, and the tensors end to end.

use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::Entries;
use super::file::OpenFile;
use super::tensor::{Element, Tensor};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub fn entries(stream: &mut BufReader<File>, file: &Arc<OpenFile>) -> Result<Entries> {
    let mut prefix = [0; 8];
    stream.read_exact(&mut prefix).context("it is too short to be a safetensors file")?;
    let header_len = u64::from_le_bytes(prefix);
    ensure!(header_len <= MOST_HEADER_BYTES, "it is not a safetensors file, or its start is damaged");
    let data_start = header_len + 8;
    ensure!(data_start <= file.length, "it is cut off in its header, so it is not a whole safetensors file");
    let metadata: Metadata = serde_json::from_reader(stream.take(header_len))
        .context("it is not a whole safetensors file: its header is damaged")?;
    file.expect(data_start.saturating_add(metadata.data_len() as u64))?;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::BF16,
            other => Element::Other(other.to_string()),
        };
        let start = data_start + info.data_offsets.0 as u64;
        (name, Some(Tensor::packed(file.clone(), start, element, info.shape.clone())))
    });
    Ok(entries.collect())
}
