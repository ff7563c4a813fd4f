use super::Adapter;
use crate::cpu::Matrix;
use crate::cpu::product::{Mode, Threads, add_to_columns, new_product, product};
use crate::{Array, Gradients, Param, Weights};

fn matrix(weights: &Weights, param: Param) -> Matrix<'_> {
    Matrix::new(weights.floats(param), param.cols)
}

fn scaled_product(scale: f32, left: Matrix, right: Matrix) -> Array {
    Array::host(new_product(left, right).into_iter().map(|x| scale * x).collect(), right.cols)
}

pub fn forward(adapter: Adapter, weights: &Weights, input: &Array, output: &mut Array) -> Array {
    let reduced = scaled_product(adapter.scale, input.matrix(), matrix(weights, adapter.down).transposed());
    let (width, up) = (output.cols(), matrix(weights, adapter.up).transposed());
    add_to_columns((output.floats_mut(), width), adapter.first_output, reduced.matrix(), up);
    reduced
}

pub fn backward(
    adapter: Adapter,
    weights: &Weights,
    arrays: [&Array; 3],
    d_input: Option<&mut Array>,
    gradients: &mut Gradients,
) {
    let [input, reduced, d_output] = arrays.map(Array::matrix);
    let d_output = d_output.with_cols(adapter.outputs());
    let d_reduced = scaled_product(adapter.scale, d_output, matrix(weights, adapter.up));
    let add = |out: Option<&mut [f32]>, left, right| {
        out.into_iter().for_each(|out| product(out, left, right, Mode::Add, Threads::All));
    };
    add(gradients.floats_mut(adapter.up), d_output.transposed(), reduced);
    add(gradients.floats_mut(adapter.down), d_reduced.matrix().transposed(), input);
    add(d_input.map(Array::floats_mut), d_reduced.matrix(), matrix(weights, adapter.down));
}
