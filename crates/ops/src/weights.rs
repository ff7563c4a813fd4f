//! Flat storage for a model's numbers: a parameter is an offset and a shape.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use rayon::prelude::*;

/// Parameters start on a cache line, counted in floats.
const ALIGNMENT: usize = 16;

/// Where a `[rows, cols]` matrix lies in the trained or the frozen buffer. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub trained: bool,
}

impl Param {
    fn range(self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }
}

/// A tensor as a checkpoint names it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub param: Param,
}

/// The order of a model's parameters in the flat buffers.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    entries: Vec<Entry>,
    trained_len: usize,
    frozen_len: usize,
}

impl Layout {
    /// Adds a vector or a matrix.
    pub fn add(&mut self, name: impl Into<String>, shape: &[usize], trained: bool) -> Param {
        self.add_stacked([name.into()], shape, trained)
    }

    /// Adds tensors of one shape end to end and returns them as one parameter, so that a checkpoint's
    /// separate query, key and value projections cost one product.
    pub fn add_stacked(
        &mut self,
        names: impl IntoIterator<Item = String>,
        shape: &[usize],
        trained: bool,
    ) -> Param {
        let end = if trained { &mut self.trained_len } else { &mut self.frozen_len };
        let offset = end.next_multiple_of(ALIGNMENT);
        let (rows, cols) = match *shape {
            [rows, cols] => (rows, cols),
            _ => (1, shape.iter().product()),
        };
        *end = offset;
        let mut count = 0;
        for name in names {
            let param = Param { offset: *end, rows, cols, trained };
            self.entries.push(Entry { name, shape: shape.to_vec(), param });
            *end += rows * cols;
            count += 1;
        }
        match shape.len() {
            2 => Param { offset, rows: rows * count, cols, trained },
            _ => Param { offset, rows, cols: cols * count, trained },
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn trained_len(&self) -> usize {
        self.trained_len
    }

    pub fn frozen_len(&self) -> usize {
        self.frozen_len
    }
}

/// The first write to a page of memory is slow, so all threads share it.
pub(crate) fn zeros(len: usize) -> Vec<f32> {
    rayon::iter::repeat_n(0.0, len).collect()
}

/// A model's numbers. A clone copies the trained ones and shares the frozen ones, which makes it a
/// reference model that cannot drift.
pub struct Weights {
    pub(crate) trained: Vec<f32>,
    frozen: Arc<Vec<f32>>,
}

impl Clone for Weights {
    fn clone(&self) -> Self {
        Self { trained: self.trained.par_iter().copied().collect(), frozen: self.frozen.clone() }
    }
}

impl Weights {
    pub fn zeros(layout: &Layout) -> Self {
        Self { trained: zeros(layout.trained_len), frozen: Arc::new(zeros(layout.frozen_len)) }
    }

    pub fn get(&self, param: Param) -> &[f32] {
        let buffer = if param.trained { &self.trained } else { &*self.frozen };
        &buffer[param.range()]
    }

    pub fn get_mut(&mut self, param: Param) -> &mut [f32] {
        let buffer = if param.trained { &mut self.trained } else { Arc::make_mut(&mut self.frozen) };
        &mut buffer[param.range()]
    }

    /// Whether training has left every weight a number whose square is finite.
    pub fn is_finite(&self) -> bool {
        crate::optimizer::norm(&self.trained).is_finite()
    }

    /// A `[rows, cols]` copy.
    pub fn tensor(&self, param: Param) -> Result<Tensor> {
        Tensor::from_slice(self.get(param), (param.rows, param.cols), &Device::Cpu)
    }
}

/// The gradient of every trained weight. Backward passes add into it and the optimizer zeroes it.
pub struct Gradients {
    pub(crate) flat: Vec<f32>,
}

impl Gradients {
    pub fn zeros(layout: &Layout) -> Self {
        Self { flat: zeros(layout.trained_len) }
    }

    /// `None` for a frozen parameter.
    pub fn get(&self, param: Param) -> Option<&[f32]> {
        param.trained.then(|| &self.flat[param.range()])
    }

    /// `None` for a frozen parameter.
    pub fn get_mut(&mut self, param: Param) -> Option<&mut [f32]> {
        param.trained.then(|| &mut self.flat[param.range()])
    }

    /// The Euclidean norm over all weights.
    pub fn norm(&self) -> f64 {
        crate::optimizer::norm(&self.flat)
    }

    pub fn clear(&mut self) {
        self.flat.fill(0.0);
    }
}
