use std::ops::Range;

/// A strided view of floats.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(super) data: &'a [f32],
    pub rows: usize,
    pub cols: usize,
    pub(super) row_stride: usize,
    pub(super) col_stride: usize,
}

impl<'a> Matrix<'a> {
    pub fn new(data: &'a [f32], cols: usize) -> Self {
        Self { data, rows: data.len() / cols, cols, row_stride: cols, col_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    pub fn with_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {}", self.rows);
        let start = if rows.is_empty() { 0 } else { rows.start * self.row_stride };
        Self { data: &self.data[start.min(self.data.len())..], rows: rows.len(), ..self }
    }

    pub fn with_cols(self, cols: Range<usize>) -> Self {
        self.transposed().with_rows(cols).transposed()
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        assert!(self.col_stride == 1 && index < self.rows);
        &self.data[index * self.row_stride..][..self.cols]
    }

    /// All floats of a view that has no gaps.
    pub fn floats(self) -> &'a [f32] {
        assert!(self.col_stride == 1 && self.row_stride == self.cols);
        &self.data[..self.rows * self.cols]
    }
}
