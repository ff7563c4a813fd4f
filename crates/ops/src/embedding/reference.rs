//! A lookup in stock candle.

use candle_core::{Result, Tensor};

pub fn lookup(table: &Tensor, ids: &[u32]) -> Result<Tensor> {
    table.index_select(&Tensor::new(ids, table.device())?, 0)
}
