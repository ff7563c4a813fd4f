use std::ops::Range;

use super::Array;
use crate::cpu::{math, rows, vectorized};

pub fn from_floats(floats: Vec<f32>, cols: usize) -> Array {
    Array::host(floats, cols)
}

pub fn pick(array: &Array, picked: &[u32]) -> Array {
    let matrix = array.matrix();
    rows::array(picked.len(), matrix.cols, |index, row| {
        row.copy_from_slice(matrix.row(picked[index] as usize))
    })
}

pub fn concat(parts: &[&Array]) -> Array {
    Array::host(parts.iter().map(|part| part.matrix().floats()).collect::<Vec<_>>().concat(), parts[0].cols)
}

pub fn add(first: &Array, second: &Array) -> Array {
    rows::array(first.rows, first.cols, |index, row| {
        row.copy_from_slice(first.matrix().row(index));
        vectorized!(math::add(row, second.matrix().row(index)));
    })
}

pub fn columns(array: &Array, cols: Range<usize>) -> Array {
    let matrix = array.matrix().with_cols(cols);
    rows::array(matrix.rows, matrix.cols, |index, row| row.copy_from_slice(matrix.row(index)))
}

pub fn side_by_side(parts: &[&Array]) -> Array {
    rows::array(parts[0].rows, parts.iter().map(|part| part.cols).sum(), |index, row| {
        let mut start = 0;
        for part in parts {
            row[start..][..part.cols].copy_from_slice(part.matrix().row(index));
            start += part.cols;
        }
    })
}

pub fn scatter(array: &Array, places: &[u32], count: usize) -> Array {
    let mut sums = rows::array(count, array.cols, |_, _| {});
    rows::scatter_add(sums.floats_mut(), places, array.matrix());
    sums
}
