use std::ops::Range;

use anyhow::Result;

use super::Update;
use crate::cluster::{Part, Shards};
use crate::cuda::{Gpu, Grid, Program, RUN, View, launch};
use crate::storage::Storage;
use crate::{Array, Precision, Weights};

const PROGRAM: Program = Program::new(include_str!("kernels.cu"));

fn row(storage: &Storage, range: Range<usize>) -> View<'_> {
    storage.buffer().view(range.start, 1, range.len())
}

pub fn partial_squares(gpu: &'static Gpu, numbers: &Storage) -> Result<Vec<f32>> {
    let mut squares = Vec::new();
    let len = numbers.buffer().len();
    for stretch in Shards::whole(len).buckets(0..len).map(|bucket| row(numbers, bucket)) {
        let grid = Grid::reducing(stretch.cols().div_ceil(4 * 256 * RUN).min(4096), 256);
        let partials = Array::blank(gpu, 1, grid.blocks, Precision::F32)?;
        launch!(gpu, PROGRAM, sum_squares, grid, partials.view(), stretch)?;
        squares.extend(partials.to_vec()?);
    }
    Ok(squares)
}

pub fn update(
    gpu: &Gpu,
    update: Update,
    part: Part,
    weights: &mut Weights,
    gradients: &mut Storage,
    moments: [&mut Storage; 2],
) -> Result<()> {
    let [means, squares] = moments.map(|own| row(own, part.packed.clone()));
    let (trained, gradients) = (row(&weights.trained, part.flat.clone()), row(gradients, part.flat));
    let masters = weights.master.as_ref().map(|master| row(&master.packed, part.packed));
    launch!(
        gpu,
        PROGRAM,
        update_weights,
        Grid::over(1, trained.cols()),
        masters.unwrap_or(trained),
        masters.map(|_| trained),
        gradients,
        means,
        squares,
        update.gradient_scale,
        update.coupled_decay,
        update.retained,
        update.mean_rate,
        update.square_rate,
        update.step_size,
        update.root_correction,
        update.epsilon,
    )
}
