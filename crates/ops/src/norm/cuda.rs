use anyhow::{Result, ensure};

use super::Norm;
use crate::array::cuda::add_rows;
use crate::cuda::{Gpu, Grid, Program, RUN, launch};
use crate::{Array, Gradients, Precision, Weights};

/// A block holds a row in its threads' registers.
const WIDEST: usize = 1024 * RUN;

fn program(norm: Norm, grid: Grid) -> Program {
    Program::new(include_str!("kernels.cu"))
        .with(&[("IS_CENTRED", norm.is_centred().into()), ("THREADS", grid.threads)])
}

pub fn forward(gpu: &'static Gpu, norm: Norm, weights: &Weights, input: &Array) -> Result<Array> {
    let (rows, width) = (input.rows(), input.cols());
    ensure!(width <= WIDEST, "a model on a GPU can be {WIDEST} wide, and this one is {width}");
    let output = Array::blank(gpu, rows, width, gpu.precision)?;
    let (scale, shift) = (weights.view(norm.scale), norm.shift.map(|shift| weights.view(shift)));
    let grid = Grid::reducing(rows, width.div_ceil(RUN));
    launch!(
        gpu,
        program(norm, grid),
        normalize,
        grid,
        output.view(),
        input.view(),
        scale,
        shift,
        norm.epsilon
    )?;
    Ok(output)
}

/// Returns the input's gradient plus `earlier`.
pub fn backward(
    gpu: &'static Gpu,
    norm: Norm,
    weights: &Weights,
    [input, d_output]: [&Array; 2],
    earlier: Option<&Array>,
    gradients: &mut Gradients,
) -> Result<Array> {
    let (rows, width) = (input.rows(), input.cols());
    let d_input = Array::blank(gpu, rows, width, gpu.precision)?;
    // Enough blocks to fill a GPU, and few enough that their partial sums are small beside the input.
    let grid = Grid::reducing(rows.div_ceil(4).min(2048), width.div_ceil(RUN));
    let partials = Array::blank(gpu, grid.blocks, norm.params().count() * width, Precision::F32)?;
    let (scale, earlier) = (weights.view(norm.scale), earlier.map(Array::view));
    let (input, d_output, sums) = (input.view(), d_output.view(), partials.view());
    launch!(
        gpu,
        program(norm, grid),
        normalize_backward,
        grid,
        d_input.view(),
        sums,
        input,
        d_output,
        earlier,
        scale,
        norm.epsilon
    )?;
    for (index, param) in norm.params().enumerate() {
        if let Some(total) = gradients.view(param) {
            add_rows(gpu, total, sums.with_cols(index * width..(index + 1) * width))?;
        }
    }
    Ok(d_input)
}
