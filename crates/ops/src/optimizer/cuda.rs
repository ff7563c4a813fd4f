use anyhow::Result;

use super::Update;
use crate::cuda::{Gpu, Grid, Program, RUN, View, launch};
use crate::storage::Storage;
use crate::{Array, Precision, Weights};

const PROGRAM: Program = Program::new(include_str!("kernels.cu"));

/// A buffer may be longer than a view's `int` can count, so it goes in stretches.
fn stretches(storage: &Storage) -> impl Iterator<Item = View<'_>> {
    const STRETCH: usize = 1 << 30;
    let (buffer, len) = (storage.buffer(), storage.buffer().len());
    (0..len).step_by(STRETCH).map(move |start| buffer.view(start, 1, STRETCH.min(len - start)))
}

pub fn partial_squares(gpu: &'static Gpu, numbers: &Storage) -> Result<Vec<f32>> {
    let mut squares = Vec::new();
    for stretch in stretches(numbers) {
        let grid = Grid::reducing(stretch.cols().div_ceil(4 * 256 * RUN).min(4096), 256);
        let partials = Array::blank(gpu, 1, grid.blocks, Precision::F32)?;
        launch!(gpu, PROGRAM, sum_squares, grid, partials.view(), stretch)?;
        squares.extend(partials.to_vec()?);
    }
    Ok(squares)
}

pub fn update(gpu: &Gpu, update: Update, weights: &mut Weights, state: [&mut Storage; 3]) -> Result<()> {
    let mut narrow = weights.master.as_ref().map(|_| stretches(&weights.trained));
    let [gradients, means, squares] = state.map(|storage| stretches(storage));
    let masters = stretches(weights.master.as_ref().unwrap_or(&weights.trained));
    for (((masters, gradients), means), squares) in masters.zip(gradients).zip(means).zip(squares) {
        launch!(
            gpu,
            PROGRAM,
            update_weights,
            Grid::over(1, masters.cols()),
            masters,
            narrow.as_mut().and_then(Iterator::next),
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
        )?;
    }
    Ok(())
}
