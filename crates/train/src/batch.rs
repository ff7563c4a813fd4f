//! What the methods share: cutting a batch into pieces, scoring answers, and turning a loss into gradients.

use anyhow::Result;
use candle_core::{Device, Tensor, Var};
use rlhf_models::{Model, Trunk};
use rlhf_ops::{Forest, Gradients, Tape, Value};
use serde::{Deserialize, Serialize};

use crate::method::Learned;

/// Runs of items with at most `budget` tokens each. A longer item goes alone.
pub fn pieces<T>(items: &[T], budget: usize, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    pieces_after(items, budget, move |_, item| tokens(item))
}

/// Likewise, where an item's tokens depend on the one before it in its piece.
pub fn pieces_after<T>(
    mut items: &[T],
    budget: usize,
    tokens: impl Fn(Option<&T>, &T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let (mut total, mut before) = (0, None);
        let fitting = items.iter().take_while(|&item| {
            total += tokens(before.replace(item), item);
            total <= budget
        });
        items.split_off(..fitting.count().max(1))
    })
}

/// Learns from each piece of this process's share of a batch in turn.
pub fn learn_in_pieces<Piece>(
    pieces: impl Iterator<Item = Piece>,
    gradients: &mut Gradients,
    mut learn: impl FnMut(Piece, &mut Gradients) -> Result<Learned>,
) -> Result<Learned> {
    let pieces = Vec::from_iter(pieces);
    let learn = |(left, piece)| {
        if left == 0 {
            gradients.expect_last_pass();
        }
        learn(piece, gradients)
    };
    (0..pieces.len()).rev().zip(pieces).map(learn).sum()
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

    /// A text with `labels` at some of its places after the first. What precedes them all is the prompt.
    pub fn push_labelled(&mut self, ids: &[u32], labels: &[(usize, u32)]) {
        let Some((&(first, _), &(last, _))) = labels.first().zip(labels.last()) else { return };
        let (start, root) = (self.forest.len(), self.forest.push_root(&ids[..first]));
        self.forest.push_child(root, &ids[first..last]);
        self.rows.extend(labels.iter().map(|(place, _)| (start + place - 1) as u32));
        self.targets.extend(labels.iter().map(|(_, label)| label));
    }

    /// Of the targets.
    pub fn log_probs(&self, model: &Model, tape: &mut Tape, trunk: Option<&Trunk>) -> Result<Value> {
        let states = model.states(tape, &self.forest, trunk, &self.rows)?;
        model.vocabulary(1.0)?.log_probs(tape, &states, &self.targets)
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

/// Of a column. It is the first entry of the log-softmax of `(x, 0)`.
pub fn log_sigmoid(column: &Tensor) -> candle_core::Result<Tensor> {
    candle_nn::ops::log_softmax(&Tensor::cat(&[column, &column.zeros_like()?], 1)?, 1)?.narrow(1, 0, 1)
}

/// NaN for no values.
pub fn mean(values: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    Mean::of(values).value()
}

/// A mean that can be taken in parts.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Mean {
    pub sum: f64,
    pub count: f64,
}

impl Mean {
    pub fn of(values: impl IntoIterator<Item = impl Into<f64>>) -> Self {
        values
            .into_iter()
            .fold(Self::default(), |mean, value| mean.with(Self { sum: value.into(), count: 1.0 }))
    }

    pub fn with(self, more: Self) -> Self {
        Self { sum: self.sum + more.sum, count: self.count + more.count }
    }

    /// NaN for no values.
    pub fn value(self) -> f64 {
        self.sum / self.count
    }
}

/// A running mean and variance, by Welford's method.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    pub fn with(mut self, values: impl Iterator<Item = f64>) -> Self {
        for value in values {
            self.count += 1.0;
            let distance = value - self.mean;
            self.mean += distance / self.count;
            self.squares += distance * (value - self.mean);
        }
        self
    }

    /// Unbiased, and zero for one value.
    pub fn variance(self) -> f64 {
        self.squares / (self.count - 1.0).max(1.0)
    }
}
