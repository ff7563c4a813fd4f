//! Weight updates with PyTorch's formulas: one pass scales the gradient, updates and zeroes it.

mod cpu;
mod cuda;

use std::borrow::Cow;

use anyhow::Result;

use crate::device::on_device;
use crate::storage::Storage;
use crate::{Device, Gradients, Layout, Param, Precision, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Adam with the decay applied to the weights directly.
    AdamW,
    /// Adam with the decay added to the gradient.
    Adam,
    /// Adam with no mean and no correction, where `beta2` is PyTorch's `alpha`.
    RmsProp,
}

#[derive(Clone, Copy, Debug)]
pub struct Hyperparameters {
    pub rule: Rule,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
}

/// Of the gradient, and of its square.
#[derive(Clone, Copy)]
pub enum Moment {
    Mean,
    Square,
}

pub struct Optimizer {
    hyperparameters: Hyperparameters,
    /// How many it has made.
    pub updates: u64,
    means: Storage,
    squares: Storage,
}

/// One step's coefficients.
#[derive(Clone, Copy)]
struct Update {
    gradient_scale: f32,
    coupled_decay: f32,
    /// What decoupled decay leaves of a weight.
    retained: f32,
    mean_rate: f32,
    square_rate: f32,
    /// The learning rate over the mean's bias correction.
    step_size: f32,
    /// One over the root of the square's bias correction.
    root_correction: f32,
    epsilon: f32,
}

/// The Euclidean norm of f32 numbers.
pub(crate) fn norm(numbers: &Storage) -> Result<f64> {
    let partial_squares = on_device!(numbers.device(), partial_squares(numbers));
    Ok(partial_squares.into_iter().map(f64::from).sum::<f64>().sqrt())
}

impl Optimizer {
    pub fn new(layout: &Layout, device: Device, hyperparameters: Hyperparameters) -> Result<Self> {
        let zeros = || Storage::zeros(device, layout.trained_len(), Precision::F32);
        Ok(Self { hyperparameters, updates: 0, means: zeros()?, squares: zeros()? })
    }

    pub fn read(&self, moment: Moment, param: Param) -> Result<Cow<'_, [f32]>> {
        [&self.means, &self.squares][moment as usize].read(param.range())
    }

    /// Sets a parameter's moment to what `write` leaves in a slice of its size.
    pub fn fill(
        &mut self,
        moment: Moment,
        param: Param,
        write: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        crate::weights::fill([&mut self.means, &mut self.squares][moment as usize], None, param, write)
    }

    /// Moves the weights by `gradients × gradient_scale` and leaves the gradients at zero.
    pub fn step(
        &mut self,
        weights: &mut Weights,
        gradients: &mut Gradients,
        rate: f64,
        gradient_scale: f64,
    ) -> Result<()> {
        let Hyperparameters { rule, beta1, beta2, epsilon, weight_decay } = self.hyperparameters;
        self.updates += 1;
        let (beta1, steps) =
            if rule == Rule::RmsProp { (0.0, f64::INFINITY) } else { (beta1, self.updates as f64) };
        let correction = |beta: f64| 1.0 - beta.powf(steps);
        let (coupled_decay, decoupled_decay) = match rule {
            Rule::AdamW => (0.0, weight_decay),
            Rule::Adam | Rule::RmsProp => (weight_decay, 0.0),
        };
        let update = Update {
            gradient_scale: gradient_scale as f32,
            coupled_decay: coupled_decay as f32,
            retained: (1.0 - rate * decoupled_decay) as f32,
            mean_rate: (1.0 - beta1) as f32,
            square_rate: (1.0 - beta2) as f32,
            step_size: (rate / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            epsilon: epsilon as f32,
        };
        on_device!(
            weights.device(),
            update(update, weights, [&mut gradients.flat, &mut self.means, &mut self.squares])
        );
        Ok(())
    }
}
