//! An adapter in stock candle.

use candle_core::{Result, Tensor};

use super::Adapter;

/// What it adds to a layer's output of this `width`.
pub fn change(adapter: Adapter, input: &Tensor, [down, up]: [&Tensor; 2], width: usize) -> Result<Tensor> {
    let own = (input.matmul(&down.t()?)?.matmul(&up.t()?)? * f64::from(adapter.scale))?;
    own.pad_with_zeros(1, adapter.first_output, width - adapter.outputs().end)
}
