//! Row-parallel loops over a matrix.

use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::math::add;
use super::{Matrix, vectorized};
use crate::Array;

/// Floats per task: enough to pay for handing it to another thread, and small enough to stay in cache.
const TASK: usize = 16 * 1024;

/// Rows per partial sum when rows are added together.
const SUMMED_ROWS: usize = 64;

/// Builds a `[rows, width]` matrix. `fill` gets each row's index and the row, zeroed.
pub fn build(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    build_by_task(rows, width, TASK.div_ceil(width), || (), |(), index, row| fill(index, row)).0
}

/// Likewise, where `fill` gets up to `block_rows` rows at once.
pub fn build_by_blocks(
    rows: usize,
    width: usize,
    block_rows: usize,
    fill: impl Fn(Range<usize>, &mut [f32]) + Sync,
) -> Vec<f32> {
    let fill = |(): &mut (), block: usize, floats: &mut [f32]| {
        let own = block * block_rows..rows.min((block + 1) * block_rows);
        fill(own.clone(), &mut floats[..own.len() * width]);
    };
    let mut matrix = build_by_task(rows.div_ceil(block_rows), block_rows * width, 1, || (), fill).0;
    matrix.truncate(rows * width);
    matrix
}

/// What [`build`] gives, as an array.
pub fn array(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Array {
    Array::host(build(rows, width, fill), width)
}

/// Adds each row of `rows` to the table's row for its id. Ids repeat, so this stays on one thread.
pub fn scatter_add(table: &mut [f32], ids: &[u32], rows: Matrix) {
    for (index, &id) in ids.iter().enumerate() {
        vectorized!(add(&mut table[id as usize * rows.cols..][..rows.cols], rows.row(index)));
    }
}

/// Like [`build`], where `fill` also adds into `sum_width` running sums, which are returned second.
pub fn build_and_sum(
    rows: usize,
    width: usize,
    sum_width: usize,
    fill: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> (Vec<f32>, Vec<f32>) {
    let zeros = || vec![0.0; sum_width];
    let (matrix, partials) =
        build_by_task(rows, width, SUMMED_ROWS, zeros, |sums, index, row| fill(index, row, sums));
    let mut sums = zeros();
    add_in_order(&mut sums, partials.iter().map(Vec::as_slice));
    (matrix, sums)
}

/// Adds every row of `matrix` into `total`.
pub fn add_rows(total: &mut [f32], matrix: &[f32]) {
    let width = total.len();
    let partial = |rows: &[f32]| {
        let mut partial = vec![0.0; width];
        add_in_order(&mut partial, rows.chunks(width));
        partial
    };
    let partials: Vec<_> = matrix.par_chunks(SUMMED_ROWS * width).map(partial).collect();
    add_in_order(total, partials.iter().map(Vec::as_slice));
}

fn add_in_order<'a>(total: &mut [f32], terms: impl Iterator<Item = &'a [f32]>) {
    for term in terms {
        vectorized!(add(total, term));
    }
}

#[expect(unsafe_code)]
fn build_by_task<State: Send>(
    rows: usize,
    width: usize,
    task_rows: usize,
    start: impl Fn() -> State + Sync,
    fill: impl Fn(&mut State, usize, &mut [f32]) + Sync,
) -> (Vec<f32>, Vec<State>) {
    let mut matrix = Vec::with_capacity(rows * width);
    let run = |(task, block): (usize, &mut [MaybeUninit<f32>])| {
        let mut state = start();
        for (offset, row) in block.chunks_mut(width).enumerate() {
            // Zeroing a row just before it is written costs no extra trip to memory.
            row.fill(MaybeUninit::new(0.0));
            // SAFETY: the line above initialized the whole row.
            fill(&mut state, task * task_rows + offset, unsafe { row.assume_init_mut() });
        }
        state
    };
    let tasks = matrix.spare_capacity_mut()[..rows * width].par_chunks_mut(task_rows * width);
    let states = tasks.enumerate().map(run).collect();
    // SAFETY: the tasks cover all `rows * width` floats, and each initialized its own.
    unsafe { matrix.set_len(rows * width) };
    (matrix, states)
}
