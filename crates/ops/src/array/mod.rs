//! A matrix of activations on some device, and the ways to rearrange one.

mod cpu;
pub(crate) mod cuda;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

use crate::cpu::Matrix;
use crate::cuda::{Gpu, View};
use crate::device::on_device;
use crate::storage::Storage;
use crate::{Device, Precision};

/// `[rows, cols]`, row-major. Clones and slices share the numbers.
#[derive(Clone)]
pub struct Array {
    storage: Arc<Storage>,
    offset: usize,
    rows: usize,
    cols: usize,
}

impl Array {
    fn whole(storage: Storage, rows: usize, cols: usize) -> Self {
        Self { storage: Arc::new(storage), offset: 0, rows, cols }
    }

    /// A copy of a two-dimensional tensor, at the device's precision.
    pub fn from_tensor(device: Device, tensor: &Tensor) -> Result<Self> {
        let floats = tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Ok(on_device!(device, from_floats(floats, tensor.dims2()?.1)))
    }

    /// What [`Self::to_vec`] gave of an array with this [`Self::precision`].
    pub fn restored(device: Device, floats: Vec<f32>, cols: usize, precision: Precision) -> Result<Self> {
        match device {
            Device::Gpu(gpu) if precision == Precision::F32 => {
                Ok(Self::whole(Storage::Gpu(gpu.upload(&floats)?), floats.len() / cols, cols))
            }
            _ => Ok(on_device!(device, from_floats(floats, cols))),
        }
    }

    pub fn precision(&self) -> Precision {
        self.device().gpu().map_or(Precision::F32, |_| self.view().precision())
    }

    pub(crate) fn host(floats: Vec<f32>, cols: usize) -> Self {
        let rows = floats.len() / cols;
        Self::whole(Storage::Host(floats), rows, cols)
    }

    /// With any content, for a kernel to fill.
    pub(crate) fn blank(gpu: &'static Gpu, rows: usize, cols: usize, precision: Precision) -> Result<Self> {
        Ok(Self::whole(Storage::Gpu(gpu.allocate(rows * cols, precision)?), rows, cols))
    }

    pub(crate) fn zeros(device: Device, rows: usize, cols: usize) -> Result<Self> {
        Ok(Self::whole(Storage::zeros(device, rows * cols, device.precision())?, rows, cols))
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn device(&self) -> Device {
        self.storage.device()
    }

    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }

    /// Waits for the device to compute it.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        Ok(self.storage.read(self.range())?.into_owned())
    }

    /// In f64 on the host, where losses are worked out.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let doubles = self.to_vec()?.into_iter().map(f64::from).collect();
        Ok(Tensor::from_vec(doubles, (self.rows, self.cols), &candle_core::Device::Cpu)?)
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {}", self.rows);
        Self { offset: self.offset + rows.start * self.cols, rows: rows.len(), ..self.clone() }
    }

    /// Row `i` of the result is row `rows[i]`.
    pub fn pick(&self, rows: &[u32]) -> Result<Self> {
        ensure!(rows.iter().all(|&row| (row as usize) < self.rows), "a row is outside {}", self.rows);
        Ok(on_device!(self.device(), pick(self, rows)))
    }

    /// The rows of each part in turn. `None` for no parts.
    pub fn concat<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Result<Option<Self>> {
        let parts: Vec<_> = parts.into_iter().collect();
        let Some(first) = parts.first() else { return Ok(None) };
        if parts.len() == 1 {
            return Ok(Some((*first).clone()));
        }
        ensure!(
            parts.iter().all(|part| part.cols == first.cols),
            "rows of different widths cannot be joined"
        );
        Ok(Some(on_device!(first.device(), concat(&parts))))
    }

    /// The same numbers in rows of another width.
    pub(crate) fn with_width(&self, cols: usize) -> Self {
        assert!(self.range().len().is_multiple_of(cols));
        Self { rows: self.range().len() / cols, cols, ..self.clone() }
    }

    /// At the device's precision, which a product's operands must have.
    pub(crate) fn narrowed(&self) -> Result<Self> {
        self.device().gpu().map_or_else(|| Ok(self.clone()), |gpu| cuda::narrowed(gpu, self))
    }

    pub(crate) fn add(&self, other: &Self) -> Result<Self> {
        Ok(on_device!(self.device(), add(self, other)))
    }

    pub(crate) fn columns(&self, cols: Range<usize>) -> Result<Self> {
        Ok(on_device!(self.device(), columns(self, cols)))
    }

    pub(crate) fn side_by_side(parts: &[&Self]) -> Result<Self> {
        Ok(on_device!(parts[0].device(), side_by_side(parts)))
    }

    /// The adjoint of [`Self::pick`] from an array of `count` rows.
    pub(crate) fn scatter(&self, rows: &[u32], count: usize) -> Result<Self> {
        Ok(on_device!(self.device(), scatter(self, rows, count)))
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        Matrix::new(&self.storage.floats()[self.range()], self.cols)
    }

    pub(crate) fn floats_mut(&mut self) -> &mut [f32] {
        let range = self.range();
        &mut Arc::get_mut(&mut self.storage).expect("only an unshared array changes").floats_mut()[range]
    }

    pub(crate) fn view(&self) -> View<'_> {
        self.storage.buffer().view(self.offset, self.rows, self.cols)
    }
}
