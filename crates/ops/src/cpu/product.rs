//! Matrix products, from the `gemm` library.

use std::ops::Range;

/// A strided view of floats.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    data: &'a [f32],
    pub rows: usize,
    pub cols: usize,
    row_stride: usize,
    col_stride: usize,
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

/// What becomes of the output's earlier content.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Replace,
    Add,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Threads {
    /// For products inside a loop that is already parallel.
    One,
    All,
}

/// Writes or adds `left × right` to the row-major `out`.
#[expect(unsafe_code)]
pub fn product(out: &mut [f32], left: Matrix, right: Matrix, mode: Mode, threads: Threads) {
    assert_eq!(out.len(), left.rows * right.cols);
    // SAFETY: `out` is initialized, borrowed exclusively and of the product's size.
    unsafe { multiply(out.as_mut_ptr(), left, right, mode, threads) }
}

/// `left × right` on all threads, row-major.
#[expect(unsafe_code)]
pub fn new_product(left: Matrix, right: Matrix) -> Vec<f32> {
    let len = left.rows * right.cols;
    let mut out = Vec::with_capacity(len);
    // SAFETY: `out` has room for the product, and `Replace` writes all of it without reading any.
    unsafe {
        multiply(out.as_mut_ptr(), left, right, Mode::Replace, Threads::All);
        out.set_len(len);
    }
    out
}

/// # Safety
/// `out` must be valid for writing `left.rows × right.cols` floats and, with `Mode::Add`, for reading them.
#[expect(unsafe_code)]
unsafe fn multiply(out: *mut f32, left: Matrix, right: Matrix, mode: Mode, threads: Threads) {
    assert_eq!(left.cols, right.rows);
    let parallelism = match threads {
        Threads::One => gemm::Parallelism::None,
        Threads::All => gemm::Parallelism::Rayon(0),
    };
    // SAFETY: the caller vouches for `out`, and a `Matrix` never reaches outside its slice.
    unsafe {
        gemm::gemm(
            left.rows,
            right.cols,
            left.cols,
            out,
            1,
            right.cols as isize,
            mode == Mode::Add,
            left.data.as_ptr(),
            left.col_stride as isize,
            left.row_stride as isize,
            right.data.as_ptr(),
            right.col_stride as isize,
            right.row_stride as isize,
            1.0,
            1.0,
            false,
            false,
            false,
            parallelism,
        );
    }
}
