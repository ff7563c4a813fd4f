use anyhow::Result;

use super::{Linear, Output, Stored};
use crate::array::cuda::{add_rows, assign};
use crate::cuda::{Gpu, Operand, RUN, product};
use crate::{Array, Gradients, Precision, Weights};

/// The weight as `[in, out]`.
fn oriented(linear: Linear, weights: &Weights) -> Operand<'_> {
    match linear.stored {
        Stored::InOut => weights.view(linear.weight).into(),
        Stored::OutIn => weights.view(linear.weight).transposed(),
    }
}

pub fn forward(
    gpu: &'static Gpu,
    linear: Linear,
    weights: &Weights,
    input: &Array,
    output: Output,
) -> Result<Array> {
    let (precision, mut onto) = match output {
        Output::Activation => (gpu.precision, None),
        Output::Scores => (Precision::F32, None),
        Output::Onto(residual) => (residual.view().precision(), Some(residual.view())),
    };
    let (rows, cols) = (input.rows(), linear.widths().1);
    let output = Array::blank(gpu, rows, cols, precision)?;
    let mut bias = linear.bias.map(|bias| weights.view(bias));
    // cuBLAS adds only a bias of the output's precision, and that quickly only at aligned widths.
    if let Some(bias) = bias.take_if(|bias| bias.precision() != precision || !cols.is_multiple_of(RUN)) {
        assign(gpu, rows, (output.view(), None), (bias.repeated(rows), None), onto.map(|onto| (onto, None)))?;
        onto = Some(output.view());
    }
    product(gpu, output.view(), (input.view(), oriented(linear, weights)), onto, bias)?;
    Ok(output)
}

pub fn input_gradient(
    gpu: &'static Gpu,
    linear: Linear,
    weights: &Weights,
    d_output: &Array,
) -> Result<Array> {
    let d_input = Array::blank(gpu, d_output.rows(), linear.widths().0, gpu.precision)?;
    product(gpu, d_input.view(), (d_output.view(), oriented(linear, weights).transposed()), None, None)?;
    Ok(d_input)
}

pub fn add_gradients(
    gpu: &'static Gpu,
    linear: Linear,
    input: Option<&Array>,
    d_output: &Array,
    gradients: &mut Gradients,
) -> Result<()> {
    if let Some(d_bias) = linear.bias.and_then(|bias| gradients.view(bias)) {
        add_rows(gpu, d_bias, d_output.view())?;
    }
    let Some((d_weight, input)) = gradients.view(linear.weight).zip(input) else { return Ok(()) };
    let (left, right) = linear.gradient_operands(input.view(), d_output.view());
    product(gpu, d_weight, (left.transposed(), right), Some(d_weight), None)
}
