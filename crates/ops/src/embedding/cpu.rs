use crate::cpu::math::add;
use crate::cpu::{rows, vectorized};
use crate::{Array, Gradients, Param, Weights};

pub fn forward(weights: &Weights, lookups: &[(Param, &[u32])]) -> Array {
    let width = lookups[0].0.cols;
    rows::array(lookups[0].1.len(), width, |index, sum| {
        for &(table, ids) in lookups {
            vectorized!(add(sum, &weights.floats(table)[ids[index] as usize * width..][..width]));
        }
    })
}

pub fn backward(table: Param, ids: &[u32], d_output: &Array, gradients: &mut Gradients) {
    if let Some(d_table) = gradients.floats_mut(table) {
        rows::scatter_add(d_table, ids, d_output.matrix());
    }
}
