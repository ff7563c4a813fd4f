//! What the CPU forms of all operations share.

pub mod math;
mod matrix;
pub mod product;
pub mod rows;

use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, Result, Storage, Tensor, bail};

pub use matrix::Matrix;

/// Compiles a block for each vector width and picks the widest that the machine has. Functions called
/// from it must be inlined to benefit.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The `FnOnce` bound matters: a closure of any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// A two-dimensional tensor's floats, borrowed.
pub struct Host<S> {
    storage: S,
    range: Range<usize>,
    cols: usize,
}

impl<S: Deref<Target = Storage>> Host<S> {
    pub fn matrix(&self) -> Matrix<'_> {
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(floats)) => Matrix::new(&floats[self.range.clone()], self.cols),
            _ => unreachable!("checked by `host`"),
        }
    }
}

pub fn host(tensor: &Tensor) -> Result<Host<impl Deref<Target = Storage>>> {
    let (_, cols) = tensor.dims2()?;
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(_)), Some((start, end))) => {
            Ok(Host { storage, range: start..end, cols })
        }
        _ => bail!("expected contiguous f32 on the CPU, got {:?} with {layout:?}", tensor.dtype()),
    }
}

/// Wraps rows of `cols` floats without copying them.
pub fn tensor(floats: Vec<f32>, cols: usize) -> Result<Tensor> {
    let rows = floats.len() / cols;
    Tensor::from_vec(floats, (rows, cols), &Device::Cpu)
}
