//! The language-model head in stock candle, holding all logits.

use candle_core::{Result, Tensor};

/// `[rows, vocabulary]`.
pub fn log_softmax(hidden: &Tensor, weight: &Tensor, temperature: f32) -> Result<Tensor> {
    candle_nn::ops::log_softmax(&(hidden.matmul(&weight.t()?)? / f64::from(temperature))?, 1)
}

pub fn log_probs(hidden: &Tensor, weight: &Tensor, temperature: f32, targets: &[u32]) -> Result<Tensor> {
    let targets = Tensor::new(targets, hidden.device())?.unsqueeze(1)?;
    log_softmax(hidden, weight, temperature)?.gather(&targets, 1)
}
