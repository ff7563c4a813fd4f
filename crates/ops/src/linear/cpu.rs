use super::{Linear, Output, Stored};
use crate::cpu::Matrix;
use crate::cpu::math::add;
use crate::cpu::product::{Mode, Threads, new_product, product};
use crate::cpu::{rows, vectorized};
use crate::{Array, Gradients, Weights};

/// The weight as `[in, out]`.
fn oriented(linear: Linear, weights: &Weights) -> Matrix<'_> {
    let stored = Matrix::new(weights.floats(linear.weight), linear.weight.cols);
    match linear.stored {
        Stored::InOut => stored,
        Stored::OutIn => stored.transposed(),
    }
}

pub fn forward(linear: Linear, weights: &Weights, input: &Array, output: Output) -> Array {
    let (input, weight) = (input.matrix(), oriented(linear, weights));
    let bias = linear.bias.map(|bias| weights.floats(bias));
    let residual = if let Output::Onto(residual) = output { Some(residual.matrix()) } else { None };
    if bias.is_none() && residual.is_none() {
        return Array::host(new_product(input, weight), weight.cols);
    }
    let mut output = rows::array(input.rows, weight.cols, |index, row| {
        for term in [bias, residual.map(|residual| residual.row(index))].into_iter().flatten() {
            vectorized!(add(row, term));
        }
    });
    product(output.floats_mut(), input, weight, Mode::Add, Threads::All);
    output
}

pub fn input_gradient(linear: Linear, weights: &Weights, d_output: &Array) -> Array {
    Array::host(new_product(d_output.matrix(), oriented(linear, weights).transposed()), linear.widths().0)
}

pub fn add_gradients(linear: Linear, input: Option<&Array>, d_output: &Array, gradients: &mut Gradients) {
    if let Some(d_bias) = linear.bias.and_then(|bias| gradients.floats_mut(bias)) {
        rows::add_rows(d_bias, d_output.matrix().floats());
    }
    if let Some((d_weight, input)) = gradients.floats_mut(linear.weight).zip(input) {
        let (left, right) = linear.gradient_operands(input.matrix(), d_output.matrix());
        product(d_weight, left.transposed(), right, Mode::Add, Threads::All);
    }
}
