//! Reads a checkpoint straight into the flat buffers. Mapping the file would count it twice in memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_hub::Repo;
use rlhf_ops::{Entry, Weights};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::WEIGHTS_FILE;
use crate::Model;
use crate::plan::Fresh;

struct Safetensors {
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl Safetensors {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).context("it is too short to be a safetensors file")?;
        let header_len = u64::from_le_bytes(prefix);
        let header = std::io::BufReader::new((&file).take(header_len));
        let metadata: Metadata =
            serde_json::from_reader(header).context("it is not a whole safetensors file")?;
        let data_start = header_len.saturating_add(8);
        let (expected, found) =
            (data_start.saturating_add(metadata.data_len() as u64), file.metadata()?.len());
        ensure!(found >= expected, "it is cut off: it has {found} of {expected} bytes");
        Ok(Self { file, metadata, data_start })
    }

    fn read(&self, info: &TensorInfo, out: &mut [f32]) -> Result<()> {
        let (start, end) = info.data_offsets;
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        let dtype = match info.dtype {
            Dtype::F32 => return Ok(file.read_exact(bytemuck::cast_slice_mut(out))?),
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("it holds {other:?}; weights must be F32, F16 or BF16"),
        };
        let mut bytes = vec![0; end - start];
        file.read_exact(&mut bytes)?;
        let narrow = Tensor::from_raw_buffer(&bytes, dtype, &[out.len()], &Device::Cpu)?;
        out.copy_from_slice(&narrow.to_dtype(DType::F32)?.to_vec1()?);
        Ok(())
    }
}

enum Origin<'a> {
    Stored(&'a TensorInfo),
    Fresh(Fresh),
}

impl Model {
    /// Reads the weights. `seed` draws those of a new head.
    pub fn load(&self, repo: &Repo, seed: u64) -> Result<Weights> {
        let path = repo.file(WEIGHTS_FILE)?;
        self.read(&path, seed).with_context(|| format!("cannot load {}", path.display()))
    }

    fn read(&self, path: &Path, seed: u64) -> Result<Weights> {
        let stored = Safetensors::open(path)?;
        let entries = self.layout().entries();
        // Every shape is checked before a config with wrong sizes can allocate.
        let origins: Vec<_> =
            entries.iter().map(|entry| self.origin(entry, &stored)).collect::<Result<_>>()?;
        let mut weights = Weights::zeros(self.layout());
        let mut random = Pcg64::seed_from_u64(seed);
        for (entry, origin) in entries.iter().zip(origins) {
            let floats = weights.get_mut(entry.param);
            match origin {
                Origin::Stored(info) => stored.read(info, floats).with_context(|| entry.name.clone())?,
                Origin::Fresh(Fresh::Zero) => {}
                Origin::Fresh(Fresh::Uniform(bound)) => {
                    floats.fill_with(|| random.random_range(-bound..bound))
                }
            }
        }
        Ok(weights)
    }

    fn origin<'a>(&self, entry: &Entry, stored: &'a Safetensors) -> Result<Origin<'a>> {
        let Entry { name, shape, param } = entry;
        let mut names = [name.as_str()].into_iter().chain(name.strip_prefix(self.family.prefix()));
        if let Some(info) = names.find_map(|name| stored.metadata.info(name)) {
            ensure!(info.shape == *shape, "{name} has the shape {:?}, where {shape:?} is needed", info.shape);
            return Ok(Origin::Stored(info));
        }
        let fresh = self.plan.fresh.iter().find(|(fresh, _)| fresh == param);
        Ok(Origin::Fresh(fresh.with_context(|| format!("it has no weight named {name}"))?.1))
    }
}
