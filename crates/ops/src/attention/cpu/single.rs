//! One query for each segment, as in a step of generation. Memory binds it, so each row of keys and of values is
//! read once and in order, for all heads.

use std::hint::black_box;
use std::ops::Range;

use rayon::prelude::*;

use super::block::bias_place;
use crate::Array;
use crate::attention::Call;
use crate::cpu::math::{exp, max, sum};
use crate::cpu::{Matrix, vectorized};
use crate::forest::Segment;

/// The sums that fit in vector registers.
const RUN: usize = 64;
/// For what that leaves of a head 32, 80 or 96 wide.
const SHORT_RUN: usize = 16;
/// In floats.
const CACHE_LINE: usize = 16;
/// Rows that are fetched together.
const AHEAD: usize = 16;

pub fn forward(call: &Call, biases: &[f32], output: &mut Array) {
    let (attention, segments) = (call.attention, call.forest.segments());
    // With few segments, the heads are shared out too. That changes no result.
    let is_few = segments.len() < 2 * rayon::current_num_threads();
    let heads = if is_few { attention.group() } else { attention.heads };
    let tasks = output.floats_mut().par_chunks_mut(heads * attention.head_width).enumerate();
    tasks.for_each_init(Vec::new, |scores, (task, out)| {
        let (segment, first) = (&segments[task * heads / attention.heads], task * heads % attention.heads);
        let heads = (first..first + heads, biases);
        // With the usual widths as constants, the inner loops have no remainder.
        vectorized!(match attention.head_width {
            64 => attend(call, segment, heads, 64, scores, out),
            128 => attend(call, segment, heads, 128, scores, out),
            width => attend(call, segment, heads, width, scores, out),
        });
    });
}

/// Rows lie too far apart for the processor to fetch them unasked. Touching several first overlaps their trips to memory.
#[inline(always)]
fn fetch<'a>(matrix: Matrix<'a>, rows: &[usize]) -> [&'a [f32]; AHEAD] {
    let (mut fetched, mut bits) = ([&[][..]; AHEAD], 0);
    for (floats, &row) in fetched.iter_mut().zip(rows) {
        *floats = matrix.row(row);
        for line in floats.as_chunks::<CACHE_LINE>().0 {
            bits |= line[0].to_bits();
        }
    }
    black_box(bits);
    fetched
}

/// Adds to each `N` floats of `out` the rows' columns from `first` on, times their weights. Gives the floats left over.
#[inline(always)]
fn add_weighted<'a, const N: usize>(
    out: &'a mut [f32],
    (rows, first): (&[&[f32]], usize),
    weights: &[f32],
) -> &'a mut [f32] {
    let (runs, rest) = out.as_chunks_mut::<N>();
    for (index, run) in runs.iter_mut().enumerate() {
        // A copy stays in registers.
        let mut sums = *run;
        for (row, &weight) in rows.iter().zip(weights) {
            let values = &row[first + index * N..][..N];
            for lane in 0..N {
                sums[lane] = values[lane].mul_add(weight, sums[lane]);
            }
        }
        *run = sums;
    }
    rest
}

#[inline(always)]
fn attend(
    call: &Call,
    segment: &Segment,
    (heads, biases): (Range<usize>, &[f32]),
    width: usize,
    scores: &mut Vec<f32>,
    out: &mut [f32],
) {
    let (attention, (array, cols)) = (call.attention, call.keys_values());
    let (group, memory) = (attention.group(), array.matrix().with_cols(cols));
    let queries = &call.input.matrix().row(segment.rows.start)[heads.start * width..heads.end * width];
    let [all_keys, all_values] = [0, attention.key_width()].map(|first| {
        memory.with_cols(first + heads.start / group * width..first + heads.end / group * width)
    });
    let seen = if attention.causal { segment.position + 1 } else { usize::MAX };
    let rows = Vec::from_iter(call.keys(segment).iter().cloned().flatten().take(seen));
    scores.resize(heads.len() * rows.len(), 0.0);

    for (block, some) in rows.chunks(AHEAD).enumerate() {
        let keys = fetch(all_keys, some);
        for (head, query) in queries.chunks_exact(width).enumerate() {
            let (scores, first) = (&mut scores[head * rows.len() + block * AHEAD..], head / group * width);
            for (score, key) in scores.iter_mut().zip(&keys[..some.len()]) {
                let products = query.iter().zip(&key[first..][..width]).map(|(a, b)| a.algebraic_mul(*b));
                *score = sum(products) * attention.scale;
            }
        }
    }
    let offsets = biases.len() / attention.heads;
    for (head, scores) in heads.zip(scores.chunks_exact_mut(rows.len())) {
        for (place, score) in scores.iter_mut().enumerate().filter(|_| offsets > 0) {
            *score += biases[head * offsets + bias_place(offsets, place, segment.position)];
        }
        let highest = max(scores);
        scores.iter_mut().for_each(|score| *score = exp(*score - highest));
        let share = sum(scores.iter().copied()).recip();
        scores.iter_mut().for_each(|score| *score *= share);
    }
    for (block, some) in rows.chunks(AHEAD).enumerate() {
        let values = &fetch(all_values, some)[..some.len()];
        for (head, out) in out.chunks_exact_mut(width).enumerate() {
            let (weights, first) = (&scores[head * rows.len() + block * AHEAD..], head / group * width);
            let rest = add_weighted::<RUN>(out, (values, first), weights);
            let rest = add_weighted::<SHORT_RUN>(rest, (values, first + width / RUN * RUN), weights);
            add_weighted::<1>(rest, (values, first + width / SHORT_RUN * SHORT_RUN), weights);
        }
    }
}
