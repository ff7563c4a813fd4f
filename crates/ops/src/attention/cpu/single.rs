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

/// Dot products are summed in so many lanes, which every head's width is cut into.
const LANES: usize = 16;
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

#[inline(always)]
fn dot(first: &[f32], second: &[f32]) -> f32 {
    let ((first, first_rest), (second, second_rest)) =
        (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut sums = [0f32; LANES];
    for (first, second) in first.iter().zip(second) {
        for lane in 0..LANES {
            sums[lane] = first[lane].mul_add(second[lane], sums[lane]);
        }
    }
    sum(sums.into_iter()) + sum(first_rest.iter().zip(second_rest).map(|(a, b)| a * b))
}

/// Each of `rows` in turn. Rows lie too far apart for the processor to fetch them unasked, so a few at a time are
/// touched first, and their trips to memory overlap.
#[inline(always)]
fn fetched<'a>(matrix: Matrix<'a>, rows: &'a [usize]) -> impl Iterator<Item = &'a [f32]> {
    rows.iter().enumerate().map(
        #[inline(always)]
        move |(place, &row)| {
            if place % AHEAD == 0 {
                let mut bits = 0;
                for &row in rows[place..].iter().take(AHEAD) {
                    matrix.row(row).chunks(CACHE_LINE).for_each(|line| bits |= line[0].to_bits());
                }
                black_box(bits);
            }
            matrix.row(row)
        },
    )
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

    for (place, row) in fetched(all_keys, &rows).enumerate() {
        let (keys, mut at) = (row.chunks_exact(width), place);
        for (key, queries) in keys.zip(queries.chunks_exact(group * width)) {
            for query in queries.chunks_exact(width) {
                scores[at] = dot(query, key) * attention.scale;
                at += rows.len();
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
    for (place, row) in fetched(all_values, &rows).enumerate() {
        let (values, mut at) = (row.chunks_exact(width), place);
        for (value, out) in values.zip(out.chunks_exact_mut(group * width)) {
            for out in out.chunks_exact_mut(width) {
                let weight = scores[at];
                out.iter_mut().zip(value).for_each(|(out, value)| *out = value.mul_add(weight, *out));
                at += rows.len();
            }
        }
    }
}
