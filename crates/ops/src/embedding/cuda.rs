use anyhow::Result;

use crate::array::cuda::{assign, scatter_add};
use crate::cuda::Gpu;
use crate::{Array, Gradients, Param, Precision, Weights};

pub fn forward(gpu: &'static Gpu, weights: &Weights, lookups: &[(Param, &[u32])]) -> Result<Array> {
    let sums = Array::blank(gpu, lookups[0].1.len(), lookups[0].0.cols, Precision::F32)?;
    let out = (sums.view(), None);
    for (index, &(table, ids)) in lookups.iter().enumerate() {
        assign(
            gpu,
            sums.rows(),
            out,
            (weights.view(table), Some(&gpu.upload(ids)?)),
            (index > 0).then_some(out),
        )?;
    }
    Ok(sums)
}

pub fn backward(
    gpu: &'static Gpu,
    table: Param,
    ids: &[u32],
    d_output: &Array,
    gradients: &mut Gradients,
) -> Result<()> {
    gradients.view(table).map_or(Ok(()), |d_table| scatter_add(gpu, d_table, ids, d_output.view()))
}
