//! Matrix products in bf16, for which no Rust library has a kernel. Operands and results stay in f32: each
//! operand is rounded as it is packed, and the sums are f32.

mod pack;
#[expect(unsafe_code)]
mod tile;

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use rayon::prelude::*;

use self::pack::{Pairing, pack};
use self::tile::{COLS, LANES, ROWS, Tile};
use super::Matrix;
use super::product::{Mode, Output, with_scratch};

/// Columns per task, and the most depth at a time: so much of the right operand stays in a core's own cache.
const TASK_COLS: usize = 2 * COLS;
const MOST_DEPTH: usize = 1152;
/// With fewer rows, packing the right operand costs more than it saves.
const FEWEST_ROWS: usize = 32;
const FEWEST_TASK_ROWS: usize = 32 * ROWS;

/// What multiplies bf16 numbers.
#[derive(Clone, Copy, PartialEq)]
pub struct Instruction(u8);

static CHOSEN: AtomicU8 = AtomicU8::new(0);

impl Instruction {
    const NATIVE: Self = Self(1);
    /// The same kernel with that one instruction worked out in f32, for tests.
    pub const EMULATED: Self = Self(2);

    /// AVX-512's `vdpbf16ps`, if this CPU has it.
    pub fn native() -> Option<Self> {
        tile::is_native().then_some(Self::NATIVE)
    }

    /// Decides for the whole process. With `None`, products are in f32.
    pub fn choose(instruction: Option<Self>) {
        CHOSEN.store(instruction.map_or(0, |instruction| instruction.0), Ordering::Relaxed);
    }

    pub fn chosen() -> Option<Self> {
        Some(Self(CHOSEN.load(Ordering::Relaxed))).filter(|instruction| instruction.0 > 0)
    }
}

/// Narrow products, such as a head's or one step of generation, stay in f32.
pub(super) fn is_worthwhile(left: Matrix, right: Matrix) -> bool {
    left.rows >= FEWEST_ROWS && right.cols >= COLS / 2 && left.cols > 0
}

/// On all threads. How the output is cut up changes no result.
///
/// # Safety
/// As [`Output`] says.
#[expect(unsafe_code)]
pub(super) unsafe fn multiply(instruction: Instruction, out: Output, left: Matrix, right: Matrix) {
    assert_eq!(left.cols, right.rows);
    let pairs = packed(left);
    let pairs = Matrix::new(&pairs, left.cols.div_ceil(2));
    let col_tasks = right.cols.div_ceil(TASK_COLS);
    let row_tasks = (4 * rayon::current_num_threads()).div_ceil(col_tasks);
    let task_rows = left.rows.div_ceil(row_tasks).next_multiple_of(ROWS).max(FEWEST_TASK_ROWS);
    let part = |index: usize, size: usize, all: usize| index * size..all.min((index + 1) * size);
    (0..col_tasks * left.rows.div_ceil(task_rows)).into_par_iter().with_max_len(1).for_each(|task| {
        let (rows, cols) =
            (part(task / col_tasks, task_rows, left.rows), part(task % col_tasks, TASK_COLS, right.cols));
        // SAFETY: each task has a separate part of `out`.
        unsafe {
            run_task(
                instruction,
                out.at(rows.start, cols.start),
                pairs.with_rows(rows),
                right.with_cols(cols),
            )
        }
    });
}

/// `[rows, pairs]`.
fn packed(left: Matrix) -> Vec<f32> {
    const TASK_ROWS: usize = 64;
    let pairs = left.cols.div_ceil(2);
    super::rows::build_by_blocks(left.rows, pairs, TASK_ROWS, |rows: Range<usize>, out| {
        let spare = if left.col_stride == 1 { 0 } else { out.len() };
        with_scratch(spare, |spare| pack(left.with_rows(rows), Pairing::Columns, (out, pairs), spare));
    })
}

#[expect(unsafe_code)]
unsafe fn run_task(instruction: Instruction, mut out: Output, left: Matrix, right: Matrix) {
    let depth = right.rows.div_ceil(right.rows.div_ceil(MOST_DEPTH)).next_multiple_of(2);
    let panel_len = depth / 2 * COLS;
    with_scratch((TASK_COLS / COLS + 1) * panel_len + LANES, |scratch| {
        // A vector that straddles two cache lines takes two loads.
        let start = scratch.as_ptr().align_offset(LANES * size_of::<f32>()).min(LANES);
        let (spare, panels) = scratch[start..].split_at_mut(panel_len);
        for first in (0..right.rows).step_by(depth) {
            let right = right.with_rows(first..right.rows.min(first + depth));
            let left = left.with_cols(first / 2..(first + right.rows).div_ceil(2));
            let starts = (0..right.cols).step_by(COLS);
            for (col, panel) in starts.clone().zip(panels.chunks_mut(panel_len)) {
                pack(right.with_cols(col..right.cols.min(col + COLS)), Pairing::Rows, (panel, COLS), spare);
            }
            for row in (0..left.rows).step_by(ROWS) {
                for (col, panel) in starts.clone().zip(panels.chunks(panel_len)) {
                    let tile = Tile {
                        out: out.at(row, col),
                        left: left.with_rows(row..left.rows.min(row + ROWS)),
                        right: &panel.as_chunks().0[..left.cols],
                        cols: COLS.min(right.cols - col),
                    };
                    // SAFETY: the tile lies within `out`, and only a CPU that has the instruction gives `NATIVE`.
                    unsafe {
                        if instruction == Instruction::NATIVE { tile.native() } else { tile.emulated() }
                    }
                }
            }
            out.mode = Mode::Add;
        }
    });
}
