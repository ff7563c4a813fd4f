use std::ops::Range;

use rayon::prelude::*;

use crate::cpu::Matrix;
use crate::cpu::math::{exp, max, sum};
use crate::cpu::product::{Mode, Threads, new_product, product};
use crate::cpu::{rows, vectorized};

/// What normalizes one row of logits.
#[derive(Clone, Copy)]
pub struct Softmax {
    max: f32,
    sharpness: f32,
    /// The sum of the row's weights.
    pub total: f32,
    /// Each weight times its logarithm, summed.
    moment: f32,
}

impl Softmax {
    /// Replaces logits by weights: probabilities times `total`, the largest being 1.
    pub fn weigh(logits: &mut [f32], sharpness: f32) -> Self {
        vectorized!({
            let max = max(logits);
            let (mut total, mut moment) = (0f32, 0f32);
            for logit in logits.iter_mut() {
                let exponent = (*logit - max) * sharpness;
                *logit = exp(exponent);
                total = total.algebraic_add(*logit);
                moment = moment.algebraic_add(*logit * exponent);
            }
            Self { max, sharpness, total, moment }
        })
    }

    pub fn log_weight(self, logit: f32) -> f32 {
        (logit - self.max) * self.sharpness
    }

    pub fn entropy(self) -> f32 {
        self.total.ln() - self.moment / self.total
    }
}

/// A chunk's rows of `total × (probabilities - one-hot target)`, and each row's total.
#[derive(Default)]
pub struct Errors {
    errors: Vec<f32>,
    totals: Vec<f32>,
}

#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub weight: Matrix<'a>,
    /// One over the temperature.
    pub sharpness: f32,
    pub chunk_rows: usize,
}

impl Head<'_> {
    /// Chunks of nearly equal size.
    fn chunks(self, rows: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let count = rows.div_ceil(self.chunk_rows);
        (0..count).map(move |index| index * rows / count..(index + 1) * rows / count)
    }

    fn logits(self, hidden: Matrix, rows: Range<usize>) -> Vec<f32> {
        new_product(hidden.with_rows(rows), self.weight.transposed())
    }

    pub fn map_rows<T: Send>(self, hidden: Matrix, visit: impl Fn(usize, &mut [f32]) -> T + Sync) -> Vec<T> {
        let mut results = Vec::with_capacity(hidden.rows);
        for chunk in self.chunks(hidden.rows) {
            let mut logits = self.logits(hidden, chunk.clone());
            let rows = logits.par_chunks_mut(self.weight.rows).zip(chunk);
            results.par_extend(rows.map(|(logits, row)| visit(row, logits)));
        }
        results
    }

    fn score(self, hidden: Matrix, targets: &[u32], chunk: Range<usize>) -> (Vec<f32>, Errors) {
        let mut errors = self.logits(hidden, chunk.clone());
        let score_row = |(row, &target): (&mut [f32], &u32)| {
            let logit = row[target as usize];
            let softmax = Softmax::weigh(row, self.sharpness);
            row[target as usize] -= softmax.total;
            (softmax.log_weight(logit) - softmax.total.ln(), softmax.total)
        };
        let (log_probs, totals) =
            errors.par_chunks_mut(self.weight.rows).zip(&targets[chunk]).map(score_row).unzip();
        (log_probs, Errors { errors, totals })
    }

    /// Also returns the last chunk's errors, which spares the backward pass one product.
    pub fn log_probs(self, hidden: Matrix, targets: &[u32]) -> (Vec<f32>, Option<Errors>) {
        let (mut log_probs, mut last) = (Vec::with_capacity(targets.len()), None);
        for chunk in self.chunks(targets.len()) {
            drop(last.take());
            let (scored, errors) = self.score(hidden, targets, chunk);
            log_probs.extend(scored);
            last = Some(errors);
        }
        (log_probs, last)
    }

    /// Each row's factor is applied to the narrow matrices, so the wide one is only read.
    pub fn backward(
        self,
        hidden: Matrix,
        targets: &[u32],
        mut last: Option<Errors>,
        d_log_probs: &[f32],
        mut d_weight: Option<&mut [f32]>,
    ) -> Vec<f32> {
        let mut d_hidden = Vec::new();
        for chunk in self.chunks(targets.len()).rev() {
            let Errors { errors, totals } =
                last.take().unwrap_or_else(|| self.score(hidden, targets, chunk.clone()).1);
            let errors = Matrix::new(&errors, self.weight.rows);
            let scaled = |matrix: Matrix| {
                rows::build(chunk.len(), matrix.cols, |index, row| {
                    let factor = -d_log_probs[chunk.start + index] * self.sharpness / totals[index];
                    vectorized!(for (out, x) in row.iter_mut().zip(matrix.row(index)) {
                        *out = x * factor;
                    })
                })
            };
            d_hidden.push(scaled(Matrix::new(&new_product(errors, self.weight), hidden.cols)));
            if let Some(d_weight) = &mut d_weight {
                let inputs = scaled(hidden.with_rows(chunk.clone()));
                product(
                    d_weight,
                    errors.transposed(),
                    Matrix::new(&inputs, hidden.cols),
                    Mode::Add,
                    Threads::All,
                );
            }
        }
        d_hidden.reverse();
        d_hidden.concat()
    }
}

pub fn divergence(
    (first, first_hidden): (Head, Matrix),
    (second, second_hidden): (Head, Matrix),
) -> Vec<f32> {
    let (vocabulary, sharpness) = (first.weight.rows, first.sharpness);
    let of_row = |(ours, theirs): (&mut [f32], &mut [f32])| {
        let our_softmax = Softmax::weigh(ours, sharpness);
        let cross = vectorized!({
            let their_max = max(theirs);
            sum(ours.iter().zip(&*theirs).map(|(weight, logit)| weight * (logit - their_max) * sharpness))
        });
        let their_total = Softmax::weigh(theirs, sharpness).total;
        (their_total.ln() - cross / our_softmax.total - our_softmax.entropy()).clamp(0.0, f32::INFINITY)
    };
    let mut results = Vec::with_capacity(first_hidden.rows);
    for chunk in first.chunks(first_hidden.rows) {
        let (mut ours, mut theirs) =
            (first.logits(first_hidden, chunk.clone()), second.logits(second_hidden, chunk));
        results
            .par_extend(ours.par_chunks_mut(vocabulary).zip(theirs.par_chunks_mut(vocabulary)).map(of_row));
    }
    results
}
