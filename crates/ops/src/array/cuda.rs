//! Besides an array's own methods, the row-wise steps that other operations are made of.

use std::ops::Range;

use anyhow::Result;

use super::Array;
use crate::cuda::{Buffer, Gpu, Grid, Program, RUN, View, launch};
use crate::{Device, Precision};

const PROGRAM: Program = Program::new(include_str!("kernels.cu"));

/// A view's rows: those that the ids name, or all in order.
pub type Rows<'a> = (View<'a>, Option<&'a Buffer>);

/// Writes `first + second` to `out`, converting precision.
pub fn assign(gpu: &Gpu, count: usize, out: Rows, first: Rows, second: Option<Rows>) -> Result<()> {
    let second = second.unwrap_or((View::NONE, None));
    let grid = Grid::over(count, out.0.cols());
    launch!(gpu, PROGRAM, assign_rows, grid, count, out.0, out.1, first.0, first.1, second.0, second.1)
}

pub fn copy(gpu: &Gpu, out: View, source: View) -> Result<()> {
    assign(gpu, out.rows(), (out, None), (source, None), None)
}

pub fn narrowed(gpu: &'static Gpu, array: &Array) -> Result<Array> {
    if array.view().precision() == gpu.precision {
        return Ok(array.clone());
    }
    let out = Array::blank(gpu, array.rows, array.cols, gpu.precision)?;
    copy(gpu, out.view(), array.view())?;
    Ok(out)
}

/// Adds each row of `source` to the row of `table` that its place names, in a fixed order.
pub fn scatter_add(gpu: &'static Gpu, table: View, places: &[u32], source: View) -> Result<()> {
    let mut order: Vec<u32> = (0..places.len() as u32).collect();
    order.sort_by_key(|&row| places[row as usize]);
    // For each place: itself, and where its rows start and end in `order`.
    let (mut groups, mut start) = (Vec::new(), 0);
    for group in order.chunk_by(|&a, &b| places[a as usize] == places[b as usize]) {
        groups.push([places[group[0] as usize], start, start + group.len() as u32]);
        start += group.len() as u32;
    }
    let (count, groups, order) = (groups.len(), gpu.upload(&groups)?, gpu.upload(&order)?);
    launch!(
        gpu,
        PROGRAM,
        scatter_rows,
        Grid::over(count, table.cols()),
        count,
        table,
        &groups,
        &order,
        source
    )
}

/// Adds every row of `source` into the one row of `total`.
pub fn add_rows(gpu: &'static Gpu, total: View, source: View) -> Result<()> {
    const THREADS: usize = 256;
    const STRIP: usize = 4 * RUN;
    /// Past this many rows a strip is too long for one block, and bands of it are summed first.
    const LONGEST: usize = 2048;
    const BAND: usize = 512;
    let sum = |out: View, source: View, band: usize, adds: bool| {
        let blocks = out.rows() * source.cols().div_ceil(STRIP);
        let grid = Grid { blocks, threads: THREADS, shared_bytes: THREADS * RUN * size_of::<f32>() };
        launch!(gpu, PROGRAM, sum_rows, grid, out, source, band, usize::from(adds))
    };
    if source.rows() <= LONGEST {
        return sum(total, source, source.rows(), true);
    }
    let bands = Array::blank(gpu, source.rows().div_ceil(BAND), source.cols(), Precision::F32)?;
    sum(bands.view(), source, BAND, false)?;
    sum(total, bands.view(), bands.rows, true)
}

fn like(gpu: &'static Gpu, array: &Array, rows: usize, cols: usize) -> Result<Array> {
    Array::blank(gpu, rows, cols, array.view().precision())
}

pub fn from_floats(gpu: &'static Gpu, floats: Vec<f32>, cols: usize) -> Result<Array> {
    let out = Array::blank(gpu, floats.len() / cols, cols, gpu.precision)?;
    copy(gpu, out.view(), gpu.upload(&floats)?.view(0, out.rows, cols))?;
    Ok(out)
}

pub fn pick(gpu: &'static Gpu, array: &Array, picked: &[u32]) -> Result<Array> {
    let out = like(gpu, array, picked.len(), array.cols)?;
    assign(gpu, out.rows, (out.view(), None), (array.view(), Some(&gpu.upload(picked)?)), None)?;
    Ok(out)
}

pub fn concat(gpu: &'static Gpu, parts: &[&Array]) -> Result<Array> {
    let out = like(gpu, parts[0], parts.iter().map(|part| part.rows).sum(), parts[0].cols)?;
    let mut start = 0;
    for part in parts {
        copy(gpu, out.slice(start..start + part.rows).view(), part.view())?;
        start += part.rows;
    }
    Ok(out)
}

pub fn add(gpu: &'static Gpu, first: &Array, second: &Array) -> Result<Array> {
    let out = like(gpu, first, first.rows, first.cols)?;
    assign(gpu, out.rows, (out.view(), None), (first.view(), None), Some((second.view(), None)))?;
    Ok(out)
}

pub fn columns(gpu: &'static Gpu, array: &Array, cols: Range<usize>) -> Result<Array> {
    let out = like(gpu, array, array.rows, cols.len())?;
    copy(gpu, out.view(), array.view().with_cols(cols))?;
    Ok(out)
}

pub fn side_by_side(gpu: &'static Gpu, parts: &[&Array]) -> Result<Array> {
    let out = like(gpu, parts[0], parts[0].rows, parts.iter().map(|part| part.cols).sum())?;
    let mut start = 0;
    for part in parts {
        copy(gpu, out.view().with_cols(start..start + part.cols), part.view())?;
        start += part.cols;
    }
    Ok(out)
}

pub fn scatter(gpu: &'static Gpu, array: &Array, places: &[u32], count: usize) -> Result<Array> {
    let sums = Array::zeros(Device::Gpu(gpu), count, array.cols)?;
    scatter_add(gpu, sums.view(), places, array.view())?;
    Ok(sums)
}
