//! Where a tensor's numbers lie in a file, and reading them as `f32`.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::file::OpenFile;

/// Elements read at a time, which stay in a core's cache until they are converted.
const CHUNK: usize = 64 << 10;

#[derive(Clone)]
pub enum Element {
    F32,
    F16,
    BF16,
    /// One that no weight has, by name.
    Other(String),
}

pub struct Tensor {
    file: Arc<OpenFile>,
    /// The first element's byte.
    start: u64,
    element: Element,
    shape: Vec<usize>,
    /// In elements. `None` where they lie row by row with no gaps.
    strides: Option<Vec<usize>>,
}

/// One dimension, with how far a step along it moves in the file and in the output.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stored: usize,
    out: usize,
}

/// The elements from a strided tensor's first to its last. `None` if that or its size overflows.
pub fn span(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))? == 0 {
        return Some(0);
    }
    shape
        .iter()
        .zip(strides)
        .try_fold(1usize, |span, (size, &stride)| span.checked_add((size - 1).checked_mul(stride)?))
}

impl Tensor {
    pub fn packed(file: Arc<OpenFile>, start: u64, element: Element, shape: Vec<usize>) -> Self {
        Self { file, start, element, shape, strides: None }
    }

    /// `strides` has one for each dimension, and their [`span`] lies within the file.
    pub fn with_strides(self, strides: Vec<usize>) -> Self {
        let mut inner = 1usize;
        let is_packed = self.shape.iter().zip(&strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == inner;
            inner = inner.saturating_mul(size);
            fits
        });
        Self { strides: (!is_packed && !self.shape.contains(&0)).then_some(strides), ..self }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn read(&self, out: &mut [f32]) -> Result<()> {
        let count: usize = self.shape.iter().product();
        ensure!(out.len() == count, "it has {count} numbers, where {} are needed", out.len());
        let read = match &self.strides {
            None => self.read_run(0, out),
            Some(strides) => self.gather(strides, out),
        };
        read.with_context(|| format!("cannot read it from {}", self.file.path.display()))
    }

    /// Consecutive elements, from the one that lies `first` after the tensor's own first.
    fn read_run(&self, first: usize, out: &mut [f32]) -> Result<()> {
        match &self.element {
            Element::F32 => {
                Ok(self.file.read_at(self.start + 4 * first as u64, bytemuck::cast_slice_mut(out))?)
            }
            Element::F16 => self.widen::<f16>(first, out),
            Element::BF16 => self.widen::<bf16>(first, out),
            Element::Other(name) => bail!("it holds {name}; weights must be F32, F16 or BF16"),
        }
    }

    fn widen<T: Pod>(&self, first: usize, out: &mut [f32]) -> Result<()>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut buffer = vec![T::zeroed(); out.len().min(CHUNK)];
        for (first, wide) in (first..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
            let narrow = &mut buffer[..wide.len()];
            self.file
                .read_at(self.start + (first * size_of::<T>()) as u64, bytemuck::cast_slice_mut(narrow))?;
            narrow.convert_to_f32_slice(wide);
        }
        Ok(())
    }

    /// Visits the elements in the file's order, so that a small window can slide over it.
    fn gather(&self, strides: &[usize], out: &mut [f32]) -> Result<()> {
        let span = span(&self.shape, strides).context("its strides are damaged")?;
        let (mut axes, mut step) = (Vec::new(), 1);
        for (&size, &stored) in self.shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1) {
            axes.push(Axis { size, stored, out: step });
            step *= size;
        }
        axes.sort_by_key(|axis| Reverse(axis.stored));
        let inner = axes.pop().context("its strides are damaged")?;
        let (mut window, mut held) = (vec![0.0; span.min(CHUNK)], 0..0);
        for mut run in 0..out.len() / inner.size {
            let (mut from, mut to) = (0, 0);
            for axis in axes.iter().rev() {
                from += run % axis.size * axis.stored;
                to += run % axis.size * axis.out;
                run /= axis.size;
            }
            for index in 0..inner.size {
                let at = from + index * inner.stored;
                if !held.contains(&at) {
                    held = at..span.min(at + CHUNK);
                    self.read_run(at, &mut window[..held.len()])?;
                }
                out[to + index * inner.out] = window[at - held.start];
            }
        }
        Ok(())
    }
}
