use anyhow::Result;

use super::Activation;
use crate::Array;
use crate::cuda::{Gpu, Grid, Program, launch};

fn program(activation: Activation, input: &Array, width: usize) -> Program {
    let is_gated = usize::from(input.cols() > width);
    Program::new(include_str!("kernels.cu")).with(&[("KIND", activation as usize), ("IS_GATED", is_gated)])
}

pub fn forward(gpu: &'static Gpu, activation: Activation, input: &Array, width: usize) -> Result<Array> {
    let output = Array::blank(gpu, input.rows(), width, gpu.precision)?;
    launch!(
        gpu,
        program(activation, input, width),
        activate,
        Grid::over(input.rows(), width),
        output.view(),
        input.view()
    )?;
    Ok(output)
}

pub fn backward(gpu: &'static Gpu, activation: Activation, input: &Array, d_output: &Array) -> Result<Array> {
    let d_input = Array::blank(gpu, input.rows(), input.cols(), gpu.precision)?;
    let (program, grid) =
        (program(activation, input, d_output.cols()), Grid::over(input.rows(), d_output.cols()));
    launch!(gpu, program, activate_backward, grid, d_input.view(), input.view(), d_output.view())?;
    Ok(d_input)
}
