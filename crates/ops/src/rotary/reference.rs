//! Rotary positions in stock candle.

use candle_core::{Result, Tensor};

use super::Rotary;

pub fn turn(rotary: &Rotary, input: &Tensor, positions: &[u32]) -> Result<Tensor> {
    let ((rows, cols), half) = (input.dims2()?, rotary.frequencies.len());
    // An angle is rounded to f32, as in `transformers`.
    let angles = positions
        .iter()
        .flat_map(|&position| rotary.frequencies.iter().map(move |rate| position as f32 * rate));
    let angles = Tensor::from_iter(angles.map(f64::from), input.device())?.reshape((rows, 1, half))?;
    let heads = input.reshape((rows, cols / (2 * half), 2 * half))?;
    let part = |start| heads.narrow(1, 0, rotary.turned_heads)?.narrow(2, start, half);
    let (x, y, sines, cosines) = (part(0)?, part(half)?, angles.sin()?, angles.cos()?);
    let firsts = (x.broadcast_mul(&cosines)? - y.broadcast_mul(&sines)?)?;
    let seconds = (y.broadcast_mul(&cosines)? + x.broadcast_mul(&sines)?)?;
    let rest = heads.narrow(1, rotary.turned_heads, heads.dim(1)? - rotary.turned_heads)?;
    Tensor::cat(&[Tensor::cat(&[firsts, seconds], 2)?, rest], 1)?.reshape((rows, cols))
}
