//! Matrix products: in f32 from the `gemm` library, and in bf16 from our own kernel.
//!
//! The library's own threading gives each thread a fixed share and waits for all at every block of depth.
//! Handing it one tile of the output at a time, to whichever thread is free, is faster.

use std::cell::Cell;

use gemm::Parallelism;
use rayon::prelude::*;

use super::Matrix;
use super::bf16::{self, Instruction};
use super::math::add;

/// Columns per tile: their part of the right operand stays in a core's own cache.
const TILE_COLS: usize = 128;
/// Fewer where each column is one dot product: nothing is reused, and threads finish closer together.
const DOT_COLS: usize = 32;
/// Rows per tile, where tiles are whole rows.
const TILE_ROWS: usize = 384;
/// How much of the shared dimension is transposed at a time.
const TILE_DEPTH: usize = 768;
/// With this few rows, transposing the left operand and the result costs less than transposing the right.
const FEW_ROWS: usize = 128;
/// Floats in the widest vector register.
const LANES: usize = 16;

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
    /// Cut into tiles.
    All,
    /// Left to the library's own threading, as a yardstick.
    Library,
}

/// Writes or adds `left × right` to the row-major `out`.
#[expect(unsafe_code)]
pub fn product(out: &mut [f32], left: Matrix, right: Matrix, mode: Mode, threads: Threads) {
    assert_eq!(out.len(), left.rows * right.cols);
    let out = Output { start: out.as_mut_ptr(), stride: right.cols, mode };
    // SAFETY: `out` is initialized, borrowed exclusively and of the product's size.
    unsafe {
        match threads {
            Threads::One => multiply(out, left, right, Parallelism::None),
            Threads::All => multiply_in_tiles(out, left, right),
            Threads::Library => multiply(out, left, right, Parallelism::Rayon(0)),
        }
    }
}

/// Likewise, whatever its size and the process's choice.
#[expect(unsafe_code)]
pub fn product_in_bf16(
    instruction: Instruction,
    out: &mut [f32],
    (left, right): (Matrix, Matrix),
    mode: Mode,
) {
    assert_eq!(out.len(), left.rows * right.cols);
    // SAFETY: `out` is initialized, borrowed exclusively and of the product's size.
    unsafe {
        bf16::multiply(instruction, Output { start: out.as_mut_ptr(), stride: right.cols, mode }, left, right)
    }
}

/// Adds `left × right`, on all threads, to the columns from `first` on of a row-major matrix of some width.
#[expect(unsafe_code)]
pub fn add_to_columns((out, width): (&mut [f32], usize), first: usize, left: Matrix, right: Matrix) {
    assert!(out.len() == left.rows * width && first + right.cols <= width);
    let out = Output { start: out.as_mut_ptr(), stride: width, mode: Mode::Add };
    // SAFETY: `out` is initialized and borrowed exclusively, and those columns lie within it.
    unsafe { multiply_in_tiles(out.at(0, first), left, right) }
}

/// `left × right` on all threads, row-major.
#[expect(unsafe_code)]
pub fn new_product(left: Matrix, right: Matrix) -> Vec<f32> {
    let len = left.rows * right.cols;
    let mut out = Vec::with_capacity(len);
    // SAFETY: `out` has room for the product, and `Replace` writes all of it without reading any.
    unsafe {
        multiply_in_tiles(
            Output { start: out.as_mut_ptr(), stride: right.cols, mode: Mode::Replace },
            left,
            right,
        );
        out.set_len(len);
    }
    out
}

/// Where a product goes. The unsafe functions below need it to be valid for writing `left.rows` rows of
/// `right.cols` floats, for reading them with `Mode::Add`, and to be used by nothing else meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub start: *mut f32,
    stride: usize,
    pub mode: Mode,
}

// SAFETY: it is only an address, and the threads that share one write to separate tiles.
#[expect(unsafe_code)]
unsafe impl Sync for Output {}

impl Output {
    pub fn at(&self, row: usize, col: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + col), ..*self }
    }

    /// Writes or adds the start of a row.
    #[expect(unsafe_code)]
    #[inline(always)]
    pub unsafe fn put_row(&self, row: usize, values: &[f32]) {
        let place = self.at(row, 0).start;
        // SAFETY: the caller vouches for the row, which is read only with `Mode::Add`.
        unsafe {
            match self.mode {
                Mode::Replace => place.copy_from_nonoverlapping(values.as_ptr(), values.len()),
                Mode::Add => add(std::slice::from_raw_parts_mut(place, values.len()), values),
            }
        }
    }
}

#[expect(unsafe_code)]
unsafe fn multiply_in_tiles(out: Output, left: Matrix, right: Matrix) {
    if let Some(instruction) = Instruction::chosen().filter(|_| bf16::is_worthwhile(left, right)) {
        // SAFETY: the caller vouches for `out`.
        return unsafe { bf16::multiply(instruction, out, left, right) };
    }
    // The library copies a transposed left operand for every tile that reads it.
    let by_rows = left.col_stride != 1 && left.rows >= right.cols;
    let tile_cols = if left.rows == 1 && right.col_stride != 1 { DOT_COLS } else { TILE_COLS };
    let (length, size) = if by_rows { (left.rows, TILE_ROWS) } else { (right.cols, tile_cols) };
    let count = length.div_ceil(size);
    let tiles =
        (0..count).into_par_iter().with_max_len(1).map(|tile| tile * size..length.min((tile + 1) * size));
    // Threads beyond one a tile work inside the tiles, where their number changes no result.
    let inner = Parallelism::Rayon((rayon::current_num_threads() / count.max(1)).max(1));
    if by_rows {
        // SAFETY: each tile is a separate part of `out`.
        tiles.for_each(|rows| unsafe { multiply(out.at(rows.start, 0), left.with_rows(rows), right, inner) });
    } else if right.col_stride == 1 || left.col_stride != 1 || left.rows == 1 {
        // SAFETY: likewise.
        tiles.for_each(|cols| unsafe { multiply(out.at(0, cols.start), left, right.with_cols(cols), inner) });
    } else if left.rows <= FEW_ROWS {
        let padded_rows = left.rows.next_multiple_of(LANES);
        let mut flipped = vec![0.0; left.cols * padded_rows];
        left.transpose_into(&mut flipped, padded_rows);
        let flipped = Matrix::new(&flipped, padded_rows);
        // SAFETY: likewise.
        tiles.for_each(|cols| unsafe {
            multiply_flipped(out.at(0, cols.start), left.rows, flipped, right.with_cols(cols))
        });
    } else {
        // SAFETY: likewise.
        tiles.for_each(|cols| unsafe {
            multiply_transposing(out.at(0, cols.start), left, right.with_cols(cols), inner)
        });
    }
}

/// Lends `len` floats of any content, which are likely to be in this core's cache.
pub(super) fn with_scratch(len: usize, work: impl FnOnce(&mut [f32])) {
    thread_local!(static SCRATCH: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
    let mut scratch = SCRATCH.take();
    scratch.resize(len.max(scratch.len()), 0.0);
    work(&mut scratch[..len]);
    SCRATCH.set(scratch);
}

/// For a transposed `right`, which the library would gather one float at a time.
#[expect(unsafe_code)]
unsafe fn multiply_transposing(mut out: Output, left: Matrix, right: Matrix, parallelism: Parallelism) {
    for first in (0..left.cols).step_by(TILE_DEPTH) {
        let depth = first..left.cols.min(first + TILE_DEPTH);
        with_scratch(depth.len() * right.cols, |plain| {
            right.with_rows(depth.clone()).transposed().transpose_into(plain, right.cols);
            // SAFETY: the caller vouches for `out`, which after the first pass is initialized.
            unsafe { multiply(out, left.with_cols(depth), Matrix::new(plain, right.cols), parallelism) };
        });
        out.mode = Mode::Add;
    }
}

/// Computes `rightᵀ × leftᵀ`, which reads a transposed `right` once and in order, and transposes that.
#[expect(unsafe_code)]
unsafe fn multiply_flipped(out: Output, rows: usize, flipped_left: Matrix, right: Matrix) {
    with_scratch(right.cols * (flipped_left.cols + rows), |scratch| {
        let (flipped, plain) = scratch.split_at_mut(right.cols * flipped_left.cols);
        product(flipped, right.transposed(), flipped_left, Mode::Replace, Threads::One);
        Matrix::new(flipped, flipped_left.cols).with_cols(0..rows).transpose_into(plain, right.cols);
        for (row, values) in plain.chunks(right.cols).enumerate() {
            // SAFETY: the row is within `out`.
            unsafe { out.put_row(row, values) };
        }
    });
}

#[expect(unsafe_code)]
unsafe fn multiply(out: Output, left: Matrix, right: Matrix, parallelism: Parallelism) {
    assert_eq!(left.cols, right.rows);
    // SAFETY: the caller vouches for `out`, and a `Matrix` never reaches outside its slice.
    unsafe {
        gemm::gemm(
            left.rows,
            right.cols,
            left.cols,
            out.start,
            1,
            out.stride as isize,
            out.mode == Mode::Add,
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
