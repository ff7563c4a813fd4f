//! Queries go through in blocks. A block's scores are held transposed, a row per key and a vector lane
//! per query, so keys and values are read where they lie and the softmax needs no sums across lanes.

use std::ops::Range;

use rayon::prelude::*;

use super::{Attention, Call, Slopes, cache_slots};
use crate::cpu::Matrix;
use crate::cpu::math::{add, exp, larger};
use crate::cpu::product::{Mode, Threads, product};
use crate::cpu::{rows, vectorized};
use crate::forest::Segment;
use crate::{Array, Gradients, Weights};

/// Queries per block.
const LANES: usize = 32;

/// One head's columns of the queries, keys and values.
#[derive(Clone, Copy)]
struct Head<'a> {
    attention: Attention,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    /// By a key's offset from its query, from as far behind as ahead. Empty for none.
    biases: &'a [f32],
}

impl<'a> Head<'a> {
    fn new(call: &'a Call, index: usize, biases: &'a [f32]) -> Self {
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

/// For each head and offset, its place in the bias's table.
fn bias_places(attention: Attention) -> Vec<usize> {
    let buckets = attention.bias.map_or(Vec::new(), |bias| bias.buckets(attention.causal));
    let of_head = |head| buckets.iter().map(move |&bucket| bucket as usize * attention.heads + head);
    (0..attention.heads).flat_map(of_head).collect()
}

fn biases(attention: Attention, weights: &Weights) -> Vec<f32> {
    let table = attention.bias.map_or(&[][..], |bias| weights.floats(bias.table));
    bias_places(attention).into_iter().map(|place| table[place]).collect()
}

fn head_columns(attention: Attention, matrix: Matrix, index: usize) -> Matrix {
    matrix.with_cols(index * attention.head_width..(index + 1) * attention.head_width)
}

/// Up to `N` consecutive queries of a segment.
struct Block<'a, const N: usize> {
    visible: &'a [Range<usize>],
    rows: Range<usize>,
    /// The first query's.
    position: usize,
    /// How many keys any of the queries sees.
    keys: usize,
}

impl<'a, const N: usize> Block<'a, N> {
    fn all(call: &Call, segment: &'a Segment) -> impl Iterator<Item = Self> + use<'a, N> {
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

    /// For each diagonal of the scores, its place among so many biases. The last key's lanes start at the
    /// first diagonal, and each earlier key's at the next.
    fn diagonals(&self, biases: usize) -> impl Iterator<Item = usize> {
        let farthest = biases / 2 + self.keys - 1;
        (self.position..self.position + self.keys + N - 1)
            .map(move |behind| farthest.saturating_sub(behind).min(biases - 1))
    }

    /// Adds each bias's share of the scores' gradient, which holds the scale.
    fn add_to_biases(&self, d_biases: &mut [f32], d_scores: &Lanes<N>, scale: f32) {
        let mut sums = vec![0.0; self.keys + N - 1];
        vectorized!(for (first, row) in d_scores.iter().rev().enumerate() {
            add(&mut sums[first..], row);
        });
        self.diagonals(d_biases.len()).zip(sums).for_each(|(place, sum)| d_biases[place] += sum / scale);
    }

    fn probabilities(&self, head: Head, lanes: &mut Lanes<N>, out: &mut Lanes<N>) {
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

/// Deals a matrix out in pieces of a head's width. Each group of rows has `tasks_each` tasks, and `owners`
/// says which of them gets each piece of a row.
fn deal<'m>(
    matrix: &'m mut Array,
    owners: &[usize],
    tasks_each: usize,
    group_sizes: impl Iterator<Item = usize>,
) -> Vec<Vec<&'m mut [f32]>> {
    let head_width = matrix.cols() / owners.len();
    let (mut pieces, mut tasks) = (matrix.floats_mut().chunks_mut(head_width), Vec::new());
    for rows in group_sizes {
        let (first, count) = (tasks.len(), rows * owners.len());
        tasks.resize_with(first + tasks_each, || Vec::with_capacity(count / tasks_each));
        for (piece, owner) in pieces.by_ref().take(count).zip(owners.iter().cycle()) {
            tasks[first + owner].push(piece);
        }
    }
    tasks
}

pub fn store(call: &Call, cache: &mut Array) {
    let (array, cols) = call.keys_values();
    let (keys_values, cache) = (array.matrix().with_cols(cols), cache.floats_mut());
    for (row, slot) in cache_slots(&call.forest).enumerate() {
        cache[slot * keys_values.cols..][..keys_values.cols].copy_from_slice(keys_values.row(row));
    }
}

fn attend<const N: usize>(
    call: &Call,
    head: Head,
    segment: &Segment,
    out: &mut [&mut [f32]],
    scratch: &mut Scratch<N>,
) {
    let Scratch { lanes, probabilities, mixed } = scratch;
    let width = head.attention.head_width;
    for (block, out) in Block::<N>::all(call, segment).zip(out.chunks_mut(N)) {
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

/// The backward pass needs nothing saved.
pub fn forward(call: &Call, weights: &Weights) -> (Array, Vec<Array>) {
    let (attention, segments, biases) =
        (call.attention, call.forest.segments(), biases(call.attention, weights));
    let mut output = rows::array(call.forest.len(), attention.width(), |_, _| {});
    let owners: Vec<_> = (0..attention.heads).collect();
    let tasks =
        deal(&mut output, &owners, attention.heads, segments.iter().map(|segment| segment.rows.len()));
    tasks.into_par_iter().enumerate().for_each_init(Default::default, |(one, many), (task, mut out)| {
        let (segment, head) =
            (&segments[task / attention.heads], Head::new(call, task % attention.heads, &biases));
        match out.len() {
            1 => attend::<1>(call, head, segment, &mut out, one),
            _ => attend::<LANES>(call, head, segment, &mut out, many),
        }
    });
    (output, Vec::new())
}

/// The gradients within one tree: of each head that shares a key head, then of its keys and of its values.
/// And apart from those, of these heads' biases.
fn tree_gradients(
    call: &Call,
    tree: &[Segment],
    key_head: usize,
    biases: &[f32],
    d_output: Matrix,
) -> (Vec<Vec<f32>>, Vec<f32>) {
    let Attention { head_width, scale, .. } = call.attention;
    let rows = tree[0].rows.start..tree[tree.len() - 1].rows.end;
    let key_rows = if call.is_across { tree[0].source.clone() } else { rows.clone() };
    let [mut d_keys, mut d_values] = [(); 2].map(|()| vec![0.0; key_rows.len() * head_width]);
    let [mut lanes, mut probabilities, mut d_scores] = [(); 3].map(|()| Lanes::<LANES>::new());
    let (mut parts, mut all_d_biases) = (Vec::new(), Vec::new());
    for index in (key_head * call.attention.group()..).take(call.attention.group()) {
        let (head, d_output) =
            (Head::new(call, index, biases), head_columns(call.attention, d_output, index));
        let (mut d_queries, mut d_biases) =
            (vec![0.0; rows.len() * head_width], vec![0.0; head.biases.len()]);
        for block in tree.iter().flat_map(|segment| Block::<LANES>::all(call, segment)) {
            block.probabilities(head, &mut lanes, &mut probabilities);
            block.add_to_keys(&mut d_values, key_rows.start, &probabilities, d_output);
            block.dot(head.values, d_output, 1.0, &mut lanes, &mut d_scores);
            softmax_backward(&probabilities, &mut d_scores, scale);
            block.add_to_keys(&mut d_keys, key_rows.start, &d_scores, head.queries);
            let own =
                (block.rows.start - rows.start) * head_width..(block.rows.end - rows.start) * head_width;
            block.add_to_queries(&mut d_queries[own], &d_scores, head.keys);
            if !d_biases.is_empty() {
                block.add_to_biases(&mut d_biases, &d_scores, scale);
            }
        }
        parts.push(d_queries);
        all_d_biases.extend(d_biases);
    }
    parts.extend([d_keys, d_values]);
    (parts, all_d_biases)
}

/// Fills each row's pieces from that row of each part.
fn interleave(pieces: &mut [&mut [f32]], parts: &[Vec<f32>]) {
    for (index, piece) in pieces.iter_mut().enumerate() {
        piece
            .copy_from_slice(&parts[index % parts.len()][index / parts.len() * piece.len()..][..piece.len()]);
    }
}

/// A task is a whole tree, because siblings add to the same ancestors' keys and values.
pub fn backward(
    call: &Call,
    weights: &Weights,
    _: &[Array],
    d_output: &Array,
    gradients: &mut Gradients,
) -> Slopes {
    let (attention, forest, biases) = (call.attention, &call.forest, biases(call.attention, weights));
    let (key_heads, tree) = (attention.key_heads, |tree: &Range<usize>| &forest.segments()[tree.clone()]);
    let zeros = |array: &Array| rows::array(array.rows(), array.cols(), |_, _| {});
    let (mut d_input, mut d_memory) = (zeros(&call.input), call.memory.as_ref().map(zeros));

    let queries = (0..attention.heads).map(|head| head / attention.group());
    let owners: Vec<_> = queries.chain(0..key_heads).chain(0..key_heads).collect();
    let (owners, memory_owners) = owners.split_at(call.input.cols() / attention.head_width);
    let tasks = deal(&mut d_input, owners, key_heads, forest.tree_rows().map(|rows| rows.len()));
    let sources = forest.trees().iter().map(|range| tree(range)[0].source.len());
    let mut memory_tasks =
        d_memory.as_mut().map_or(Vec::new(), |d_memory| deal(d_memory, memory_owners, key_heads, sources));
    memory_tasks.resize_with(tasks.len(), Vec::new);

    let run = |(task, (mut pieces, mut memory_pieces)): (usize, (Vec<_>, Vec<_>))| {
        let segments = tree(&forest.trees()[task / key_heads]);
        let (parts, d_biases) = tree_gradients(call, segments, task % key_heads, &biases, d_output.matrix());
        let (parts, memory_parts) = parts.split_at(owners.len() / key_heads);
        interleave(&mut pieces, parts);
        interleave(&mut memory_pieces, memory_parts);
        d_biases
    };
    let d_biases: Vec<_> = tasks.into_par_iter().zip(memory_tasks).enumerate().map(run).collect();
    if let Some(d_table) = attention.bias.and_then(|bias| gradients.floats_mut(bias.table)) {
        for (slope, &place) in d_biases.iter().flatten().zip(bias_places(attention).iter().cycle()) {
            d_table[place] += slope;
        }
    }
    (d_input, d_memory)
}
