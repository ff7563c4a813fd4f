//! Normalization in stock candle.

use candle_core::{Result, Tensor};

pub fn normalize(input: &Tensor, scale: &Tensor, shift: Option<&Tensor>, epsilon: f32) -> Result<Tensor> {
    let centred = if shift.is_some() { input.broadcast_sub(&input.mean_keepdim(1)?)? } else { input.clone() };
    let deviation = (centred.sqr()?.mean_keepdim(1)? + f64::from(epsilon))?.sqrt()?;
    let scaled = centred.broadcast_div(&deviation)?.broadcast_mul(scale)?;
    shift.map_or(Ok(scaled.clone()), |shift| scaled.broadcast_add(shift))
}
