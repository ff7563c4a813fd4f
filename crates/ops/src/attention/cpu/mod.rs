//! Shares attention out among threads, by segment or tree and by head.

mod block;
mod single;

use std::ops::Range;

use rayon::prelude::*;

use self::block::{Block, Head, Lanes, head_columns, softmax_backward};
use super::{Attention, Call, Slopes, cache_slots};
use crate::cpu::math::add;
use crate::cpu::{Matrix, rows, vectorized};
use crate::forest::Segment;
use crate::{Array, Gradients, Weights};

/// Queries per block: few enough not to be mostly empty, or in a long text enough to pay for reading the keys.
const FEW: usize = 32;
const MANY: usize = 96;
const LONG: usize = 512;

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
    if segments.iter().all(|segment| segment.rows.len() == 1) {
        single::forward(call, &biases, &mut output);
        return (output, Vec::new());
    }
    let owners: Vec<_> = (0..attention.heads).collect();
    let tasks =
        deal(&mut output, &owners, attention.heads, segments.iter().map(|segment| segment.rows.len()));
    tasks.into_par_iter().enumerate().for_each_init(Default::default, |(few, many), (task, mut out)| {
        let (segment, head) =
            (&segments[task / attention.heads], Head::new(call, task % attention.heads, &biases));
        match out.len() {
            ..LONG => attend::<FEW>(call, head, segment, &mut out, few),
            _ => attend::<MANY>(call, head, segment, &mut out, many),
        }
    });
    (output, Vec::new())
}

/// The gradients within one tree: of each head that shares a key head, then of its keys and of its values.
/// And apart from those, of these heads' biases.
fn tree_gradients<const N: usize>(
    call: &Call,
    tree: &[Segment],
    key_head: usize,
    biases: &[f32],
    d_output: Matrix,
) -> (Vec<Vec<f32>>, Vec<f32>) {
    let Attention { head_width, scale, .. } = call.attention;
    let rows = tree[0].rows.start..tree[tree.len() - 1].rows.end;
    let key_rows = if call.is_across { tree[0].source.clone() } else { rows.clone() };
    let of_head = |index| {
        let [mut d_keys, mut d_values] = [(); 2].map(|()| vec![0.0; key_rows.len() * head_width]);
        let [mut lanes, mut probabilities, mut d_scores] = [(); 3].map(|()| Lanes::<N>::new());
        let (head, d_output) =
            (Head::new(call, index, biases), head_columns(call.attention, d_output, index));
        let (mut d_queries, mut d_biases) =
            (vec![0.0; rows.len() * head_width], vec![0.0; head.biases.len()]);
        for block in tree.iter().flat_map(|segment| Block::<N>::all(call, segment)) {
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
        (d_queries, [d_keys, d_values], d_biases)
    };
    // One long row has few key heads to share out, so the heads that share one are tasks too.
    let group = call.attention.group();
    let heads: Vec<_> = (key_head * group..(key_head + 1) * group).into_par_iter().map(of_head).collect();
    let (mut parts, mut shared, mut all_d_biases) = (Vec::new(), Vec::<Vec<f32>>::new(), Vec::new());
    for (d_queries, own, d_biases) in heads {
        parts.push(d_queries);
        all_d_biases.extend(d_biases);
        match &mut shared[..] {
            [] => shared.extend(own),
            sums => sums.iter_mut().zip(&own).for_each(|(sum, own)| vectorized!(add(sum, own))),
        }
    }
    parts.extend(shared);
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
        let is_long = segments.iter().any(|segment| segment.rows.len() >= LONG);
        let tree_gradients = if is_long { tree_gradients::<MANY> } else { tree_gradients::<FEW> };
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
