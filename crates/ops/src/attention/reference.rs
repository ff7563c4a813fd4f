//! Attention in stock candle, with the whole score matrix and an explicit mask.

use candle_core::{D, Result, Tensor};

use super::Attention;

/// `offset(query, key)` is how far the key's position lies after the query's, or `None` where the query does
/// not see it. `bias` is the table.
pub fn attend(
    attention: Attention,
    [queries, keys_values]: [&Tensor; 2],
    bias: Option<&Tensor>,
    offset: impl Fn(usize, usize) -> Option<isize>,
) -> Result<Tensor> {
    let (rows, keys, device) = (queries.dim(0)?, keys_values.dim(0)?, queries.device());
    let heads = |tensor: &Tensor, head_of: &dyn Fn(usize) -> usize| {
        let picked = Tensor::from_iter((0..attention.heads).map(|head| head_of(head) as u32), device)?;
        let by_head = tensor.reshape((tensor.dim(0)?, (), attention.head_width))?.transpose(0, 1)?;
        by_head.contiguous()?.index_select(&picked, 0)
    };
    let key_head = |head| head * attention.key_heads / attention.heads;
    let scores = heads(queries, &|head| head)?.matmul(&heads(keys_values, &key_head)?.t()?)?;
    let mut scores = (scores * f64::from(attention.scale))?;

    let offsets = || (0..rows * keys).map(|pair| offset(pair / keys, pair % keys));
    if let Some((table, bias)) = bias.zip(attention.bias) {
        let (buckets, reach) = (bias.buckets(attention.causal), bias.reach as isize);
        let picked =
            offsets().map(|offset| buckets[(offset.unwrap_or(0).clamp(-reach, reach) + reach) as usize]);
        let terms = table.index_select(&Tensor::from_iter(picked, device)?, 0)?;
        scores = (scores + terms.t()?.reshape((attention.heads, rows, keys))?)?;
    }
    let mask = Tensor::from_iter(offsets().map(|offset| offset.map_or(-1e30, |_| 0f64)), device)?;
    let probabilities =
        candle_nn::ops::softmax(&scores.broadcast_add(&mask.reshape((rows, keys))?)?, D::Minus1)?;
    let values = heads(keys_values, &|head| attention.key_heads + key_head(head))?;
    probabilities.matmul(&values)?.transpose(0, 1)?.reshape((rows, attention.width()))
}
