use rayon::prelude::*;

use super::Update;
use crate::Weights;
use crate::cluster::Part;
use crate::cpu::math::sum;
use crate::cpu::vectorized;
use crate::storage::Storage;

/// Floats per task.
const TASK: usize = 16 * 1024;

pub fn partial_squares(numbers: &Storage) -> Vec<f32> {
    numbers.floats().par_chunks(TASK).map(|task| vectorized!(sum(task.iter().map(|x| x * x)))).collect()
}

/// The moments of an unused weight decay towards subnormal numbers, which are slow.
#[inline(always)]
fn flush(moment: f32) -> f32 {
    if moment.abs() < 1e-35 { 0.0 } else { moment }
}

pub fn update(
    update: Update,
    part: Part,
    weights: &mut Weights,
    gradients: &mut Storage,
    moments: [&mut Storage; 2],
) {
    let [weights, gradients] = [&mut weights.trained, gradients].map(|all| all.part_mut(part.flat.clone()));
    let [means, squares] = moments.map(|own| own.part_mut(part.packed.clone()));
    let tasks = |floats| <[f32]>::par_chunks_mut(floats, TASK);
    (tasks(weights), tasks(gradients), tasks(means), tasks(squares)).into_par_iter().for_each(
        |(weights, gradients, means, squares)| {
            vectorized!(update_task(update, weights, gradients, means, squares))
        },
    );
}

#[inline(always)]
fn update_task(
    update: Update,
    weights: &mut [f32],
    gradients: &mut [f32],
    means: &mut [f32],
    squares: &mut [f32],
) {
    for (((weight, gradient), mean), square) in weights.iter_mut().zip(gradients).zip(means).zip(squares) {
        let slope = weight.mul_add(update.coupled_decay, std::mem::take(gradient) * update.gradient_scale);
        *mean = flush((slope - *mean).mul_add(update.mean_rate, *mean));
        *square = flush((slope * slope - *square).mul_add(update.square_rate, *square));
        let denominator = square.sqrt().mul_add(update.root_correction, update.epsilon);
        *weight = weight.mul_add(update.retained, -update.step_size * *mean / denominator);
    }
}
