//! A checkpoint's tensors by name. They are read, because mapping a file would count it twice in memory.
//!
//! Opening a file, of any format, only finds where each [`Tensor`] lies and checks that it is all there.

mod file;
mod pickle;
mod safetensors;
mod shards;
mod state_dict;
mod tensor;
mod torch;

use std::collections::HashMap;

use anyhow::{Context, Result};
use rlhf_hub::Repo;

use self::file::Reader;
use self::tensor::Tensor;
use super::WEIGHTS_FILE;

/// In order of preference. Each may instead be shards, listed in `NAME.index.json`.
const FORMATS: [(&str, Reader); 2] =
    [(WEIGHTS_FILE, safetensors::entries), ("pytorch_model.bin", torch::entries)];
/// The ends of names, and what they are in checkpoints that came from TensorFlow.
const OLD_NAMES: [(&str, &str); 2] =
    [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")];

/// What a file holds, by name. `None` is something other than a tensor.
type Entries = HashMap<String, Option<Tensor>>;

/// Its files stay open, so it can be read for as long as it is kept, and by several threads.
pub struct Stored(Entries);

impl Stored {
    pub fn open(repo: &Repo) -> Result<Self> {
        for (name, reader) in FORMATS {
            if let Some(path) = repo.optional_file(name)? {
                return file::open(&path, reader).map(Self);
            }
            if let Some(index) = repo.optional_file(&format!("{name}.index.json"))? {
                return shards::open(repo, &index, reader).map(Self);
            }
        }
        // Insisting on a file tells a model that lacks it from a hub that is out of reach.
        let (name, reader) = FORMATS[0];
        let path = repo.file(name).with_context(|| {
            format!("found no weights, whole or in shards ({})", FORMATS.map(|(name, _)| name).join(" or "))
        })?;
        file::open(&path, reader).map(Self)
    }

    /// One safetensors file.
    pub fn open_file(path: &std::path::Path) -> Result<Self> {
        file::open(path, safetensors::entries).map(Self)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find(name).map(Tensor::shape)
    }

    /// `out` has the size of the tensor's [`Self::shape`].
    pub fn read(&self, name: &str, out: &mut [f32]) -> Result<()> {
        let tensor = self.find(name).context("there is no such tensor");
        tensor.and_then(|tensor| tensor.read(out)).with_context(|| name.to_owned())
    }

    pub fn whole(&self, name: &str) -> Result<Vec<f32>> {
        let mut floats = vec![0.0; self.shape(name).map_or(0, |shape| shape.iter().product())];
        self.read(name, &mut floats)?;
        Ok(floats)
    }

    fn find(&self, name: &str) -> Option<&Tensor> {
        let by_old_name = |(new, old)| self.0.get(&[name.strip_suffix(new)?, old].concat());
        self.0.get(name).or_else(|| OLD_NAMES.into_iter().find_map(by_old_name))?.as_ref()
    }
}
