use std::ops::Range;

use wide::f32x4;

use super::vectorized;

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

    /// Writes the transpose to `out`, whose rows are `stride` apart.
    pub fn transpose_into(self, out: &mut [f32], stride: usize) {
        // Sixteen rows fill whole cache lines of `out`, and are few enough to read side by side.
        const BAND: usize = 16;
        let (banded_rows, whole_cols) = (self.rows / BAND * BAND, self.cols / 4 * 4);
        for first in (0..banded_rows).step_by(BAND) {
            let band: [&[[f32; 4]]; BAND] =
                std::array::from_fn(|row| &self.row(first + row).as_chunks().0[..whole_cols / 4]);
            vectorized!(for (block, out) in
                out[first..].chunks_mut(4 * stride).take(whole_cols / 4).enumerate()
            {
                for (part, [a, b, c, d]) in band.as_chunks().0.iter().enumerate() {
                    let square = [a[block].into(), b[block].into(), c[block].into(), d[block].into()];
                    for (col, values) in f32x4::transpose(square).iter().enumerate() {
                        out[col * stride + 4 * part..][..4].copy_from_slice(values.as_array());
                    }
                }
            });
        }
        for row in 0..self.rows {
            let done = if row < banded_rows { whole_cols } else { 0 };
            for (col, &value) in self.row(row).iter().enumerate().skip(done) {
                out[col * stride + row] = value;
            }
        }
    }

    /// All floats of a view that has no gaps.
    pub fn floats(self) -> &'a [f32] {
        assert!(self.col_stride == 1 && self.row_stride == self.cols);
        &self.data[..self.rows * self.cols]
    }
}
