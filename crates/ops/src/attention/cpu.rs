//! Queries go through in blocks. A block's scores are held transposed, a row per key and a vector lane
//! per query, so keys and values are read where they lie and the softmax needs no sums across lanes.

use std::ops::Range;

use rayon::prelude::*;

use super::Attention;
use crate::cpu::Matrix;
use crate::cpu::math::{exp, larger};
use crate::cpu::product::{Mode, Threads, product};
use crate::cpu::{rows, vectorized};
use crate::forest::Segment;
use crate::{Forest, LayerCache};

/// Queries per block.
const LANES: usize = 32;

/// One head's columns of the queries, keys and values.
#[derive(Clone, Copy)]
struct Head<'a> {
    attention: Attention,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
}

impl<'a> Head<'a> {
    /// `keys_values` is `[keys, 2 × width]`.
    fn new(attention: Attention, index: usize, queries: Matrix<'a>, keys_values: Matrix<'a>) -> Self {
        Self {
            attention,
            queries: head_columns(attention, queries, index),
            keys: head_columns(attention, keys_values, index),
            values: head_columns(attention, keys_values, attention.heads + index),
        }
    }
}

fn head_columns(attention: Attention, matrix: Matrix, index: usize) -> Matrix {
    matrix.with_cols(index * attention.head_width..(index + 1) * attention.head_width)
}

/// Up to `N` consecutive queries of a segment.
struct Block<'a, const N: usize> {
    segment: &'a Segment,
    rows: Range<usize>,
    /// The first query's position, which is also how many keys precede it.
    position: usize,
    /// How many keys any of the queries sees.
    keys: usize,
}

impl<'a, const N: usize> Block<'a, N> {
    fn all(segment: &'a Segment, causal: bool) -> impl Iterator<Item = Self> {
        let visible = segment.visible_len();
        segment.rows.clone().step_by(N).map(move |start| {
            let rows = start..segment.rows.end.min(start + N);
            let position = visible - (segment.rows.end - start);
            let keys = if causal { position + rows.len() } else { visible };
            Self { segment, rows, position, keys }
        })
    }

    /// Each run of visible keys: its rows among the keys, and its rows among this block's scores.
    fn spans(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut seen = 0;
        let spans = self.segment.visible.iter().map(move |span| {
            let len = span.len().min(self.keys - seen);
            seen += len;
            (span.start..span.start + len, seen - len..seen)
        });
        spans.filter(|(span, _)| !span.is_empty())
    }

    /// `out[key][lane]` becomes `scale` times the dot product of that key's row of `by_key` and that
    /// lane's row of `by_query`.
    fn dot(&self, by_key: Matrix, by_query: Matrix, scale: f32, lanes: &mut Lanes<N>, out: &mut Lanes<N>) {
        lanes.clear();
        lanes.resize(by_query.cols, [0.0; N]);
        by_query.with_rows(self.rows.clone()).transpose_into(lanes.as_flattened_mut(), N);
        vectorized!(lanes.as_flattened_mut().iter_mut().for_each(|value| *value *= scale));
        out.resize(self.keys, [0.0; N]);
        let lanes = Matrix::new(lanes.as_flattened(), N);
        for (span, scores) in self.spans() {
            product(
                out[scores].as_flattened_mut(),
                by_key.with_rows(span),
                lanes,
                Mode::Replace,
                Threads::One,
            );
        }
    }

    fn probabilities(&self, head: Head, lanes: &mut Lanes<N>, out: &mut Lanes<N>) {
        self.dot(head.keys, head.queries, head.attention.scale, lanes, out);
        if head.attention.causal {
            for (ahead, scores) in out[self.position..].iter_mut().enumerate() {
                scores[..ahead].fill(f32::NEG_INFINITY);
            }
        }
        softmax(out);
    }

    /// `[keys in span, queries]`.
    fn view<'s>(&self, scores: &'s [[f32; N]]) -> Matrix<'s> {
        Matrix::new(scores.as_flattened(), N).with_cols(0..self.rows.len())
    }

    /// Adds to each query's row of `out` the rows of `by_key`, weighted by `scores`.
    fn add_to_queries(&self, out: &mut [f32], scores: &Lanes<N>, by_key: Matrix) {
        for (span, rows) in self.spans() {
            product(
                out,
                self.view(&scores[rows]).transposed(),
                by_key.with_rows(span),
                Mode::Add,
                Threads::One,
            );
        }
    }

    /// Adds to each key's row of `out`, which starts at `first_row`, the rows of `by_query`, weighted.
    fn add_to_keys(&self, out: &mut [f32], first_row: usize, scores: &Lanes<N>, by_query: Matrix) {
        let (width, by_query) = (by_query.cols, by_query.with_rows(self.rows.clone()));
        for (span, rows) in self.spans() {
            let out = &mut out[(span.start - first_row) * width..][..span.len() * width];
            product(out, self.view(&scores[rows]), by_query, Mode::Add, Threads::One);
        }
    }
}

/// Rows with one float per query of a block.
type Lanes<const N: usize> = Vec<[f32; N]>;

fn softmax<const N: usize>(scores: &mut [[f32; N]]) {
    vectorized!({
        let (mut max, mut total) = ([f32::NEG_INFINITY; N], [0f32; N]);
        for row in scores.iter() {
            for lane in 0..N {
                max[lane] = larger(max[lane], row[lane]);
            }
        }
        for row in scores.iter_mut() {
            for lane in 0..N {
                row[lane] = exp(row[lane] - max[lane]);
                total[lane] += row[lane];
            }
        }
        let inverse = total.map(f32::recip);
        for row in scores.iter_mut() {
            for lane in 0..N {
                row[lane] *= inverse[lane];
            }
        }
    })
}

/// Turns the probabilities' gradient into that of the unscaled scores.
fn softmax_backward<const N: usize>(probabilities: &[[f32; N]], gradient: &mut [[f32; N]], scale: f32) {
    vectorized!({
        let mut mean = [0f32; N];
        for (p, d) in probabilities.iter().zip(gradient.iter()) {
            for lane in 0..N {
                mean[lane] = p[lane].mul_add(d[lane], mean[lane]);
            }
        }
        for (p, d) in probabilities.iter().zip(gradient.iter_mut()) {
            for lane in 0..N {
                d[lane] = p[lane] * (d[lane] - mean[lane]) * scale;
            }
        }
    })
}

/// Deals a matrix out to one task per group of rows and head: each gets its head's pieces of those rows.
fn deal(
    attention: Attention,
    matrix: &mut [f32],
    width: usize,
    group_sizes: impl Iterator<Item = usize>,
) -> Vec<Vec<&mut [f32]>> {
    let mut pieces = matrix.chunks_mut(attention.head_width);
    let mut tasks = Vec::new();
    for rows in group_sizes {
        let (first, each) = (tasks.len(), rows * width / attention.width());
        tasks.resize_with(first + attention.heads, || Vec::with_capacity(each));
        for (piece, head) in pieces.by_ref().take(each * attention.heads).zip((0..attention.heads).cycle()) {
            tasks[first + head].push(piece);
        }
    }
    tasks
}

fn store(cache: &mut LayerCache, forest: &Forest, keys_values: Matrix) {
    if cache.rows.is_empty() {
        cache.rows = vec![0.0; cache.slots * keys_values.cols];
    }
    for segment in &forest.segments {
        let end = segment.visible.last().map_or(0, |own| own.end);
        for (row, slot) in segment.rows.clone().zip(end - segment.rows.len()..) {
            cache.rows[slot * keys_values.cols..][..keys_values.cols].copy_from_slice(keys_values.row(row));
        }
    }
}

fn attend<const N: usize>(head: Head, segment: &Segment, out: &mut [&mut [f32]], scratch: &mut Scratch<N>) {
    let Scratch { lanes, probabilities, mixed } = scratch;
    let width = head.attention.head_width;
    for (block, out) in Block::<N>::all(segment, head.attention.causal).zip(out.chunks_mut(N)) {
        block.probabilities(head, lanes, probabilities);
        mixed.clear();
        mixed.resize(out.len() * width, 0.0);
        block.add_to_queries(mixed, probabilities, head.values);
        for (out, row) in out.iter_mut().zip(mixed.chunks(width)) {
            out.copy_from_slice(row);
        }
    }
}

#[derive(Default)]
struct Scratch<const N: usize> {
    lanes: Lanes<N>,
    probabilities: Lanes<N>,
    mixed: Vec<f32>,
}

pub fn forward(
    attention: Attention,
    projected: Matrix,
    forest: &Forest,
    cache: Option<&mut LayerCache>,
) -> Vec<f32> {
    let width = attention.width();
    let mut keys_values = projected.with_cols(width..3 * width);
    if let Some(cache) = cache {
        store(cache, forest, keys_values);
        keys_values = Matrix::new(&cache.rows, 2 * width);
    }
    let mut output = rows::build(forest.len(), width, |_, _| {});
    let tasks = deal(attention, &mut output, width, forest.segments.iter().map(|segment| segment.rows.len()));
    tasks.into_par_iter().enumerate().for_each_init(Default::default, |(one, many), (task, mut out)| {
        let segment = &forest.segments[task / attention.heads];
        let head = Head::new(attention, task % attention.heads, projected, keys_values);
        match out.len() {
            1 => attend::<1>(head, segment, &mut out, one),
            _ => attend::<LANES>(head, segment, &mut out, many),
        }
    });
    output
}

/// A task is a whole tree, because siblings add to the same ancestors' keys and values.
pub fn backward(attention: Attention, projected: Matrix, forest: &Forest, d_output: Matrix) -> Vec<f32> {
    let (width, head_width) = (attention.width(), attention.head_width);
    let segments = |tree: &Range<usize>| &forest.segments[tree.clone()];
    let sizes = forest.trees.iter().map(|tree| segments(tree).iter().map(|segment| segment.rows.len()).sum());
    let mut gradient = rows::build(forest.len(), 3 * width, |_, _| {});
    let tasks = deal(attention, &mut gradient, 3 * width, sizes);
    tasks.into_par_iter().enumerate().for_each(|(task, mut out)| {
        let (tree, index) = (segments(&forest.trees[task / attention.heads]), task % attention.heads);
        let head = Head::new(attention, index, projected, projected.with_cols(width..3 * width));
        let d_output = head_columns(attention, d_output, index);
        let first_row = tree[0].rows.start;
        let [mut d_queries, mut d_keys, mut d_values] =
            [(); 3].map(|()| vec![0.0; out.len() / 3 * head_width]);
        let [mut lanes, mut probabilities, mut d_scores] = [(); 3].map(|()| Lanes::<LANES>::new());
        for block in tree.iter().flat_map(|segment| Block::<LANES>::all(segment, attention.causal)) {
            block.probabilities(head, &mut lanes, &mut probabilities);
            block.add_to_keys(&mut d_values, first_row, &probabilities, d_output);
            block.dot(head.values, d_output, 1.0, &mut lanes, &mut d_scores);
            softmax_backward(&probabilities, &mut d_scores, attention.scale);
            block.add_to_keys(&mut d_keys, first_row, &d_scores, head.queries);
            let own = (block.rows.start - first_row) * head_width..(block.rows.end - first_row) * head_width;
            block.add_to_queries(&mut d_queries[own], &d_scores, head.keys);
        }
        for (row, pieces) in out.chunks_mut(3).enumerate() {
            for (piece, part) in pieces.iter_mut().zip([&d_queries, &d_keys, &d_values]) {
                piece.copy_from_slice(&part[row * head_width..][..head_width]);
            }
        }
    });
    gradient
}
