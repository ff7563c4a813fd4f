//! Attention in stock candle, with the whole score matrix and an explicit mask.

use candle_core::{D, Result, Tensor};

use super::Attention;

/// `sees(query, key)` says which rows attend to which; `attention.causal` is not read.
pub fn attend(
    attention: Attention,
    projected: &Tensor,
    sees: impl Fn(usize, usize) -> bool,
) -> Result<Tensor> {
    let (tokens, width) = (projected.dim(0)?, attention.width());
    let part = |index: usize| {
        let columns = projected.narrow(1, index * width, width)?;
        columns.reshape((tokens, attention.heads, attention.head_width))?.transpose(0, 1)?.contiguous()
    };
    let mask = (0..tokens * tokens).map(|pair| if sees(pair / tokens, pair % tokens) { 0f32 } else { -1e30 });
    let mask = Tensor::from_iter(mask, projected.device())?.reshape((tokens, tokens))?;
    let scores = (part(0)?.matmul(&part(1)?.t()?)? * f64::from(attention.scale))?;
    let scores = scores.broadcast_add(&mask.to_dtype(scores.dtype())?)?;
    let probabilities = candle_nn::ops::softmax(&scores, D::Minus1)?;
    probabilities.matmul(&part(2)?)?.transpose(0, 1)?.reshape((tokens, width))
}
