//! The language-model head: everything that needs a row's logits over the whole vocabulary.
//!
//! Logits exist for one bounded chunk of rows at a time and never leave this module.

mod cpu;
mod cuda;
pub mod reference;
mod sample;

use std::ops::Range;

use anyhow::{Context, Result, bail};

use crate::device::on_device;
use crate::{Array, Param, Tape, Value, Weights, flops};

/// Logits are `hidden × weightᵀ / temperature`.
#[derive(Clone, Copy, Debug)]
pub struct Vocabulary {
    /// `[vocabulary, width]`.
    pub weight: Param,
    pub temperature: f32,
    /// The most logits held at once, if not [`Self::default_chunk`].
    pub chunk: Option<usize>,
}

/// Which tokens sampling may draw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    /// Keep this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Then keep the fewest that hold this share of what is left.
    pub top_p: Option<f32>,
}

impl Filter {
    pub const NONE: Self = Self { top_k: None, top_p: None };
    pub const GREEDY: Self = Self { top_k: Some(1), top_p: None };
}

/// A sampled token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    pub token: u32,
    /// Over the whole vocabulary.
    pub log_prob: f32,
    /// Over the tokens that the filter kept, which is how likely the draw really was.
    pub filtered_log_prob: f32,
    /// How many tokens the filter kept.
    pub kept: usize,
    /// Of the unfiltered distribution, in nats.
    pub entropy: f32,
}

impl Vocabulary {
    /// 256 MB of logits on a CPU, and on a GPU with so many bytes about a twentieth of them.
    pub fn default_chunk(gpu_bytes: Option<usize>) -> usize {
        gpu_bytes.map_or(64 << 20, |bytes| bytes.next_power_of_two() / 32 / size_of::<f32>())
    }

    pub fn new(weight: Param, temperature: f32) -> Self {
        Self { weight, temperature, chunk: None }
    }

    fn sharpness(self) -> f32 {
        self.temperature.recip()
    }

    /// Chunks of nearly equal size, for so many models' logits at once.
    fn chunks(self, hidden: &Array, models: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
        let logits =
            self.chunk.unwrap_or_else(|| Self::default_chunk(hidden.device().gpu().map(|gpu| gpu.capacity)))
                / models;
        let rows = hidden.rows();
        let count = rows.div_ceil((logits / self.weight.rows).max(1)).max(1);
        (0..count).map(move |index| index * rows / count..(index + 1) * rows / count)
    }

    /// `[rows, vocabulary]` in f32, with a few more columns on a GPU.
    fn logits(self, weights: &Weights, hidden: &Array, rows: Range<usize>) -> Result<Array> {
        Ok(on_device!(weights.device(), logits(self, weights, &hidden.slice(rows).narrowed()?)))
    }

    fn count_products(self, rows: usize, products: usize) {
        flops::count(products * rows * self.weight.rows * self.weight.cols);
    }

    /// Each row's log-probability of its target, `[rows, 1]` in f32.
    pub fn log_probs(self, tape: &mut Tape, hidden: &Value, targets: &[u32]) -> Result<Value> {
        if let Some(target) = targets.iter().find(|&&target| target as usize >= self.weight.rows) {
            bail!("token {target} is outside a vocabulary of {}", self.weight.rows);
        }
        let (weights, device, slot) = (tape.weights(), tape.device(), hidden.slot);
        let (hidden, targets) = (hidden.array.narrowed()?, targets.to_vec());
        // A chunk's log-probabilities and, if asked, its errors: the probabilities less 1 at the target.
        let score = move |hidden: &Array, rows: Range<usize>, wants_errors| {
            let logits = self.logits(weights, hidden, rows.clone())?;
            anyhow::Ok(on_device!(device, score(self, logits, &targets[rows], wants_errors)))
        };
        self.count_products(hidden.rows(), 1);
        let (mut log_probs, mut last_errors) = (Vec::new(), None);
        for rows in self.chunks(&hidden, 1) {
            // Keeping the last chunk's errors spares the backward pass one product.
            let wants_errors = rows.end == hidden.rows() && tape.tracks(&[slot], &[self.weight]);
            let scored;
            (scored, last_errors) = score(&hidden, rows, wants_errors)?;
            log_probs.push(scored);
        }
        Ok(tape.record(joined(&log_probs)?, &[slot], &[self.weight], move |d_out, backward| {
            self.count_products(hidden.rows(), 1 + usize::from(self.weight.trained));
            let mut d_hidden = Vec::new();
            for rows in self.chunks(&hidden, 1).rev() {
                let errors = match last_errors.take() {
                    Some(errors) => errors,
                    None => score(&hidden, rows.clone(), true)?.1.context("errors were asked for")?,
                };
                let arrays = [&hidden.slice(rows.clone()), &errors, &d_out.slice(rows)];
                d_hidden.insert(0, on_device!(device, backward(self, weights, arrays, backward.gradients)));
            }
            backward.send(slot, joined(&d_hidden)?)
        }))
    }

    /// Draws a token for each row by inverting the cumulative distribution of the kept tokens, in the order
    /// of their ids, at that row's number in `[0, 1)`.
    pub fn sample(
        self,
        weights: &Weights,
        hidden: &Array,
        filter: Filter,
        uniforms: &[f32],
    ) -> Result<Vec<Draw>> {
        self.count_products(uniforms.len(), 1);
        let mut draws = Vec::new();
        for rows in self.chunks(hidden, 1) {
            let logits = self.logits(weights, hidden, rows.clone())?;
            draws.extend(on_device!(weights.device(), sample(self, logits, filter, &uniforms[rows])));
        }
        let draws: Option<_> = draws.into_iter().collect();
        draws.context("the model's logits are not finite numbers, so no token can be sampled")
    }

    /// The log-probability of each drawn token, renormalized over as many of this model's likeliest
    /// tokens as the filter kept for that draw.
    ///
    /// Subtracted from [`Draw::filtered_log_prob`] it estimates a divergence that is zero between equal
    /// models and never negative in expectation, which the plain difference is not under a filter.
    pub fn filtered_log_probs(self, weights: &Weights, hidden: &Array, draws: &[Draw]) -> Result<Vec<f32>> {
        self.count_products(draws.len(), 1);
        let mut log_probs = Vec::new();
        for rows in self.chunks(hidden, 1) {
            let logits = self.logits(weights, hidden, rows.clone())?;
            log_probs.extend(on_device!(weights.device(), filtered_log_probs(self, logits, &draws[rows])));
        }
        Ok(log_probs)
    }

    /// Each row's KL divergence of the first model's distribution from the second's.
    pub fn divergence(self, first: (&Weights, &Array), second: (&Weights, &Array)) -> Result<Vec<f32>> {
        self.count_products(first.1.rows(), 2);
        let mut divergences = Vec::new();
        for rows in self.chunks(first.1, 2) {
            let (ours, theirs) =
                (self.logits(first.0, first.1, rows.clone())?, self.logits(second.0, second.1, rows)?);
            divergences.extend(on_device!(first.0.device(), divergence(self, ours, theirs)));
        }
        // Rounding can leave it just under zero.
        Ok(divergences.into_iter().map(|divergence| divergence.clamp(0.0, f32::INFINITY)).collect())
    }
}

fn joined(chunks: &[Array]) -> Result<Array> {
    Array::concat(chunks)?.context("there is always a chunk")
}
