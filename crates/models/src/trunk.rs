//! The output of a model's frozen layers, which is computed once and used in every pass.

use anyhow::{Context, Result};
use rlhf_ops::{Array, Device, Precision};
use serde::{Deserialize, Serialize};

use crate::Stored;

/// What a forest becomes in a model's frozen part, which holds for as long as training lasts.
#[derive(Clone)]
pub struct Trunk {
    pub(crate) stream: Array,
    /// An encoder's output.
    pub(crate) source: Option<Array>,
}

/// Each array's numbers, its width, and whether it is in f32.
#[derive(Serialize, Deserialize)]
pub struct HostTrunk(Vec<(Vec<f32>, usize, bool)>);

impl Trunk {
    /// Its arrays, under names that begin with `name` and from which [`Self::read`] makes it again.
    pub fn named(&self, name: &str) -> Vec<(String, Array)> {
        let arrays = [("stream", &self.stream)]
            .into_iter()
            .chain(self.source.as_ref().map(|source| ("source", source)));
        arrays
            .map(|(part, array)| (format!("{name}:{part}:{}", array.precision().bytes()), array.clone()))
            .collect()
    }

    /// `None` if none was stored under `name`.
    pub fn read(stored: &Stored, name: &str, device: Device) -> Result<Option<Self>> {
        let array = |part| {
            for precision in [Precision::F32, Precision::Bf16] {
                let name = format!("{name}:{part}:{}", precision.bytes());
                if let Some(&[_, cols]) = stored.shape(&name) {
                    return Array::restored(device, stored.whole(&name)?, cols, precision).map(Some);
                }
            }
            Ok(None)
        };
        let source = array("source")?;
        Ok(array("stream")?.map(|stream| Self { stream, source }))
    }

    /// A copy that another process can be sent.
    pub fn to_host(&self) -> Result<HostTrunk> {
        let copy = |array: &Array| Ok((array.to_vec()?, array.cols(), array.precision() == Precision::F32));
        [&self.stream].into_iter().chain(&self.source).map(copy).collect::<Result<_>>().map(HostTrunk)
    }

    pub fn from_host(HostTrunk(arrays): HostTrunk, device: Device) -> Result<Self> {
        let mut arrays = arrays.into_iter().map(|(floats, cols, is_f32)| {
            Array::restored(device, floats, cols, if is_f32 { Precision::F32 } else { Precision::Bf16 })
        });
        Ok(Self {
            stream: arrays.next().context("a trunk has a stream")??,
            source: arrays.next().transpose()?,
        })
    }

    /// That of its last `rows` alone, to follow another answer to the same prompt.
    pub fn tail(&self, rows: usize) -> Self {
        Self { stream: self.stream.slice(self.stream.rows() - rows..self.stream.rows()), source: None }
    }

    /// The trunk of the forest that has each part's segments in turn.
    pub fn concat(parts: &[Self]) -> Result<Option<Self>> {
        let source = Array::concat(parts.iter().filter_map(|part| part.source.as_ref()))?;
        Ok(Array::concat(parts.iter().map(|part| &part.stream))?.map(|stream| Self { stream, source }))
    }
}
