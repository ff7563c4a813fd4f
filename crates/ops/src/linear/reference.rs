//! A linear layer in stock candle.

use candle_core::{Result, Tensor};

use super::Stored;

pub fn linear(input: &Tensor, weight: &Tensor, stored: Stored, bias: Option<&Tensor>) -> Result<Tensor> {
    let output = match stored {
        Stored::InOut => input.matmul(weight)?,
        Stored::OutIn => input.matmul(&weight.t()?)?,
    };
    bias.map_or(Ok(output.clone()), |bias| output.broadcast_add(bias))
}
