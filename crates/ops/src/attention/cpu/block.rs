//! Queries go through in blocks. A block's scores are held transposed, a row per key and a vector lane
//! per query, so keys and values are read where they lie and the softmax needs no sums across lanes.

use std::ops::Range;

use crate::attention::{Attention, Call};
use crate::cpu::math::{add, exp, larger};
use crate::cpu::product::{Mode, Threads, product};
use crate::cpu::{Matrix, vectorized};
use crate::forest::Segment;

/// Among a head's so many biases, that of a query and a key at these positions.
pub fn bias_place(biases: usize, key: usize, query: usize) -> usize {
    (biases / 2 + key).saturating_sub(query).min(biases - 1)
}

/// One head's columns of the queries, keys and values.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub attention: Attention,
    pub queries: Matrix<'a>,
    pub keys: Matrix<'a>,
    pub values: Matrix<'a>,
    /// By a key's offset from its query, from as far behind as ahead. Empty for none.
    pub biases: &'a [f32],
}

impl<'a> Head<'a> {
    pub fn new(call: &'a Call, index: usize, biases: &'a [f32]) -> Self {
        let (attention, (array, cols)) = (call.attention, call.keys_values());
        let (keys_values, key_head) = (array.matrix().with_cols(cols), index / attention.group());
        let offsets = biases.len() / attention.heads;
        Self {
            attention,
            queries: head_columns(attention, call.input.matrix(), index),
            keys: head_columns(attention, keys_values, key_head),
            values: head_columns(attention, keys_values, attention.key_heads + key_head),
            biases: &biases[index * offsets..][..offsets],
        }
    }
}

pub fn head_columns(attention: Attention, matrix: Matrix, index: usize) -> Matrix {
    matrix.with_cols(index * attention.head_width..(index + 1) * attention.head_width)
}

/// Up to `N` consecutive queries of a segment.
pub struct Block<'a, const N: usize> {
    visible: &'a [Range<usize>],
    pub rows: Range<usize>,
    /// The first query's.
    position: usize,
    /// How many keys any of the queries sees.
    keys: usize,
}

impl<'a, const N: usize> Block<'a, N> {
    pub fn all(call: &Call, segment: &'a Segment) -> impl Iterator<Item = Self> + use<'a, N> {
        let (visible, causal) = (call.keys(segment), call.attention.causal);
        segment.rows.clone().step_by(N).map(move |start| {
            let rows = start..segment.rows.end.min(start + N);
            let position = segment.position + start - segment.rows.start;
            let keys = if causal { position + rows.len() } else { visible.iter().map(Range::len).sum() };
            Self { visible, rows, position, keys }
        })
    }

    /// Each run of visible keys: its rows among the keys, and its rows among this block's scores.
    fn spans(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut seen = 0;
        let spans = self.visible.iter().map(move |span| {
            let len = span.len().min(self.keys - seen);
            seen += len;
            (span.start..span.start + len, seen - len..seen)
        });
        spans.filter(|(span, _)| !span.is_empty())
    }

    /// `out[key][lane]` becomes `scale` times the dot product of that key's row of `by_key` and that
    /// lane's row of `by_query`.
    pub fn dot(
        &self,
        by_key: Matrix,
        by_query: Matrix,
        scale: f32,
        lanes: &mut Lanes<N>,
        out: &mut Lanes<N>,
    ) {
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

    /// For each diagonal of the scores, its place among so many biases. The last key's lanes start at the
    /// first diagonal, and each earlier key's at the next.
    fn diagonals(&self, biases: usize) -> impl Iterator<Item = usize> {
        let last_key = self.keys - 1;
        (self.position..self.position + self.keys + N - 1)
            .map(move |query| bias_place(biases, last_key, query))
    }

    /// Adds each bias's share of the scores' gradient, which holds the scale.
    pub fn add_to_biases(&self, d_biases: &mut [f32], d_scores: &Lanes<N>, scale: f32) {
        let mut sums = vec![0.0; self.keys + N - 1];
        vectorized!(for (first, row) in d_scores.iter().rev().enumerate() {
            add(&mut sums[first..], row);
        });
        self.diagonals(d_biases.len()).zip(sums).for_each(|(place, sum)| d_biases[place] += sum / scale);
    }

    pub fn probabilities(&self, head: Head, lanes: &mut Lanes<N>, out: &mut Lanes<N>) {
        self.dot(head.keys, head.queries, head.attention.scale, lanes, out);
        if !head.biases.is_empty() {
            let biases: Vec<_> = self.diagonals(head.biases.len()).map(|place| head.biases[place]).collect();
            vectorized!(for (scores, biases) in out.iter_mut().rev().zip(biases.windows(N)) {
                add(scores, biases);
            });
        }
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
    pub fn add_to_queries(&self, out: &mut [f32], scores: &Lanes<N>, by_key: Matrix) {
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
    pub fn add_to_keys(&self, out: &mut [f32], first_row: usize, scores: &Lanes<N>, by_query: Matrix) {
        let (width, by_query) = (by_query.cols, by_query.with_rows(self.rows.clone()));
        for (span, rows) in self.spans() {
            let out = &mut out[(span.start - first_row) * width..][..span.len() * width];
            product(out, self.view(&scores[rows]), by_query, Mode::Add, Threads::One);
        }
    }
}

/// Rows with one float per query of a block.
pub type Lanes<const N: usize> = Vec<[f32; N]>;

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
pub fn softmax_backward<const N: usize>(probabilities: &[[f32; N]], gradient: &mut [[f32; N]], scale: f32) {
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
