//! Writes a safetensors file of f32 tensors, keeping the disk busy from the start.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::Xxh3Default;

/// The bytes after which the disk is asked to catch up.
const STRETCH: usize = 16 << 20;

/// A tensor that is fetched only when it is written, so that the host never holds a GPU's whole model.
pub struct Unwritten<'a> {
    name: String,
    shape: Vec<usize>,
    fetch: Box<dyn Fn() -> Result<Cow<'a, [f32]>> + 'a>,
}

impl<'a> Unwritten<'a> {
    pub fn new(name: &str, shape: &[usize], fetch: impl Fn() -> Result<Cow<'a, [f32]>> + 'a) -> Self {
        Self { name: name.into(), shape: shape.into(), fetch: Box::new(fetch) }
    }
}

/// With its length before it. Spaces pad it, so that the numbers are aligned.
fn header(tensors: &[Unwritten]) -> Result<Vec<u8>> {
    let mut end = 0;
    let place = |tensor: &Unwritten| {
        let start = end;
        end += tensor.shape.iter().product::<usize>() * size_of::<f32>();
        let info = TensorInfo { dtype: Dtype::F32, shape: tensor.shape.clone(), data_offsets: (start, end) };
        (tensor.name.clone(), info)
    };
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut json = serde_json::to_vec(&Metadata::new(Some(format), tensors.iter().map(place).collect())?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// A file that is on the disk.
#[derive(Debug)]
pub struct Written {
    pub path: PathBuf,
    /// The XXH3 of its bytes.
    pub hash: u128,
}

pub fn write_tensors(path: &Path, mut tensors: Vec<Unwritten>) -> Result<Written> {
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    let (file, mut hash, mut written) = (File::create(path)?, Xxh3Default::new(), 0);
    thread::scope(|scope| {
        // Left alone, the system would hold gigabytes in memory before it began to write.
        let (ask, asked) = mpsc::sync_channel(1);
        let syncing = scope.spawn(|| asked.into_iter().try_for_each(|()| file.sync_data()));
        let mut write = |bytes: &[u8]| {
            bytes.chunks(STRETCH / 32).try_for_each(|chunk| {
                hash.update(chunk);
                (&file).write_all(chunk)?;
                written += chunk.len();
                if written >= STRETCH && ask.try_send(()).is_ok() {
                    written = 0;
                }
                std::io::Result::Ok(())
            })
        };
        write(&header(&tensors)?)?;
        for Unwritten { name, shape, fetch } in &tensors {
            let floats = fetch()?;
            ensure!(floats.len() == shape.iter().product::<usize>(), "{name} is not of the shape {shape:?}");
            write(bytemuck::cast_slice(&floats))?;
        }
        drop(ask);
        Ok(syncing.join().expect("syncing does not panic")?)
    })?;
    file.sync_all()?;
    Ok(Written { path: path.into(), hash: hash.digest128() })
}
