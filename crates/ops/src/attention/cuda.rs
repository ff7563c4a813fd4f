use std::ops::Range;

use anyhow::{Result, ensure};

use super::tiles::{self, TILE};
use super::{Attention, Call, Slopes, cache_slots};
use crate::array::cuda::{add_rows, assign};
use crate::cuda::{Buffer, Gpu, Grid, Program, View, launch};
use crate::forest::Table;
use crate::{Array, Gradients, Precision, Weights};

const WIDEST_HEAD: usize = 128;

/// The kernels for one shape of head.
struct Kernels {
    program: Program,
    /// How many rows of the other side a block takes at a time.
    step: usize,
    row_bytes: usize,
    bias_floats: usize,
}

impl Kernels {
    fn new(gpu: &Gpu, Attention { head_width, bias, .. }: Attention) -> Result<Self> {
        ensure!(
            head_width <= WIDEST_HEAD,
            "a head on a GPU can be {WIDEST_HEAD} wide, and these are {head_width}"
        );
        let padded = head_width.next_multiple_of(16);
        // Rows of bf16 are padded so that eight of them lie in different banks.
        let (step, stride) = match gpu.precision {
            Precision::F32 => (16, padded),
            Precision::Bf16 => (if padded <= 64 { 64 } else { 32 }, padded + 8),
        };
        let reach = bias.map_or(0, |bias| bias.reach);
        let program =
            Program::new(concat!(include_str!("fragments.cu"), include_str!("kernels.cu"))).with(&[
                ("IS_F32", usize::from(gpu.precision == Precision::F32)),
                ("HEAD_WIDTH", head_width),
                ("STRIDE", stride),
                ("STEP", step),
                ("REACH", reach),
            ]);
        let bias_floats = bias.map_or(0, |_| 2 * reach + 1);
        Ok(Self { program, step, row_bytes: stride * gpu.precision.bytes(), bias_floats })
    }

    /// Shared memory is as `Stage` in kernels.cu lays it out.
    fn grid(&self, blocks: usize, own_tiles: usize, more_floats: usize) -> Grid {
        let floats = 4 * self.step + self.bias_floats + more_floats;
        let shared_bytes = (own_tiles * TILE + 4 * self.step) * self.row_bytes + floats * size_of::<f32>();
        Grid { blocks, threads: 2 * TILE, shared_bytes }
    }
}

/// Where a tile's own rows come from.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Queries,
    Keys,
}

/// The table of tiles, and their number.
fn tiles<'a>(gpu: &'static Gpu, call: &'a Call, side: Side) -> Result<(&'a Buffer, usize)> {
    let (forest, segments) = (&call.forest, call.forest.segments());
    let (table, count) = match (side, call.is_across) {
        (Side::Keys, true) => {
            let sources = forest.trees().iter().map(|tree| segments[tree.start].source.len());
            (Table::SourceKeys, sources.map(|rows| rows.div_ceil(TILE)).sum())
        }
        (side, is_across) => {
            let queries = if is_across { Table::SourceQueries } else { Table::Queries };
            let count = segments.iter().map(|segment| segment.rows.len().div_ceil(TILE)).sum();
            (if side == Side::Keys { Table::Keys } else { queries }, count)
        }
    };
    let met = |own: Range<usize>| match (call.attention.causal, side) {
        (false, _) => 0..usize::MAX,
        (true, Side::Queries) => 0..own.end,
        (true, Side::Keys) => own.start..usize::MAX,
    };
    let meetings = if side == Side::Keys { tiles::of_keys } else { tiles::of_queries };
    Ok((forest.uploaded(gpu, table, || tiles::table(&meetings(call), met))?, count))
}

/// The queries, and the keys with the values.
fn inputs(call: &Call) -> (View<'_>, View<'_>) {
    let (array, cols) = call.keys_values();
    (call.input.view().with_cols(0..call.attention.width()), array.view().with_cols(cols))
}

/// The bias's table and buckets.
fn bias<'a>(
    gpu: &'static Gpu,
    attention: Attention,
    weights: &'a Weights,
) -> Result<(Option<View<'a>>, Option<Buffer>)> {
    let Some(bias) = attention.bias else { return Ok((None, None)) };
    Ok((Some(weights.view(bias.table)), Some(gpu.constant(&bias.buckets(attention.causal))?)))
}

pub fn store(gpu: &'static Gpu, call: &Call, cache: &mut Array) -> Result<()> {
    let forest = &call.forest;
    let slots =
        forest.uploaded(gpu, Table::CacheSlots, || cache_slots(forest).map(|slot| slot as u32).collect())?;
    assign(gpu, forest.len(), (cache.view(), Some(slots)), (inputs(call).1, None), None)
}

/// Also returns what the backward pass needs: the output, and two figures for each query of each head.
pub fn forward(gpu: &'static Gpu, call: &Call, weights: &Weights) -> Result<(Array, Vec<Array>)> {
    let Attention { heads, scale, causal, .. } = call.attention;
    let (kernels, rows) = (Kernels::new(gpu, call.attention)?, call.forest.len());
    let output = Array::blank(gpu, rows, call.attention.width(), gpu.precision)?;
    let figures = Array::blank(gpu, rows, 2 * heads, Precision::F32)?;
    let ((queries, memory), (bias, buckets)) = (inputs(call), bias(gpu, call.attention, weights)?);
    let (table, count) = tiles(gpu, call, Side::Queries)?;
    let (grid, causal) = (kernels.grid(count * heads, 1, 0), usize::from(causal));
    launch!(
        gpu,
        kernels.program,
        attend,
        grid,
        table,
        queries,
        memory,
        bias,
        buckets.as_ref(),
        scale,
        causal,
        figures.view(),
        output.view()
    )?;
    Ok((output.clone(), vec![output, figures]))
}

/// One kernel goes by tiles of queries and one by tiles of keys, so that no two blocks add to one number.
pub fn backward(
    gpu: &'static Gpu,
    call: &Call,
    weights: &Weights,
    saved: &[Array],
    d_output: &Array,
    gradients: &mut Gradients,
) -> Result<Slopes> {
    let Attention { heads, key_heads, scale, causal, .. } = call.attention;
    let (kernels, causal) = (Kernels::new(gpu, call.attention)?, usize::from(causal));
    let ((queries, memory), (bias, buckets)) = (inputs(call), bias(gpu, call.attention, weights)?);
    let (output, figures, d_output, buckets) =
        (saved[0].view(), saved[1].view(), d_output.view(), buckets.as_ref());
    let like = |array: &Array| Array::blank(gpu, array.rows(), array.cols(), gpu.precision);
    let (d_input, d_memory) = (like(&call.input)?, call.memory.as_ref().map(like).transpose()?);

    let (table, count) = tiles(gpu, call, Side::Queries)?;
    let d_bias = call.attention.bias.and_then(|bias| gradients.view(bias.table));
    let d_biases =
        d_bias.map(|total| Array::blank(gpu, count, total.rows() * heads, Precision::F32)).transpose()?;
    let (d_queries, partials) =
        (d_input.view().with_cols(0..queries.cols()), d_biases.as_ref().map(Array::view));
    let slope_floats = d_bias.map_or(0, |_| TILE * (kernels.step + 1) + TILE + kernels.step);
    let grid = kernels.grid(count * heads, 2, slope_floats);
    launch!(
        gpu,
        kernels.program,
        query_gradients,
        grid,
        table,
        queries,
        memory,
        bias,
        buckets,
        scale,
        causal,
        figures,
        output,
        d_output,
        d_queries,
        partials
    )?;
    if let Some((total, partials)) = d_bias.zip(partials) {
        add_rows(gpu, total.flattened(), partials)?;
    }

    let (table, count) = tiles(gpu, call, Side::Keys)?;
    let d_keys_values = d_memory.as_ref().unwrap_or(&d_input).view().with_cols(call.keys_values().1);
    let grid = kernels.grid(count * key_heads, 2, 0);
    launch!(
        gpu,
        kernels.program,
        key_gradients,
        grid,
        table,
        queries,
        memory,
        bias,
        buckets,
        scale,
        causal,
        figures,
        d_output,
        d_keys_values
    )?;
    Ok((d_input, d_memory))
}
