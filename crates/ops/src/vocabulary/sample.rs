//! Drawing a token from one row of logits, on the CPU.

use super::cpu::Softmax;
use super::{Draw, Filter};
use crate::cpu::math::{max, sum};
use crate::cpu::vectorized;

/// Tokens per block when searching the cumulative distribution.
const BLOCK: usize = 256;

/// `None` when the logits are not finite.
pub fn draw(logits: &mut [f32], sharpness: f32, filter: Filter, uniform: f32) -> Option<Draw> {
    let softmax = Softmax::weigh(logits, sharpness);
    if !softmax.total.is_finite() {
        return None;
    }
    let weights = &*logits;
    let (token, kept, mass) = if filter == Filter::NONE {
        (search_all(weights, uniform), weights.len(), softmax.total)
    } else {
        let mut kept = keep(weights, softmax.total, filter);
        kept.sort_unstable_by_key(|&(_, token)| token);
        let mass = total(&kept);
        (kept[search(kept.iter().map(|&(weight, _)| weight), uniform * mass).0].1, kept.len(), mass)
    };
    let log_weight = weights[token].ln();
    Some(Draw {
        token: token as u32,
        log_prob: log_weight - softmax.total.ln(),
        filtered_log_prob: log_weight - mass.ln(),
        kept,
        entropy: softmax.entropy(),
    })
}

pub fn filtered_log_prob(logits: &mut [f32], sharpness: f32, draw: Draw) -> f32 {
    let logit = logits[draw.token as usize];
    let softmax = Softmax::weigh(logits, sharpness);
    let mass = if draw.kept < logits.len() { total(&likeliest(logits, draw.kept)) } else { softmax.total };
    softmax.log_weight(logit) - mass.ln()
}

/// A token's weight and id.
type Candidate = (f32, usize);

fn total(candidates: &[Candidate]) -> f32 {
    candidates.iter().map(|&(weight, _)| f64::from(weight)).sum::<f64>() as f32
}

fn keep(weights: &[f32], whole: f32, filter: Filter) -> Vec<Candidate> {
    let top_k = filter.top_k.filter(|&count| count < weights.len()).map(|count| likeliest(weights, count));
    let Some(share) = filter.top_p else { return top_k.unwrap_or_else(|| ranked(weights, 0.0)) };
    let (mut kept, mass) = match top_k {
        Some(kept) => {
            let mass = total(&kept);
            (kept, mass)
        }
        // Tokens below this floor cannot add up to the share that is cut.
        None => (ranked(weights, (1.0 - share) * whole / weights.len() as f32), whole),
    };
    let mut missing = f64::from(share * mass);
    let last = kept.iter().position(|&(weight, _)| {
        missing -= f64::from(weight);
        missing <= 0.0
    });
    kept.truncate(last.map_or(kept.len(), |last| last + 1));
    kept
}

/// The `count` heaviest tokens, heaviest first.
fn likeliest(weights: &[f32], count: usize) -> Vec<Candidate> {
    // With `count` blocks peaking at or above a floor, nothing under it is among the heaviest.
    let mut peaks: Vec<f32> = weights.chunks(BLOCK).map(|block| vectorized!(max(block))).collect();
    let floor = match count <= peaks.len() {
        true => *peaks.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1,
        false => 0.0,
    };
    let mut candidates = ranked(weights, floor);
    candidates.truncate(count);
    candidates
}

/// Tokens at or above `floor`, heaviest first and the lower id first among equals.
fn ranked(weights: &[f32], floor: f32) -> Vec<Candidate> {
    let mut candidates: Vec<Candidate> =
        weights.iter().copied().zip(0..).filter(|&(w, _)| w >= floor).collect();
    candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
    candidates
}

fn search_all(weights: &[f32], uniform: f32) -> usize {
    let sums: Vec<f32> = weights.chunks(BLOCK).map(|block| vectorized!(sum(block.iter().copied()))).collect();
    let (block, rest) = search(sums.iter().copied(), uniform * sums.iter().sum::<f32>());
    block * BLOCK + search(weights[block * BLOCK..].iter().copied().take(BLOCK), rest).0
}

/// The index at which the running sum passes `target`, and how far into that weight. Rounding can
/// leave the target past the end; it then falls on the last weight that is not zero.
fn search(weights: impl Iterator<Item = f32>, target: f32) -> (usize, f32) {
    let (mut found, mut target) = ((0, 0.0), f64::from(target));
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        found = (index, target as f32);
        if target < f64::from(weight) {
            break;
        }
        target -= f64::from(weight);
    }
    found
}
