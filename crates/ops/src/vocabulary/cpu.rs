use rayon::prelude::*;

use super::{Draw, Filter, Vocabulary, sample};
use crate::cpu::Matrix;
use crate::cpu::math::{exp, max, sum};
use crate::cpu::product::{Mode, Threads, new_product, product};
use crate::cpu::{rows, vectorized};
use crate::{Array, Gradients, Weights};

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

fn weight(head: Vocabulary, weights: &Weights) -> Matrix<'_> {
    Matrix::new(weights.floats(head.weight), head.weight.cols)
}

fn each_row(logits: &mut Array) -> rayon::slice::ChunksMut<'_, f32> {
    let cols = logits.cols();
    logits.floats_mut().par_chunks_mut(cols)
}

pub fn logits(head: Vocabulary, weights: &Weights, hidden: &Array) -> Array {
    Array::host(new_product(hidden.matrix(), weight(head, weights).transposed()), head.weight.rows)
}

pub fn score(
    head: Vocabulary,
    mut logits: Array,
    targets: &[u32],
    wants_errors: bool,
) -> (Array, Option<Array>) {
    let score_row = |(row, &target): (&mut [f32], &u32)| {
        let logit = row[target as usize];
        let softmax = Softmax::weigh(row, head.sharpness());
        if wants_errors {
            row[target as usize] -= softmax.total;
            let share = softmax.total.recip();
            vectorized!(row.iter_mut().for_each(|weight| *weight *= share));
        }
        softmax.log_weight(logit) - softmax.total.ln()
    };
    let log_probs = each_row(&mut logits).zip(targets).map(score_row).collect();
    (Array::host(log_probs, 1), wants_errors.then_some(logits))
}

/// Each row's factor is applied to the narrow matrices, so the wide one is only read.
pub fn backward(
    head: Vocabulary,
    weights: &Weights,
    arrays: [&Array; 3],
    gradients: &mut Gradients,
) -> Array {
    let [hidden, errors, d_log_probs] = arrays.map(Array::matrix);
    let scaled = |matrix: Matrix| {
        rows::array(matrix.rows, matrix.cols, |index, row| {
            let factor = -d_log_probs.row(index)[0] * head.sharpness();
            vectorized!(for (out, x) in row.iter_mut().zip(matrix.row(index)) {
                *out = x * factor;
            })
        })
    };
    if let Some(d_weight) = gradients.floats_mut(head.weight) {
        product(d_weight, errors.transposed(), scaled(hidden).matrix(), Mode::Add, Threads::All);
    }
    scaled(Matrix::new(&new_product(errors, weight(head, weights)), hidden.cols))
}

pub fn sample(head: Vocabulary, mut logits: Array, filter: Filter, uniforms: &[f32]) -> Vec<Option<Draw>> {
    each_row(&mut logits)
        .zip(uniforms)
        .map(|(row, &uniform)| sample::draw(row, head.sharpness(), filter, uniform))
        .collect()
}

pub fn filtered_log_probs(head: Vocabulary, mut logits: Array, draws: &[Draw]) -> Vec<f32> {
    each_row(&mut logits)
        .zip(draws)
        .map(|(row, &draw)| sample::filtered_log_prob(row, head.sharpness(), draw))
        .collect()
}

pub fn divergence(head: Vocabulary, mut ours: Array, mut theirs: Array) -> Vec<f32> {
    let sharpness = head.sharpness();
    let of_row = |(ours, theirs): (&mut [f32], &mut [f32])| {
        let our_softmax = Softmax::weigh(ours, sharpness);
        let cross = vectorized!({
            let their_max = max(theirs);
            sum(ours.iter().zip(&*theirs).map(|(weight, logit)| weight * (logit - their_max) * sharpness))
        });
        Softmax::weigh(theirs, sharpness).total.ln() - cross / our_softmax.total - our_softmax.entropy()
    };
    each_row(&mut ours).zip(each_row(&mut theirs)).map(of_row).collect()
}
