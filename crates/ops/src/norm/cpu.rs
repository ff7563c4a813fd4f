use super::Norm;
use crate::cpu::math::{add, sum};
use crate::cpu::{rows, vectorized};
use crate::{Array, Gradients, Weights};

/// Writes the row, centred if the norm is, with a mean square of 1, and returns one over its deviation.
#[inline(always)]
fn standardize(norm: Norm, row: &[f32], out: &mut [f32]) -> f32 {
    let width = row.len() as f32;
    let mean = if norm.is_centred() { sum(row.iter().copied()) / width } else { 0.0 };
    let variance = sum(row.iter().map(|x| (x - mean) * (x - mean))) / width;
    let inverse_deviation = (variance + norm.epsilon).sqrt().recip();
    for (out, x) in out.iter_mut().zip(row) {
        *out = (x - mean) * inverse_deviation;
    }
    inverse_deviation
}

pub fn forward(norm: Norm, weights: &Weights, input: &Array) -> Array {
    let (input, scale) = (input.matrix(), weights.floats(norm.scale));
    let shift = norm.shift.map_or(&[][..], |shift| weights.floats(shift));
    rows::array(input.rows, input.cols, |index, out| {
        vectorized!({
            standardize(norm, input.row(index), out);
            for (out, scale) in out.iter_mut().zip(scale) {
                *out *= scale;
            }
            add(out, shift);
        })
    })
}

/// Returns the input's gradient plus `earlier`.
pub fn backward(
    norm: Norm,
    weights: &Weights,
    [input, d_output]: [&Array; 2],
    earlier: Option<&Array>,
    gradients: &mut Gradients,
) -> Array {
    let (input, d_output, earlier) = (input.matrix(), d_output.matrix(), earlier.map(Array::matrix));
    let (width, scale) = (input.cols, weights.floats(norm.scale));
    let (d_input, d_params) = rows::build_and_sum(input.rows, width, 2 * width, |index, row, d_params| {
        vectorized!({
            let (d_scale, d_shift) = d_params.split_at_mut(width);
            let d_out = d_output.row(index);
            // `row` holds the standardized input until the last loop replaces it.
            let inverse_deviation = standardize(norm, input.row(index), row);
            add(d_shift, d_out);
            for ((total, d), x) in d_scale.iter_mut().zip(d_out).zip(&*row) {
                *total += d * x;
            }
            let scaled = || d_out.iter().zip(scale).map(|(d, scale)| d * scale);
            let mean = if norm.is_centred() { sum(scaled()) / width as f32 } else { 0.0 };
            let slope = sum(scaled().zip(&*row).map(|(d, x)| d * x)) / width as f32;
            for (x, d) in row.iter_mut().zip(scaled()) {
                *x = (d - mean - *x * slope) * inverse_deviation;
            }
            if let Some(earlier) = earlier {
                add(row, earlier.row(index));
            }
        })
    });
    for (param, gradient) in norm.params().zip(d_params.chunks(width)) {
        if let Some(total) = gradients.floats_mut(param) {
            add(total, gradient);
        }
    }
    Array::host(d_input, width)
}
