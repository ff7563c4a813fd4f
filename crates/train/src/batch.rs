//! What the methods share: cutting a batch into pieces, scoring answers, and turning a loss into gradients.

use anyhow::Result;
use candle_core::{Device, Tensor, Var};
use rlhf_ops::{Forest, Gradients, Tape, Value};

/// Runs of items with at most `budget` tokens each. A longer item goes alone.
pub fn pieces<T>(mut items: &[T], budget: usize, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fitting = items.iter().take_while(|item| {
            total += tokens(item);
            total <= budget
        });
        items.split_off(..fitting.count().max(1))
    })
}

/// Prompts with their answers, and what predicts each answer's tokens.
#[derive(Default)]
pub struct Answers {
    pub forest: Forest,
    /// For each token of each answer in turn, the row that predicts it.
    pub rows: Vec<u32>,
    pub targets: Vec<u32>,
}

impl Answers {
    /// The prompt is computed once. An answer's last token predicts nothing, so it is not computed at all.
    pub fn push(&mut self, prompt: &[u32], answers: &[&[u32]]) {
        let root = self.forest.push_root(prompt);
        let last = self.forest.len() - 1;
        for answer in answers {
            let child = self.forest.push_child(root, &answer[..answer.len() - 1]);
            self.rows.extend([last].into_iter().chain(self.forest.rows(child)).map(|row| row as u32));
            self.targets.extend_from_slice(answer);
        }
    }
}

/// Adds into `gradients` the gradient of `loss`, which is plain candle over `outputs` in f64, and
/// returns its value.
pub fn backpropagate<const N: usize>(
    tape: Tape,
    outputs: [&Value; N],
    gradients: &mut Gradients,
    loss: impl FnOnce([&Tensor; N]) -> candle_core::Result<Tensor>,
) -> Result<f64> {
    let variables = outputs.iter().map(|output| Ok(Var::from_tensor(&output.array().to_tensor()?)?));
    let variables = variables.collect::<Result<Vec<_>>>()?;
    let loss = loss(std::array::from_fn(|index| variables[index].as_tensor()))?;
    let slopes = loss.backward()?;
    let mut seeds = Vec::new();
    for (output, variable) in outputs.into_iter().zip(&variables) {
        // candle gives no gradient for a term whose weight is zero.
        if let Some(slope) = slopes.get(variable) {
            seeds.push((output, slope.clone()));
        }
    }
    tape.backward(seeds, gradients)?;
    Ok(loss.to_scalar()?)
}

/// A `[rows, 1]` tensor, the shape of per-token outputs.
pub fn column(values: impl IntoIterator<Item = f64>) -> candle_core::Result<Tensor> {
    Tensor::from_iter(values, &Device::Cpu)?.unsqueeze(1)
}

/// NaN for no values.
pub fn mean(values: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.into(), count + 1.0));
    sum / count
}
