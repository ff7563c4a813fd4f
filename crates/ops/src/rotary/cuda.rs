use anyhow::Result;

use super::Rotary;
use crate::cuda::{Gpu, Grid, Program, launch};
use crate::forest::Table;
use crate::{Array, Forest};

const PROGRAM: Program = Program::new(include_str!("kernels.cu"));

/// `direction` is 1, or -1 to turn back.
pub fn turn(
    gpu: &'static Gpu,
    rotary: &Rotary,
    input: &Array,
    forest: &Forest,
    direction: f32,
) -> Result<Array> {
    let (half, frequencies) = (rotary.frequencies.len(), gpu.constant(&rotary.frequencies)?);
    let positions = forest.uploaded(gpu, Table::Positions, || forest.positions().to_vec())?;
    let output = Array::blank(gpu, input.rows(), input.cols(), gpu.precision)?;
    let grid = Grid { blocks: input.rows(), threads: 128, shared_bytes: 2 * half * size_of::<f32>() };
    launch!(
        gpu,
        PROGRAM,
        turn,
        grid,
        output.view(),
        input.view(),
        positions,
        &frequencies,
        half,
        rotary.turned_heads,
        direction
    )?;
    Ok(output)
}
