//! Memory on a GPU, and the views of it that kernels take.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::Gpu;
use super::driver::{Address, Argument, Command};
use crate::Precision;

/// One allocation.
pub struct Block {
    pub(super) gpu: &'static Gpu,
    pub(super) address: Address,
    pub(super) bytes: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.release(self.address, self.bytes);
    }
}

/// Numbers of one precision. Ids and tables of them count as f32, whose size they have.
#[derive(Clone)]
pub struct Buffer {
    pub(super) block: Arc<Block>,
    pub(super) precision: Precision,
}

impl Buffer {
    pub fn gpu(&self) -> &'static Gpu {
        self.block.gpu
    }

    pub fn len(&self) -> usize {
        self.block.bytes / self.precision.bytes()
    }

    pub fn view(&self, offset: usize, rows: usize, cols: usize) -> View<'_> {
        assert!(offset + rows * cols <= self.len(), "a view reaches past its buffer");
        View {
            address: self.at(offset),
            rows,
            cols,
            stride: cols,
            precision: self.precision,
            of: PhantomData,
        }
    }

    fn at(&self, offset: usize) -> Address {
        self.block.address + (offset * self.precision.bytes()) as u64
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        assert!(range.end <= self.len());
        match self.precision {
            Precision::F32 => self.gpu().download(self.at(range.start), range.len()),
            Precision::Bf16 => {
                Ok(self.gpu().download::<bf16>(self.at(range.start), range.len())?.to_f32_vec())
            }
        }
    }

    /// Its address and precision.
    pub fn place_of(&self, range: Range<usize>) -> (Address, Precision) {
        assert!(range.end <= self.len());
        (self.at(range.start), self.precision)
    }

    pub fn clear(&self, range: Range<usize>) -> Result<()> {
        let bytes = range.len() * self.precision.bytes();
        self.gpu().run(Command::Clear { address: self.place_of(range).0, bytes })
    }

    pub fn duplicate(&self) -> Result<Self> {
        let copy = self.gpu().allocate(self.len(), self.precision)?;
        self.gpu().run(Command::Copy { to: copy.at(0), from: self.at(0), bytes: self.block.bytes })?;
        Ok(copy)
    }
}

/// A row-major matrix within a buffer.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) address: Address,
    rows: usize,
    cols: usize,
    pub(super) stride: usize,
    precision: Precision,
    of: PhantomData<&'a Buffer>,
}

impl View<'_> {
    /// For an optional argument; a kernel sees a null `base`.
    pub const NONE: Self =
        Self { address: 0, rows: 0, cols: 0, stride: 0, precision: Precision::F32, of: PhantomData };

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn cols(self) -> usize {
        self.cols
    }

    pub fn precision(self) -> Precision {
        self.precision
    }

    pub fn with_cols(self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns {cols:?} of {}", self.cols);
        Self {
            address: self.address + (cols.start * self.precision.bytes()) as u64,
            cols: cols.len(),
            ..self
        }
    }

    /// A view with no gaps, as one row.
    pub fn flattened(self) -> Self {
        assert_eq!(self.stride, self.cols);
        Self { rows: 1, cols: self.rows * self.cols, stride: self.rows * self.cols, ..self }
    }

    /// Its first row, over and over.
    pub fn repeated(self, rows: usize) -> Self {
        Self { rows, stride: 0, ..self }
    }
}

fn int(value: usize) -> u64 {
    i32::try_from(value).expect("sizes are limited well before this") as u64
}

impl From<View<'_>> for Argument {
    fn from(view: View) -> Self {
        let is_f32 = u64::from(view.precision == Precision::F32);
        Self {
            words: [view.address, int(view.rows) | int(view.cols) << 32, int(view.stride) | is_f32 << 32],
            bytes: 24,
        }
    }
}

impl From<Option<View<'_>>> for Argument {
    fn from(view: Option<View>) -> Self {
        view.unwrap_or(View::NONE).into()
    }
}

impl From<Option<&Buffer>> for Argument {
    fn from(buffer: Option<&Buffer>) -> Self {
        Self { words: [buffer.map_or(0, |buffer| buffer.at(0)), 0, 0], bytes: 8 }
    }
}

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        Some(buffer).into()
    }
}

/// As an `int`.
impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self { words: [int(value), 0, 0], bytes: 4 }
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self { words: [value.to_bits().into(), 0, 0], bytes: 4 }
    }
}
