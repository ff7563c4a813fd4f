use anyhow::Result;

use super::Adapter;
use crate::cuda::{Gpu, Operand, View, product, scaled_product};
use crate::{Array, Gradients, Weights};

pub fn forward(
    gpu: &'static Gpu,
    adapter: Adapter,
    weights: &Weights,
    input: &Array,
    output: &mut Array,
) -> Result<Array> {
    let reduced = Array::blank(gpu, input.rows(), adapter.down.rows, gpu.precision)?;
    scaled_product(
        gpu,
        reduced.view(),
        adapter.scale,
        (input.view(), weights.view(adapter.down).transposed()),
    )?;
    let own = output.view().with_cols(adapter.outputs());
    product(gpu, own, (reduced.view(), weights.view(adapter.up).transposed()), Some(own), None)?;
    Ok(reduced)
}

pub fn backward(
    gpu: &'static Gpu,
    adapter: Adapter,
    weights: &Weights,
    arrays: [&Array; 3],
    d_input: Option<&mut Array>,
    gradients: &mut Gradients,
) -> Result<()> {
    let [input, reduced, d_output] = arrays.map(Array::view);
    let d_output = d_output.with_cols(adapter.outputs());
    let d_reduced = Array::blank(gpu, input.rows(), adapter.down.rows, gpu.precision)?;
    scaled_product(gpu, d_reduced.view(), adapter.scale, (d_output, weights.view(adapter.up)))?;
    let add = |out: Option<View>, left: Operand, right: View| {
        out.map_or(Ok(()), |out| product(gpu, out, (left, right), Some(out), None))
    };
    add(gradients.view(adapter.up), d_output.transposed(), reduced)?;
    add(gradients.view(adapter.down), d_reduced.view().transposed(), input)?;
    add(d_input.as_deref().map(Array::view), d_reduced.view().into(), weights.view(adapter.down))
}
