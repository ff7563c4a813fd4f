//! The order of a model's numbers in flat buffers: a parameter is an offset and a shape.

use std::ops::Range;

/// Parameters start on a multiple of this: 256 bytes in bf16, which cuBLAS is fastest with.
pub(crate) const ALIGNMENT: usize = 128;
/// A matrix is followed by zeros up to a multiple of this many rows, which tensor cores need.
const ROW_MULTIPLE: usize = 8;

/// Where a `[rows, cols]` matrix lies in the trained or the frozen buffer. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub(crate) offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub trained: bool,
}

impl Param {
    pub(crate) fn range(self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }

    /// A table without its first rows.
    pub fn skipping(self, rows: usize) -> Self {
        Self { offset: self.offset + rows * self.cols, rows: self.rows - rows, ..self }
    }

    /// A whole matrix with the rows of zeros that follow it.
    pub(crate) fn padded(self) -> Self {
        Self { rows: self.rows.next_multiple_of(ROW_MULTIPLE), ..self }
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
        self.add_stacked([(name.into(), shape.to_vec())], trained)
    }

    /// Adds vectors, or matrices of one width, end to end and returns them as one parameter, so that a
    /// checkpoint's separate query, key and value projections cost one product.
    pub fn add_stacked(
        &mut self,
        parts: impl IntoIterator<Item = (String, Vec<usize>)>,
        trained: bool,
    ) -> Param {
        let end = if trained { &mut self.trained_len } else { &mut self.frozen_len };
        let mut whole = Param { offset: end.next_multiple_of(ALIGNMENT), rows: 0, cols: 0, trained };
        for (name, shape) in parts {
            let (offset, cols) = (whole.range().end, shape[shape.len() - 1]);
            let rows = if let [rows, _] = *shape {
                (whole.rows, whole.cols) = (whole.rows + rows, cols);
                *end = whole.padded().range().end;
                rows
            } else {
                (whole.rows, whole.cols) = (1, whole.cols + cols);
                *end = whole.range().end;
                1
            };
            self.entries.push(Entry { name, shape, param: Param { offset, rows, cols, trained } });
        }
        whole
    }

    /// How many numbers the model has, and how many of them are trained.
    pub fn counts(&self) -> (usize, usize) {
        let params = || self.entries.iter().map(|entry| entry.param);
        let count = |param: Param| param.range().len();
        (params().map(count).sum(), params().filter(|param| param.trained).map(count).sum())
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
