//! Writes a safetensors file of f32 tensors.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use safetensors::{Dtype, View};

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

/// With the place where a failure goes, since `View` has no way to report one.
struct Fetched<'a, 'b>(&'a Unwritten<'b>, &'a OnceCell<anyhow::Error>);

impl View for Fetched<'_, '_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match (self.0.fetch)() {
            Ok(Cow::Borrowed(floats)) => bytemuck::cast_slice(floats).into(),
            Ok(Cow::Owned(floats)) => bytemuck::cast_slice(&floats).to_vec().into(),
            Err(error) => {
                self.1.get_or_init(|| error);
                Cow::default()
            }
        }
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * size_of::<f32>()
    }
}

pub fn write_tensors(path: &Path, tensors: Vec<Unwritten>) -> Result<()> {
    // The library writes through a temporary file, which only its owner may read.
    let permissions = File::create(path)?.metadata()?.permissions();
    let failure = OnceCell::new();
    let views = tensors.iter().map(|tensor| (&tensor.name, Fetched(tensor, &failure)));
    safetensors::serialize_to_file(
        views,
        Some(HashMap::from([("format".to_owned(), "pt".to_owned())])),
        path,
    )
    .map_err(|error| match error {
        safetensors::SafeTensorError::IoError(cause) => cause.into(),
        other => anyhow::Error::from(other),
    })?;
    failure.into_inner().map_or(Ok(()), Err)?;
    Ok(fs::set_permissions(path, permissions)?)
}
