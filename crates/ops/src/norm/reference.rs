//! Layer normalization in stock candle.

use candle_core::{Result, Tensor};

pub fn layer_norm(input: &Tensor, scale: &Tensor, shift: &Tensor, epsilon: f32) -> Result<Tensor> {
    let centered = input.broadcast_sub(&input.mean_keepdim(1)?)?;
    let deviation = (centered.sqr()?.mean_keepdim(1)? + f64::from(epsilon))?.sqrt()?;
    centered.broadcast_div(&deviation)?.broadcast_mul(scale)?.broadcast_add(shift)
}
