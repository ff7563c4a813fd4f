use super::{Linear, Stored};
use crate::cpu::Matrix;
use crate::cpu::math::add;
use crate::cpu::product::{Mode, Threads, new_product, product};
use crate::cpu::{rows, vectorized};

/// The weight as `[in, out]`.
pub fn oriented(floats: &[f32], linear: Linear) -> Matrix<'_> {
    let stored = Matrix::new(floats, linear.weight.cols);
    match linear.stored {
        Stored::InOut => stored,
        Stored::OutIn => stored.transposed(),
    }
}

pub fn forward(input: Matrix, weight: Matrix, bias: Option<&[f32]>, residual: Option<Matrix>) -> Vec<f32> {
    if bias.is_none() && residual.is_none() {
        return new_product(input, weight);
    }
    let mut output = rows::build(input.rows, weight.cols, |index, row| {
        for term in [bias, residual.map(|residual| residual.row(index))].into_iter().flatten() {
            vectorized!(add(row, term));
        }
    });
    product(&mut output, input, weight, Mode::Add, Threads::All);
    output
}

pub fn input_gradient(d_output: Matrix, weight: Matrix) -> Vec<f32> {
    new_product(d_output, weight.transposed())
}

pub fn add_weight_gradient(d_weight: &mut [f32], stored: Stored, input: Matrix, d_output: Matrix) {
    let (left, right) = match stored {
        Stored::InOut => (input, d_output),
        Stored::OutIn => (d_output, input),
    };
    product(d_weight, left.transposed(), right, Mode::Add, Threads::All);
}

pub fn add_bias_gradient(d_bias: &mut [f32], d_output: Matrix) {
    rows::add_rows(d_bias, d_output.floats());
}
