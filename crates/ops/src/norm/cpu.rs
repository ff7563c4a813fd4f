use crate::cpu::Matrix;
use crate::cpu::math::{add, sum};
use crate::cpu::{rows, vectorized};

/// Writes the row with mean 0 and variance 1, and returns one over its deviation.
#[inline(always)]
fn standardize(row: &[f32], epsilon: f32, out: &mut [f32]) -> f32 {
    let width = row.len() as f32;
    let mean = sum(row.iter().copied()) / width;
    let variance = sum(row.iter().map(|x| (x - mean) * (x - mean))) / width;
    let inverse_deviation = (variance + epsilon).sqrt().recip();
    for (out, x) in out.iter_mut().zip(row) {
        *out = (x - mean) * inverse_deviation;
    }
    inverse_deviation
}

pub fn forward(input: Matrix, scale: &[f32], shift: &[f32], epsilon: f32) -> Vec<f32> {
    rows::build(input.rows, input.cols, |index, out| {
        vectorized!({
            standardize(input.row(index), epsilon, out);
            for ((out, &scale), &shift) in out.iter_mut().zip(scale).zip(shift) {
                *out = out.mul_add(scale, shift);
            }
        })
    })
}

/// The input's gradient plus `earlier`; then the scale's and the shift's, end to end.
pub fn backward(
    input: Matrix,
    d_output: Matrix,
    earlier: Option<Matrix>,
    scale: &[f32],
    epsilon: f32,
) -> (Vec<f32>, Vec<f32>) {
    let width = input.cols;
    rows::build_and_sum(input.rows, width, 2 * width, |index, row, d_params| {
        vectorized!({
            let (d_scale, d_shift) = d_params.split_at_mut(width);
            let d_out = d_output.row(index);
            // `row` holds the standardized input until the last loop replaces it.
            let inverse_deviation = standardize(input.row(index), epsilon, row);
            add(d_shift, d_out);
            for ((total, d), x) in d_scale.iter_mut().zip(d_out).zip(&*row) {
                *total += d * x;
            }
            let scaled = || d_out.iter().zip(scale).map(|(d, scale)| d * scale);
            let mean = sum(scaled()) / width as f32;
            let slope = sum(scaled().zip(&*row).map(|(d, x)| d * x)) / width as f32;
            for (x, d) in row.iter_mut().zip(scaled()) {
                *x = (d - mean - *x * slope) * inverse_deviation;
            }
            if let Some(earlier) = earlier {
                add(row, earlier.row(index));
            }
        })
    })
}
