//! The language-model head: everything that needs a row's logits over the whole vocabulary.
//!
//! Logits exist for one bounded chunk of rows at a time and never leave this module.

mod cpu;
pub mod reference;
mod sample;

use candle_core::{Result, Tensor, bail};

use crate::cpu::Matrix;
use crate::cpu::{host, tensor};
use crate::{Param, Tape, Value, Weights, flops};

/// Logits are `hidden × weightᵀ / temperature`.
#[derive(Clone, Copy, Debug)]
pub struct Vocabulary {
    /// `[vocabulary, width]`.
    pub weight: Param,
    pub temperature: f32,
    /// The most logits held at once.
    pub chunk: usize,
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
    /// 256 MB of logits.
    pub const CHUNK: usize = 64 << 20;

    pub fn new(weight: Param, temperature: f32) -> Self {
        Self { weight, temperature, chunk: Self::CHUNK }
    }

    fn on(self, weights: &Weights) -> cpu::Head<'_> {
        cpu::Head {
            weight: Matrix::new(weights.get(self.weight), self.weight.cols),
            sharpness: self.temperature.recip(),
            chunk_rows: (self.chunk / self.weight.rows).max(1),
        }
    }

    fn count_products(self, rows: usize, products: usize) {
        flops::count(products * rows * self.weight.rows * self.weight.cols);
    }

    /// Each row's log-probability of its target, `[rows, 1]`.
    pub fn log_probs<'a>(self, tape: &mut Tape<'a>, hidden: &Value, targets: &'a [u32]) -> Result<Value> {
        if let Some(target) = targets.iter().find(|&&target| target as usize >= self.weight.rows) {
            bail!("token {target} is outside a vocabulary of {}", self.weight.rows);
        }
        let head = self.on(tape.weights());
        self.count_products(targets.len(), 1);
        let (log_probs, last_chunk) = head.log_probs(host(&hidden.tensor)?.matrix(), targets);
        let hidden = hidden.clone();
        Ok(tape.record(tensor(log_probs, 1)?, &[hidden.slot], &[self.weight], move |d_out, backward| {
            self.count_products(targets.len(), 1 + usize::from(self.weight.trained));
            let d_weight = backward.gradients.get_mut(self.weight);
            let (input, d_out) = (host(&hidden.tensor)?, host(&d_out)?);
            let d_hidden =
                head.backward(input.matrix(), targets, last_chunk, d_out.matrix().floats(), d_weight);
            backward.send(hidden.slot, tensor(d_hidden, self.weight.cols)?)
        }))
    }

    /// Draws a token for each row by inverting its cumulative distribution at that row's number in `[0, 1)`.
    pub fn sample(
        self,
        weights: &Weights,
        hidden: &Tensor,
        filter: Filter,
        uniforms: &[f32],
    ) -> Result<Vec<Draw>> {
        let head = self.on(weights);
        self.count_products(uniforms.len(), 1);
        let draws = head.map_rows(host(hidden)?.matrix(), |row, logits| {
            sample::draw(logits, head.sharpness, filter, uniforms[row])
        });
        match draws.into_iter().collect() {
            Some(draws) => Ok(draws),
            None => bail!("the model's logits are not finite numbers, so no token can be sampled"),
        }
    }

    /// The log-probability of each drawn token, renormalized over as many of this model's likeliest
    /// tokens as the filter kept for that draw.
    ///
    /// Subtracted from [`Draw::filtered_log_prob`] it estimates a divergence that is zero between equal
    /// models and never negative in expectation, which the plain difference is not under a filter.
    pub fn filtered_log_probs(self, weights: &Weights, hidden: &Tensor, draws: &[Draw]) -> Result<Vec<f32>> {
        let head = self.on(weights);
        self.count_products(draws.len(), 1);
        Ok(head.map_rows(host(hidden)?.matrix(), |row, logits| {
            sample::filtered_log_prob(logits, head.sharpness, draws[row])
        }))
    }

    /// Each row's KL divergence of the first model's distribution from the second's.
    pub fn divergence(self, first: (&Weights, &Tensor), second: (&Weights, &Tensor)) -> Result<Vec<f32>> {
        self.count_products(first.1.dim(0)?, 2);
        let halved = Self { chunk: self.chunk / 2, ..self };
        Ok(cpu::divergence(
            (halved.on(first.0), host(first.1)?.matrix()),
            (halved.on(second.0), host(second.1)?.matrix()),
        ))
    }
}
