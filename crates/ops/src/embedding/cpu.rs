use crate::cpu::Matrix;
use crate::cpu::math::add;
use crate::cpu::{rows, vectorized};

pub fn forward<const N: usize>(lookups: [(&[f32], &[u32]); N], width: usize) -> Vec<f32> {
    rows::build(lookups[0].1.len(), width, |index, sum| {
        for (table, ids) in lookups {
            vectorized!(add(sum, &table[ids[index] as usize * width..][..width]));
        }
    })
}

/// Adds each row of `rows` to the table's row for its id. Ids repeat, so this stays on one thread.
pub fn scatter_add(table: &mut [f32], ids: &[u32], rows: Matrix) {
    for (index, &id) in ids.iter().enumerate() {
        vectorized!(add(&mut table[id as usize * rows.cols..][..rows.cols], rows.row(index)));
    }
}
